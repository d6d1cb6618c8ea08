"""Train with an objective of your own: `python examples/own_objective.py`.

The objective is simple policy optimisation (Xie et al., 2024). PPO's clip gives no gradient once
the probability ratio has left its range. A quadratic penalty pulls the ratio back instead.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from purejaxppo import Config, Steps, make_train


@dataclass(frozen=True)
class SimplePolicyOptimisation:
    epsilon: float = 0.2  # a float field is a hyperparameter: "algorithm.epsilon"

    def objective(self, steps: Steps) -> jax.Array:
        penalty = jnp.abs(steps.advantage) * jnp.square(steps.ratio - 1) / (2 * self.epsilon)
        return steps.ratio * steps.advantage - penalty


config = Config(env="CartPole-v1", total_timesteps=100_000, algorithm=SimplePolicyOptimisation())
epsilons = jnp.array([0.01, 0.05, 0.2])
sweep = jax.jit(jax.vmap(make_train(config), (None, 0)))
out = sweep(jax.random.key(0), {"algorithm.epsilon": epsilons})
for epsilon, returns in zip(epsilons, out.metrics["episode_return"], strict=True):
    print(f"epsilon {epsilon:.2f}: final return {returns[-1]:.0f}")
