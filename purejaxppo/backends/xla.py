"""Gradient steps in plain JAX. This back end takes any loss, and is the reference for the rest."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.agent.networks import Network
from purejaxppo.backends.base import Loss, Optimized, PPOLoss, StepMetrics
from purejaxppo.backends.optimizer import FlatState, Optimizer
from purejaxppo.core.types import Hparams, Params, PyTree
from purejaxppo.util.replicas import mean_across, scan


@dataclass(frozen=True)
class XLABackend:
    optimizer: str | Callable[[Any], Any] = "adam"  # as in `Config`

    def network(self, network: Network) -> Network:
        return network

    def minibatch_steps(
        self,
        loss: Loss,
        params: Params,
        opt_state: PyTree,
        batch: PyTree,
        minibatches: Array | None,
        hparams: Hparams,
        *,
        described_by: PPOLoss | None = None,
        gradient_at: Params | None = None,
    ) -> Optimized:
        """Dropped steps are computed and then discarded, as under `vmap` they would be anyway."""
        optimizer = self._optimizer(params)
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

    def _optimizer(self, params: Params) -> Optimizer:
        return Optimizer(self.optimizer, params)


def _take(batch: PyTree, indices: Array | None) -> PyTree:
    if indices is None:
        return batch
    return jax.tree.map(lambda x: x.at[indices].get(mode="promise_in_bounds"), batch)
