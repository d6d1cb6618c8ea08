"""All of a PPO update's gradient steps in one foreign call, and Adam alone for other losses."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxppo.agent.distributions import BoxActions
from purejaxppo.agent.families import AnyActions, BetaActions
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
from purejaxppo.backends.moments import flat_moments, optimizer_of
from purejaxppo.core.sgd import B1, B2, AdamStep, Vectors, plain_adam
from purejaxppo.core.types import Params

# In the order of `Family` in arithmetic.h.
_FAMILIES = ("categorical", "gaussian", "beta", "gaussian by state")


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
    actions = _describe(policy.actions, batch.action, network.state_dependent_std)
    log_prob = batch.log_prob + actions.log_jacobian
    moments = flat_moments(inputs.opt_state, params)
    arguments = (
        *passes.arguments(vector, data),
        moments.mean,
        moments.mean_square,
        batch.action.reshape(rows, -1).astype(jnp.int32 if actions.parts else jnp.float32),
        jnp.zeros((rows, 0), bool) if legal is None else legal.reshape(rows, -1),
        actions.squashed,
        *(
            x.ravel().astype(jnp.float32)
            for x in (log_prob, batch.advantage, batch.target, batch.value)
        ),
        inputs.minibatches.astype(jnp.int32),
        hparams_vector(inputs),
        schedule(inputs),
    )
    results = call(
        UPDATE,
        [vector.shape] * 3 + [(len(inputs.minibatches), len(METRICS) + 2)],
        arguments,
        overwrites=(0, 5, 6),  # the parameters and the two moments
        family=np.int64(_FAMILIES.index(actions.family)),
        parts=np.array(actions.parts, np.int64),
        arrays=_array_specs(params if optimizer_of(inputs.opt_state) == "muon" else {}),
        log_std=np.int64(parameter_starts(params).get("actor/log_std", 0)),
        clip_value=clip_value,
        mean_weight=np.float32(1 - B1),
        square_weight=np.float32(1 - B2),
        **passes.settings(),
    )
    return results_from(inputs, *results)


class _Distribution(NamedTuple):
    """An action distribution, as the kernel's loss takes it."""

    family: str
    parts: tuple[int, ...] = ()  # the size of each categorical distribution
    squashed: Any = np.zeros(0, bool)  # whether each dimension of a Gaussian goes through tanh
    log_jacobian: Any = 0  # of tanh at each action, which the kernel's log-probability leaves out


def _describe(actions: AnyActions, taken: Array, state_dependent_std: bool) -> _Distribution:
    if isinstance(actions, BetaActions):
        return _Distribution("beta")
    if not isinstance(actions, BoxActions):
        parts = getattr(actions, "parts", (actions,))
        return _Distribution("categorical", tuple(part.size for part in parts))
    family = "gaussian by state" if state_dependent_std else "gaussian"
    if not actions.squashed:
        return _Distribution(family)
    return _Distribution(family, (), actions.bounded.ravel(), actions.log_jacobian(taken).sum(-1))


def _array_specs(params: Params) -> np.ndarray:
    """Return each array's `ArraySpec`, end to end."""
    shapes = [x.shape if x.ndim == 2 else (0, x.size) for x in jax.tree.leaves(params)]
    starts = parameter_starts(params).values()
    return np.array([(x, *y) for x, y in zip(starts, shapes, strict=True)], np.int64).ravel()


def fused_adam(instruction_set: str, vectors: Vectors, grads: Array, step: AdamStep) -> Vectors:
    """Do `plain_adam` in place, in one pass over the parameters where XLA makes three."""

    def kernel(vectors: Vectors, grads: Array, step: AdamStep) -> tuple[Array, ...]:
        arguments, shapes = (*vectors, grads, jnp.array(step, jnp.float32)), [grads.shape] * 3
        return tuple(call(ADAM, shapes, arguments, (0, 1, 2), instruction_set=instruction_set))

    stepped: Vectors = on_cpu(kernel, plain_adam, vectors, grads, step)
    return stepped
