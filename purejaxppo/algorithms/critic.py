"""Gradient steps on the critic's weights alone, which leave the policy as it is.

They have an optimiser state apart from the policy's, whose momentum would move the actor.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.agent.policy import Policy
from purejaxppo.algorithms.base import Algorithm
from purejaxppo.backends.optimizer import init_optimizer
from purejaxppo.backends.xla import Optimized
from purejaxppo.config import Config
from purejaxppo.core.types import Hparams, Metrics, PyTree, TrainState
from purejaxppo.loop.batch import Batch, minibatch_indices, replay


def init_critic_optimizer(config: Config, state: TrainState) -> PyTree:
    if not jax.tree.leaves(state.params["critic"]):
        raise ValueError(
            "TRPO and extra_critic_steps train the critic alone, but this network has no "
            "weights that are only the critic's. Start those layers' names with 'critic'."
        )
    return init_optimizer(config.optimizer, state.params["critic"], state.hparams["learning_rate"])


def critic_steps(
    algorithm: Algorithm,
    policy: Policy,
    opt_state: PyTree,
    batch: Batch,
    hparams: Hparams,
    key: Array,
    steps: int,
) -> Optimized:
    """Take so many `steps` from `policy.params`, and return the whole network's parameters."""

    def loss(critic: PyTree, minibatch: Batch) -> tuple[Array, Metrics]:
        new, old = replay(policy, policy.params | {"critic": critic}, minibatch)
        error = jnp.square(new.value - old.target)
        return error, {"value_loss": error}

    count = algorithm.config.num_minibatches
    minibatches = minibatch_indices(key, math.ceil(steps / count), count, batch.size // count)
    result = algorithm.backend.minibatch_steps(
        loss, policy.params["critic"], opt_state, batch, minibatches[:steps], hparams
    )
    return result._replace(params=policy.params | {"critic": result.params})


def extra_critic_steps(
    algorithm: Algorithm,
    state: TrainState,
    policy: Policy,
    batch: Batch,
    hparams: Hparams,
    key: Array,
) -> tuple[TrainState, Array]:
    """Take the config's extra steps after `learn`, and count those that were skipped."""
    policy, steps = policy.replace(params=state.params), algorithm.config.extra_critic_steps
    params, opt_state, metrics = critic_steps(
        algorithm, policy, state.critic_opt_state, batch, hparams, jax.random.fold_in(key, 9), steps
    )
    state = state.replace(params=params, critic_opt_state=opt_state)
    return state, metrics.summary()["skipped_steps"]
