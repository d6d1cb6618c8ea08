"""Acting in the environments."""

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.carries import reset_where, without_nan
from purejaxppo.envs import EnvSpec
from purejaxppo.policy import Policy, frozen_forward
from purejaxppo.types import ActorOutput, EnvBatch, PyTree, Rollout, TrainState


def collect_rollout(
    env: EnvSpec, state: TrainState, policy: Policy, key: Array, num_steps: int
) -> tuple[EnvBatch, PyTree, Rollout]:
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
    (envs, carry), (obs, actor, action, outcome) = jax.lax.scan(
        step, (state.envs, state.carry), randomness
    )
    if actor.log_std is not None and actor.log_std.ndim < actor.location.ndim:
        # It is the same at every step, and the compiler then drops the collected copies.
        actor = ActorOutput(actor.location, forward(envs.obs, carry).actor.log_std)
    log_prob = policy.actions.log_prob(actor, action)
    rollout = Rollout(obs, action, log_prob, **outcome._asdict(), first_carry=state.carry)

    def with_last_obs(next_obs: Array, current: Array) -> Array:
        """Where an episode goes on, an environment needn't fill in the final observation."""
        return next_obs.at[-1].set(jnp.where(rollout.ended[-1, :, None], next_obs[-1], current))

    rollout = rollout._replace(next_obs=jax.tree.map(with_last_obs, rollout.next_obs, envs.obs))
    return envs, without_nan(carry, initial_carry), rollout
