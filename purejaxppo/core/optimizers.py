"""What `sgd.py` needs only at times: optax's optimisers, weight decay, and padding for a CPU."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from purejaxppo.config import Config
from purejaxppo.core.types import Params, PyTree
from purejaxppo.util.errors import summarize
from purejaxppo.util.platforms import on_accelerator

OptaxFactory = Callable[[Any], Any]  # from a learning rate to an optax transformation
Choice = str | OptaxFactory  # as in `Config.optimizer`

_THREADED = 20_000  # XLA shares a longer vector among the CPU's threads
_EVEN_SPLIT = 840  # a multiple of 1 to 8


def muon(learning_rate: Array) -> optax.GradientTransformation:
    """Orthogonalise each matrix's step (Jordan et al., 2024), at the size of Adam's steps.

    Adam trains the biases and the other vectors.
    """
    return optax.contrib.muon(learning_rate, consistent_rms=0.2, adam_learning_rate=learning_rate)


def optax_factory(choice: Choice) -> OptaxFactory | None:
    """Return the optimiser's factory, or None for the Adam in `sgd.py`."""
    return choice if callable(choice) else {"adam": None, "muon": muon}[choice]


def check_optax(factory: OptaxFactory, params: Params, learning_rate: Array) -> None:
    """Raise `ValueError` unless the optimiser can take a step and follows the learning rate."""

    def first_step(params: Params, learning_rate: Array) -> PyTree:
        transformation = factory(learning_rate)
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
            "it would ignore annealing. Pass it unwrapped: the learning rate is already a "
            "hyperparameter."
        )


def with_weight_decay(config: Config, params: Params, learning_rate: Array) -> Params:
    """Shrink the network's matrices as far as AdamW would in one update (Loshchilov, 2019).

    The decay is applied once for a whole update, so it suits any optimiser, and the kernels need
    not know of it.
    """
    factor = jnp.exp(-learning_rate * config.weight_decay * config.gradient_steps)

    def shrink(x: Array) -> Array:
        return (factor * x).astype(x.dtype) if x.ndim > 1 else x

    return {
        part: arrays if part == "extensions" else jax.tree.map(shrink, arrays)
        for part, arrays in params.items()
    }


def cpu_padding(size: int) -> int:
    """Return how many zeros to add to Adam's vectors, so that a CPU's threads get equal shares.

    With unequal shares, XLA's pass over them is five times slower.
    """
    return -size % _EVEN_SPLIT if size > _THREADED and not on_accelerator() else 0
