"""Proximal policy optimisation with the clipped objective."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from purejaxppo import losses
from purejaxppo.advantages import explained_variance, gae
from purejaxppo.algorithms.minibatches import descend
from purejaxppo.algorithms.optimizer import Optimizer
from purejaxppo.algorithms.samples import Samples, as_samples, replay
from purejaxppo.config import Config
from purejaxppo.normalize import standardize
from purejaxppo.policy import Policy
from purejaxppo.replicas import Axes
from purejaxppo.shuffle import minibatch_indices
from purejaxppo.types import Hparams, Metrics, Params, PyTree, Rollout
from purejaxppo.values import rollout_values


class Facts(NamedTuple):
    """What is known of each step. It stays fixed through an update's epochs."""

    action: Array
    log_prob: Array
    value: Array
    advantage: Array
    target: Array


class PPO:
    """The algorithm that `algorithm="ppo"` names. Its state is the optimiser's."""

    # Whether `update` takes second or forward-mode derivatives, which the fused kernel doesn't.
    needs_higher_derivatives = False

    def __init__(self, config: Config, instruction_set: str | None, axes: Axes = ()) -> None:
        self._config = config
        self._instruction_set = instruction_set  # the fused kernel's, if it is in use
        self._axes = axes

    def init(self, params: Params, hparams: Hparams) -> PyTree:
        return Optimizer(self._config.optimizer, params).init(hparams["learning_rate"])

    def update(
        self, policy: Policy, opt_state: PyTree, rollout: Rollout, hparams: Hparams, key: Array
    ) -> tuple[Params, PyTree, Metrics]:
        """Learn from a rollout that `policy` made."""
        config = self._config
        facts = self._facts(policy, rollout, hparams)
        samples = as_samples(policy, rollout, facts)
        size = samples.total // config.num_minibatches
        indices = minibatch_indices(key, config.update_epochs, config.num_minibatches, size)

        def loss(params: Params, minibatch: Samples) -> tuple[Array, Metrics]:
            return self._loss(policy.replace(params=params), minibatch, hparams)

        optimizer = Optimizer(config.optimizer, policy.params, self._instruction_set)
        params, opt_state, metrics = descend(
            loss, optimizer, opt_state, samples, indices, hparams, self._axes
        )
        metrics["explained_variance"] = explained_variance(facts.value, facts.target, self._axes)
        return params, opt_state, metrics

    def _facts(self, policy: Policy, rollout: Rollout, hparams: Hparams) -> Facts:
        values, next_values = rollout_values(policy, rollout)
        terminated = rollout.terminated if self._config.bootstrap_truncation else rollout.ended
        advantages = gae(
            rollout.reward,
            values,
            next_values,
            terminated,
            rollout.truncated,
            hparams["gamma"],
            hparams["gae_lambda"],
        )
        targets = advantages + values
        if self._config.normalize_advantages:
            advantages = standardize(advantages, self._axes)
        return Facts(rollout.action, rollout.log_prob, values, advantages, targets)

    def _loss(self, policy: Policy, samples: Samples, hparams: Hparams) -> tuple[Array, Metrics]:
        (actor, value, _), old = replay(policy, samples)
        log_ratio = policy.actions.log_prob(actor, old.action) - old.log_prob
        ratio, clip_eps = jnp.exp(log_ratio), hparams["clip_eps"]
        if self._config.clip_value:
            value_error = losses.clipped_value_error(value, old.value, old.target, clip_eps)
        else:
            value_error = jnp.square(value - old.target)
        terms = {
            "policy_loss": -losses.clipped_objective(ratio, old.advantage, clip_eps),
            "value_loss": value_error,
            "entropy": policy.actions.entropy(actor),
            "approx_kl": losses.approx_kl(log_ratio),
            "clip_fraction": jnp.abs(ratio - 1) > clip_eps,
        }
        total = (
            terms["policy_loss"]
            + hparams["vf_coef"] * terms["value_loss"]
            - hparams["ent_coef"] * terms["entropy"]
        )
        return total, terms
