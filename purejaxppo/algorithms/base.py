"""The steps of an update that an algorithm may replace, with the usual way to take each."""

from abc import ABC, abstractmethod
from functools import partial

from jax import Array

from purejaxppo.agent.policy import Policy, forward
from purejaxppo.config import Config, part_settings
from purejaxppo.core import sgd
from purejaxppo.core.advantages import gae, standardize
from purejaxppo.core.spikes import min_advantage_std
from purejaxppo.core.types import (
    Batch,
    Hparams,
    Metrics,
    Outputs,
    Params,
    PyTree,
    Rollout,
    Targets,
    TrainState,
)
from purejaxppo.envs import EnvSpec
from purejaxppo.extensions.chain import Extensions
from purejaxppo.loop.estimators import other_advantages, with_waiting_player
from purejaxppo.loop.resets import collect_from_pool
from purejaxppo.loop.rollout import Collected, collect_rollout
from purejaxppo.loop.setup import Setup
from purejaxppo.loop.values import rollout_values


class Algorithm(ABC):
    """An on-policy algorithm. It owns the state's `params`, `opt_state` and `algorithm_state`."""

    def __init__(self, setup: Setup, extensions: Extensions) -> None:
        self.config, self.env, self.backend = setup.config, setup.env, setup.backend
        self.settings = part_settings("algorithm", self.config.algorithm)
        self.extensions, self.pool = extensions, setup.pool
        self.check(self.env)

    def check(self, env: EnvSpec) -> None:  # noqa: B027 (most suit any environment)
        """Raise `ValueError` if the algorithm makes no sense on this environment."""

    @staticmethod
    def epsilon(config: Config, state: TrainState) -> Array | None:
        """Return the chance of a random action, if the actor gives Q-values."""
        return None

    def init(self, state: TrainState) -> TrainState:
        """Fill in the optimiser's state, and `algorithm_state` if there is more to keep."""
        return state.replace(opt_state=self.init_optimizer(state, state.params))

    def init_optimizer(self, state: TrainState, params: Params) -> PyTree:
        return sgd.init_optimizer(self.config.optimizer, params, state.hparams["learning_rate"])

    def collect(self, state: TrainState, policy: Policy, key: Array) -> Collected:
        """Act for `num_steps` in each environment."""
        env = self.extensions.environment(state)
        if self.pool:
            return collect_from_pool(self.pool, env, state, policy, key)
        collected = collect_rollout(env, state, policy, key, self.config.num_steps)
        if env.hides_information:
            return with_waiting_player(env, state, policy, collected, key)
        return collected

    def estimate_advantages(self, state: TrainState, policy: Policy, rollout: Rollout) -> Targets:
        """Estimate how much better each action did than the critic expected."""
        config, hparams = self.config, state.hparams
        values, next_values = rollout_values(policy, rollout)
        if config.advantage == "gae" and not self.env.is_game:
            # Bootstrap at a time limit, unless that is switched off, but never at a termination.
            terminated = rollout.final(config.bootstrap_truncation)
            steps = rollout.reward, values, next_values, terminated, rollout.truncated
            advantages = gae(*steps, hparams["gamma"], hparams["gae_lambda"])
        else:
            advantages = other_advantages(config, state, rollout, values, next_values)
        targets = advantages + values
        if config.normalize_advantages:  # once, over the whole batch and not in each minibatch
            advantages = standardize(advantages, min_advantage_std(state, advantages.size))
        return Targets(advantages, targets, values)

    @abstractmethod
    def learn(
        self, state: TrainState, policy: Policy, batch: Batch, key: Array
    ) -> tuple[TrainState, Metrics]:
        """Improve the parameters on one batch."""


class GradientDescent(Algorithm):
    """An algorithm that minimises a `loss` by epochs of minibatch gradient steps."""

    @abstractmethod
    def loss(
        self, policy: Policy, hparams: Hparams, params: Params, minibatch: Batch
    ) -> tuple[Array, Metrics]:
        """Return what to minimise for each sample, and metrics of the same shape."""

    def learn(
        self, state: TrainState, policy: Policy, batch: Batch, key: Array
    ) -> tuple[TrainState, Metrics]:
        """Shuffle the batch for each epoch, and take a gradient step on each of its minibatches."""
        result = self.take_steps(state, policy, batch, self.minibatches(batch, key), key)
        state = state.replace(params=result.params, opt_state=result.opt_state)
        return state, result.metrics.summary()

    def take_steps(
        self, state: TrainState, policy: Policy, batch: Batch, minibatches: Array | None, key: Array
    ) -> sgd.Optimized:
        """Take a gradient step on each row of `minibatches`, which index the batch."""
        loss: sgd.Loss = partial(self.loss, policy, state.hparams)
        loss = self.extensions.add_losses(loss, state, policy, batch, key)
        # Try the fused kernel, which returns None unless `loss` is PPO's own, unmodified.
        if fused := self.backend.fused_steps(loss, self.loss, policy, state, batch, minibatches):
            return fused
        optimizer = self.backend.optimizer(state.params)
        return sgd.descend(loss, optimizer, state.opt_state, batch, minibatches, state.hparams)

    def minibatches(self, batch: Batch, key: Array) -> Array | None:
        """Return the samples of each gradient step, or None for one step on the whole batch."""
        epochs, count = self.config.update_epochs, self.config.num_minibatches
        return sgd.minibatch_indices(key, epochs, count, batch.size // count)


def replay(policy: Policy, params: Params, minibatch: Batch) -> tuple[Outputs, Batch]:
    """Run the network with `params`. Return its outputs, and the minibatch in the same layout."""
    old = minibatch.transposed()
    return forward(policy.replace(params=params), old.obs, old.first_carry, old.ended), old
