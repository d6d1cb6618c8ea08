"""An optimiser's moments as the flat vectors that a kernel updates, and its numbers for each step.

Adam's state is in that form already. Muon's is Optax's, which has one part for the matrices and
another, a Nesterov Adam, for all other arrays.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxppo.core import sgd
from purejaxppo.core.types import AdamState, Params, PyTree

_MUON_DECAY = 0.95


def optimizer_of(opt_state: PyTree) -> str:
    """Return the `Config.optimizer` that a kernel's state belongs to."""
    return "adam" if isinstance(opt_state, AdamState) else "muon"


def flat_moments(opt_state: PyTree, params: Params) -> AdamState:
    """Return the moments as vectors over all parameters. Muon has no mean square for a matrix."""
    if isinstance(opt_state, AdamState):
        return opt_state
    of_matrices, of_vectors = _parts(opt_state)

    def flat(matrices: PyTree, vectors: PyTree) -> Array:
        matrices, vectors = jax.tree.leaves(matrices), jax.tree.leaves(vectors)
        arrays = [(matrices if x.ndim == 2 else vectors).pop(0) for x in jax.tree.leaves(params)]
        return jnp.concatenate([x.ravel() for x in arrays])

    mean = flat(of_matrices.mu, of_vectors.mu)
    mean_square = flat(jax.tree.map(jnp.zeros_like, of_matrices.mu), of_vectors.nu)
    return AdamState(of_matrices.count, mean, mean_square, layout=())


def with_moments(opt_state: PyTree, params: Params, moments: AdamState) -> PyTree:
    """Undo `flat_moments`: return `opt_state` with these moments and this count of steps."""
    if isinstance(opt_state, AdamState):
        return moments.replace(layout=opt_state.layout)
    of_matrices, of_vectors = _parts(opt_state)
    arrays = jax.tree.leaves(params)
    starts = np.cumsum([0, *(x.size for x in arrays)])

    def split(vector: Array, like: PyTree, matrices: bool) -> PyTree:
        pieces = [
            vector[start : start + x.size].reshape(x.shape)
            for start, x in zip(starts, arrays, strict=False)
            if (x.ndim == 2) == matrices
        ]
        return jax.tree.unflatten(jax.tree.structure(like), pieces)

    count = moments.steps.astype(of_matrices.count.dtype)
    new_parts = {
        type(of_matrices): of_matrices._replace(
            count=count, mu=split(moments.mean, of_matrices.mu, matrices=True)
        ),
        type(of_vectors): of_vectors._replace(
            count=count,
            mu=split(moments.mean, of_vectors.mu, matrices=False),
            nu=split(moments.mean_square, of_vectors.nu, matrices=False),
        ),
    }
    return jax.tree.map(
        lambda x: new_parts.get(type(x), x), opt_state, is_leaf=lambda x: type(x) in new_parts
    )


def step_numbers(opt_state: PyTree, learning_rate: Array, steps: int) -> Array:
    """Return a row for each coming step: Adam's learning rate and epsilon, or a `MuonStep`."""
    taken = jnp.arange(steps, dtype=jnp.float32)
    if isinstance(opt_state, AdamState):
        corrected = sgd.bias_corrected(learning_rate, opt_state.steps + taken)
        return jnp.stack(corrected, 1, dtype=jnp.float32)
    of_matrices, _ = _parts(opt_state)
    count = of_matrices.count + 1 + taken

    def nesterov_weights(decay: float) -> tuple[Array, Array]:
        return decay / (1 - decay ** (count + 1)), (1 - decay) / (1 - decay**count)

    numbers = (
        learning_rate,
        *nesterov_weights(_MUON_DECAY),
        *nesterov_weights(sgd.B1),
        1 / (1 - sgd.B2**count),
        *of_matrices.ns_coeffs,
    )
    return jnp.stack(jnp.broadcast_arrays(*numbers), 1, dtype=jnp.float32)


def _parts(opt_state: Any) -> tuple[Any, Any]:
    """Return Muon's state for the matrices, and its Adam's for the other arrays."""
    inner = opt_state.inner_states
    return inner["muon"].inner_state[0], inner["adam"].inner_state[0]
