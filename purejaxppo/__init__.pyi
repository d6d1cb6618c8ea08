from .agent.policy import Policy, load_policy
from .algorithms.ppo import clipped_objective
from .checkpoints.folder import load_checkpoint, save_checkpoint
from .config import (
    A3C,
    CNN,
    GRU,
    IMPALA,
    LSTM,
    REINFORCE,
    TRPO,
    AdaptiveKL,
    Config,
    NStep,
    PastSelves,
    PPOPenalty,
    QLearning,
    Range,
    Scale,
    Transformer,
)
from .core.advantages import gae
from .core.types import EpisodeStats, TrainResult, TrainState
from .extensions.distillation import Distill
from .extensions.minibatch import Minibatch, Steps
from .extensions.symmetry import Symmetry
from .extensions.update import Update
from .presets import preset
from .scaling.pbt import PBTResult, make_pbt
from .scaling.sharding import ShardedTrainer, make_sharded_trainer
from .train import Trainer, make_train, make_trainer

__all__ = [
    "A3C",
    "CNN",
    "GRU",
    "IMPALA",
    "LSTM",
    "REINFORCE",
    "TRPO",
    "AdaptiveKL",
    "Config",
    "Distill",
    "EpisodeStats",
    "Minibatch",
    "NStep",
    "PBTResult",
    "PPOPenalty",
    "PastSelves",
    "Policy",
    "QLearning",
    "Range",
    "Scale",
    "ShardedTrainer",
    "Steps",
    "Symmetry",
    "TrainResult",
    "TrainState",
    "Trainer",
    "Transformer",
    "Update",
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
