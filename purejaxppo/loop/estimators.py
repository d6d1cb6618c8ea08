"""Advantage estimators other than plain GAE: n-step, TD, Monte Carlo, and those for games."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.agent.policy import Policy, frozen_forward
from purejaxppo.config import Config, NStep, part_settings
from purejaxppo.core.advantages import gae, td_residuals
from purejaxppo.core.normalize import reward_scale
from purejaxppo.core.types import PyTree, Rollout, TrainState
from purejaxppo.envs import EnvSpec
from purejaxppo.loop.rollout import Collected, act_with
from purejaxppo.util.loops import short_scan
from purejaxppo.util.replicas import while_loop

_FIXED_LAMBDAS = {"td": 0, "monte_carlo": 1}


def other_advantages(
    config: Config, state: TrainState, rollout: Rollout, values: Array, next_values: Array
) -> Array:
    """Estimate the advantages as `Config.advantage` says, for one player or for two."""
    gamma, terminated = state.hparams["gamma"], rollout.final(config.bootstrap_truncation)
    steps = rollout.reward, values, next_values, terminated, rollout.truncated
    if isinstance(settings := part_settings("advantage", config.advantage), NStep):
        return n_step(*steps, rollout.discount(gamma), settings.steps)
    gae_lambda = _FIXED_LAMBDAS.get(config.advantage, state.hparams["gae_lambda"])
    if rollout.waiting_player is None:
        return gae(*steps, rollout.discount(gamma), gae_lambda)
    scale = reward_scale(state.return_moments)
    return own_turn_gae(rollout, values, next_values, scale, gamma, gae_lambda)


def n_step(
    rewards: Any,
    values: Any,
    next_values: Any,
    terminated: Any,
    truncated: Any,
    gamma: Any,
    steps: int,
) -> Array:
    """Compute `A[t] = delta[t] + gamma * delta[t + 1] + ...`, with arguments as for `gae`.

    There are `steps` terms, or fewer where the episode or the arrays end.
    """
    deltas, ended = td_residuals(rewards, values, next_values, terminated, truncated, gamma)

    def add_a_term(_: int, advantages: Array) -> Array:
        later = jnp.roll(advantages, -1, axis=0).at[-1].set(0)
        return deltas + jnp.where(ended, 0.0, later * gamma)

    advantages: Array = jax.lax.fori_loop(1, min(steps, len(deltas)), add_a_term, deltas)
    return advantages


def own_turn_gae(
    rollout: Rollout,
    values: Array,
    next_values: Array,
    reward_scale: Array | float,
    gamma: Array,
    gae_lambda: Array | float,
) -> Array:
    """Compute GAE along each player's own turns. The opponent's rewards between count as losses.

    A game of hidden information, such as poker, needs this. There a player's value is not minus the
    opponent's value, because the opponent can't see the player's cards.
    """
    assert rollout.waiting_player is not None

    def step_back(later: tuple[Array, Array], step: PyTree) -> tuple[PyTree, Array]:
        (next_mover, next_waiter), (reward, value, moves_again, ended) = later, step
        mine = jnp.where(ended, 0, jnp.where(moves_again, next_mover, next_waiter))
        theirs = jnp.where(ended, 0, jnp.where(moves_again, next_waiter, next_mover))
        advantage = reward + gamma * mine - value
        return (value + gae_lambda * advantage, gamma * theirs - reward), advantage

    reward, value = rollout.waiting_player
    last = next_values[-1], reward[0] / reward_scale + value[0]
    steps = rollout.reward, values, rollout.side == rollout.next_side, rollout.ended
    advantages: Array = short_scan(step_back, last, steps, reverse=True)[1]
    return advantages


def with_waiting_player(
    env: EnvSpec, state: TrainState, policy: Policy, collected: Collected, key: Array
) -> Collected:
    """Fill in `Rollout.waiting_player`, which `own_turn_gae` bootstraps the waiting player from.

    It plays on in a copy of each game until the player who is not to move gets a turn. That gives
    the player's discounted rewards until then, and its discounted value there.
    """
    policy, gamma, params = jax.lax.stop_gradient(
        (policy, state.hparams["gamma"], state.env_params)
    )
    act, forward, count = act_with(policy), frozen_forward(policy), len(collected.envs.obs[0])

    def move(progress: PyTree) -> PyTree:
        waiting, envs, key, discount, reward, value = progress
        key, noise_key, env_key = jax.random.split(key, 3)
        noise, keys = policy.actions.noise(noise_key, (count,)), jax.random.split(env_key, count)
        action = act(envs.obs, (), noise).env_action
        envs, outcome = env.step(keys, envs, action, params, restart=False)
        reward -= jnp.where(waiting, discount * outcome.reward, 0)
        has_turn = waiting & ~outcome.ended & (outcome.next_side != outcome.side)
        value = jnp.where(has_turn, discount * gamma * forward(envs.obs, ()).value, value)
        return waiting & ~outcome.ended & ~has_turn, envs, key, discount * gamma, reward, value

    zeros, envs = jnp.zeros(count, jnp.float32), jax.lax.stop_gradient(collected.envs)
    start = jnp.ones(count, bool), envs, jax.random.fold_in(key, 3), jnp.float32(1), zeros, zeros
    *_, reward, value = while_loop(lambda x: x[0].any(), move, start, (policy, gamma, params))
    return collected._replace(
        rollout=collected.rollout._replace(waiting_player=(reward[None], value[None]))
    )
