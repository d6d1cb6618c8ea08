"""A PPO update as a function of arrays alone, which is how both kernels take it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from purejaxppo.agent.policy import Policy
from purejaxppo.backends.optimizer import AdamState, bias_corrected
from purejaxppo.backends.xla import Optimized, StepMetrics, XLABackend
from purejaxppo.core.types import Hparams, Metrics, Params, PyTree

# The kernels read and write these in this order.
HPARAMS = ("clip_eps", "vf_coef", "ent_coef", "max_grad_norm", "target_kl")
METRICS = ("policy_loss", "value_loss", "entropy", "approx_kl", "clip_fraction", "grad_norm")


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
