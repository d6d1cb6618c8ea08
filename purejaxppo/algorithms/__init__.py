"""What turns a rollout into better parameters. Start with `ppo.py`: the others reuse its parts."""

from purejaxppo.algorithms.a3c import A3C
from purejaxppo.algorithms.base import Algorithm
from purejaxppo.algorithms.objectives import A2C, CustomObjective, PPOPenalty
from purejaxppo.algorithms.ppo import PPO
from purejaxppo.algorithms.q_learning import QLearning
from purejaxppo.algorithms.reinforce import REINFORCE
from purejaxppo.algorithms.trpo import TRPO
from purejaxppo.config import Config, built_in_name

_BY_NAME: dict[str | None, type[Algorithm]] = {
    "ppo": PPO,
    "ppo_penalty": PPOPenalty,
    "trpo": TRPO,
    "a2c": A2C,
    "a3c": A3C,
    "reinforce": REINFORCE,
    "q_learning": QLearning,
    None: CustomObjective,
}


def algorithm_of(config: Config) -> type[Algorithm]:
    return _BY_NAME[built_in_name("algorithm", config.algorithm)]
