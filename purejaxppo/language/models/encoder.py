"""The forward pass of a BERT, RoBERTa or DistilBERT sequence classifier."""

from collections.abc import Callable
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
    split_heads,
)

TOKEN_TYPES = "embeddings.token_type_embeddings.weight"
_WORDS, _POSITIONS = "embeddings.word_embeddings.weight", "embeddings.position_embeddings.weight"


class _Layout(NamedTuple):
    """What an architecture calls each part. They all compute the same, up to the head."""

    layers: str
    projections: tuple[str, str, str]  # queries, keys and values
    attention_output: str
    attention_norm: str
    mlp_input: str
    mlp_output: str
    mlp_norm: str
    pooler: str
    pooler_activation: Callable[[Array], Array]
    classifier: str


_BERT = _Layout(
    layers="encoder.layer",
    projections=("attention.self.query", "attention.self.key", "attention.self.value"),
    attention_output="attention.output.dense",
    attention_norm="attention.output.LayerNorm",
    mlp_input="intermediate.dense",
    mlp_output="output.dense",
    mlp_norm="output.LayerNorm",
    pooler="pooler.dense",
    pooler_activation=jnp.tanh,
    classifier="classifier",
)
LAYOUTS = {
    "bert": _BERT,
    "roberta": _BERT._replace(pooler="classifier.dense", classifier="classifier.out_proj"),
    "distilbert": _Layout(
        layers="transformer.layer",
        projections=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        attention_output="attention.out_lin",
        attention_norm="sa_layer_norm",
        mlp_input="ffn.lin1",
        mlp_output="ffn.lin2",
        mlp_norm="output_layer_norm",
        pooler="pre_classifier",
        pooler_activation=jax.nn.relu,
        classifier="classifier",
    ),
}


def class_logits(architecture: Architecture, weights: Weights, tokens: Array, mask: Array) -> Array:
    """Return `[batch, labels]` for tokens that are padded at the end."""
    layout = LAYOUTS[architecture.model_type]
    x = weights[_WORDS][tokens].astype(jnp.float32)
    x += weights[_POSITIONS][architecture.first_position :][: tokens.shape[1]]
    if TOKEN_TYPES in weights:
        x += weights[TOKEN_TYPES][0]
    x = layer_norm(weights, "embeddings.LayerNorm", x, architecture.epsilon)
    for index in range(architecture.layers):
        # The head reads only the first position, so the last layer computes no other.
        wanted = x[:, :1] if index == architecture.layers - 1 else x
        x = _block(architecture, of_layer(weights, f"{layout.layers}.{index}."), wanted, x, mask)
    pooled = layout.pooler_activation(linear(weights, layout.pooler, x[:, 0]))
    return linear(weights, layout.classifier, pooled)


@partial(jax.jit, static_argnums=0)
def _block(
    architecture: Architecture, weights: Weights, x: Array, context: Array, mask: Array
) -> Array:
    layout, epsilon = LAYOUTS[architecture.model_type], architecture.epsilon
    queries, keys, values = (
        split_heads(linear(weights, name, inputs), architecture.heads)
        for name, inputs in zip(layout.projections, (x, context, context), strict=True)
    )
    x += linear(weights, layout.attention_output, attention(queries, keys, values, mask[:, None]))
    x = layer_norm(weights, layout.attention_norm, x, epsilon)
    inner = ACTIVATIONS[architecture.activation](linear(weights, layout.mlp_input, x))
    x += linear(weights, layout.mlp_output, inner)
    return layer_norm(weights, layout.mlp_norm, x, epsilon)


def shapes(architecture: Architecture, labels: int, token_types: int) -> Shapes:
    """Return the shape of every weight."""
    layout, width = LAYOUTS[architecture.model_type], architecture.width
    layer = {
        **layer_norm_shapes(layout.attention_norm, width),
        **layer_norm_shapes(layout.mlp_norm, width),
        **linear_shapes(layout.mlp_input, width, architecture.mlp_width),
        **linear_shapes(layout.mlp_output, architecture.mlp_width, width),
    }
    for name in (*layout.projections, layout.attention_output):
        layer |= linear_shapes(name, width, width)
    found = {
        _WORDS: (architecture.vocab_size, width),
        _POSITIONS: (architecture.first_position + architecture.max_positions, width),
        **layer_norm_shapes("embeddings.LayerNorm", width),
        **linear_shapes(layout.pooler, width, width),
        **linear_shapes(layout.classifier, width, labels),
    }
    if architecture.model_type != "distilbert":
        found[TOKEN_TYPES] = (token_types, width)
    for index in range(architecture.layers):
        found |= {f"{layout.layers}.{index}.{name}": shape for name, shape in layer.items()}
    return found
