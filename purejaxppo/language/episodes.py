"""Batches of prompts and responses, as padded arrays of tokens."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxppo.language.data import Row
from purejaxppo.language.models.tokenizer import Tokenizer
from purejaxppo.util.errors import blamed_on


class Episodes(NamedTuple):
    """A batch of prompts and their responses. A token is 0 wherever its mask is False.

    Attributes:
        prompt: `[batch, longest prompt]` tokens, padded at the start.
        prompt_mask: Which of those are the prompt's.
        response: `[batch, response_length]` tokens, padded at the end.
        response_mask: True up to and including the response's EOS, if it has one.
        prompt_index: `[batch]`: each prompt's place in the config's `prompts`.

    Examples:
        >>> language.Episodes._fields[:2]
        ('prompt', 'prompt_mask')
    """

    prompt: Array
    prompt_mask: Array
    response: Array
    response_mask: Array
    prompt_index: Array


def whole_sequences(episodes: Episodes) -> tuple[Array, Array]:
    """Return each prompt followed by its response, as tokens and a mask."""
    tokens = jnp.concatenate([episodes.prompt, episodes.response], axis=1)
    return tokens, jnp.concatenate([episodes.prompt_mask, episodes.response_mask], axis=1)


def has_ended(episodes: Episodes, eos_ids: Sequence[int]) -> Array:
    is_eos = jnp.isin(episodes.response, jnp.array(eos_ids, jnp.int32))
    return (is_eos & episodes.response_mask).any(1)


def response_texts(episodes: Episodes, tokenizer: Tokenizer) -> list[str]:
    """Decode the responses, on the host. EOS is left out, even if it is an ordinary token."""
    prompts = unpadded(episodes.prompt, episodes.prompt_mask)
    responses = unpadded(episodes.response, episodes.response_mask)
    return [
        tokenizer.decode([x for x in response if x not in tokenizer.eos_ids], after=prompt)
        for prompt, response in zip(prompts, responses, strict=True)
    ]


def encode_prompts(
    rows: Sequence[Row], tokenizer: Tokenizer, max_positions: int, response_length: int
) -> tuple[np.ndarray, np.ndarray]:
    """Tokenize prompts and pad them at the start. One that leaves too little room is refused."""
    encoded = []
    for row in rows:
        with blamed_on(row.where):
            tokens = tokenizer.encode(row.columns["prompt"], for_reply=True)
            if not tokens:
                raise ValueError("its prompt has no tokens.")
            if len(tokens) + response_length > max_positions:
                raise ValueError(
                    f"its prompt has {len(tokens):,} tokens, and with a response of "
                    f"{response_length:,} that is over the model's {max_positions:,} positions. "
                    "Shorten either, or remove the prompt."
                )
        encoded.append(tokens)
    return padded(encoded, at_start=True)


def padded(
    sequences: Sequence[Sequence[int]], length: int = 0, at_start: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Return tokens and their mask, with `length` columns or as many as the longest needs."""
    lengths = np.array([len(sequence) for sequence in sequences])
    mask = np.arange(length or lengths.max()) < lengths[:, None]
    mask = mask[:, ::-1] if at_start else mask
    tokens = np.zeros(mask.shape, np.int32)
    tokens[mask] = np.concatenate(sequences)
    return tokens, mask


def unpadded(tokens: Any, mask: Any) -> list[list[int]]:
    rows = zip(np.asarray(tokens), np.asarray(mask), strict=True)
    return [row[is_token].tolist() for row, is_token in rows]
