"""One PPO update as a function of arrays alone, in plain JAX or through the kernel."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from purejaxppo.agent.observations import network_inputs
from purejaxppo.agent.policy import Policy
from purejaxppo.backends.adam import AdamState, bias_corrected
from purejaxppo.backends.gpu.plan import HPARAMS, METRICS, Plan
from purejaxppo.backends.xla import XLABackend
from purejaxppo.core.types import Hparams, Params, PyTree
from purejaxppo.util.platforms import shaped_for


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


class Arrays(NamedTuple):
    """What the kernel reads, in its order. The shapes are those of one agent."""

    start: tuple[Array, ...]  # the parameters and Adam's two moments, as vectors
    samples: tuple[Array, ...]  # features, actions, masks, log_probs, advantages, targets, values
    minibatches: Array  # `[steps, size]`
    hparams: Array  # in the order of `HPARAMS`
    schedule: Array  # `[steps, 2]`: Adam's rate and epsilon, for each count of steps taken so far


# It returns the three vectors after the update, and the rows. All have the agents on axis 0.
Launch = Callable[[Plan, Arrays], tuple[Array, ...]]


@dataclass(frozen=True)
class Update:
    plan: Plan
    loss: Callable[..., Any]  # as in `PPOLoss`
    precision: str | None  # JAX's default for products, where the update was traced

    def plain(self, inputs: Inputs) -> Results:
        """Update one agent."""
        params, adam, minibatches, hparams, policy, batch = inputs
        loss = partial(self.loss, policy, hparams)
        with shaped_for("gpu"), jax.default_matmul_precision(self.precision):
            params, adam, (names, rows, taken, skipped) = XLABackend().minibatch_steps(
                loss, params, adam, batch, minibatches, hparams
            )
        columns = [rows[:, names.index(name)] for name in METRICS]
        return Results(params, adam, jnp.stack([*columns, taken, skipped], axis=1))

    def fused(self, launch: Launch, inputs: Inputs) -> Results:
        """Update the agents that are on the first axis of every array."""
        return jax.vmap(_results)(inputs, *launch(self.plan, jax.vmap(kernel_arrays)(inputs)))


def kernel_arrays(inputs: Inputs) -> Arrays:
    params, adam, minibatches, hparams, policy, batch = inputs
    network: Any = policy.network
    fields = zip(
        network.observations.fields, network_inputs(batch.obs, policy.obs_moments), strict=True
    )
    features = jnp.hstack([field.features(x) for field, x in fields if not field.is_mask])
    legal = policy.observations.mask(batch.obs)
    counts = adam.steps + jnp.arange(len(minibatches), dtype=jnp.float32)
    return Arrays(
        start=(ravel_pytree(params)[0], adam.mean, adam.mean_square),
        samples=(
            features.astype(jnp.float32),
            batch.action.astype(jnp.float32 if network.continuous else jnp.int32),
            jnp.zeros(1, jnp.int8) if legal is None else legal.astype(jnp.int8),
            *(x.astype(jnp.float32) for x in (batch.log_prob, batch.advantage)),
            *(x.astype(jnp.float32) for x in (batch.target, batch.value)),
        ),
        minibatches=minibatches.astype(jnp.int32),
        hparams=jnp.array([hparams[name] for name in HPARAMS], jnp.float32),
        schedule=jnp.stack(bias_corrected(hparams["learning_rate"], counts), 1, dtype=jnp.float32),
    )


def _results(inputs: Inputs, params: Array, mean: Array, square: Array, rows: Array) -> Results:
    # The step that passes `target_kl` counts in the metrics, but Adam never sees it.
    stopped = rows[:, METRICS.index("approx_kl")] > inputs.hparams["target_kl"]
    steps = inputs.adam.steps + rows[:, -2].sum(where=~stopped)
    adam = inputs.adam.replace(steps=steps, mean=mean, mean_square=square)
    return Results(ravel_pytree(inputs.params)[1](params), adam, rows)
