"""One PPO update as a function of arrays alone, in plain JAX or through the kernel."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from purejaxppo.agent.observations import network_inputs
from purejaxppo.backends.gpu.plan import Plan
from purejaxppo.backends.update import (
    Inputs,
    Results,
    hparams_vector,
    plain_update,
    results_from,
    schedule,
)
from purejaxppo.util.platforms import shaped_for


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
        with shaped_for("gpu"), jax.default_matmul_precision(self.precision):
            return plain_update(self.loss, inputs)

    def fused(self, launch: Launch, inputs: Inputs) -> Results:
        """Update the agents that are on the first axis of every array."""
        return jax.vmap(results_from)(inputs, *launch(self.plan, jax.vmap(kernel_arrays)(inputs)))


def kernel_arrays(inputs: Inputs) -> Arrays:
    params, adam, minibatches, _, policy, batch = inputs
    network: Any = policy.network
    fields = zip(
        network.observations.fields, network_inputs(batch.obs, policy.obs_moments), strict=True
    )
    features = jnp.hstack([field.features(x) for field, x in fields if not field.is_mask])
    legal = policy.observations.mask(batch.obs)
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
        hparams=hparams_vector(inputs),
        schedule=schedule(inputs),
    )
