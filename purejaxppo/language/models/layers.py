"""The layers that all the models share. Weights are a flat dict, under transformers' names.

A linear layer's matrix is `[inputs, outputs]`. It may be bfloat16, but its result is float32.
"""

import jax
import jax.numpy as jnp
from jax import Array

Weights = dict[str, Array]
Shapes = dict[str, tuple[int, ...]]

_LORA_ALPHA = 16


def product(subscripts: str, x: Array, matrix: Array) -> Array:
    """Multiply in the matrix's precision, and sum in float32."""
    return jnp.einsum(
        subscripts, x.astype(matrix.dtype), matrix, preferred_element_type=jnp.float32
    )


def linear(weights: Weights, name: str, x: Array) -> Array:
    """Apply a linear layer, with its low-rank adapter (Hu et al., 2021) if it has one.

    The adapter is not added to the matrix, so agents under `vmap` share one copy of that.
    """
    y = product("...i,io->...o", x, weights[f"{name}.weight"])
    if f"{name}.lora_a" in weights:
        y += x @ weights[f"{name}.lora_a"] @ scaled_lora_b(weights, name)
    return y + weights[f"{name}.bias"] if f"{name}.bias" in weights else y


def scaled_lora_b(weights: Weights, name: str) -> Array:
    lora_b = weights[f"{name}.lora_b"]
    return lora_b * (_LORA_ALPHA / len(lora_b))


def layer_norm(weights: Weights, name: str, x: Array, epsilon: float) -> Array:
    centred = x - x.mean(-1, keepdims=True)
    return rms_norm(weights, name, centred, epsilon) + weights[f"{name}.bias"]


def rms_norm(weights: Weights, name: str, x: Array, epsilon: float) -> Array:
    return unit_rms(x, epsilon) * weights[f"{name}.weight"]


def unit_rms(x: Array, epsilon: float = 1e-6) -> Array:
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon)


def split_heads(x: Array, heads: int) -> Array:
    """Turn `[batch, time, heads * size]` into `[batch, heads, time, size]`."""
    return x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)


def attention(queries: Array, keys: Array, values: Array, visible: Array) -> Array:
    """Attend, where several heads of queries may share one head of keys and values.

    Args:
        queries: `[batch, heads, time, size]`.
        keys: `[batch, kv_heads, slots, size]`, as are the values.
        values: See `keys`.
        visible: `[batch, time, slots]`: which slots each query may read.

    Returns:
        `[batch, time, heads * size]`.
    """
    batch, heads, time, size = queries.shape
    grouped = queries.reshape(batch, keys.shape[1], -1, time, size) * size**-0.5
    scores = product("bkgtd,bksd->bkgts", grouped, keys)
    # With minus infinity, a padded query that sees nothing would give NaN.
    probabilities = jax.nn.softmax(jnp.where(visible[:, None, None], scores, -1e30))
    mixed = product("bkgts,bksd->bkgtd", probabilities, values)
    return mixed.reshape(batch, heads, time, size).swapaxes(1, 2).reshape(batch, time, -1)


def of_layer(weights: Weights, prefix: str) -> Weights:
    """Return the weights whose names start with `prefix`, without it."""
    return {name.removeprefix(prefix): x for name, x in weights.items() if name.startswith(prefix)}


def linear_shapes(name: str, inputs: int, outputs: int, has_bias: bool = True) -> Shapes:
    bias: Shapes = {f"{name}.bias": (outputs,)} if has_bias else {}
    return {f"{name}.weight": (inputs, outputs), **bias}


def layer_norm_shapes(name: str, width: int) -> Shapes:
    return {f"{name}.weight": (width,), f"{name}.bias": (width,)}
