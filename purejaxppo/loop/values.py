"""The critic's view of a rollout, and the advantage estimators other than plain GAE."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.agent.policy import Policy, frozen_forward
from purejaxppo.config import NStep, part_settings
from purejaxppo.core.advantages import gae, n_step
from purejaxppo.core.carries import reset_where
from purejaxppo.core.normalize import reward_scale
from purejaxppo.core.types import Flat, Hparams, PyTree, Rollout, TrainState
from purejaxppo.util.loops import short_scan
from purejaxppo.util.platforms import on_accelerator
from purejaxppo.util.replicas import while_loop


def rollout_values(policy: Policy, rollout: Rollout) -> tuple[Array, Array]:
    """Value each step's observation, and the one that it led to unless it terminated."""
    # Most steps lead to the next step's observation, whose value is needed in any case.
    unknown = rollout.truncated.at[-1].set(True) & ~rollout.terminated
    if policy.network.recurrent:
        values, found = _remembered_values(policy, rollout, unknown)
    else:
        values = frozen_forward(policy)(rollout.obs, ()).value
        find = _values_at_once if on_accelerator() else _values_where
        found = find(policy, rollout.next_obs, unknown)
    return values, jnp.where(unknown, found, jnp.roll(values, -1, axis=0))


def _remembered_values(policy: Policy, rollout: Rollout, wanted: Array) -> tuple[Array, Array]:
    """Replay the rollout. A `wanted` next observation is valued before the carry is reset."""
    forward, initial_carry = frozen_forward(policy), policy.initial_carry()

    def step(carry: PyTree, transition: PyTree) -> tuple[PyTree, tuple[Array, Array]]:
        obs, next_obs, ended, wanted = transition
        _, value, carry, _ = forward(obs, carry)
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
    return jnp.where(wanted, frozen_forward(policy)(obs, ()).value, 0)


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


def other_advantages(
    choice: Any,
    state: TrainState,
    rollout: Rollout,
    steps: tuple[Array, Array, Array, Array, Array],
    hparams: Hparams,
) -> Array:
    """Estimate as `Config.advantage` says. `steps` holds the first five arguments of `gae`."""
    gamma = hparams["gamma"]
    if isinstance(settings := part_settings("advantage", choice), NStep):
        return n_step(*steps, rollout.discount(gamma), settings.steps)
    gae_lambda = hparams["gae_lambda"] if choice == "gae" else {"td": 0, "monte_carlo": 1}[choice]
    if rollout.waiter is None:
        return gae(*steps, rollout.discount(gamma), gae_lambda)
    _, values, next_values, _, _ = steps
    scale = reward_scale(state.return_moments)
    return own_turn_gae(rollout, values, next_values, scale, gamma, gae_lambda)


def own_turn_gae(
    rollout: Rollout,
    values: Array,
    next_values: Array,
    reward_scale: Array | float,
    gamma: Array,
    gae_lambda: Array | float,
) -> Array:
    """Compute GAE along each player's own turns. The opponent's rewards between count as losses.

    This is for a game of hidden information, such as poker. Minus the opponent's value is not a
    player's value there, as the opponent can't see the player's cards.
    """
    assert rollout.waiter is not None

    def step_back(later: tuple[Array, Array], step: PyTree) -> tuple[PyTree, Array]:
        """`later` holds the returns of whoever moves next, and of whoever then waits."""
        reward, value, moves_again, ended = step
        mine = jnp.where(ended, 0, jnp.where(moves_again, later[0], later[1]))
        theirs = jnp.where(ended, 0, jnp.where(moves_again, later[1], later[0]))
        advantage = reward + gamma * mine - value
        return (value + gae_lambda * advantage, gamma * theirs - reward), advantage

    reward, value = rollout.waiter
    last = next_values[-1], reward[0] / reward_scale + value[0]
    steps = rollout.reward, values, rollout.side == rollout.next_side, rollout.ended
    advantages: Array = short_scan(step_back, last, steps, reverse=True)[1]
    return advantages
