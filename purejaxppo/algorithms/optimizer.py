"""One guarded gradient step: clip, apply the optimiser, and notice what is not finite.

Steps work on all parameters as one vector. That takes a few kernels, not a few for each array.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from purejaxppo.errors import summarize
from purejaxppo.types import Hparams, Params, PyTree

OptimizerFactory = Callable[[Any], optax.GradientTransformation]


class Learner(NamedTuple):
    """What a gradient step changes."""

    flat_params: Array
    opt_state: PyTree


def flat_optimizer(optimizer: str | OptimizerFactory, params: Params) -> OptimizerFactory:
    """`Config.optimizer`, acting on `params` flattened to a vector."""
    if not callable(optimizer):
        return partial(optax.adam, eps=1e-5)
    _, unflatten = ravel_pytree(params)

    # A user's optimiser may treat layers differently, so it is shown the tree.
    def on_vector(learning_rate: Array) -> optax.GradientTransformation:
        on_tree = optimizer(learning_rate)

        def update(grads: Array, state: PyTree, flat_params: Array) -> tuple[Array, PyTree]:
            updates, state = on_tree.update(unflatten(grads), state, unflatten(flat_params))
            return ravel_pytree(updates)[0], state

        return optax.GradientTransformation(lambda flat: on_tree.init(unflatten(flat)), update)

    return on_vector


def init_optimizer(optimizer: OptimizerFactory, flat_params: Array, learning_rate: Array) -> PyTree:
    """The optimiser's first state, or a `ValueError` if a step with it can't be traced."""

    def first_step(flat_params: Array, learning_rate: Array) -> PyTree:
        transformation = optimizer(learning_rate)
        return transformation.update(flat_params, transformation.init(flat_params), flat_params)[1]

    try:
        state = jax.eval_shape(first_step, flat_params, learning_rate)
    except Exception as error:
        raise ValueError(
            "optimizer must be a function from a traced learning rate to an optax transformation "
            f"that needs only gradients and parameters, but it raised {summarize(error)}"
        ) from error
    if optax.tree_utils.tree_get_all_with_path(state, "learning_rate"):
        raise ValueError(
            "optimizer keeps the learning rate in its state, as optax.inject_hyperparams does, so "
            "it would ignore annealing. Pass it unwrapped: the rate is already a hyperparameter."
        )
    return optimizer(learning_rate).init(flat_params)


def gradient_step(
    optimizer: OptimizerFactory, learner: Learner, grads: Array, hparams: Hparams
) -> tuple[Learner, Array, Array]:
    """The learner after the step, the norm before clipping, and whether the step was finite."""
    norm = jnp.linalg.norm(grads)
    scale = 1 / jnp.maximum(norm / hparams["max_grad_norm"], 1)
    updates, opt_state = optimizer(hparams["learning_rate"]).update(
        scale * grads, learner.opt_state, learner.flat_params
    )
    flat_params = learner.flat_params + updates
    finite = jnp.isfinite(norm) & jnp.isfinite(hparams["learning_rate"])
    return Learner(flat_params, opt_state), norm, finite
