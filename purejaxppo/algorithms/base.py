"""The stages of an update. An algorithm writes `improve`, and any other in which it differs."""

from abc import ABC, abstractmethod

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.agent.policy import Policy
from purejaxppo.algorithms.critic import CriticSteps
from purejaxppo.algorithms.descent import Descent, Improved
from purejaxppo.algorithms.facts import Facts, explained_variance_of, judged_by_critic
from purejaxppo.algorithms.samples import Samples, as_samples
from purejaxppo.config import Config, part_settings
from purejaxppo.core.types import Hparams, Params, PyTree, Rollout, TrainState
from purejaxppo.envs import EnvSpec
from purejaxppo.loop.rollout import Collected, collect_rollout
from purejaxppo.util.replicas import Axes

_MAY_LACK = ("approx_kl", "clip_fraction", "entropy", "policy_loss", "value_loss")


class Algorithm(ABC):
    """Its own state is the optimiser's, unless `start` adds more."""

    def __init__(
        self, config: Config, env: EnvSpec, instruction_set: str | None, axes: Axes = ()
    ) -> None:
        self.config, self.env, self.axes = config, env, axes
        self.settings = part_settings("algorithm", config.algorithm)
        self.descent = Descent(config, instruction_set, axes)
        self._extra = CriticSteps(self.descent, config.extra_critic_steps)
        self.check(env)

    def check(self, env: EnvSpec) -> None:  # noqa: B027 (most suit any environment)
        """Raise `ValueError` if it makes no sense on this environment."""

    def start(self, params: Params, hparams: Hparams) -> PyTree:
        return self.descent.init(params, hparams)

    def epsilon(self, state: TrainState) -> Array | None:
        """How often to act at random, if the actor gives Q-values."""
        return None

    def collect(self, state: TrainState, policy: Policy, key: Array) -> Collected:
        return collect_rollout(self.env, state, policy, key, self.config.num_steps)

    def judge(self, policy: Policy, own: PyTree, rollout: Rollout, hparams: Hparams) -> Facts:
        return judged_by_critic(self.config, policy, rollout, hparams, self.axes)

    @abstractmethod
    def improve(
        self, policy: Policy, own: PyTree, samples: Samples, hparams: Hparams, key: Array
    ) -> Improved: ...

    def init(self, params: Params, hparams: Hparams) -> PyTree:
        own = self.start(params, hparams)
        return (own, self._extra.init(params, hparams)) if self._extra.count else own

    def own_state(self, state: PyTree) -> PyTree:
        return state[0] if self._extra.count else state

    def update(
        self, policy: Policy, state: PyTree, rollout: Rollout, hparams: Hparams, key: Array
    ) -> Improved:
        """Learn from a rollout that `collect` made."""
        facts = self.judge(policy, self.own_state(state), rollout, hparams)
        samples = as_samples(policy, rollout, facts)
        params, own, metrics = self.improve(policy, self.own_state(state), samples, hparams, key)
        if self._extra.count:
            params, of_critic, extra = self._extra.improve(
                policy.replace(params=params),
                state[1],
                samples,
                hparams,
                jax.random.fold_in(key, 9),
            )
            own = (own, of_critic)
            metrics["skipped_steps"] += extra["skipped_steps"]
        metrics["explained_variance"] = explained_variance_of(facts, self.axes)
        return params, own, dict.fromkeys(_MAY_LACK, jnp.float32(jnp.nan)) | metrics
