"""Minibatch gradient descent in plain JAX: shuffle, differentiate, clip, and step with Adam.

It works on any loss and any device. By default a CPU runs a C++ copy of it for PPO, which is
checked against this code. `kernel="xla"` always runs this code.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from purejaxppo.core.optimizers import Choice, check_optax, cpu_padding, optax_factory
from purejaxppo.core.types import AdamState, Hparams, Metrics, Params, PyTree
from purejaxppo.util.platforms import on_accelerator
from purejaxppo.util.replicas import mean_across, scan

# From parameters and a minibatch to the loss and the metrics of each sample.
Loss = Callable[[Params, PyTree], tuple[Array, Metrics]]
B1, B2, EPS = 0.9, 0.999, 1e-5  # Adam's
_TINY = 1e-30  # under Adam's root, so that a meta-gradient is finite where a gradient is 0


def minibatch_indices(key: Array, num_epochs: int, num_minibatches: int, size: int) -> Array:
    """Shuffle: return `[num_epochs * num_minibatches, size]` indices, each once in an epoch.

    `jax.random.permutation` sorts, which is many times slower than this. The batch is laid out as a
    grid. Rotating every row, then every column, by its own random amount is a bijection (a Feistel
    round), and three rounds mix the grid well.
    """
    total = num_minibatches * size
    height = next(rows for rows in range(math.isqrt(total), 0, -1) if total % rows == 0)
    width = total // height
    if height < 4:  # so flat a grid, as that of a prime, would be little more than rotated
        shuffle = jax.vmap(lambda key: jax.random.permutation(key, total))
        return shuffle(jax.random.split(key, num_epochs)).reshape(-1, size)

    salts = jax.random.bits(key, (3, 2, num_epochs, 1, 1), jnp.uint32)
    row, column = jnp.indices((height, width), jnp.uint32)
    for row_salt, column_salt in salts:
        column = (column + _hash(row ^ row_salt)) % width
        row = (row + _hash(column ^ column_salt)) % height
    return (row * width + column).astype(jnp.int32).reshape(-1, size)


def _hash(x: Array) -> Array:
    """Apply MurmurHash3's finaliser, and drop one bit so that adding an index can't overflow."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return (x ^ (x >> 16)) >> 1


class StepMetrics(NamedTuple):
    names: tuple[str, ...]  # those of the loss's metrics, and "grad_norm"
    rows: Array  # for each step: each metric's mean, then flags for "counts" and "is not finite"

    def summary(self) -> Metrics:
        """Average over the finite steps, up to the one past `target_kl`. Count the skipped."""
        values, used, skipped = self.rows[:, :-2], self.rows[:, -2], self.rows[:, -1]
        means = dict(zip(self.names, values.mean(axis=0, where=used[:, None] > 0), strict=True))
        return means | {"skipped_steps": skipped.sum().astype(jnp.int32)}


class Optimized(NamedTuple):
    params: Params
    opt_state: PyTree
    metrics: StepMetrics


def descend(
    loss: Loss,
    optimizer: "Optimizer",
    opt_state: PyTree,
    batch: PyTree,
    minibatches: Array | None,
    hparams: Hparams,
    gradient_at: Params | None = None,
) -> Optimized:
    """Take one gradient step on the mean of `loss` for each minibatch.

    A step that is not finite is skipped. Once the loss's `approx_kl` passes `target_kl`, that step
    and all later ones are dropped.

    Args:
        loss: What to minimise.
        optimizer: It holds the parameters to start from.
        opt_state: From `init_optimizer`, or from the last call.
        batch: Arrays with the samples on their first axis.
        minibatches: `[steps, size]` indices of samples, or None for one step on all of them.
        hparams: The update's numbers, with `learning_rate` already annealed.
        gradient_at: Stale parameters to differentiate at in place of the current ones, for A3C.
    """
    names: list[str] = []

    def mean_loss(flat_params: Array, indices: Array | None) -> tuple[Array, Array]:
        minibatch = batch
        if indices is not None:
            minibatch = jax.tree.map(lambda x: x.at[indices].get(mode="promise_in_bounds"), batch)
        losses, metrics = loss(optimizer.unflatten(flat_params), minibatch)
        names[:] = metrics
        return losses.mean(), jnp.stack([x.ravel() for x in metrics.values()], dtype="float32")

    def step(carry: tuple[FlatState, Array], indices: Array | None) -> PyTree:
        state, going = carry
        at = state.flat_params if gradient_at is None else optimizer.flatten(gradient_at)
        grads, metrics = jax.grad(mean_loss, has_aux=True)(at, indices)
        grads, means = mean_across((grads, metrics.mean(axis=1)))  # over its devices, if many
        finite_metrics, past_target = jnp.isfinite(means.sum()), jnp.array(False)
        if "approx_kl" in names:
            past_target = means[names.index("approx_kl")] > hparams["target_kl"]
        wanted = going & finite_metrics & ~past_target
        state, grad_norm, finite = optimizer.step(state, grads, hparams, wanted)
        finite &= finite_metrics
        # One row, because each array that a scan collects costs a GPU a launch in every step.
        row = jnp.hstack([means, grad_norm, going & finite, going & ~finite])
        return (state, going & ~(finite & past_target)), row

    start = optimizer.start(opt_state), jnp.array(True)
    (state, _), rows = scan(step, start, minibatches, 1 if minibatches is None else None)
    return Optimized(*optimizer.finish(state), StepMetrics((*names, "grad_norm"), rows))


