"""All of a PPO update's gradient steps in one foreign call, and Adam alone for other losses."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxppo.agent.distributions import BoxActions
from purejaxppo.agent.observations import network_inputs
from purejaxppo.backends.arrays import (
    METRICS,
    Inputs,
    Results,
    hparams_vector,
    parameter_starts,
    plain_update,
    results_from,
    schedule,
)
from purejaxppo.backends.cpu.library import ADAM, UPDATE, call, on_cpu
from purejaxppo.backends.cpu.network import NetworkInputs
from purejaxppo.core.sgd import B1, B2, AdamStep, Vectors, plain_adam


def fused_update(loss: Callable[..., Any], clip_value: bool, inputs: Inputs) -> Results:
    """Take all of an update's gradient steps in the C++ kernel.

    Args:
        loss: `PPO.loss`, for wherever the kernel can't run, such as in a derivative.
        clip_value: Whether the value loss is clipped.
        inputs: The update's arrays. The policy's network must be a `FusedNetwork`.
    """
    results: Results = on_cpu(partial(_kernel, clip_value), partial(_plain, loss), inputs)
    return results


def _plain(loss: Callable[..., Any], inputs: Inputs) -> Results:
    network: Any = inputs.policy.network
    policy = inputs.policy.replace(network=network.plain)
    return plain_update(loss, inputs._replace(policy=policy))


def _kernel(clip_value: bool, inputs: Inputs) -> Results:
    """Make the foreign call, with the arguments in the order of `on_update` in handlers.cc."""
    params, policy, batch = inputs.params, inputs.policy, inputs.batch
    network: Any = policy.network
    carry = batch.first_carry
    if network.recurrent:  # the kernel's rows are time-major
        batch = jax.tree.map(lambda x: x.swapaxes(0, 1), batch._replace(first_carry=()))
    passes, vector = network.passes(params)
    data = NetworkInputs(network_inputs(batch.obs, policy.obs_moments), carry, batch.ended)
    rows, legal = batch.advantage.size, policy.observations.mask(batch.obs)
    is_box = isinstance(policy.actions, BoxActions)
    parts = () if is_box else getattr(policy.actions, "parts", (policy.actions,))
    per_sample = batch.log_prob, batch.advantage, batch.target, batch.value
    arguments = (
        *passes.arguments(vector, data),
        inputs.adam.mean,
        inputs.adam.mean_square,
        batch.action.reshape(rows, -1).astype(jnp.float32 if is_box else jnp.int32),
        jnp.zeros((rows, 0), bool) if legal is None else legal.reshape(rows, -1),
        *(x.ravel().astype(jnp.float32) for x in per_sample),
        inputs.minibatches.astype(jnp.int32),
        hparams_vector(inputs),
        schedule(inputs),
    )
    results = call(
        UPDATE,
        [vector.shape] * 3 + [(len(inputs.minibatches), len(METRICS) + 2)],
        arguments,
        overwrites=(0, 5, 6),  # the parameters and Adam's two moments
        parts=np.array([part.size for part in parts], np.int64),
        log_std=np.int64(parameter_starts(params).get("actor/log_std", 0)),
        clip_value=clip_value,
        mean_weight=np.float32(1 - B1),
        square_weight=np.float32(1 - B2),
        **passes.settings(),
    )
    return results_from(inputs, *results)


def fused_adam(instruction_set: str, vectors: Vectors, grads: Array, step: AdamStep) -> Vectors:
    """Do `plain_adam` in place, in one pass over the parameters where XLA makes three."""

    def kernel(vectors: Vectors, grads: Array, step: AdamStep) -> tuple[Array, ...]:
        arguments, shapes = (*vectors, grads, jnp.array(step, jnp.float32)), [grads.shape] * 3
        return tuple(call(ADAM, shapes, arguments, (0, 1, 2), instruction_set=instruction_set))

    stepped: Vectors = on_cpu(kernel, plain_adam, vectors, grads, step)
    return stepped
