"""Epochs of minibatch gradient steps, for any loss."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import Array

from purejaxppo.algorithms.optimizer import Learner, OptimizerFactory, gradient_step
from purejaxppo.types import Hparams, Metrics, Params, PyTree

Loss = Callable[[Params, PyTree], tuple[Array, Metrics]]


def descend(
    loss: Loss,
    optimizer: OptimizerFactory,
    learner: Learner,
    batch: PyTree,
    indices: Array,
    hparams: Hparams,
) -> tuple[Learner, Metrics]:
    """Take a gradient step on the samples of `batch` in each row of `indices`.

    A step that is not finite is dropped and counted. Once a minibatch's `approx_kl` passes
    `target_kl`, its step and all later ones are dropped. Dropped steps are computed and then
    discarded, as they would be under `vmap` in any case.
    """

    def step(carry: tuple[Learner, Array], rows: Array) -> tuple[tuple[Learner, Array], PyTree]:
        learner, going = carry
        minibatch = jax.tree.map(lambda x: x.at[rows].get(mode="promise_in_bounds"), batch)
        (value, metrics), grads = jax.value_and_grad(loss, has_aux=True)(learner.params, minibatch)
        stepped, grad_norm, finite = gradient_step(optimizer, learner, grads, hparams)
        finite &= jnp.isfinite(value)
        still_going = going & ~(finite & (metrics["approx_kl"] > hparams["target_kl"]))
        learner = optax.tree.where(finite & still_going, stepped, learner)
        return (learner, still_going), ({**metrics, "grad_norm": grad_norm}, going, finite)

    (learner, _), (metrics, tried, finite) = jax.lax.scan(step, (learner, jnp.array(True)), indices)
    means = {name: jnp.mean(values, where=tried & finite) for name, values in metrics.items()}
    return learner, {**means, "skipped_steps": jnp.sum(tried & ~finite, dtype=jnp.int32)}
