"""From hidden states to tokens: sampling, and log-probabilities a few positions at a time.

Logits have a column for each of 50,000 or more tokens, so a batch's would dwarf everything else.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.language.models.layers import product

_MOST_ROWS = 256  # of logits at a time, unless one position of the batch has more
_BLOCK = 256  # tokens


def logits(hidden: Array, embeddings: Array) -> Array:
    return product("...d,vd->...v", hidden, embeddings)


def sample(logits: Array, key: Array) -> tuple[Array, Array]:
    """Draw a token for each row, and return it with its log-probability.

    Drawing a block and then a token in it is exact, and takes a hundredth of the random numbers.
    """
    rows, padding = jnp.arange(len(logits)), [(0, 0), (0, -logits.shape[1] % _BLOCK)]
    blocks = jnp.pad(logits, padding, constant_values=-jnp.inf).reshape(len(rows), -1, _BLOCK)
    totals = jax.nn.logsumexp(blocks, axis=-1)
    block_key, token_key = jax.random.split(key)
    block = jax.random.categorical(block_key, totals)
    offset = jax.random.categorical(token_key, blocks[rows, block])
    log_prob = blocks[rows, block, offset] - jax.nn.logsumexp(totals, axis=-1)
    return (block * _BLOCK + offset).astype(jnp.int32), log_prob


def log_probs(hidden: Array, embeddings: Array, tokens: Array, trains_embeddings: bool) -> Array:
    """Return the log-probability of each of `[batch, time]` tokens, from the states before them."""
    if not trains_embeddings:
        return _with_frozen_embeddings(hidden, jax.lax.stop_gradient(embeddings), tokens)
    return _by_chunks(jax.checkpoint(partial(_log_probs, embeddings)), hidden, tokens)


def _log_probs(embeddings: Array, hidden: Array, tokens: Array) -> Array:
    return _picked(jax.nn.log_softmax(logits(hidden, embeddings)), tokens)


def _picked(values: Array, tokens: Array) -> Array:
    return jnp.take_along_axis(values, tokens[..., None], axis=-1)[..., 0]


@jax.custom_jvp
def _with_frozen_embeddings(hidden: Array, embeddings: Array, tokens: Array) -> Array:
    found: Array = _by_chunks(partial(_log_probs, embeddings), hidden, tokens)
    return found


@_with_frozen_embeddings.defjvp
def _with_gradient(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Take the gradient while the logits are at hand, so they are neither kept nor recomputed.

    By the hidden state, it is the token's embedding minus the expected embedding.
    """
    hidden, embeddings, tokens = primals

    def of_chunk(hidden: Array, tokens: Array) -> tuple[Array, Array]:
        every = jax.nn.log_softmax(logits(hidden, embeddings))
        expected = product("...v,vd->...d", jnp.exp(every), embeddings)
        return _picked(every, tokens), embeddings[tokens] - expected

    found, gradient = _by_chunks(of_chunk, hidden, tokens)
    return found, (gradient * tangents[0]).sum(-1)


def _by_chunks(function: Callable[[Array, Array], Any], hidden: Array, tokens: Array) -> Any:
    """Apply `function` to equal stretches of time. The batch stays whole, as it may be sharded."""
    batch, time = tokens.shape
    chunks = -(-time // max(_MOST_ROWS // batch, 1))

    def split(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, -time % chunks), *[(0, 0)] * (x.ndim - 2)])
        return x.reshape(batch, chunks, -1, *x.shape[2:]).swapaxes(0, 1)

    results = jax.lax.map(lambda chunk: function(*chunk), (split(hidden), split(tokens)))
    return jax.tree.map(lambda x: jax.lax.collapse(x.swapaxes(0, 1), 1, 3)[:, :time], results)
