"""PPO that never leaves the device: one JAX function to `jit` and `vmap`."""

import lazy_loader

# The public names are listed in `__init__.pyi`. Each waits for its first use, as JAX takes
# seconds to import and `--help` should not.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
