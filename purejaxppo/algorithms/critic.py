"""Gradient steps on the critic's weights alone, for TRPO and `extra_critic_steps`.

These steps have an optimiser state apart from the policy's, whose momentum would move the actor.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.agent.policy import Policy
from purejaxppo.algorithms.base import Algorithm, replay
from purejaxppo.core import sgd
from purejaxppo.core.types import Batch, Hparams, Metrics, PyTree, TrainState


def init_critic_optimizer(algorithm: Algorithm, state: TrainState) -> PyTree:
    if not jax.tree.leaves(state.params["critic"]):
        raise ValueError(
            "TRPO and extra_critic_steps train the critic alone, but this network has no "
            "weights that are only the critic's. Start those layers' names with 'critic'."
        )
    return algorithm.init_optimizer(state, state.params["critic"])


def critic_steps(
    algorithm: Algorithm,
    policy: Policy,
    opt_state: PyTree,
    batch: Batch,
    hparams: Hparams,
    key: Array,
    steps: int,
) -> sgd.Optimized:
    """Take `steps` gradient steps from `policy.params`, and return the whole network's."""

    def loss(critic: PyTree, minibatch: Batch) -> tuple[Array, Metrics]:
        new, old = replay(policy, policy.params | {"critic": critic}, minibatch)
        error = jnp.square(new.value - old.target)
        return error, {"value_loss": error}

    count = algorithm.config.num_minibatches
    minibatches = sgd.minibatch_indices(key, math.ceil(steps / count), count, batch.size // count)
    optimizer = algorithm.backend.optimizer(policy.params["critic"])
    result = sgd.descend(loss, optimizer, opt_state, batch, minibatches[:steps], hparams)
    return result._replace(params=policy.params | {"critic": result.params})


def extra_critic_steps(
    algorithm: Algorithm,
    state: TrainState,
    policy: Policy,
    batch: Batch,
    metrics: Metrics,
    key: Array,
) -> tuple[TrainState, Metrics]:
    """Take the config's extra steps after `learn`, and add any that are skipped to its metrics."""
    policy, steps = policy.replace(params=state.params), algorithm.config.extra_critic_steps
    key = jax.random.fold_in(key, 9)
    result = critic_steps(
        algorithm, policy, state.critic_opt_state, batch, state.hparams, key, steps
    )
    skipped = metrics["skipped_steps"] + result.metrics.summary()["skipped_steps"]
    state = state.replace(params=result.params, critic_opt_state=result.opt_state)
    return state, metrics | {"skipped_steps": skipped}
