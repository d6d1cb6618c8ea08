"""Advantages in a game of hidden information, such as poker.

Minus the opponent's value is not a player's value there: the opponent can't see the player's cards.
So a player's return is only ever estimated from that player's own later turns.
"""

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.agent.policy import Policy, frozen_forward
from purejaxppo.core.types import EnvBatch, PyTree, Rollout, TrainState
from purejaxppo.envs import EnvSpec
from purejaxppo.loop.acting import act_and_step, act_with
from purejaxppo.util.loops import short_scan
from purejaxppo.util.replicas import while_loop


def until_the_turn_passes(
    env: EnvSpec, state: TrainState, policy: Policy, envs: EnvBatch, key: Array
) -> tuple[Array, Array]:
    """Play on in a copy of each game, to see what awaits the player who is not to move.

    Returns:
        That player's discounted rewards up to its next turn, and the discounted value there.
    """
    policy, gamma, params = jax.lax.stop_gradient(
        (policy, state.hparams["gamma"], state.env_params)
    )
    act, forward, count = act_with(policy), frozen_forward(policy), len(envs.obs[0])

    def move(progress: PyTree) -> PyTree:
        waiting, envs, key, discount, reward, value = progress
        key, noise_key, env_key = jax.random.split(key, 3)
        noise, keys = policy.actions.noise(noise_key, (count,)), jax.random.split(env_key, count)
        envs, _, outcome = act_and_step(act, env, params, envs, (), noise, keys)
        reward -= jnp.where(waiting, discount * outcome.reward, 0)
        has_turn = waiting & ~outcome.ended & (outcome.next_side != outcome.side)
        value = jnp.where(has_turn, discount * gamma * forward(envs.obs, ()).value, value)
        return waiting & ~outcome.ended & ~has_turn, envs, key, discount * gamma, reward, value

    zeros = jnp.zeros(count, jnp.float32)
    start = jnp.ones(count, bool), jax.lax.stop_gradient(envs), key, jnp.float32(1), zeros, zeros
    *_, reward, value = while_loop(lambda x: x[0].any(), move, start, (policy, gamma, params))
    return reward[None], value[None]


def own_turn_gae(
    rollout: Rollout,
    values: Array,
    next_values: Array,
    reward_scale: Array | float,
    gamma: Array,
    gae_lambda: Array | float,
) -> Array:
    """Compute GAE along each player's own turns. The opponent's rewards between count as losses."""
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
