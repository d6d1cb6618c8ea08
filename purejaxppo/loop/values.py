"""Running the critic on a rollout, with no more passes than are needed."""

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.agent.policy import Policy, frozen_forward
from purejaxppo.core.carries import reset_where
from purejaxppo.core.types import Flat, PyTree, Rollout
from purejaxppo.util.platforms import on_accelerator
from purejaxppo.util.replicas import while_loop


def rollout_values(policy: Policy, rollout: Rollout) -> tuple[Array, Array]:
    """Return the values of each step's observation and of the one that it led to, before any reset.

    The second is meaningless where the episode terminated.
    """
    # Most steps lead to the next step's observation, whose value is needed in any case.
    unknown = rollout.truncated.at[-1].set(True) & ~rollout.terminated
    if policy.network.recurrent:
        values, found = _recurrent_values(policy, rollout, unknown)
    else:
        values = _values(policy, rollout.obs)
        find = _values_at_once if on_accelerator() else _values_where
        found = find(policy, rollout.next_obs, unknown)
    return values, jnp.where(unknown, found, jnp.roll(values, -1, axis=0))


def _values(policy: Policy, obs: Flat) -> Array:
    forward = frozen_forward(policy)
    if policy.observations.has_pixels:  # a step at a time, so that the rest stay bytes
        return jnp.asarray(jax.lax.map(lambda step: forward(step, ()).value, obs))
    return forward(obs, ()).value


def _recurrent_values(policy: Policy, rollout: Rollout, wanted: Array) -> tuple[Array, Array]:
    """Replay the rollout. A `wanted` next observation is valued before the carry is reset."""
    forward, initial_carry = frozen_forward(policy), policy.network.initial_carry()

    def step(carry: PyTree, transition: PyTree) -> tuple[PyTree, tuple[Array, Array]]:
        obs, next_obs, ended, wanted = transition
        outputs = forward(obs, carry)
        value, carry = outputs.value, outputs.carry
        # What is not wanted may be NaN, which would reach a meta-gradient.
        next_obs = tuple(
            jnp.where(wanted[:, None], *pair) for pair in zip(next_obs, obs, strict=True)
        )
        if on_accelerator():
            next_value = forward(next_obs, carry).value
        else:
            next_value = jax.lax.cond(
                wanted.any(), lambda: forward(next_obs, carry).value, lambda: value
            )
        return reset_where(ended, carry, initial_carry), (value, next_value)

    transitions = (rollout.obs, rollout.next_obs, rollout.ended, wanted)
    return jax.lax.scan(step, rollout.first_carry, transitions)[1]


def _values_at_once(policy: Policy, obs: Flat, wanted: Array) -> Array:
    return jnp.where(wanted, _values(policy, obs), 0)


@jax.custom_jvp
def _values_where(policy: Policy, obs: Flat, wanted: Array) -> Array:
    """Value the few `wanted` observations, one from each environment at a time."""
    steps, envs = jnp.indices(wanted.shape, sparse=True)
    forward = frozen_forward(policy)

    def fill_earliest(progress: tuple[Array, Array]) -> tuple[Array, Array]:
        values, wanted = progress
        earliest = jnp.argmax(wanted, axis=0)
        found = forward(tuple(rows[earliest, envs[0]] for rows in obs), ()).value
        filled = wanted & (steps == earliest)
        return jnp.where(filled, found, values), wanted & ~filled

    start = jnp.zeros(wanted.shape, jnp.float32), wanted
    return while_loop(lambda progress: progress[1].any(), fill_earliest, start, (policy, obs))[0]


@_values_where.defjvp
def _values_where_jvp(primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
    """A while loop has no reverse derivative, so meta-gradients evaluate every observation."""
    return jax.jvp(_values_at_once, primals, tangents)
