"""The kernels hold copies of PPO's loss and of the networks, so an edit must switch them off.

After a change that the kernels follow, or that leaves the maths alone, store the new digest here.
`tests/backends/test_edits.py` prints it.
"""

import hashlib
import inspect
import re
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

LOSS_DIGEST = "d0557ec1a87dfed0"
NETWORK_DIGEST = "6912ffd1101c8931"

# What only a whole update replaces, and what any of a kernel's calls does.
_OF_LOSS = (
    *("algorithms.ppo", "loop.batch", "agent.policy", "agent.distributions", "core.losses"),
    *("backends.xla", "backends.optimizer"),
)
_OF_NETWORK = (
    *(f"agent.networks.{x}" for x in ("builtin", "convolution", "dense", "memory", "tower")),
    *("core.carries", "backends.adam"),
)


def loss_is_edited() -> bool:
    return loss_digest() != LOSS_DIGEST


def network_is_edited() -> bool:
    return network_digest() != NETWORK_DIGEST


def loss_digest() -> str:
    return _digest(_OF_LOSS)


def network_digest() -> str:
    return _digest(_OF_NETWORK)


def _digest(names: tuple[str, ...]) -> str:
    """It is not cached, since a notebook may patch or reload a module at any time."""
    modules = [import_module(f"purejaxppo.{name}") for name in names]
    source = "".join(Path(inspect.getfile(x)).read_text("utf-8-sig") for x in modules)
    without_comments = re.sub(r"\s*#.*|\s+$", "", source, flags=re.MULTILINE)
    unpatched = [sorted(_own_functions(module, module.__name__)) for module in modules]
    return hashlib.sha256(repr((without_comments, unpatched)).encode()).hexdigest()[:16]


def _own_functions(holder: Any, module: str) -> Iterator[str]:
    """A patch is compiled from another file, and so drops out of these names."""
    package = Path(__file__).parents[1]
    for name, value in vars(holder).items():
        if name.startswith("__"):
            continue
        if inspect.isfunction(value) and Path(value.__code__.co_filename).is_relative_to(package):
            yield value.__qualname__
        elif inspect.isclass(value) and value.__module__ == module and inspect.ismodule(holder):
            yield from _own_functions(value, module)
