"""One guarded gradient step: clip, apply the optimiser, and notice what is not finite."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from purejaxppo.errors import summarize
from purejaxppo.types import Hparams, Params, PyTree

ADAM_EPS = 1e-5


class Learner(NamedTuple):
    """What a gradient step changes."""

    flat_params: Array
    opt_state: PyTree


class Optimizer:
    """`Config.optimizer`, acting on all parameters as one vector.

    A step then takes a few kernels, instead of a few for each array.
    """

    def __init__(self, choice: str | Callable[[Any], Any], params: Params) -> None:
        self._from_user = choice if callable(choice) else None
        self.flat_params, self.unflatten = ravel_pytree(params)

    def init(self, learning_rate: Array) -> PyTree:
        """The first state, or a `ValueError` if the user's optimiser can't take a step."""
        if self._from_user:
            self._check(learning_rate)
        return self._transformation(learning_rate).init(self.flat_params)

    def step(
        self, learner: Learner, grads: Array, hparams: Hparams
    ) -> tuple[Learner, Array, Array]:
        """The learner after the step, the norm before clipping, and whether all was finite."""
        norm = jnp.linalg.norm(grads)
        scale = 1 / jnp.maximum(norm / hparams["max_grad_norm"], 1)
        updates, opt_state = self._transformation(hparams["learning_rate"]).update(
            scale * grads, learner.opt_state, learner.flat_params
        )
        stepped = Learner(learner.flat_params + updates, opt_state)
        finite = jnp.isfinite(norm) & jnp.isfinite(hparams["learning_rate"])
        if self._from_user:
            # Adam's step is bounded by the rate, so it is spared this pass over the result.
            finite &= jnp.isfinite(stepped.flat_params).all()
        return stepped, norm, finite

    def _transformation(self, learning_rate: Array) -> optax.GradientTransformation:
        if not self._from_user:
            return optax.adam(learning_rate, eps=ADAM_EPS)
        # A user's optimiser may treat layers differently, so it is shown the tree.
        on_tree, unflatten = self._from_user(learning_rate), self.unflatten

        def update(grads: Array, state: PyTree, flat_params: Array) -> tuple[Array, PyTree]:
            updates, state = on_tree.update(unflatten(grads), state, unflatten(flat_params))
            return ravel_pytree(updates)[0], state

        return optax.GradientTransformation(lambda flat: on_tree.init(unflatten(flat)), update)

    def _check(self, learning_rate: Array) -> None:
        def first_step(flat: Array, learning_rate: Array) -> PyTree:
            transformation = self._transformation(learning_rate)
            return transformation.update(flat, transformation.init(flat), flat)[1]

        try:
            state = jax.eval_shape(first_step, self.flat_params, learning_rate)
        except Exception as error:
            raise ValueError(
                "optimizer must be a function from a traced learning rate to an optax "
                "transformation that needs only gradients and parameters, but it raised "
                f"{summarize(error)}"
            ) from error
        if optax.tree_utils.tree_get_all_with_path(state, "learning_rate"):
            raise ValueError(
                "optimizer keeps the learning rate in its state, as optax.inject_hyperparams "
                "does, so it would ignore annealing. Pass it unwrapped: the rate is already a "
                "hyperparameter."
            )
