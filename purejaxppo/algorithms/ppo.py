"""Proximal policy optimisation (Schulman et al., 2017), in the order of the paper's Algorithm 1.

Each update collects a rollout with the current policy, calls `estimate_advantages` on it once, and
then calls `learn`, which takes epochs of minibatch steps on `loss`. `docs/tutorial.md` derives it.
"""

from functools import partial

import jax.numpy as jnp
from jax import Array

from purejaxppo.agent.policy import Policy
from purejaxppo.algorithms.base import Algorithm
from purejaxppo.backends.xla import PPOLoss
from purejaxppo.core.advantages import gae
from purejaxppo.core.losses import approx_kl, clipped_value_error
from purejaxppo.core.normalize import least_advantage_std, standardize
from purejaxppo.core.types import Hparams, Metrics, Params, Rollout, TrainState
from purejaxppo.loop.batch import Batch, Targets, minibatch_indices, replay
from purejaxppo.loop.values import other_advantages, rollout_values


class PPO(Algorithm):
    def estimate_advantages(
        self, state: TrainState, policy: Policy, rollout: Rollout, hparams: Hparams
    ) -> Targets:
        """Say how much better each action did than the critic expected (equations 11 and 12)."""
        values, next_values = rollout_values(policy, rollout)
        # After a termination nothing more is earned. After a time limit the task would go on.
        terminated = rollout.final(self.config.bootstrap_truncation)
        steps = rollout.reward, values, next_values, terminated, rollout.truncated
        if self.config.advantage == "gae" and not self.env.is_game:
            advantages = gae(*steps, hparams["gamma"], hparams["gae_lambda"])
        else:
            advantages = other_advantages(self.config.advantage, state, rollout, steps, hparams)
        targets = advantages + values
        if self.config.normalize_advantages:
            least = least_advantage_std(state.reward_peak, state.return_moments, advantages.size)
            advantages = standardize(advantages, least)
        return Targets(advantages, targets, values)

    def learn(
        self, state: TrainState, policy: Policy, batch: Batch, hparams: Hparams, key: Array
    ) -> tuple[TrainState, Metrics]:
        """Shuffle the batch for each epoch, and take a gradient step on each of its minibatches."""
        epochs, count = self.config.update_epochs, self.config.num_minibatches
        minibatches = minibatch_indices(key, epochs, count, batch.size // count)
        loss = self.extensions.add_losses(partial(self.loss, policy, hparams), state, policy, key)
        # A kernel may compute this class's loss by itself, but no other.
        is_plain = type(self) is PPO and not self.extensions.with_losses
        record = PPOLoss(policy, self.config.clip_value, self.loss) if is_plain else None
        params, opt_state, metrics = self.backend.minibatch_steps(
            loss, state.params, state.opt_state, batch, minibatches, hparams, described_by=record
        )
        return state.replace(params=params, opt_state=opt_state), metrics.summary()

    def loss(
        self, policy: Policy, hparams: Hparams, params: Params, minibatch: Batch
    ) -> tuple[Array, Metrics]:
        """Return what to minimise for each sample (equation 9), and metrics of the same shape."""
        new, old = replay(policy, params, minibatch)

        # The clipped objective (equation 7) gains nothing from a ratio further than eps from 1.
        log_ratio = policy.actions.log_prob(new.actor, old.action) - old.log_prob
        ratio, eps = jnp.exp(log_ratio), hparams["clip_eps"]
        clipped_ratio = jnp.clip(ratio, 1 - eps, 1 + eps)
        policy_loss = -jnp.minimum(ratio * old.advantage, clipped_ratio * old.advantage)

        value_loss = self.value_loss(new.value, old, hparams)
        entropy = policy.actions.entropy(new.actor)

        loss = policy_loss + hparams["vf_coef"] * value_loss - hparams["ent_coef"] * entropy
        return loss, {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "approx_kl": approx_kl(log_ratio),  # once it passes `target_kl`, the steps stop
            "clip_fraction": jnp.abs(ratio - 1) > eps,
        }

    def value_loss(self, value: Array, old: Batch, hparams: Hparams) -> Array:
        """Return the critic's squared error, with no factor 1/2."""
        if self.config.clip_value and old.value is not None:
            return clipped_value_error(value, old.value, old.target, hparams["clip_eps"])
        return jnp.square(value - old.target)
