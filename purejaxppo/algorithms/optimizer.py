"""One guarded gradient step: clip, apply the optimiser, and notice what is not finite."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from purejaxppo.types import Hparams, Params, PyTree

OptimizerFactory = Callable[[Any], optax.GradientTransformation]


class Learner(NamedTuple):
    """What a gradient step changes."""

    params: Params
    opt_state: PyTree


def make_optimizer(optimizer: str | OptimizerFactory) -> OptimizerFactory:
    """The function that `Config.optimizer` names, or the user's own."""
    return optimizer if callable(optimizer) else partial(optax.adam, eps=1e-5)


def check_optimizer(optimizer: OptimizerFactory, params: Params) -> None:
    """Trace one step of the optimiser, and raise `ValueError` if it can't be used."""

    def first_step(params: Params, learning_rate: Array) -> PyTree:
        transformation = optimizer(learning_rate)
        return transformation.update(params, transformation.init(params), params)[1]

    try:
        state = jax.eval_shape(first_step, params, jax.ShapeDtypeStruct((), jnp.float32))
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(
            "optimizer must be a function from a traced learning rate to an optax transformation "
            f"that needs only gradients and parameters, but {type(error).__name__}: {reason}"
        ) from error
    if optax.tree_utils.tree_get_all_with_path(state, "learning_rate"):
        raise ValueError(
            "optimizer keeps the learning rate in its state, as optax.inject_hyperparams does, so "
            "it would ignore annealing. Pass it unwrapped: the rate is already a hyperparameter."
        )


def gradient_step(
    optimizer: OptimizerFactory, learner: Learner, grads: Params, hparams: Hparams
) -> tuple[Learner, Array, Array]:
    """The learner after the step, the norm before clipping, and whether the step was finite."""
    norm = optax.tree.norm(grads)
    limit = hparams["max_grad_norm"]
    scale = jnp.where(norm <= limit, 1.0, limit / norm)
    updates, opt_state = optimizer(hparams["learning_rate"]).update(
        optax.tree.scale(scale, grads), learner.opt_state, learner.params
    )
    params = optax.apply_updates(learner.params, updates)
    finite = jnp.isfinite(norm) & jnp.isfinite(optax.tree.sum(params))
    return Learner(params, opt_state), norm, finite
