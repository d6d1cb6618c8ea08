"""A user's own objective, in the place of PPO's. `docs/algorithms.md` gives the contract."""

import copy

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.algorithms.facts import Facts
from purejaxppo.algorithms.ppo import PPO
from purejaxppo.algorithms.surrogate import Steps
from purejaxppo.config import traced_values
from purejaxppo.core.types import ActorOutput, Hparams, Metrics
from purejaxppo.envs import EnvSpec
from purejaxppo.util.errors import name_of, summarize

_CHECK_BATCH = 7


class OwnObjective(PPO):
    def objective(self, steps: Steps, hparams: Hparams) -> tuple[Array, Metrics]:
        # With this run's numbers as its attributes, it can't miss a sweep by reading them.
        own = copy.copy(self.settings)
        for name, value in hparams.items():
            if name.startswith("algorithm."):
                object.__setattr__(own, name.removeprefix("algorithm."), value)
        return own.objective(steps), {}

    def check(self, env: EnvSpec) -> None:
        def on_a_minibatch(hparams: Hparams) -> Array:
            actions, zeros = env.default_actions, jnp.zeros(_CHECK_BATCH)
            actor = ActorOutput(*[jnp.zeros((_CHECK_BATCH, actions.size))] * 2)
            old = Facts(actions.sample(actor, 0.0), zeros, actor, zeros, zeros, zeros)
            return self.objective(Steps(actions, actor, old), hparams)[0]

        contract = f"{name_of(self.settings)}.objective(steps) must give one number for each step"
        try:
            result = jax.eval_shape(on_a_minibatch, traced_values(self.config))
        except Exception as error:
            raise ValueError(f"{contract}, but it raised {summarize(error)}") from error
        if (got := getattr(result, "shape", result)) != (_CHECK_BATCH,):
            raise ValueError(f"{contract}, but for {_CHECK_BATCH} steps it gave the shape {got}.")
