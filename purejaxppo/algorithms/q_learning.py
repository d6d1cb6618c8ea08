"""Q-learning on fresh rollouts, with no replay buffer or target network (Gallici et al., 2024).

The actor's outputs are the Q-values, and a state's value is the largest. The usual value target,
`A + V` from GAE, is then Peng's Q(lambda) return.
"""

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.agent.distributions import BoxActions, DiscreteActions
from purejaxppo.agent.policy import Policy
from purejaxppo.algorithms.base import Algorithm
from purejaxppo.algorithms.descent import Improved
from purejaxppo.algorithms.samples import Samples, replay
from purejaxppo.core.types import Hparams, Metrics, Params, PyTree, TrainState
from purejaxppo.envs import EnvSpec


class QLearning(Algorithm):
    def check(self, env: EnvSpec) -> None:
        if not isinstance(actions := env.default_actions, DiscreteActions):
            raise ValueError(
                "algorithm='q_learning' has a value for each action and takes the largest, so it "
                "needs one Discrete action space. This one is a "
                f"{'Box' if isinstance(actions, BoxActions) else 'Tuple'}: use 'ppo'."
            )

    def epsilon(self, state: TrainState) -> Array:
        start, end, fraction = (
            state.hparams[f"algorithm.{name}"]
            for name in ("epsilon_start", "epsilon_end", "exploration_fraction")
        )
        updates = fraction * self.config.num_updates
        left = jnp.maximum(updates - state.update_index, 0) / jnp.maximum(updates, 1e-9)
        return jnp.asarray(end + (start - end) * left, jnp.float32)

    def improve(
        self, policy: Policy, own: PyTree, samples: Samples, hparams: Hparams, key: Array
    ) -> Improved:
        def loss(params: Params, minibatch: Samples) -> tuple[Array, Metrics]:
            outputs, old = replay(policy.replace(params=params), minibatch)
            assert outputs.actor.q_values is not None
            taken = jax.nn.one_hot(old.action, policy.actions.size, dtype=bool, axis=0)
            value = jnp.where(taken, jnp.moveaxis(outputs.actor.q_values, -1, 0), 0).sum(0)
            error = jnp.square(value - old.target)
            return error, {"value_loss": error}

        indices = self.descent.minibatches(samples, key)
        return self.descent.steps(loss, policy.params, own, samples, hparams, indices)
