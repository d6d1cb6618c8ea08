"""Epochs of minibatch gradient steps, for any loss."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.algorithms.optimizer import Learner, Optimizer
from purejaxppo.replicas import Axes, mean_across
from purejaxppo.types import Hparams, Metrics, Params, PyTree
from purejaxppo.varying import vary_alike

# From parameters and a minibatch to the loss and the metrics of each step.
Loss = Callable[[Params, PyTree], tuple[Array, Metrics]]


def descend(
    loss: Loss,
    optimizer: Optimizer,
    opt_state: PyTree,
    batch: PyTree,
    indices: Array,
    hparams: Hparams,
    axes: Axes = (),
) -> tuple[Params, PyTree, Metrics]:
    """Take a gradient step on the samples of `batch` in each row of `indices`.

    A step that is not finite is dropped and counted. Once a minibatch's `approx_kl` passes
    `target_kl`, its step and all later ones are dropped. Dropped steps are computed and then
    discarded, as they would be under `vmap` in any case. Replicas average first, so they all decide
    alike.
    """

    def mean_loss(flat_params: Array, minibatch: PyTree) -> tuple[Array, Metrics]:
        losses, metrics = loss(optimizer.unflatten(flat_params), minibatch)
        return losses.mean(), metrics

    names: list[str] = []

    def step(carry: tuple[Learner, Array], rows: Array) -> tuple[tuple[Learner, Array], Array]:
        learner, going = carry
        minibatch = jax.tree.map(lambda x: x.at[rows].get(mode="promise_in_bounds"), batch)
        grads, metrics = jax.grad(mean_loss, has_aux=True)(learner.flat_params, minibatch)
        names[:] = metrics
        means = jnp.stack([x.ravel() for x in metrics.values()], dtype=jnp.float32).mean(axis=1)
        grads, means = mean_across((grads, means), axes)
        measured = jnp.isfinite(means.sum())
        past_target = means[names.index("approx_kl")] > hparams["target_kl"]
        wanted = going & measured & ~past_target
        learner, grad_norm, finite = optimizer.step(learner, grads, hparams, wanted)
        finite &= measured
        # One row, because each array that a scan collects costs a kernel in every step.
        row = jnp.hstack([means, grad_norm, going & finite, going & ~finite])
        return (learner, going & ~(finite & past_target)), row

    start = vary_alike((optimizer.start(opt_state), jnp.array(True)))
    (learner, _), table = jax.lax.scan(step, start, indices)
    means = table[:, :-2].mean(axis=0, where=table[:, -2:-1] > 0)
    metrics = dict(zip([*names, "grad_norm"], means, strict=True))
    metrics["skipped_steps"] = table[:, -1].sum().astype(jnp.int32)
    return *optimizer.finish(learner), metrics
