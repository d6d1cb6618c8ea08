"""Collecting the steps that an update learns from."""

import jax
import jax.numpy as jnp
import optax
from jax import Array

from purejaxppo.agent.policy import Policy, frozen_forward
from purejaxppo.core.carries import repeated, reset_where, without_nan
from purejaxppo.core.types import ActorOutput, EnvBatch, Flat, PyTree, Rollout, TrainState
from purejaxppo.envs import EnvSpec
from purejaxppo.loop.acting import act_and_step, act_with
from purejaxppo.loop.episodes import empty_log
from purejaxppo.loop.turns import until_the_turn_passes
from purejaxppo.util.loops import rollout_scan

Collected = tuple[EnvBatch, PyTree, Rollout]  # with the environments and the carry after it


def collect_rollout(
    env: EnvSpec, state: TrainState, policy: Policy, key: Array, num_steps: int
) -> Collected:
    """Take `num_steps` sampled steps in each environment.

    The loop holds only what the next step depends on. Random numbers are drawn before it and
    log-probabilities computed after it, each as one large operation instead of many small ones.
    """
    shape = (num_steps, len(state.envs.obs[0]))
    noise_key, env_key = jax.random.split(key)
    act, initial_carry = act_with(policy), policy.initial_carry()

    def step(now: tuple[EnvBatch, PyTree], randomness: tuple[Array, Array]) -> PyTree:
        envs, decision, outcome = act_and_step(
            act, env, state.env_params, *now, *randomness, restart=True
        )
        carry = reset_where(outcome.ended, decision.carry, initial_carry)
        return (envs, carry), (now[0].obs, decision.actor, decision.action, outcome)

    randomness = policy.actions.noise(noise_key, shape), jax.random.split(env_key, shape)
    (envs, carry), (obs, actor, action, outcome) = rollout_scan(
        step, (state.envs, state.carry), randomness
    )
    if actor.log_std is not None and actor.log_std.ndim < actor.location.ndim:
        # `log_std` is constant, so don't stack a copy for each step.
        actor = ActorOutput(actor.location, frozen_forward(policy)(envs.obs, carry).actor.log_std)
    log_prob = policy.actions.log_prob(actor, action)
    actor = jax.tree.map(lambda x: jnp.broadcast_to(x, actor.location.shape), actor)
    rollout = Rollout(obs, action, log_prob, actor, **outcome._asdict(), first_carry=state.carry)

    def with_last_obs(next_obs: Array, current: Array) -> Array:
        """Where an episode goes on, an environment needn't fill in the final observation."""
        return next_obs.at[-1].set(jnp.where(rollout.ended[-1, :, None], next_obs[-1], current))

    rollout = rollout._replace(next_obs=jax.tree.map(with_last_obs, rollout.next_obs, envs.obs))
    if env.hides_information:
        waiter = until_the_turn_passes(env, state, policy, envs, jax.random.fold_in(key, 3))
        rollout = rollout._replace(waiter=waiter)
    return envs, without_nan(carry, initial_carry), rollout


def collect_episodes(
    env: EnvSpec, state: TrainState, policy: Policy, key: Array, num_steps: int
) -> Collected:
    """Reset every environment, and count only its first episode, cut off at `num_steps`."""
    reset_key, key = jax.random.split(key)
    count = len(state.envs.obs[0])
    envs = env.reset(jax.random.split(reset_key, count), state.env_params)
    carry = repeated(policy.initial_carry(), count)
    state = state.replace(envs=envs, carry=carry)
    envs, carry, rollout = collect_rollout(env, state, policy, key, num_steps)
    rollout = rollout._replace(truncated=rollout.truncated.at[-1].set(True))
    return envs, carry, rollout._replace(counted=rollout.ended.cumsum(0) == rollout.ended)


def next_observations(rollout: Rollout) -> Flat:
    """Return what every step led to, before any reset."""
    is_kept = rollout.ended.at[-1].set(True)[..., None]
    pairs = zip(rollout.next_obs, rollout.obs, strict=True)
    return tuple(jnp.where(is_kept, kept, jnp.roll(obs, -1, 0)) for kept, obs in pairs)


def resumed(state: TrainState, env: EnvSpec, initial_carry: PyTree) -> TrainState:
    """Forget the episodes under way, if their environments lived on the host and are gone."""
    envs, is_lost = env.resumed(state.envs)
    if is_lost is None:
        return state
    log, count = state.episodes, len(envs.obs[0])
    fresh = empty_log(count)._replace(mean_return=log.mean_return, mean_length=log.mean_length)
    log, carry = optax.tree.where(
        is_lost, (fresh, repeated(initial_carry, count)), (log, state.carry)
    )
    by_env = dict(state.extensions.by_env)
    if "info" in by_env:  # the totals of `log_info`
        by_env["info"] = jax.tree.map(lambda x: jnp.where(is_lost, 0, x), by_env["info"])
    extensions = state.extensions._replace(by_env=by_env)
    return state.replace(envs=envs, episodes=log, carry=carry, extensions=extensions)
