"""Gradient steps in plain JAX, on any loss, and the arrays in which a kernel takes PPO's."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from purejaxppo.agent.policy import Policy
from purejaxppo.backends.optimizer import (
    AdamPass,
    AdamState,
    FlatState,
    Optimizer,
    bias_corrected,
    plain_adam,
)
from purejaxppo.core.types import Hparams, Metrics, Params, PyTree
from purejaxppo.util.replicas import mean_across, scan

# From parameters and a minibatch to the loss and the metrics of each sample.
Loss = Callable[[Params, PyTree], tuple[Array, Metrics]]
# The kernels read and write these in this order.
HPARAMS = ("clip_eps", "vf_coef", "ent_coef", "max_grad_norm", "target_kl")
METRICS = ("policy_loss", "value_loss", "entropy", "approx_kl", "clip_fraction", "grad_norm")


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


class PPOLoss(NamedTuple):
    """A record that a loss is `PPO.loss`, and that its batch is a `Batch`.

    A kernel can't call a Python function, but with this record and `hparams` it needn't.
    """

    policy: Policy  # for its network, action distribution, masks and observation moments
    clip_value: bool
    function: Callable[..., tuple[Array, Metrics]]  # `PPO.loss`, to check a kernel against


class Inputs(NamedTuple):
    params: Params
    adam: AdamState
    minibatches: Array
    hparams: Hparams
    policy: Policy  # with no parameters of its own
    batch: PyTree


class Results(NamedTuple):
    params: Params
    adam: AdamState
    rows: Array  # for each step: `METRICS`, whether it was taken, and whether it was skipped

    def optimized(self) -> Optimized:
        metrics = StepMetrics(METRICS, self.rows[:, :-2], self.rows[:, -2], self.rows[:, -1])
        return Optimized(self.params, self.adam, metrics)


def plain_update(loss: Callable[..., Any], inputs: Inputs) -> Results:
    """Compute in plain JAX what a kernel does. `loss` is as in `PPOLoss`."""
    params, adam, minibatches, hparams, policy, batch = inputs
    params, adam, (names, rows, taken, skipped) = XLABackend().minibatch_steps(
        partial(loss, policy, hparams), params, adam, batch, minibatches, hparams
    )
    if set(names) != set(METRICS):
        raise ValueError(f"The loss has the metrics {names}, and the kernels have {METRICS}.")
    columns = [rows[:, names.index(name)] for name in METRICS]
    return Results(params, adam, jnp.stack([*columns, taken, skipped], axis=1))


def parameter_starts(params: Params) -> dict[str, int]:
    """Say where each array starts in `ravel_pytree`'s vector, whose order Adam's moments have."""
    starts, size = {}, 0
    for path, array in jax.tree.leaves_with_path(params):
        starts[jax.tree_util.keystr(path, simple=True, separator="/")] = size
        size += array.size
    return starts


def hparams_vector(inputs: Inputs) -> Array:
    return jnp.array([inputs.hparams[name] for name in HPARAMS], jnp.float32)


def schedule(inputs: Inputs) -> Array:
    """Return `[steps, 2]`: Adam's rate and epsilon, for each count of steps taken so far."""
    counts = inputs.adam.steps + jnp.arange(len(inputs.minibatches), dtype=jnp.float32)
    return jnp.stack(bias_corrected(inputs.hparams["learning_rate"], counts), 1, dtype=jnp.float32)


def results_from(inputs: Inputs, params: Array, mean: Array, square: Array, rows: Array) -> Results:
    # The step that passes `target_kl` counts in the metrics, but Adam never sees it.
    stopped = rows[:, METRICS.index("approx_kl")] > inputs.hparams["target_kl"]
    steps = inputs.adam.steps + rows[:, -2].sum(where=~stopped)
    adam = inputs.adam.replace(steps=steps, mean=mean, mean_square=square)
    return Results(ravel_pytree(inputs.params)[1](params), adam, rows)
