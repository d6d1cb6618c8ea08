"""Q-learning on fresh rollouts, with no replay buffer or target network (Gallici et al., 2024).

The actor's outputs are the Q-values, and a state's value is the largest. The usual value target,
`A + V` from GAE, is then Peng's Q(lambda) return.
"""

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.agent.distributions import BoxActions, DiscreteActions
from purejaxppo.agent.policy import Policy
from purejaxppo.algorithms.base import GradientDescent, replay
from purejaxppo.config import Config
from purejaxppo.core.types import Batch, Hparams, Metrics, Params, TrainState
from purejaxppo.envs import EnvSpec


class QLearningAlgorithm(GradientDescent):
    def check(self, env: EnvSpec) -> None:
        if not isinstance(actions := env.default_actions, DiscreteActions):
            raise ValueError(
                "algorithm='q_learning' has a value for each action and takes the largest, so it "
                "needs one Discrete action space. This one is a "
                f"{'Box' if isinstance(actions, BoxActions) else 'Tuple or a Dict'}: use 'ppo'."
            )

    @staticmethod
    def epsilon(config: Config, state: TrainState) -> Array:
        """Anneal the chance of a random action linearly, over the first part of the run."""
        start, end, fraction = (
            state.hparams[f"algorithm.{name}"]
            for name in ("epsilon_start", "epsilon_end", "exploration_fraction")
        )
        updates = fraction * config.num_updates
        left = jnp.maximum(updates - state.update_index, 0) / jnp.maximum(updates, 1e-9)
        return jnp.asarray(end + (start - end) * left, jnp.float32)

    def loss(
        self, policy: Policy, hparams: Hparams, params: Params, minibatch: Batch
    ) -> tuple[Array, Metrics]:
        new, old = replay(policy, params, minibatch)
        assert new.actor.q_values is not None
        taken = jax.nn.one_hot(old.action, policy.actions.size, dtype=bool, axis=0)
        value = jnp.where(taken, jnp.moveaxis(new.actor.q_values, -1, 0), 0).sum(0)
        error = jnp.square(value - old.target)
        return error, {"value_loss": error}
