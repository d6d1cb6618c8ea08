"""Gradient steps on any loss."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.algorithms.optimizer import Learner, Optimizer
from purejaxppo.algorithms.samples import Samples
from purejaxppo.config import Config
from purejaxppo.core.shuffle import minibatch_indices
from purejaxppo.core.types import Hparams, Metrics, Params, PyTree
from purejaxppo.util.replicas import Axes, mean_across
from purejaxppo.util.varying import vary_alike

# From parameters and a minibatch to the loss and the metrics of each sample.
Loss = Callable[[Params, PyTree], tuple[Array, Metrics]]
Improved = tuple[Params, PyTree, Metrics]  # with the state of whatever improved them


@dataclass(frozen=True)
class Descent:
    config: Config
    instruction_set: str | None = None  # the fused kernel's, if it is in use
    axes: Axes = ()

    def init(self, params: Params, hparams: Hparams) -> PyTree:
        return Optimizer(self.config.optimizer, params).init(hparams["learning_rate"])

    def minibatches(self, samples: Samples, key: Array, count: int | None = None) -> Array:
        """The rows of `count` minibatches, or of the config's whole epochs."""
        each_epoch = self.config.num_minibatches
        epochs = self.config.update_epochs if count is None else math.ceil(count / each_epoch)
        return minibatch_indices(key, epochs, each_epoch, samples.total // each_epoch)[:count]

    def steps(
        self,
        loss: Loss,
        params: Params,
        opt_state: PyTree,
        batch: PyTree,
        hparams: Hparams,
        indices: Array | None = None,
        stale: Params | None = None,
    ) -> Improved:
        """Take a step on the samples of `batch` in each row of `indices`, or one on all of them.

        Gradients are taken at `stale`, if that is given. A step that is not finite is dropped and
        counted. Once a loss's `approx_kl` passes `target_kl`, its step and all later ones are
        dropped. Dropped steps are computed and then discarded, as they would be under `vmap` in
        any case. Replicas average first, so they all decide alike.
        """
        optimizer = Optimizer(self.config.optimizer, params, self.instruction_set)
        names: list[str] = []

        def mean_loss(flat_params: Array, minibatch: PyTree) -> tuple[Array, Array]:
            losses, metrics = loss(optimizer.unflatten(flat_params), minibatch)
            names[:] = metrics
            return losses.mean(), jnp.stack([x.ravel() for x in metrics.values()], dtype="float32")

        def step(carry: tuple[Learner, Array], rows: Array | None) -> PyTree:
            learner, going = carry
            at = learner.flat_params if stale is None else optimizer.flatten(stale)
            grads, metrics = jax.grad(mean_loss, has_aux=True)(at, _take(batch, rows))
            grads, means = mean_across((grads, metrics.mean(axis=1)), self.axes)
            measured, past_target = jnp.isfinite(means.sum()), jnp.array(False)
            if "approx_kl" in names:
                past_target = means[names.index("approx_kl")] > hparams["target_kl"]
            wanted = going & measured & ~past_target
            learner, grad_norm, finite = optimizer.step(learner, grads, hparams, wanted)
            finite &= measured
            # One row, because each array that a scan collects costs a kernel in every step.
            row = jnp.hstack([means, grad_norm, going & finite, going & ~finite])
            return (learner, going & ~(finite & past_target)), row

        start = vary_alike((optimizer.start(opt_state), jnp.array(True)))
        (learner, _), table = jax.lax.scan(step, start, indices, 1 if indices is None else None)
        means = table[:, :-2].mean(axis=0, where=table[:, -2:-1] > 0)
        metrics = dict(zip([*names, "grad_norm"], means, strict=True))
        metrics["skipped_steps"] = table[:, -1].sum().astype(jnp.int32)
        return *optimizer.finish(learner), metrics


def _take(batch: PyTree, rows: Array | None) -> PyTree:
    if rows is None:
        return batch
    return jax.tree.map(lambda x: x.at[rows].get(mode="promise_in_bounds"), batch)
