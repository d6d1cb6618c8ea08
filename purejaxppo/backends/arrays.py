"""The arrays that both kernels take and return, and their update in plain JAX."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from purejaxppo.agent.policy import Policy
from purejaxppo.backends.moments import flat_moments, optimizer_of, step_numbers, with_moments
from purejaxppo.core import sgd
from purejaxppo.core.types import Hparams, Metrics, Params, PyTree

# The kernels read and write these in this order.
HPARAMS = ("clip_eps", "vf_coef", "ent_coef", "max_grad_norm", "target_kl")
METRICS = ("policy_loss", "value_loss", "entropy", "approx_kl", "clip_fraction", "grad_norm")


class PPOLoss(NamedTuple):
    """The loss that a kernel is asked for. A kernel can't call Python, so it has its own copy."""

    function: Callable[..., tuple[Array, Metrics]]  # `PPO.loss`, to check that copy against
    clip_value: bool


class Inputs(NamedTuple):
    """All that one agent's gradient steps read."""

    params: Params
    opt_state: PyTree  # Adam's or Muon's
    minibatches: Array  # `[steps, size]` indices into the batch
    hparams: Hparams
    policy: Policy  # for the network, distribution and moments; its `params` are empty
    batch: PyTree


class Results(NamedTuple):
    """The parameters and the optimiser's state after the steps, and each step's metrics."""

    params: Params
    opt_state: PyTree
    rows: Array  # for each step: `METRICS`, whether it was taken, and whether it was skipped


def plain_update(loss: Callable[..., Any], inputs: Inputs) -> Results:
    """Compute in plain JAX what a kernel does. `loss` is as in `PPOLoss`."""
    result = sgd.descend(
        partial(loss, inputs.policy, inputs.hparams),
        sgd.Optimizer(optimizer_of(inputs.opt_state), inputs.params),
        inputs.opt_state,
        inputs.batch,
        inputs.minibatches,
        inputs.hparams,
    )
    names, rows = result.metrics.names, result.metrics.rows
    if set(names) != set(METRICS):
        raise ValueError(f"The loss has the metrics {names}, and the kernels have {METRICS}.")
    columns = [rows[:, index] for index in (*map(names.index, METRICS), -2, -1)]
    return Results(result.params, result.opt_state, jnp.stack(columns, axis=1))


def parameter_starts(params: Params) -> dict[str, int]:
    """Map each array's path, such as `actor/output/bias`, to its offset in the flat parameters."""
    starts, size = {}, 0
    for path, array in jax.tree.leaves_with_path(params):
        starts[jax.tree_util.keystr(path, simple=True, separator="/")] = size
        size += array.size
    return starts


def hparams_vector(inputs: Inputs) -> Array:
    return jnp.array([inputs.hparams[name] for name in HPARAMS], jnp.float32)


def schedule(inputs: Inputs) -> Array:
    """Return the optimiser's numbers for each step that it may take."""
    return step_numbers(inputs.opt_state, inputs.hparams["learning_rate"], len(inputs.minibatches))


def results_from(inputs: Inputs, params: Array, mean: Array, square: Array, rows: Array) -> Results:
    """Rebuild the pytrees from a kernel's flat vectors, and count the optimiser's steps."""
    # The step that passes `target_kl` counts in the metrics, but the optimiser never sees it.
    stopped = rows[:, METRICS.index("approx_kl")] > inputs.hparams["target_kl"]
    moments = flat_moments(inputs.opt_state, inputs.params)
    steps = moments.steps + rows[:, -2].sum(where=~stopped).astype(moments.steps.dtype)
    moments = moments.replace(steps=steps, mean=mean, mean_square=square)
    opt_state = with_moments(inputs.opt_state, inputs.params, moments)
    return Results(ravel_pytree(inputs.params)[1](params), opt_state, rows)
