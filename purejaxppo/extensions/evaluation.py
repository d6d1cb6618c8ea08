"""`Config.eval_every`, as an extension."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from purejaxppo.agent.policy import Policy
from purejaxppo.config import Config
from purejaxppo.core.types import TrainState
from purejaxppo.extensions.changes import with_policy
from purejaxppo.extensions.update import Update


class EvaluationState(NamedTuple):
    """Until there has been an evaluation, both returns are NaN and the best policy is the last."""

    last_return: Array
    best_return: Array
    best_policy: Policy


class Evaluation:
    def __init__(self, config: Config) -> None:
        self._every, self._episodes = config.eval_every or 1, config.eval_episodes
        self._updates = config.num_updates

    def init(self, update: Update) -> dict[str, Any]:
        unknown = jnp.float32(jnp.nan)
        return {"state": EvaluationState(unknown, unknown, update.policy)}

    def after_update(self, update: Update) -> dict[str, Any]:
        last, best, best_policy = update.state
        done = update.index + 1
        is_due = (done % self._every == 0) | (done == self._updates)
        score = update.evaluate(self._episodes, when=is_due).returns.mean()
        last, is_best = jnp.where(is_due, score, last), (score >= best) | jnp.isnan(best)
        best, best_policy = optax.tree.where(is_best, (score, update.policy), (best, best_policy))
        return {"state": EvaluationState(last, best, best_policy), "metrics": {"eval_return": last}}


def at_its_best(state: TrainState) -> TrainState:
    """Put the policy with the best evaluation in the place of the last one."""
    if "evaluation" not in state.extensions.common:
        raise ValueError("There is no best policy, as this was trained without eval_every.")
    return with_policy(state, state.extensions.common["evaluation"].best_policy)
