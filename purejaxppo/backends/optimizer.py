"""One guarded gradient step: clip, apply the optimiser, and notice what is not finite.

Adam (Kingma and Ba, 2015) is written out, with a step that can be dropped. Dropping a step of
`optax.adam` afterwards costs a tenth of the whole run when there are many seeds.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from purejaxppo.config import Config
from purejaxppo.core.types import Hparams, Params, PyTree
from purejaxppo.util.errors import summarize
from purejaxppo.util.platforms import on_accelerator

B1, B2, EPS = 0.9, 0.999, 1e-5
_TINY = 1e-30  # under the root, so that a meta-gradient is finite where a gradient is 0
# XLA shares a long vector among CPU threads, and runs five times slower if the shares are unequal.
_THREADED = 20_000
_EVEN_SPLIT = 840  # a multiple of 1 to 8


class AdamState(struct.PyTreeNode):
    steps: Array
    mean: Array
    mean_square: Array
    # The path and shape of each parameter in those vectors, so that files can name the pieces.
    layout: tuple[tuple[str, tuple[int, ...]], ...] = struct.field(pytree_node=False, repr=False)


class AdamStep(NamedTuple):
    """The scalars of one step. A kernel reads them in this order."""

    taken: ArrayLike  # if 0, nothing changes, even where the gradient is NaN
    grad_scale: ArrayLike
    mean_weight: ArrayLike
    square_weight: ArrayLike
    rate: ArrayLike
    eps: ArrayLike


Vectors = tuple[Array, Array, Array]  # the parameters, the mean gradient and its mean square
AdamPass = Callable[[Vectors, Array, AdamStep], Vectors]


def init_adam(params: Params, flat_params: Array) -> AdamState:
    layout = tuple((jax.tree_util.keystr(k), x.shape) for k, x in jax.tree.leaves_with_path(params))
    mean, mean_square = jnp.zeros_like(flat_params), jnp.zeros_like(flat_params)
    return AdamState(jnp.float32(0), mean, mean_square, layout)


def adam_step(
    adam_pass: AdamPass,
    params: Array,
    state: AdamState,
    grads: Array,
    *,
    grad_scale: Array,
    rate: Array,
    taken: Array,
) -> tuple[Array, AdamState]:
    """Return the parameters and state after the step if it is `taken`, and as they were if not."""
    step = AdamStep(taken, grad_scale, 1 - B1, 1 - B2, *bias_corrected(rate, state.steps))
    params, mean, mean_square = adam_pass((params, state.mean, state.mean_square), grads, step)
    return params, state.replace(steps=state.steps + taken, mean=mean, mean_square=mean_square)


def bias_corrected(rate: Array, steps: Array) -> tuple[Array, Array]:
    """Move the corrections onto the rate and epsilon, to leave one division for each parameter."""
    first = -jnp.expm1((steps + 1) * math.log(B1))
    second = jnp.sqrt(-jnp.expm1((steps + 1) * math.log(B2)))
    return rate * second / first, EPS * second


def plain_adam(vectors: Vectors, grads: Array, step: AdamStep) -> Vectors:
    params, mean, square = vectors
    taken, grads = step.taken != 0, grads * step.grad_scale
    mean = jnp.where(taken, mean + step.mean_weight * (grads - mean), mean)
    square = jnp.where(taken, square + step.square_weight * (grads**2 - square), square)
    if not on_accelerator():
        # Without the barrier, a CPU copies both moments and computes them twice.
        mean, square = jax.lax.optimization_barrier((mean, square))
    change = step.rate * mean / (jnp.sqrt(square + _TINY) + step.eps)
    return jnp.where(taken, params - change, params), mean, square


def muon(rate: Array) -> optax.GradientTransformation:
    """Orthogonalise each matrix's step (Jordan et al., 2024), at the size of Adam's steps.

    Adam trains the biases and the other vectors.
    """
    return optax.contrib.muon(rate, consistent_rms=0.2, adam_learning_rate=rate)


def _from_optax(choice: str | Callable[[Any], Any]) -> Callable[[Any], Any] | None:
    """Return None for our own Adam."""
    return choice if callable(choice) else {"adam": None, "muon": muon}[choice]


def init_optimizer(choice: str | Callable[[Any], Any], params: Params, rate: Array) -> PyTree:
    """Return the first state, or raise `ValueError` if the user's optimiser can't take a step."""
    if (optimizer := _from_optax(choice)) is None:
        return init_adam(params, ravel_pytree(params)[0])
    _check(optimizer, params, rate)
    return optimizer(rate).init(params)


class FlatState(NamedTuple):
    """What a gradient step changes."""

    flat_params: Array
    opt_state: PyTree


class Optimizer:
    """`Config.optimizer`, acting on all parameters as one vector.

    A step then takes a few kernels, instead of a few for each array.
    """

    def __init__(
        self, choice: str | Callable[[Any], Any], params: Params, adam_pass: AdamPass = plain_adam
    ) -> None:
        self._from_optax, self._adam_pass = _from_optax(choice), adam_pass
        self._flat_params, self._unflatten = ravel_pytree(params)
        self._size = len(self._flat_params)
        is_threaded = adam_pass is plain_adam and not (self._from_optax or on_accelerator())
        self._padding = -self._size % _EVEN_SPLIT if is_threaded and self._size > _THREADED else 0

    def start(self, opt_state: PyTree) -> FlatState:
        state = FlatState(self._flat_params, opt_state)
        return self._on_vectors(lambda vector: jnp.pad(vector, (0, self._padding)), state)

    def finish(self, state: FlatState) -> tuple[Params, PyTree]:
        flat_params, opt_state = self._on_vectors(lambda vector: vector[: self._size], state)
        return self.unflatten(flat_params), opt_state

    def flatten(self, params: Params) -> Array:
        return jnp.pad(ravel_pytree(params)[0], (0, self._padding))

    def unflatten(self, vector: Array) -> Params:
        return self._unflatten(jnp.split(vector, [self._size])[0] if self._padding else vector)

    def _on_vectors(self, function: Callable[[Array], Array], state: FlatState) -> FlatState:
        return jax.tree.map(lambda x: function(x) if self._padding and x.ndim else x, state)

    def step(
        self, state: FlatState, grads: Array, hparams: Hparams, wanted: Array
    ) -> tuple[FlatState, Array, Array]:
        """Return the next state, the norm before clipping, and whether the step is finite.

        The step is taken only if it is both finite and `wanted`.
        """
        norm, rate = jnp.linalg.norm(grads), hparams["learning_rate"]
        scale = 1 / jnp.maximum(norm / hparams["max_grad_norm"], 1)
        finite = jnp.isfinite(norm) & jnp.isfinite(scale) & jnp.isfinite(rate)
        if self._from_optax is None:
            # Adam's step is bounded by the rate, so its result needs no check.
            stepped = adam_step(
                self._adam_pass,
                *state,
                grads,
                grad_scale=scale,
                rate=rate,
                taken=wanted & finite,
            )
            return FlatState(*stepped), norm, finite

        # Another optimiser may treat layers differently, so it is shown the tree.
        updates, opt_state = self._from_optax(rate).update(
            self.unflatten(scale * grads), state.opt_state, self.unflatten(state.flat_params)
        )
        after = FlatState(state.flat_params + ravel_pytree(updates)[0], opt_state)
        finite &= jnp.isfinite(after.flat_params).all()
        return optax.tree.where(wanted & finite, after, state), norm, finite


def _check(optimizer: Callable[[Any], Any], params: Params, learning_rate: Array) -> None:
    def first_step(params: Params, learning_rate: Array) -> PyTree:
        transformation = optimizer(learning_rate)
        return transformation.update(params, transformation.init(params), params)[1]

    try:
        state = jax.eval_shape(first_step, params, learning_rate)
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


def decayed(config: Config, params: Params, learning_rate: Array) -> Params:
    """Shrink the network's matrices as far as AdamW would in so many steps (Loshchilov, 2019).

    It acts once for a whole update, so it suits any optimiser, and the kernels need not know of it.
    """
    factor = jnp.exp(-learning_rate * config.weight_decay * config.gradient_steps)

    def shrink(x: Array) -> Array:
        return (factor * x).astype(x.dtype) if x.ndim > 1 else x

    return {
        part: arrays if part == "extensions" else jax.tree.map(shrink, arrays)
        for part, arrays in params.items()
    }
