"""Collecting the steps that an update learns from."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from purejaxppo.agent.policy import Policy, frozen_forward
from purejaxppo.config import Config
from purejaxppo.core.carries import repeated, reset_where, without_nan
from purejaxppo.core.types import ActorOutput, EnvBatch, Flat, PyTree, Rollout, TrainState
from purejaxppo.envs import EnvSpec
from purejaxppo.envs.spec import Outcome
from purejaxppo.loop.rewards import empty_log
from purejaxppo.util.loops import rollout_scan
from purejaxppo.util.replicas import replica_rows, while_loop

Collected = tuple[EnvBatch, PyTree, Rollout]  # with the environments and the carry after it


class Decision(NamedTuple):
    env_action: PyTree  # as the environment receives it
    carry: PyTree  # the network's memory afterwards
    action: Array | None = None  # as it was sampled, before it was fitted to the bounds
    actor: ActorOutput | None = None  # what it was sampled from


Act = Callable[[Flat, PyTree, Any], Decision]  # from observations, a carry and noise


def act_with(policy: Policy) -> Act:
    """Call this before the loop. Noise comes from `policy.actions.noise`, or is 0 to be greedy."""
    forward = frozen_forward(policy)

    def act(obs: Flat, carry: PyTree, noise: Array | float) -> Decision:
        actor, _, carry, _ = forward(obs, carry)
        # To a meta-gradient the data is fixed, whether actions are discrete or continuous.
        action = jax.lax.stop_gradient(policy.actions.sample(actor, noise))
        return Decision(policy.actions.to_env(action), carry, action, actor)

    return act


def act_and_step(
    act: Act,
    env: EnvSpec,
    env_params: PyTree,
    envs: EnvBatch,
    carry: PyTree,
    noise: Any,
    keys: Array,
    *,
    restart: bool = False,
) -> tuple[EnvBatch, Decision, Outcome]:
    """Act in each environment. With `restart`, those whose episode ends start the next one."""
    decision = act(envs.obs, carry, noise)
    envs, outcome = env.step(keys, envs, decision.env_action, env_params, restart=restart)
    return envs, decision, outcome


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


def staggered(
    config: Config,
    env: EnvSpec,
    state: TrainState,
    policy: Policy,
    collected: Collected,
    key: Array,
) -> Collected:
    """Truncate and reset the environments whose turn it is. Each has one turn at most.

    This spreads them over the episode. Where episodes all last to the time limit, every rollout
    otherwise shows one stretch, and the networks forget the others before they come round again.
    """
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
