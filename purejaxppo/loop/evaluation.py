"""Whole episodes with a fixed policy."""

import logging
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxppo.agent.policy import Policy
from purejaxppo.core.carries import repeated
from purejaxppo.core.types import EnvBatch, EpisodeStats, PyTree
from purejaxppo.envs import EnvSpec
from purejaxppo.loop.rollout import act_with
from purejaxppo.util.replicas import while_loop

# A loop on the device can't be interrupted, so an episode that never ends is cut off here,
# or at the environment's own time limit if that is later.
MAX_EPISODE_STEPS = 100_000
# Gymnasium is too slow for that limit. Without a time limit of its own, its episodes are also cut
# off once none has ended for this many steps in all environments, and this many in each.
_HOST_STEPS_IN_ALL, _HOST_STEPS_IN_EACH = 400_000, 1000

_log = logging.getLogger(__name__)


class _Progress(NamedTuple):
    key: Array
    envs: EnvBatch
    carry: PyTree
    running: Array
    stats: EpisodeStats


def evaluate_policy(
    env: EnvSpec, env_params: PyTree, policy: Policy, key: Array, num_episodes: int, greedy: bool
) -> EpisodeStats:
    """Do `play_episodes`, and average each episode's return over its agents."""
    returns, lengths = play_episodes(env, env_params, policy, key, num_episodes, greedy)
    return EpisodeStats(returns.mean(1), lengths[:, 0])


def play_episodes(
    env: EnvSpec, env_params: PyTree, policy: Policy, key: Array, num_episodes: int, greedy: bool
) -> EpisodeStats:
    """Play one episode in each of `num_episodes` environments, so short ones aren't favoured.

    Returns:
        Arrays of shape `[num_episodes, agents]`.
    """
    limit = jnp.maximum(
        getattr(env_params, "max_steps_in_episode", 0), max(env.time_limit or 0, MAX_EPISODE_STEPS)
    )
    may_stall = env.on_host and not env.time_limit
    act, rows = act_with(policy), num_episodes * env.agents

    def unfinished(progress: _Progress) -> Array:
        lengths, running = progress.stats.lengths, progress.running
        if may_stall:
            patience = max(_HOST_STEPS_IN_ALL // num_episodes, _HOST_STEPS_IN_EACH)
            running &= lengths < jnp.where(running, 0, lengths).max() + patience
        return jnp.any(running & (lengths < limit))

    def step(progress: _Progress) -> _Progress:
        envs, running, stats = progress.envs, progress.running, progress.stats
        key, action_key, env_key = jax.random.split(progress.key, 3)
        noise = 0.0 if greedy else policy.actions.noise(action_key, (rows,))
        keys = jax.random.split(env_key, rows)
        decision = act(envs.obs, progress.carry, noise)
        envs, outcome = env.step(keys, envs, decision.env_action, env_params, restart=False)
        returns = stats.returns + jnp.where(running, outcome.reward, 0)
        stats = EpisodeStats(returns, stats.lengths + running)
        return _Progress(key, envs, decision.carry, running & ~outcome.ended, stats)

    key, reset_key = jax.random.split(key)
    start = _Progress(
        key,
        env.reset(jax.random.split(reset_key, rows), env_params),
        repeated(policy.network.initial_carry(), rows),
        jnp.ones(rows, bool),
        EpisodeStats(jnp.zeros(rows, jnp.float32), jnp.zeros(rows, jnp.int32)),
    )
    end: _Progress = while_loop(unfinished, step, start, (policy, env_params))
    if may_stall:
        jax.debug.callback(report_cut_off, end.running, end.stats.lengths)
    elif not isinstance(end.running, jax.core.Tracer):  # a callback would tie it to the host
        report_cut_off(end.running, end.stats.lengths)
    return EpisodeStats(*(x.reshape(num_episodes, env.agents) for x in end.stats))


def report_cut_off(is_cut: Array, lengths: Array) -> None:
    if count := np.count_nonzero(is_cut):
        _log.warning(
            "%d of %d episodes hadn't ended after %d steps and were cut off, so their returns are "
            "partial. To choose where they end, give the environment a time limit.",
            count,
            is_cut.size,
            np.max(np.asarray(lengths)),
        )
