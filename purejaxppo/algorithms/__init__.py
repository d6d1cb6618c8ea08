"""What turns a rollout into better parameters. Start with `base.py` and `ppo.py`."""

from purejaxppo.algorithms.a3c import A3CAlgorithm
from purejaxppo.algorithms.base import Algorithm
from purejaxppo.algorithms.objectives import A2CAlgorithm, CustomObjective, PenaltyAlgorithm
from purejaxppo.algorithms.ppo import PPO
from purejaxppo.algorithms.q_learning import QLearningAlgorithm
from purejaxppo.algorithms.reinforce import ReinforceAlgorithm
from purejaxppo.algorithms.teams import TeamPPO
from purejaxppo.algorithms.trpo import TRPOAlgorithm
from purejaxppo.config import Config, built_in_name

_BY_NAME: dict[str | None, type[Algorithm]] = {
    "ppo": PPO,
    "ppo_penalty": PenaltyAlgorithm,
    "trpo": TRPOAlgorithm,
    "a2c": A2CAlgorithm,
    "a3c": A3CAlgorithm,
    "reinforce": ReinforceAlgorithm,
    "q_learning": QLearningAlgorithm,
    None: CustomObjective,
}


def algorithm_class(config: Config) -> type[Algorithm]:
    return TeamPPO if config.teams else _BY_NAME[built_in_name("algorithm", config.algorithm)]
