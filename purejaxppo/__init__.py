"""PPO that never leaves the device: one JAX function to `jit` and `vmap`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from purejaxppo.advantages import gae
    from purejaxppo.config import CNN, GRU, Config
    from purejaxppo.losses import clipped_objective
    from purejaxppo.policy import Policy
    from purejaxppo.train import Trainer, make_train, make_trainer
    from purejaxppo.types import EpisodeStats, TrainResult, TrainState

__all__ = [
    "CNN",
    "GRU",
    "Config",
    "EpisodeStats",
    "Policy",
    "TrainResult",
    "TrainState",
    "Trainer",
    "clipped_objective",
    "gae",
    "make_train",
    "make_trainer",
]

# Imported on first use: JAX and distrax take seconds, which `--help` should not pay.
_MODULE_OF = {
    "CNN": "config",
    "GRU": "config",
    "Config": "config",
    "EpisodeStats": "types",
    "Policy": "policy",
    "TrainResult": "types",
    "TrainState": "types",
    "Trainer": "train",
    "clipped_objective": "losses",
    "gae": "advantages",
    "make_train": "train",
    "make_trainer": "train",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
