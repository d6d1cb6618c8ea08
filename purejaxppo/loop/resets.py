"""Other ways to start an episode: from a pool, by cutting the last one short, or after a resume."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from purejaxppo.agent.policy import Policy
from purejaxppo.core.carries import repeated, reset_where
from purejaxppo.core.types import Rollout, TrainState
from purejaxppo.envs import EnvSpec
from purejaxppo.envs.pools import KeptPool, Pool
from purejaxppo.loop.rollout import Collected, collect_rollout, empty_log
from purejaxppo.loop.setup import Setup
from purejaxppo.util.replicas import replica_rows


def collect_from_pool(
    pool: Pool, env: EnvSpec, state: TrainState, policy: Policy, key: Array
) -> Collected:
    """Collect a rollout whose episodes restart from `pool`, and refresh the pool."""
    # The large constant keeps the pool's key apart from the rollout's splits.
    pool_key, params = jax.random.fold_in(key, 2**31 - 1), state.env_params
    pool = replace(pool, env=env.unwrapped).under(params)
    inner, envs = pool.open(state.envs, params, pool_key)
    env = env.rewrapped(inner)
    collected = collect_rollout(env, state.replace(envs=envs), policy, key, pool.num_steps)
    stored = pool.refreshed(state.envs.pool, params, pool_key, state.update_index)
    return collected._replace(envs=collected.envs._replace(pool=stored))


def drop_lost_episodes(setup: Setup, state: TrainState) -> TrainState:
    """Forget the episodes under way, if their Gymnasium environments died with an earlier process.

    A JAX environment is a part of the state, so it is never lost and this does nothing.
    """
    envs, is_lost = setup.env.resumed(state.envs)
    if is_lost is None:
        return state
    log, count = state.episodes, len(envs.obs[0])
    fresh_log = empty_log(count)._replace(mean_return=log.mean_return, mean_length=log.mean_length)
    fresh_carry = repeated(setup.network.initial_carry(), count)
    log, carry = optax.tree.where(is_lost, (fresh_log, fresh_carry), (log, state.carry))
    by_env = dict(state.extensions.by_env)
    if "info" in by_env:  # the running totals of `log_info`
        by_env["info"] = jax.tree.map(lambda x: jnp.where(is_lost, 0, x), by_env["info"])
    extensions = state.extensions._replace(by_env=by_env)
    return state.replace(envs=envs, episodes=log, carry=carry, extensions=extensions)


def cut_episodes(setup: Setup, state: TrainState, collected: Collected, key: Array) -> Collected:
    """After a rollout, truncate and reset as `training_time_limit` and `stagger_resets` ask."""
    config, env, envs, rollout = setup.config, setup.env, collected.envs, collected.rollout
    at_limit = staggered = jnp.zeros_like(rollout.ended[-1])
    if config.training_time_limit:
        at_limit = _lengths_after(rollout, state.episodes.lengths) >= config.training_time_limit
    if config.stagger_resets:
        staggered = jnp.repeat(_turns_to_be_cut(setup) == state.update_index + 1, env.agents)
    rows = at_limit | staggered

    # With a key of its own, the rollout's random numbers stay those of a run without cuts.
    keys = jax.random.split(jax.random.fold_in(key, 2), len(rows))
    if setup.pool and isinstance(setup.pool.under(state.env_params), KeptPool):
        fresh = env.started(envs.pool.ready, keys, state.env_params)
    else:
        fresh = env.reset(keys, state.env_params)
    choose = jax.vmap(optax.tree.where)
    obs, delayed = choose(rows, (fresh.obs, fresh.delayed), (envs.obs, envs.delayed))
    env_state = choose(rows[:: env.agents], fresh.state, envs.state)
    envs = envs._replace(obs=obs, state=env_state, delayed=delayed)
    ends = jnp.zeros_like(rollout.ended).at[-1].set(rows) & ~rollout.ended
    rollout = rollout._replace(
        truncated=rollout.truncated | ends, cut=ends & ~at_limit, at_training_limit=ends & at_limit
    )
    carry = reset_where(rows, collected.carry, setup.network.initial_carry())
    return Collected(envs, carry, rollout)


def _lengths_after(rollout: Rollout, before: Array) -> Array:
    """Return the steps so far of each episode that is under way at the end of the rollout."""
    since_last_end = rollout.ended[::-1].argmax(0)
    return jnp.where(rollout.ended.any(0), since_last_end, before + len(rollout.ended))


def _turns_to_be_cut(setup: Setup) -> Array:
    """Return the number of rollouts after which `stagger_resets` cuts each environment, once.

    This spreads the environments over the length of an episode. Without it, where all episodes last
    to the time limit, every rollout shows the same stretch of each, and the networks forget the
    other stretches before they come round again.
    """
    config, limit = setup.config, setup.time_limit
    assert limit
    rollouts_per_episode = -(-limit // config.num_steps)
    turns = np.arange(config.num_envs) * rollouts_per_episode // config.num_envs
    mine: Array = replica_rows(jnp.asarray(turns))
    return mine
