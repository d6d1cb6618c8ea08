"""Staggered resets: environments that would run in step are spread over the episode.

Where episodes all last to the time limit, every rollout otherwise shows one stretch of the episode,
and the networks forget the others before they come round again.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from purejaxppo.agent.policy import Policy
from purejaxppo.config import Config
from purejaxppo.core.carries import reset_where
from purejaxppo.core.types import EnvBatch, TrainState
from purejaxppo.envs import EnvSpec
from purejaxppo.loop.rollout import Collected
from purejaxppo.util.replicas import replica_rows


def staggered(
    config: Config,
    env: EnvSpec,
    state: TrainState,
    policy: Policy,
    collected: Collected,
    key: Array,
) -> Collected:
    """Truncate and reset the environments whose turn it is. Each has one turn at most."""
    envs, carry, rollout = collected
    assert env.time_limit
    rollouts = -(-env.time_limit // config.num_steps)  # in one episode
    turns = np.arange(config.num_envs) * rollouts // config.num_envs
    is_due = replica_rows(jnp.asarray(turns)) == state.update_index + 1
    rows = jnp.repeat(is_due, env.agents)

    # A key of its own, so that the rollout's random numbers are those of an unstaggered run.
    fresh = env.reset(jax.random.split(jax.random.fold_in(key, 2), len(rows)), state.env_params)
    choose = jax.vmap(optax.tree.where)
    envs = EnvBatch(choose(rows, fresh.obs, envs.obs), choose(is_due, fresh.state, envs.state))
    cut = jnp.zeros_like(rollout.ended).at[-1].set(rows) & ~rollout.ended
    rollout = rollout._replace(truncated=rollout.truncated | cut, cut=cut)
    return envs, reset_where(rows, carry, policy.initial_carry()), rollout
