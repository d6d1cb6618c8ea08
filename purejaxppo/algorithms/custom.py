"""A user's own objective, in the place of PPO's. `docs/algorithms.md` gives the contract."""

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.agent.families import with_distribution
from purejaxppo.algorithms.surrogate import Surrogate
from purejaxppo.config import traced_values
from purejaxppo.config.parts import with_numbers
from purejaxppo.core.types import ActorOutput, Hparams
from purejaxppo.envs import EnvSpec
from purejaxppo.loop.batch import Batch
from purejaxppo.loop.steps import Steps
from purejaxppo.util.errors import name_of, summarize

_CHECK_BATCH = 7


class CustomObjective(Surrogate):
    def objective(self, steps: Steps, hparams: Hparams) -> Array:
        objective: Array = with_numbers("algorithm", self.settings, hparams).objective(steps)
        return objective

    def check(self, env: EnvSpec) -> None:
        def on_a_minibatch(hparams: Hparams) -> Array:
            actions = with_distribution(env.default_actions, self.config.distribution)
            zeros = jnp.zeros(_CHECK_BATCH)
            actor = ActorOutput(*[jnp.zeros((_CHECK_BATCH, actions.size))] * 2)
            old = Batch((), actions.sample(actor, 0.0), zeros, actor, zeros, zeros)
            return self.objective(Steps(actions, actor, old), hparams)

        contract = f"{name_of(self.settings)}.objective(steps) must give one number for each step"
        try:
            result = jax.eval_shape(on_a_minibatch, traced_values(self.config))
        except Exception as error:
            raise ValueError(f"{contract}, but it raised {summarize(error)}") from error
        if (got := getattr(result, "shape", result)) != (_CHECK_BATCH,):
            raise ValueError(f"{contract}, but for {_CHECK_BATCH} steps it gave the shape {got}.")
