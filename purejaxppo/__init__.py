"""PPO that never leaves the device: one JAX function to `jit` and `vmap`."""

from typing import TYPE_CHECKING

from purejaxppo.lazy import on_first_use

if TYPE_CHECKING:
    from purejaxppo.advantages import gae
    from purejaxppo.algorithms.surrogate import Steps
    from purejaxppo.checkpoints import load_checkpoint, save_checkpoint
    from purejaxppo.config import (
        A3C,
        CNN,
        GRU,
        REINFORCE,
        TRPO,
        Config,
        NStep,
        PPOPenalty,
        QLearning,
        Range,
    )
    from purejaxppo.losses import clipped_objective
    from purejaxppo.pbt import PBTResult, make_pbt
    from purejaxppo.policy import Policy, load_policy
    from purejaxppo.presets import preset
    from purejaxppo.sharding import ShardedTrainer, make_sharded_trainer
    from purejaxppo.train import Trainer, make_train, make_trainer
    from purejaxppo.types import EpisodeStats, TrainResult, TrainState

__all__ = [
    "A3C",
    "CNN",
    "GRU",
    "REINFORCE",
    "TRPO",
    "Config",
    "EpisodeStats",
    "NStep",
    "PBTResult",
    "PPOPenalty",
    "Policy",
    "QLearning",
    "Range",
    "ShardedTrainer",
    "Steps",
    "TrainResult",
    "TrainState",
    "Trainer",
    "clipped_objective",
    "gae",
    "load_checkpoint",
    "load_policy",
    "make_pbt",
    "make_sharded_trainer",
    "make_train",
    "make_trainer",
    "preset",
    "save_checkpoint",
]

__getattr__ = on_first_use(
    __name__,
    {
        "advantages": ("gae",),
        "algorithms.surrogate": ("Steps",),
        "checkpoints": ("load_checkpoint", "save_checkpoint"),
        "config": (
            *("Config", "Range", "CNN", "GRU", "NStep"),
            *("A3C", "REINFORCE", "TRPO", "PPOPenalty", "QLearning"),
        ),
        "losses": ("clipped_objective",),
        "pbt": ("PBTResult", "make_pbt"),
        "policy": ("Policy", "load_policy"),
        "presets": ("preset",),
        "sharding": ("ShardedTrainer", "make_sharded_trainer"),
        "train": ("Trainer", "make_train", "make_trainer"),
        "types": ("EpisodeStats", "TrainResult", "TrainState"),
    },
)


def __dir__() -> list[str]:
    return __all__