class AdamStep(NamedTuple):
    """The scalars of one step of Adam. A kernel reads them in this order."""

    taken: ArrayLike  # if 0, nothing changes, even where the gradient is NaN
    grad_scale: ArrayLike
    mean_weight: ArrayLike
    square_weight: ArrayLike
    learning_rate: ArrayLike
    eps: ArrayLike


Vectors = tuple[Array, Array, Array]  # the parameters, the mean gradient and its mean square
AdamPass = Callable[[Vectors, Array, AdamStep], Vectors]


def plain_adam(vectors: Vectors, grads: Array, step: AdamStep) -> Vectors:
    """Take a step of Adam (Kingma and Ba, 2015), unless it is not `taken`.

    Undoing a step of `optax.adam` instead would cost a tenth of a run with many seeds.
    """
    params, mean, square = vectors
    taken, grads = step.taken != 0, grads * step.grad_scale
    mean = jnp.where(taken, mean + step.mean_weight * (grads - mean), mean)
    square = jnp.where(taken, square + step.square_weight * (grads**2 - square), square)
    if not on_accelerator():  # without the barrier, a CPU computes both moments twice
        mean, square = jax.lax.optimization_barrier((mean, square))
    change = step.learning_rate * mean / (jnp.sqrt(square + _TINY) + step.eps)
    return jnp.where(taken, params - change, params), mean, square


def bias_corrected(learning_rate: Array, steps: Array) -> tuple[Array, Array]:
    """Fold Adam's bias corrections into its learning rate and epsilon, which saves a division."""
    first = -jnp.expm1((steps + 1) * math.log(B1))
    second = jnp.sqrt(-jnp.expm1((steps + 1) * math.log(B2)))
    return learning_rate * second / first, EPS * second


def init_optimizer(choice: Choice, params: Params, learning_rate: Array) -> PyTree:
    """Return the first state of `Config.optimizer`, or raise `ValueError` if it can't step."""
    if factory := optax_factory(choice):
        check_optax(factory, params, learning_rate)
        return factory(learning_rate).init(params)
    layout = tuple((jax.tree_util.keystr(k), x.shape) for k, x in jax.tree.leaves_with_path(params))
    zeros = jnp.zeros_like(ravel_pytree(params)[0])
    return AdamState(jnp.float32(0), zeros, jnp.zeros_like(zeros), layout)


class FlatState(NamedTuple):
    flat_params: Array
    opt_state: PyTree


class Optimizer:
    """`Config.optimizer` on all parameters as one vector, so that a step takes few launches."""

    def __init__(self, choice: Choice, params: Params, adam_pass: AdamPass = plain_adam) -> None:
        self._optax, self._adam_pass = optax_factory(choice), adam_pass
        self._flat_params, self._unflatten = ravel_pytree(params)
        self._size = len(self._flat_params)
        self._padding = (
            cpu_padding(self._size) if adam_pass is plain_adam and not self._optax else 0
        )

    def step(
        self, state: FlatState, grads: Array, hparams: Hparams, wanted: Array
    ) -> tuple[FlatState, Array, Array]:
        """Clip the gradient to `max_grad_norm`, and take the step if it is `wanted` and finite.

        Returns:
            The next state, the gradient's norm before clipping, and whether the step is finite.
        """
        norm, learning_rate = jnp.linalg.norm(grads), hparams["learning_rate"]
        scale = 1 / jnp.maximum(norm / hparams["max_grad_norm"], 1)
        finite = jnp.isfinite(norm) & jnp.isfinite(scale) & jnp.isfinite(learning_rate)
        if self._optax:  # it may treat layers differently, so it is shown the tree
            updates, opt_state = self._optax(learning_rate).update(
                self.unflatten(scale * grads), state.opt_state, self.unflatten(state.flat_params)
            )
            after = FlatState(state.flat_params + ravel_pytree(updates)[0], opt_state)
            finite &= jnp.isfinite(after.flat_params).all()
            return optax.tree.where(wanted & finite, after, state), norm, finite

        # Adam's step is bounded by the learning rate, so its result needs no check.
        adam, taken = state.opt_state, wanted & finite
        step = AdamStep(taken, scale, 1 - B1, 1 - B2, *bias_corrected(learning_rate, adam.steps))
        vectors = state.flat_params, adam.mean, adam.mean_square
        flat_params, mean, mean_square = self._adam_pass(vectors, grads, step)
        adam = adam.replace(steps=adam.steps + taken, mean=mean, mean_square=mean_square)
        return FlatState(flat_params, adam), norm, finite

    def start(self, opt_state: PyTree) -> FlatState:
        state = FlatState(self._flat_params, opt_state)
        return self._on_vectors(lambda vector: jnp.pad(vector, (0, self._padding)), state)

    def finish(self, state: FlatState) -> tuple[Params, PyTree]:
        state = self._on_vectors(lambda vector: vector[: self._size], state)
        return self.unflatten(state.flat_params), state.opt_state

    def flatten(self, params: Params) -> Array:
        return jnp.pad(ravel_pytree(params)[0], (0, self._padding))

    def unflatten(self, vector: Array) -> Params:
        return self._unflatten(jnp.split(vector, [self._size])[0] if self._padding else vector)

    def _on_vectors(self, function: Callable[[Array], Array], state: FlatState) -> FlatState:
        return jax.tree.map(lambda x: function(x) if self._padding and x.ndim else x, state)
