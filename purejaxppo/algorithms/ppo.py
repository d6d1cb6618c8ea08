"""The loss of proximal policy optimisation (Schulman et al., 2017), with the paper's equations.

`Trainer._update` in `train.py` is the paper's Algorithm 1, and `docs/tutorial.md` derives it all.
"""

import chex
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from purejaxppo.agent.policy import Policy
from purejaxppo.algorithms.base import GradientDescent, replay
from purejaxppo.core.types import Batch, Hparams, Metrics, Params


class PPO(GradientDescent):
    def loss(
        self, policy: Policy, hparams: Hparams, params: Params, minibatch: Batch
    ) -> tuple[Array, Metrics]:
        """Return what to minimise for each sample (equation 9), and metrics of the same shape."""
        new, old = replay(policy, params, minibatch)

        log_ratio = policy.actions.log_prob(new.actor, old.action) - old.log_prob
        ratio, eps = jnp.exp(log_ratio), hparams["clip_eps"]
        policy_loss = -clipped_objective(ratio, old.advantage, eps)

        value_loss = value_error(new.value, old, eps if self.config.clip_value else None)
        entropy = policy.actions.entropy(new.actor)

        loss = policy_loss + hparams["vf_coef"] * value_loss - hparams["ent_coef"] * entropy
        return loss, {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "approx_kl": approx_kl(log_ratio),  # once it passes `target_kl`, the steps stop
            "clip_fraction": jnp.abs(ratio - 1) > eps,
        }


def clipped_objective(ratio: ArrayLike, advantages: ArrayLike, clip_eps: ArrayLike) -> Array:
    """Compute the objective that PPO maximises (Schulman et al., 2017, equation 7).

    Args:
        ratio: `pi_new(a|s) / pi_old(a|s)` for each sample.
        advantages: `A`, of the same shape.
        clip_eps: The clip range, epsilon.

    Returns:
        `min(ratio * A, clip(ratio, 1 - clip_eps, 1 + clip_eps) * A)` for each sample.

    Examples:
        >>> clipped_objective(jnp.array([2.0, 2.0]), jnp.array([1.0, -1.0]), 0.25).tolist()
        [1.25, -2.0]
    """
    ratio, advantages = jnp.asarray(ratio), jnp.asarray(advantages)
    if ratio.ndim and advantages.ndim:  # shapes [N] and [N, 1] would broadcast to [N, N]
        chex.assert_equal_rank([ratio, advantages])
    clipped_ratio = jnp.clip(ratio, 1 - clip_eps, 1 + clip_eps)
    return jnp.minimum(ratio * advantages, clipped_ratio * advantages)


def value_error(value: Array, old: Batch, clip_eps: Array | None) -> Array:
    """Compute the critic's squared error, with no factor 1/2.

    With a `clip_eps`, take the larger of that and the error of a value that is held within
    `clip_eps` of the old one.
    """
    if clip_eps is None or old.value is None:
        return jnp.square(value - old.target)
    clipped = old.value + jnp.clip(value - old.value, -clip_eps, clip_eps)
    return jnp.maximum(jnp.square(value - old.target), jnp.square(clipped - old.target))


def approx_kl(log_ratio: Array) -> Array:
    """Compute `ratio - 1 - log(ratio)`, which is never negative and estimates KL(old, new)."""
    return jnp.expm1(log_ratio) - log_ratio
