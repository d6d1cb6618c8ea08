"""Scoring episodes with a model that has another tokenizer than the policy.

The host turns the tokens into text and back. How many that gives isn't known when the program is
compiled, so it has a variant for each of a few lengths, and runs the shortest that fits.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.language.data import Text
from purejaxppo.language.episodes import Episodes, padded, response_texts
from purejaxppo.language.rewards import Corpus, on_host
from purejaxppo.util.errors import blamed_on

Scorer = Callable[[Any, Array, Array], Array]  # from a model, tokens and their mask to `[batch]`

_SPARE_TOKENS = 4  # for those that a tokenizer adds
_MOST_GROWTH = 32  # no tokenizer makes this many times the tokens of another


def score_as_text(
    episodes: Episodes,
    corpus: Corpus,
    encode: Callable[[Text, str], list[int]],
    scorer: Scorer,
    model: Any,
    max_positions: int,
) -> Array:
    """Score `encode(prompt, response)` for each episode, with padding at the end."""
    usual = episodes.prompt.shape[1] + episodes.response.shape[1]
    wanted = (usual + usual // 4, 2 * usual, _MOST_GROWTH * usual)
    lengths = tuple(sorted({min(length + _SPARE_TOKENS, max_positions) for length in wanted}))

    def retokenize(episodes: Episodes) -> Any:
        rows, texts = corpus.rows_of(episodes), response_texts(episodes, corpus.tokenizer)
        encoded = [encode(x.columns["prompt"], text) for x, text in zip(rows, texts, strict=True)]
        for row, tokens in zip(rows, encoded, strict=True):
            check_fits(f"{row.where}, with its response,", tokens, lengths[-1])
        return padded(encoded, lengths[-1])

    shape = (len(episodes.prompt_index), lengths[-1])
    shapes = jax.ShapeDtypeStruct(shape, jnp.int32), jax.ShapeDtypeStruct(shape, bool)
    scores: Array = _score(scorer, lengths, model, *on_host(retokenize, shapes, episodes))
    return scores


def check_has_room(
    corpus: Corpus, encode: Callable[[Text, str], list[int]], response_length: int, limit: int
) -> None:
    """Refuse a prompt that leaves the reward fewer tokens than a response has for the policy."""
    for row in corpus.rows:
        with blamed_on(row.where):
            tokens = encode(row.columns["prompt"], "") + [0] * response_length
        check_fits(f"{row.where}, with a response,", tokens, limit)


def check_fits(what: str, tokens: list[int], limit: int) -> None:
    if len(tokens) > limit:
        raise ValueError(
            f"{what} is {len(tokens):,} of the reward's tokens, and it reads only {limit:,}. "
            "Nothing is cut off, so start again with a shorter prompt or response_length."
        )


@partial(jax.jit, static_argnums=(0, 1))
def _score(
    scorer: Scorer, lengths: tuple[int, ...], model: Any, tokens: Array, mask: Array
) -> Array:
    def at_length(length: int, model: Any, tokens: Array, mask: Array) -> Array:
        tokens, mask = tokens[:, :length], mask[:, :length]
        if length == lengths[0]:
            return scorer(model, tokens, mask)
        # A program's memory is that of its largest variant, so these take fewer rows at a time.
        fitting = max(len(tokens) * lengths[0] // length, 1)
        rows = max(size for size in range(1, fitting + 1) if len(tokens) % size == 0)
        chunks = tokens.reshape(-1, rows, length), mask.reshape(-1, rows, length)
        return jax.lax.map(lambda chunk: scorer(model, *chunk), chunks).ravel()

    @jax.custom_batching.sequential_vmap  # or `vmap` would run every variant
    def shortest(model: Any, tokens: Array, mask: Array) -> Any:
        index = (jnp.array(lengths) < mask.sum(1).max()).sum()
        return jax.lax.switch(index, [partial(at_length, x) for x in lengths], model, tokens, mask)

    scores: Array = shortest(model, tokens, mask)
    return scores
