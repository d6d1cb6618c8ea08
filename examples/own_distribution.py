"""Draw actions from a distribution of your own: `python examples/own_distribution.py`.

Hanging down, a pendulum can be swung either way, and a Gaussian has to settle for one. A mixture
can keep both.
"""

import distrax
import jax
import jax.numpy as jnp

from purejaxppo import Config, make_train


def two_peaks(
    logit: jax.Array, left: jax.Array, right: jax.Array, log_std: jax.Array
) -> distrax.Distribution:
    """Build a mixture. The actor outputs each argument, with a number per action dimension."""
    std = 0.5 * jnp.exp(jnp.clip(log_std, -3, 1))
    peaks = distrax.Normal(jnp.stack([left - 0.5, right + 0.5], axis=-1), std[:, None])
    return distrax.MixtureSameFamily(distrax.Categorical(jnp.stack([logit, -logit], -1)), peaks)


config = Config(
    env="Pendulum-v1",
    total_timesteps=200_000,
    gamma=0.95,
    ent_coef=0.0,
    learning_rate=3e-3,
    eval_every=20,
)
keys = jax.random.split(jax.random.key(0), 4)
for name, distribution in {"gaussian": "gaussian", "beta": "beta", "two peaks": two_peaks}.items():
    out = jax.jit(jax.vmap(make_train(config.replace(distribution=distribution))))(keys)
    print(f"{name}: mean return {out.metrics['eval_return'][:, -1].mean():.0f}")
