"""A rollout: collecting it, logging its episodes, scaling its rewards and flattening it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.agent.policy import Policy, frozen_forward
from purejaxppo.core.carries import reset_where, without_nan
from purejaxppo.core.normalize import mean_or, reward_scale, update_moments
from purejaxppo.core.spikes import watch_for_spikes
from purejaxppo.core.types import (
    ActorOutput,
    Batch,
    EnvBatch,
    EpisodeLog,
    Flat,
    Metrics,
    PyTree,
    Rollout,
    Targets,
    TrainState,
)
from purejaxppo.envs import EnvSpec
from purejaxppo.util.loops import rollout_scan, short_scan
from purejaxppo.util.replicas import sum_across


class Decision(NamedTuple):
    env_action: PyTree  # as the environment receives it
    carry: PyTree  # the network's memory afterwards
    action: Array | None = None  # as it was sampled, before it was fitted to the bounds
    actor: ActorOutput | None = None  # the distribution that it was sampled from


class Collected(NamedTuple):
    envs: EnvBatch  # after the last step
    carry: PyTree  # the network's memory after the last step
    rollout: Rollout


def act_with(policy: Policy) -> Callable[[Flat, PyTree, Any], Decision]:
    """Return `act(obs, carry, noise)`. The noise is `policy.actions.noise`, or 0 to be greedy."""
    forward = frozen_forward(policy)

    def act(obs: Flat, carry: PyTree, noise: Array | float) -> Decision:
        outputs = forward(obs, carry)
        # A meta-gradient treats the data as fixed, whether actions are discrete or continuous.
        action = jax.lax.stop_gradient(policy.actions.sample(outputs.actor, noise))
        return Decision(policy.actions.to_env(action), outputs.carry, action, outputs.actor)

    return act


def collect_rollout(
    env: EnvSpec, state: TrainState, policy: Policy, key: Array, num_steps: int
) -> Collected:
    """Take `num_steps` sampled steps in each environment, restarting episodes as they end.

    The loop holds only what the next step depends on. Random numbers are drawn before it and
    log-probabilities computed after it, each as one large operation instead of many small ones.
    """
    act, initial_carry = act_with(policy), policy.network.initial_carry()

    def step(now: tuple[EnvBatch, PyTree], randomness: tuple[Array, Array]) -> PyTree:
        (envs, carry), (noise, keys) = now, randomness
        decision = act(envs.obs, carry, noise)
        after, outcome = env.step(keys, envs, decision.env_action, state.env_params, restart=True)
        carry = reset_where(outcome.ended, decision.carry, initial_carry)
        return (after, carry), (envs.obs, decision.actor, decision.action, outcome)

    shape = (num_steps, len(state.envs.obs[0]))
    noise_key, env_key = jax.random.split(key)
    randomness = policy.actions.noise(noise_key, shape), jax.random.split(env_key, shape)
    (envs, carry), steps = rollout_scan(step, (state.envs, state.carry), randomness)
    obs, actor, action, outcome = steps

    if actor.log_std is not None and actor.log_std.ndim < actor.location.ndim:
        # `log_std` is constant, so don't stack a copy for each step.
        actor = ActorOutput(actor.location, frozen_forward(policy)(envs.obs, carry).actor.log_std)
    log_prob = policy.actions.log_prob(actor, action)
    actor = jax.tree.map(lambda x: jnp.broadcast_to(x, actor.location.shape), actor)
    rollout = Rollout(obs, action, log_prob, actor, **outcome._asdict(), first_carry=state.carry)

    # An environment only has to fill in `next_obs` where an episode ends.
    def with_last_obs(next_obs: Array, current: Array) -> Array:
        return next_obs.at[-1].set(jnp.where(rollout.ended[-1, :, None], next_obs[-1], current))

    rollout = rollout._replace(next_obs=jax.tree.map(with_last_obs, rollout.next_obs, envs.obs))
    return Collected(envs, without_nan(carry, initial_carry), rollout)


def normalize_rewards(
    state: TrainState, rollout: Rollout, rewards: Array, agents: int
) -> tuple[TrainState, Rollout, Metrics]:
    """Log the episodes, and divide `rewards` by the standard deviation of their discounted return.

    `rewards` are the rollout's own, unless an extension has changed them. With
    `normalize_reward=False` the state has no moments, and they are divided by 1.
    """
    state, spikes = watch_for_spikes(state, rewards)
    log, returns, metrics = track_episodes(state.episodes, rollout, rewards, state.hparams["gamma"])
    if agents > 1:  # each agent of a team has counted the episode
        metrics["episodes"] //= agents
    moments = state.return_moments
    if moments is not None:
        moments = update_moments(moments, returns)
    state = state.replace(episodes=log, return_moments=moments)
    rollout = rollout._replace(reward=rewards / reward_scale(moments))
    return state, rollout, metrics | {"spikes": spikes}


def empty_log(num_envs: int) -> EpisodeLog:
    zeros, unknown = jnp.zeros(num_envs, jnp.float32), jnp.float32(jnp.nan)
    return EpisodeLog(zeros, zeros, jnp.zeros(num_envs, jnp.int32), unknown, unknown)


def track_episodes(
    log: EpisodeLog, rollout: Rollout, learned_from: Array, gamma: Array
) -> tuple[EpisodeLog, Array, Metrics]:
    """Return the log after `rollout`, each step's running discounted return, and the metrics.

    That return sums the rewards `learned_from`. The metrics sum the environment's own.
    """

    def step(totals: PyTree, transition: tuple[Array, ...]) -> tuple[PyTree, PyTree]:
        (returns, discounted, lengths), (reward, learned, ended) = totals, transition
        totals = (returns + reward, gamma * discounted + learned, lengths + 1)
        return tuple(jnp.where(ended, 0, total) for total in totals), totals

    # A game's return is its first player's.
    rewards = rollout.reward if rollout.side is None else rollout.reward * rollout.side
    under_way = (log.returns, log.discounted_returns, log.lengths)
    under_way, (returns, discounted, lengths) = short_scan(
        step, under_way, (rewards, learned_from, rollout.ended)
    )
    ended = rollout.completed
    mean_return = mean_or(log.mean_return, returns, ended & jnp.isfinite(returns))
    mean_length = mean_or(log.mean_length, lengths, ended)
    metrics = {
        "episode_return": mean_return,
        "episode_length": mean_length,
        "episodes": sum_across(ended.sum(dtype=jnp.int32)),
    }
    return EpisodeLog._make((*under_way, mean_return, mean_length)), discounted, metrics


def make_batch(policy: Policy, rollout: Rollout, targets: Targets, data: PyTree = None) -> Batch:
    """Put the samples on the first axis: steps, or for a recurrent network whole sequences."""
    steps = Batch(
        rollout.obs, rollout.action, rollout.log_prob, rollout.actor, **targets._asdict(), data=data
    )
    if policy.network.recurrent:
        return steps._replace(ended=rollout.ended, first_carry=rollout.first_carry).transposed()
    batch: Batch = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), steps)
    return batch
