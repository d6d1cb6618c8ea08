"""PPO for language models, with the stages before it. It needs the extra `language`."""

import lazy_loader

# The public names are listed in `__init__.pyi`. The command line reads `config.py` without JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
