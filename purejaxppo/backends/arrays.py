"""The arrays that both kernels take and return, and their update in plain JAX."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from purejaxppo.agent.policy import Policy
from purejaxppo.core import sgd
from purejaxppo.core.types import AdamState, Hparams, Metrics, Params, PyTree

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
    adam: AdamState
    minibatches: Array  # `[steps, size]` indices into the batch
    hparams: Hparams
    policy: Policy  # for the network, distribution and moments; its `params` are empty
    batch: PyTree


class Results(NamedTuple):
    """The parameters and Adam's state after the gradient steps, and each step's metrics."""

    params: Params
    adam: AdamState
    rows: Array  # for each step: `METRICS`, whether it was taken, and whether it was skipped


def plain_update(loss: Callable[..., Any], inputs: Inputs) -> Results:
    """Compute in plain JAX what a kernel does. `loss` is as in `PPOLoss`."""
    result = sgd.descend(
        partial(loss, inputs.policy, inputs.hparams),
        sgd.Optimizer("adam", inputs.params),
        inputs.adam,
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
    """Return `[steps, 2]`: Adam's learning rate and epsilon, after each count of steps."""
    counts = inputs.adam.steps + jnp.arange(len(inputs.minibatches), dtype=jnp.float32)
    corrected = sgd.bias_corrected(inputs.hparams["learning_rate"], counts)
    return jnp.stack(corrected, 1, dtype=jnp.float32)


def results_from(inputs: Inputs, params: Array, mean: Array, square: Array, rows: Array) -> Results:
    """Rebuild the pytrees from a kernel's flat vectors, and count the steps that Adam took."""
    # The step that passes `target_kl` counts in the metrics, but Adam never sees it.
    stopped = rows[:, METRICS.index("approx_kl")] > inputs.hparams["target_kl"]
    steps = inputs.adam.steps + rows[:, -2].sum(where=~stopped)
    adam = inputs.adam.replace(steps=steps, mean=mean, mean_square=square)
    return Results(ravel_pytree(inputs.params)[1](params), adam, rows)
