"""Gradient steps in plain JAX. This back end takes any loss, and is the reference for the rest."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.backends.optimizer import AdamPass, FlatState, Optimizer, plain_adam
from purejaxppo.core.types import Hparams, Metrics, Params, PyTree
from purejaxppo.util.replicas import mean_across, scan

# From parameters and a minibatch to the loss and the metrics of each sample.
Loss = Callable[[Params, PyTree], tuple[Array, Metrics]]


class StepMetrics(NamedTuple):
    """What each gradient step measured, before it was taken."""

    names: tuple[str, ...]  # those of the loss, and "grad_norm"
    rows: Array  # `[steps, names]`, of means over each minibatch
    taken: Array  # `[steps]`
    skipped: Array  # `[steps]`, of those that were dropped because they were not finite

    def summary(self) -> Metrics:
        """Average each metric over the steps that were taken, and count those that were skipped."""
        means = self.rows.mean(axis=0, where=self.taken[:, None] > 0)
        skipped = self.skipped.sum().astype(jnp.int32)
        return dict(zip(self.names, means, strict=True)) | {"skipped_steps": skipped}


class Optimized(NamedTuple):
    params: Params
    opt_state: PyTree
    metrics: StepMetrics


@dataclass(frozen=True)
class XLABackend:
    optimizer: str | Callable[[Any], Any] = "adam"  # as in `Config`
    adam_pass: AdamPass = plain_adam

    def minibatch_steps(
        self,
        loss: Loss,
        params: Params,
        opt_state: PyTree,
        batch: PyTree,
        minibatches: Array | None,
        hparams: Hparams,
        *,
        gradient_at: Params | None = None,
    ) -> Optimized:
        """Take all of an update's gradient steps on the mean of `loss`.

        Each step clips the gradient to `max_grad_norm`, and applies the optimiser. A step that is
        not finite is dropped. Once a loss's `approx_kl` passes `target_kl`, so are its step and
        all later ones. Replicas average their gradients and metrics first, so they decide alike.

        Args:
            loss: What to minimise.
            params: Where to start.
            opt_state: From `init_optimizer`, or from the last call.
            batch: Arrays with the samples on their first axis.
            minibatches: `[steps, size]` indices of samples, or None for one step on all of them.
            hparams: The update's numbers, with `learning_rate` already annealed.
            gradient_at: Stale parameters to differentiate at, in place of the current ones.
        """
        optimizer = Optimizer(self.optimizer, params, self.adam_pass)
        names: list[str] = []

        def mean_loss(flat_params: Array, minibatch: PyTree) -> tuple[Array, Array]:
            losses, metrics = loss(optimizer.unflatten(flat_params), minibatch)
            names[:] = metrics
            return losses.mean(), jnp.stack([x.ravel() for x in metrics.values()], dtype="float32")

        def step(carry: tuple[FlatState, Array], indices: Array | None) -> PyTree:
            state, going = carry
            at = state.flat_params if gradient_at is None else optimizer.flatten(gradient_at)
            grads, metrics = jax.grad(mean_loss, has_aux=True)(at, _take(batch, indices))
            grads, means = mean_across((grads, metrics.mean(axis=1)))
            measured, past_target = jnp.isfinite(means.sum()), jnp.array(False)
            if "approx_kl" in names:
                past_target = means[names.index("approx_kl")] > hparams["target_kl"]
            wanted = going & measured & ~past_target
            state, grad_norm, finite = optimizer.step(state, grads, hparams, wanted)
            finite &= measured
            # It is one row, because each array that a scan collects costs a kernel in every step.
            row = jnp.hstack([means, grad_norm, going & finite, going & ~finite])
            return (state, going & ~(finite & past_target)), row

        start = optimizer.start(opt_state), jnp.array(True)
        (state, _), rows = scan(step, start, minibatches, 1 if minibatches is None else None)
        metrics = StepMetrics((*names, "grad_norm"), rows[:, :-2], rows[:, -2], rows[:, -1])
        return Optimized(*optimizer.finish(state), metrics)


def _take(batch: PyTree, indices: Array | None) -> PyTree:
    if indices is None:
        return batch
    return jax.tree.map(lambda x: x.at[indices].get(mode="promise_in_bounds"), batch)
