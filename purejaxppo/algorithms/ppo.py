"""Proximal policy optimisation with the clipped objective."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo import losses
from purejaxppo.advantages import explained_variance, gae
from purejaxppo.algorithms.minibatches import descend
from purejaxppo.algorithms.optimizer import Optimizer
from purejaxppo.config import Config
from purejaxppo.normalize import standardize
from purejaxppo.policy import Policy, forward
from purejaxppo.rollout import rollout_values
from purejaxppo.shuffle import minibatch_indices
from purejaxppo.types import Hparams, Metrics, Params, PyTree, Rollout


class Batch(NamedTuple):
    """Samples to learn from. All fields stay fixed through an update's epochs."""

    obs: Array
    action: Array
    log_prob: Array
    value: Array
    advantage: Array
    target: Array


class PPO:
    """The algorithm that `algorithm="ppo"` names. Its state is the optimiser's."""

    # Whether `update` takes second or forward-mode derivatives, which the fused kernel doesn't.
    needs_higher_derivatives = False

    def __init__(self, config: Config, instruction_set: str | None) -> None:
        self._config = config
        self._instruction_set = instruction_set  # the fused kernel's, if it is in use

    def init(self, params: Params, hparams: Hparams) -> PyTree:
        return Optimizer(self._config.optimizer, params).init(hparams["learning_rate"])

    def update(
        self, policy: Policy, opt_state: PyTree, rollout: Rollout, hparams: Hparams, key: Array
    ) -> tuple[Params, PyTree, Metrics]:
        """Learn from a rollout that `policy` made."""
        config = self._config
        batch = self._batch(policy, rollout, hparams)
        size = config.batch_size // config.num_minibatches
        indices = minibatch_indices(key, config.update_epochs, config.num_minibatches, size)

        def loss(params: Params, minibatch: Batch) -> tuple[Array, Metrics]:
            return self._loss(policy.replace(params=params), minibatch, hparams)

        optimizer = Optimizer(config.optimizer, policy.params, self._instruction_set)
        params, opt_state, metrics = descend(loss, optimizer, opt_state, batch, indices, hparams)
        metrics["explained_variance"] = explained_variance(batch.value, batch.target)
        return params, opt_state, metrics

    def _batch(self, policy: Policy, rollout: Rollout, hparams: Hparams) -> Batch:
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
            advantages = standardize(advantages)
        batch = Batch(rollout.obs, rollout.action, rollout.log_prob, values, advantages, targets)
        return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), batch)

    def _loss(self, policy: Policy, batch: Batch, hparams: Hparams) -> tuple[Array, Metrics]:
        actor, value = forward(policy, batch.obs)
        log_ratio = policy.actions.log_prob(actor, batch.action) - batch.log_prob
        ratio, clip_eps = jnp.exp(log_ratio), hparams["clip_eps"]
        if self._config.clip_value:
            value_error = losses.clipped_value_error(value, batch.value, batch.target, clip_eps)
        else:
            value_error = jnp.square(value - batch.target)
        terms = {
            "policy_loss": -losses.clipped_objective(ratio, batch.advantage, clip_eps),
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
