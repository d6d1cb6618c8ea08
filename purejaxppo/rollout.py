"""Acting in the environments, and the critic's view of what happened."""

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.envs import EnvSpec
from purejaxppo.policy import Policy, forward
from purejaxppo.types import ActorOutput, EnvBatch, PyTree, Rollout


def collect_rollout(
    env: EnvSpec, env_params: PyTree, envs: EnvBatch, policy: Policy, key: Array, num_steps: int
) -> tuple[EnvBatch, Rollout]:
    """Take `num_steps` sampled steps in each environment.

    The loop holds only what the next step depends on. Random numbers are drawn before it and
    log-probabilities computed after it, each as one large operation instead of many small ones.
    """
    shape = (num_steps, len(envs.obs))
    noise_key, env_key = jax.random.split(key)

    def step(envs: EnvBatch, randomness: tuple[Array, Array]) -> tuple[EnvBatch, PyTree]:
        noise, keys = randomness
        actor, _ = forward(policy, envs.obs)
        action = policy.actions.sample(actor, noise)
        next_envs, outcome = env.step(keys, envs, policy.actions.to_env(action), env_params)
        return next_envs, (envs.obs, actor.location, action, outcome)

    randomness = policy.actions.noise(noise_key, shape), jax.random.split(env_key, shape)
    envs, (obs, location, action, outcome) = jax.lax.scan(step, envs, randomness)
    actor = forward(policy, envs.obs)[0]._replace(location=location)
    log_prob = policy.actions.distribution(actor).log_prob(action)
    return envs, Rollout(obs, action, log_prob, **outcome._asdict())


def rollout_values(policy: Policy, rollout: Rollout) -> tuple[Array, Array]:
    """The value of each step's observation, and of the one it led to."""
    _, values = forward(policy, rollout.obs)
    _, next_values = forward(policy, rollout.next_obs)
    return values, next_values
