"""The forward pass of GPT-2 and of the Llama family, with or without a key-value cache."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.language.models.architectures import ACTIVATIONS, Architecture
from purejaxppo.language.models.layers import (
    Shapes,
    Weights,
    attention,
    layer_norm,
    layer_norm_shapes,
    linear,
    linear_shapes,
    of_layer,
    rms_norm,
    split_heads,
)

KeysAndValues = tuple[Array, Array]  # each is [batch, kv_heads, slots, head_size]


class Cache(NamedTuple):
    """The keys and values of the tokens so far."""

    layers: list[KeysAndValues]
    mask: Array  # [batch, slots]: which slots hold a token, as opposed to padding or nothing yet
    filled: Array  # the number of slots that have been written


class _Family(NamedTuple):
    prefix: str  # of the names in a file, except `lm_head`
    embeddings: str
    layers: str
    lora_targets: tuple[str, ...]  # the default: the attention's input projections


_LLAMA = _Family("model.", "embed_tokens.weight", "layers", ("q_proj", "k_proj", "v_proj"))
FAMILIES = {
    "gpt2": _Family("transformer.", "wte.weight", "h", ("c_attn",)),
    "llama": _LLAMA,
    "qwen2": _LLAMA,
}


def hidden_states(
    architecture: Architecture, weights: Weights, tokens: Array, mask: Array, remat: bool = False
) -> Array:
    """Return the last layer's output, `[batch, time, width]`. Padding may be anywhere.

    With `remat`, the backward pass recomputes each layer's activations instead of keeping them.
    """
    return _forward(architecture, weights, tokens, mask, None, remat)[0]


def extend(
    architecture: Architecture, weights: Weights, tokens: Array, mask: Array, cache: Cache | None
) -> tuple[Array, Cache]:
    """Do `hidden_states` for tokens that follow those in `cache`, which must have room for them."""
    return _forward(architecture, weights, tokens, mask, cache, False)


def with_room(cache: Cache, slots: int) -> Cache:
    """Add empty slots to a cache."""
    layers = jax.tree.map(lambda x: jnp.pad(x, [(0, 0), (0, 0), (0, slots), (0, 0)]), cache.layers)
    return Cache(layers, jnp.pad(cache.mask, [(0, 0), (0, slots)]), cache.filled)


def output_embeddings(architecture: Architecture, weights: Weights) -> Array:
    """Return the `[vocabulary, width]` matrix that turns hidden states into logits."""
    family = FAMILIES[architecture.model_type]
    return weights[family.embeddings if architecture.is_tied else "lm_head.weight"]


def _forward(
    architecture: Architecture,
    weights: Weights,
    tokens: Array,
    mask: Array,
    cache: Cache | None,
    remat: bool,
) -> tuple[Array, Cache]:
    family, is_gpt2 = FAMILIES[architecture.model_type], architecture.model_type == "gpt2"
    positions, start, seen = mask.cumsum(axis=1) - mask, jnp.int32(0), mask
    if cache is not None:
        positions, start = positions + cache.mask.sum(1, keepdims=True), cache.filled
        seen = jax.lax.dynamic_update_slice_in_dim(cache.mask, mask, start, axis=1)
    is_earlier = jnp.arange(seen.shape[1]) <= start + jnp.arange(mask.shape[1])[:, None]
    visible = seen[:, None] & is_earlier

    x = weights[family.embeddings][jnp.where(mask, tokens, 0)].astype(jnp.float32)
    if is_gpt2:
        x += weights["wpe.weight"][jnp.where(mask, positions, 0)]
    block = jax.checkpoint(_block, static_argnums=0) if remat else _block
    layers = []
    # A scan would compile sooner, but it copies each layer's weights for every token.
    for index in range(architecture.layers):
        layer = of_layer(weights, f"{family.layers}.{index}.")
        past = None if cache is None else cache.layers[index]
        x, present = block(architecture, layer, x, positions, visible, past, start)
        layers.append(present)
    norm, name = (layer_norm, "ln_f") if is_gpt2 else (rms_norm, "norm")
    return norm(weights, name, x, architecture.epsilon), Cache(layers, seen, start + mask.shape[1])


@partial(jax.jit, static_argnums=0)  # so that all the layers share one trace
def _block(
    architecture: Architecture,
    weights: Weights,
    x: Array,
    positions: Array,
    visible: Array,
    past: KeysAndValues | None,
    start: Array,
) -> tuple[Array, KeysAndValues]:
    is_gpt2 = architecture.model_type == "gpt2"
    project, finish = (_gpt2_inputs, _gpt2_rest) if is_gpt2 else (_llama_inputs, _llama_rest)
    queries, keys, values = project(architecture, weights, x)
    queries = split_heads(queries, architecture.heads)
    keys, values = (split_heads(y, architecture.kv_heads) for y in (keys, values))
    if architecture.frequencies:
        angles = positions[:, None, :, None] * jnp.array(architecture.frequencies, jnp.float32)
        queries, keys = _rotated(queries, angles), _rotated(keys, angles)
    if past is not None:
        keys = jax.lax.dynamic_update_slice_in_dim(past[0], keys, start, axis=2)
        values = jax.lax.dynamic_update_slice_in_dim(past[1], values, start, axis=2)
    attended = attention(queries, keys, values, visible)
    return finish(architecture, weights, x, attended), (keys, values)


def _rotated(x: Array, angles: Array) -> Array:
    """Apply rotary positions (Su et al., 2021). Feature `i` is paired with `i + size / 2`."""
    first, second = jnp.split(x, 2, axis=-1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def _gpt2_inputs(architecture: Architecture, weights: Weights, x: Array) -> list[Array]:
    x = layer_norm(weights, "ln_1", x, architecture.epsilon)
    return jnp.split(linear(weights, "attn.c_attn", x), 3, axis=-1)


def _gpt2_rest(architecture: Architecture, weights: Weights, x: Array, attended: Array) -> Array:
    x += linear(weights, "attn.c_proj", attended)
    inner = linear(weights, "mlp.c_fc", layer_norm(weights, "ln_2", x, architecture.epsilon))
    return x + linear(weights, "mlp.c_proj", ACTIVATIONS[architecture.activation](inner))


def _llama_inputs(architecture: Architecture, weights: Weights, x: Array) -> list[Array]:
    x = rms_norm(weights, "input_layernorm", x, architecture.epsilon)
    return [linear(weights, f"self_attn.{name}_proj", x) for name in "qkv"]


def _llama_rest(architecture: Architecture, weights: Weights, x: Array, attended: Array) -> Array:
    x += linear(weights, "self_attn.o_proj", attended)
    normed = rms_norm(weights, "post_attention_layernorm", x, architecture.epsilon)
    gate = ACTIVATIONS[architecture.activation](linear(weights, "mlp.gate_proj", normed))
    return x + linear(weights, "mlp.down_proj", gate * linear(weights, "mlp.up_proj", normed))


def shapes(architecture: Architecture) -> Shapes:
    """Return the shape of every weight."""
    family, width = FAMILIES[architecture.model_type], architecture.width
    found: Shapes = {family.embeddings: (architecture.vocab_size, width)}
    if not architecture.is_tied:
        found["lm_head.weight"] = found[family.embeddings]
    if architecture.model_type == "gpt2":
        found["wpe.weight"] = (architecture.max_positions, width)
        found |= layer_norm_shapes("ln_f", width)
        layer = _gpt2_shapes(architecture)
    else:
        found["norm.weight"] = (width,)
        layer = _llama_shapes(architecture)
    for index in range(architecture.layers):
        found |= {f"{family.layers}.{index}.{name}": shape for name, shape in layer.items()}
    return found


def _gpt2_shapes(architecture: Architecture) -> Shapes:
    width = architecture.width
    return {
        **layer_norm_shapes("ln_1", width),
        **layer_norm_shapes("ln_2", width),
        **linear_shapes("attn.c_attn", width, 3 * width),
        **linear_shapes("attn.c_proj", width, width),
        **linear_shapes("mlp.c_fc", width, architecture.mlp_width),
        **linear_shapes("mlp.c_proj", architecture.mlp_width, width),
    }


def _llama_shapes(architecture: Architecture) -> Shapes:
    width, inner, size = architecture.width, architecture.mlp_width, architecture.head_size
    sizes = {
        "self_attn.q_proj": (width, architecture.heads * size),
        "self_attn.k_proj": (width, architecture.kv_heads * size),
        "self_attn.v_proj": (width, architecture.kv_heads * size),
        "self_attn.o_proj": (architecture.heads * size, width),
        "mlp.gate_proj": (width, inner),
        "mlp.up_proj": (width, inner),
        "mlp.down_proj": (inner, width),
    }
    found: Shapes = {
        "input_layernorm.weight": (width,),
        "post_attention_layernorm.weight": (width,),
    }
    for name, (inputs, outputs) in sizes.items():
        found |= linear_shapes(name, inputs, outputs, name.endswith(architecture.biased))
    return found
