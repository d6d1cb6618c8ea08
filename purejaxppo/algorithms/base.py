"""What the trainer asks of an algorithm: `collect`, `estimate_advantages` and `learn`."""

from abc import ABC, abstractmethod

from jax import Array

from purejaxppo.agent.policy import Policy
from purejaxppo.backends.choice import Backend
from purejaxppo.backends.optimizer import init_optimizer
from purejaxppo.config import Config, part_settings
from purejaxppo.core.types import Hparams, Metrics, Rollout, TrainState
from purejaxppo.envs import EnvSpec
from purejaxppo.extensions.chain import Extensions
from purejaxppo.loop.batch import Batch, Targets
from purejaxppo.loop.rollout import Collected, collect_rollout


class Algorithm(ABC):
    """It owns the state's `params`, `opt_state` and `algorithm_state`."""

    def __init__(
        self, config: Config, env: EnvSpec, backend: Backend, extensions: Extensions
    ) -> None:
        self.config = config.replace(clip_value=config.effective.clip_value)
        self.settings = part_settings("algorithm", config.algorithm)
        self.env, self.backend, self.extensions = env, backend, extensions
        self.check(env)

    def check(self, env: EnvSpec) -> None:  # noqa: B027 (most suit any environment)
        """Raise `ValueError` if the algorithm makes no sense on this environment."""

    def init(self, state: TrainState) -> TrainState:
        """Fill in `opt_state`, and `algorithm_state` if there is more to keep."""
        rate = state.hparams["learning_rate"]
        return state.replace(opt_state=init_optimizer(self.config.optimizer, state.params, rate))

    def epsilon(self, state: TrainState) -> Array | None:
        """Say how often to act at random, if the actor gives Q-values."""
        return None

    def collect(self, state: TrainState, policy: Policy, key: Array) -> Collected:
        return collect_rollout(self.env, state, policy, key, self.config.num_steps)

    @abstractmethod
    def estimate_advantages(
        self, state: TrainState, policy: Policy, rollout: Rollout, hparams: Hparams
    ) -> Targets: ...

    @abstractmethod
    def learn(
        self, state: TrainState, policy: Policy, batch: Batch, hparams: Hparams, key: Array
    ) -> tuple[TrainState, Metrics]: ...
