"""Acting in the environments."""

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.agent.policy import Policy, frozen_forward
from purejaxppo.core.carries import repeated, reset_where, without_nan
from purejaxppo.core.types import ActorOutput, EnvBatch, PyTree, Rollout, TrainState
from purejaxppo.envs import EnvSpec
from purejaxppo.util.loops import rollout_scan
from purejaxppo.util.varying import vary_alike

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
    forward, initial_carry = frozen_forward(policy), policy.initial_carry()

    def step(now: tuple[EnvBatch, PyTree], randomness: tuple[Array, Array]) -> PyTree:
        (envs, carry), (noise, keys) = now, randomness
        actor, _, carry = forward(envs.obs, carry)
        # To a meta-gradient the data is fixed, whether actions are discrete or continuous.
        action = jax.lax.stop_gradient(policy.actions.sample(actor, noise))
        next_envs, outcome = env.step(keys, envs, policy.actions.to_env(action), state.env_params)
        carry = reset_where(outcome.terminated | outcome.truncated, carry, initial_carry)
        return (next_envs, carry), (envs.obs, actor, action, outcome)

    randomness = policy.actions.noise(noise_key, shape), jax.random.split(env_key, shape)
    (envs, carry), (obs, actor, action, outcome) = rollout_scan(
        step, (state.envs, state.carry), randomness
    )
    if actor.log_std is not None and actor.log_std.ndim < actor.location.ndim:
        # It is the same at every step, and the compiler then drops the collected copies.
        actor = ActorOutput(actor.location, forward(envs.obs, carry).actor.log_std)
    log_prob = policy.actions.log_prob(actor, action)
    actor = jax.tree.map(lambda x: jnp.broadcast_to(x, actor.location.shape), actor)
    rollout = Rollout(obs, action, log_prob, actor, **outcome._asdict(), first_carry=state.carry)

    def with_last_obs(next_obs: Array, current: Array) -> Array:
        """Where an episode goes on, an environment needn't fill in the final observation."""
        return next_obs.at[-1].set(jnp.where(rollout.ended[-1, :, None], next_obs[-1], current))

    rollout = rollout._replace(next_obs=jax.tree.map(with_last_obs, rollout.next_obs, envs.obs))
    return envs, without_nan(carry, initial_carry), rollout


def collect_episodes(
    env: EnvSpec, state: TrainState, policy: Policy, key: Array, num_steps: int
) -> Collected:
    """Reset every environment, and count only its first episode, cut off at `num_steps`."""
    reset_key, key = jax.random.split(key)
    count = len(state.envs.obs[0])
    envs = env.reset(jax.random.split(reset_key, count), state.env_params)
    carry = repeated(policy.initial_carry(), count)
    envs, carry = vary_alike((envs, carry), key)
    state = state.replace(envs=envs, carry=carry)
    envs, carry, rollout = collect_rollout(env, state, policy, key, num_steps)
    rollout = rollout._replace(truncated=rollout.truncated.at[-1].set(True))
    return envs, carry, rollout._replace(counted=rollout.ended.cumsum(0) == rollout.ended)
