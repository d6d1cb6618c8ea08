"""Rewards learned from preferences or demonstrations. `docs/rewards.md` is the guide."""

from purejaxppo.rewards.adversarial import AIRL, GAIL, imitate, learned_reward
from purejaxppo.rewards.data import Preferences, Trajectories, load_demonstrations, load_preferences
from purejaxppo.rewards.model import RewardModel, load_reward_model
from purejaxppo.rewards.penalty import KLPenalty
from purejaxppo.rewards.preferences import fit_reward_model, simulate_preferences
from purejaxppo.rewards.recording import clone, record

__all__ = [
    "AIRL",
    "GAIL",
    "KLPenalty",
    "Preferences",
    "RewardModel",
    "Trajectories",
    "clone",
    "fit_reward_model",
    "imitate",
    "learned_reward",
    "load_demonstrations",
    "load_preferences",
    "load_reward_model",
    "record",
    "simulate_preferences",
]
