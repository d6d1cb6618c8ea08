from .classifier import load_classifier
from .config import Config
from .episodes import Episodes
from .finetuning import finetune
from .model import Model, load
from .reward_model import LanguageRewardModel, fit_reward_model, load_reward_model
from .rewards import token_reward
from .runs.tuning import tune
from .text_rewards import text_reward
from .train import make_train

__all__ = [
    "Config",
    "Episodes",
    "LanguageRewardModel",
    "Model",
    "finetune",
    "fit_reward_model",
    "load",
    "load_classifier",
    "load_reward_model",
    "make_train",
    "text_reward",
    "token_reward",
    "tune",
]
