"""`recompute_advantages`: estimating the advantages again before each epoch.

Within a few epochs the critic learns much about the rollout, and the advantages from before the
first go stale (Andrychowicz et al., 2021).
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.agent.policy import Policy
from purejaxppo.algorithms.base import Algorithm, GradientDescent
from purejaxppo.core.sgd import StepMetrics
from purejaxppo.core.types import Batch, Metrics, Rollout, Targets, TrainState
from purejaxppo.extensions.chain import Hooks
from purejaxppo.loop.rollout import make_batch
from purejaxppo.util.replicas import scan


def learn_with_fresh_advantages(
    algorithm: Algorithm,
    hooks: Hooks,
    rollout: Rollout,
    first_targets: Targets,
    state: TrainState,
    policy: Policy,
    first_batch: Batch,
    key: Array,
) -> tuple[TrainState, Metrics]:
    """Do as `GradientDescent.learn`, with advantages and targets from each epoch's own critic.

    Args:
        algorithm: Its `estimate_advantages` and `take_steps` are called once for each epoch.
        hooks: They change each epoch's samples as they changed the first's.
        rollout: The steps, with their rewards normalised.
        first_targets: Those from before the first epoch.
        state: The state before learning.
        policy: The policy that acted.
        first_batch: The samples from before the first epoch.
        key: For the shuffles.
    """
    assert isinstance(algorithm, GradientDescent)
    names: list[str] = []

    def epoch(carry: Any, minibatches: Array) -> Any:
        params, opt_state, is_going = carry
        critic = policy.replace(params={part: params[part] for part in policy.params})
        # `clip_value` still holds the critic near its values from before the update.
        targets = algorithm.estimate_advantages(state, critic, rollout)
        targets = targets._replace(value=first_targets.value)
        batch = hooks.batch_again(policy, targets, make_batch(policy, rollout, targets))

        # Once an epoch has passed `target_kl`, a limit that nothing meets drops every later step.
        limit = jnp.where(is_going, state.hparams["target_kl"], -jnp.inf)
        hparams = state.hparams | {"target_kl": limit}
        now = state.replace(params=params, opt_state=opt_state, hparams=hparams)
        result = algorithm.take_steps(now, policy, batch, minibatches, key)
        names[:], rows = result.metrics
        is_past = (rows[:, -2] > 0) & (rows[:, names.index("approx_kl")] > limit)
        carry = result.params, result.opt_state, is_going & ~is_past.any()
        return carry, jnp.where(is_going, rows, 0)

    minibatches: Any = algorithm.minibatches(first_batch, key)
    by_epoch = minibatches.reshape(algorithm.config.update_epochs, -1, minibatches.shape[-1])
    start = state.params, state.opt_state, jnp.array(True)
    (params, opt_state, _), rows = scan(epoch, start, by_epoch)
    metrics = StepMetrics(tuple(names), jax.lax.collapse(rows, 0, 2))
    return state.replace(params=params, opt_state=opt_state), metrics.summary()
