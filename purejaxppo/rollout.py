"""Acting in the environments, and the critic's view of what happened."""

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.envs import EnvSpec
from purejaxppo.policy import Policy, frozen_forward
from purejaxppo.types import EnvBatch, PyTree, Rollout
from purejaxppo.varying import vary_alike


def collect_rollout(
    env: EnvSpec, env_params: PyTree, envs: EnvBatch, policy: Policy, key: Array, num_steps: int
) -> tuple[EnvBatch, Rollout]:
    """Take `num_steps` sampled steps in each environment.

    The loop holds only what the next step depends on. Random numbers are drawn before it and
    log-probabilities computed after it, each as one large operation instead of many small ones.
    """
    shape = (num_steps, len(envs.obs))
    noise_key, env_key = jax.random.split(key)
    forward = frozen_forward(policy)

    def step(envs: EnvBatch, randomness: tuple[Array, Array]) -> tuple[EnvBatch, PyTree]:
        noise, keys = randomness
        actor, _ = forward(envs.obs)
        # To a meta-gradient the data is fixed, whether actions are discrete or continuous.
        action = jax.lax.stop_gradient(policy.actions.sample(actor, noise))
        next_envs, outcome = env.step(keys, envs, policy.actions.to_env(action), env_params)
        return next_envs, (envs.obs, actor.location, action, outcome)

    randomness = policy.actions.noise(noise_key, shape), jax.random.split(env_key, shape)
    envs, (obs, location, action, outcome) = jax.lax.scan(step, envs, randomness)
    actor = forward(envs.obs)[0]._replace(location=location)
    log_prob = policy.actions.log_prob(actor, action)
    rollout = Rollout(obs, action, log_prob, **outcome._asdict())
    # Where an episode goes on, an environment needn't fill in the final observation.
    last_obs = jnp.where(rollout.ended[-1, :, None], rollout.next_obs[-1], envs.obs)
    return envs, rollout._replace(next_obs=rollout.next_obs.at[-1].set(last_obs))


def rollout_values(policy: Policy, rollout: Rollout) -> tuple[Array, Array]:
    """The value of each step's observation, and of the one it led to unless it terminated."""
    _, values = frozen_forward(policy)(rollout.obs)
    # Most steps lead to the next step's observation, whose value is now known.
    unknown = rollout.truncated.at[-1].set(True) & ~rollout.terminated
    known_values = jnp.roll(values, -1, axis=0)
    return values, jnp.where(
        unknown, _values_where(policy, rollout.next_obs, unknown), known_values
    )


@jax.custom_jvp
def _values_where(policy: Policy, obs: Array, wanted: Array) -> Array:
    """The values of the few `wanted` observations, one from each environment at a time."""
    steps, envs = jnp.indices(wanted.shape, sparse=True)
    forward = frozen_forward(policy)

    def fill_earliest(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        values, wanted = carry
        earliest = jnp.argmax(wanted, axis=0)
        _, found = forward(obs[earliest, envs[0]])
        filled = wanted & (steps == earliest)
        return jnp.where(filled, found, values), wanted & ~filled

    start = vary_alike((jnp.zeros(wanted.shape, jnp.float32), wanted))
    return jax.lax.while_loop(lambda carry: carry[1].any(), fill_earliest, start)[0]


@_values_where.defjvp
def _values_where_jvp(primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
    """A while loop has no reverse derivative, so meta-gradients evaluate every observation."""

    def all_at_once(policy: Policy, obs: Array, wanted: Array) -> Array:
        return jnp.where(wanted, frozen_forward(policy)(obs)[1], 0)

    return jax.jvp(all_at_once, primals, tangents)
