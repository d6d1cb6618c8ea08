"""The first stage: supervised fine-tuning on demonstrations."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxppo.language import supervised
from purejaxppo.language.config import learning_rate_for
from purejaxppo.language.data import Row, read_demonstrations
from purejaxppo.language.episodes import padded
from purejaxppo.language.model import Model, check_model, plain_key
from purejaxppo.language.models import adapters, decoder, vocabulary
from purejaxppo.language.models.layers import Weights
from purejaxppo.language.supervised import encode_whole, shared_length
from purejaxppo.util.errors import blamed_on


def finetune(
    model: Model,
    demonstrations: Any,
    key: Array,
    *,
    epochs: int = 3,
    batch_size: int = 8,
    learning_rate: float | None = None,
    lora_rank: int | None = 8,
    lora_targets: Sequence[str] | None = None,
    progress: bool = False,
) -> Model:
    """Train a model to give the demonstrations' responses, and to end them with EOS.

    Args:
        model: The `Model` to start from, which is not changed.
        demonstrations: A JSON Lines file, or a list of its rows. A row has `"prompt"` and
            `"completion"`, of which the completion is learned; or `"messages"`, of which the
            assistant's are; or `"text"`, all of which is.
        key: One random key.
        epochs: The number of passes over the data.
        batch_size: The number of rows in each gradient step.
        learning_rate: Adam's, which falls linearly to 0. By default it is 1e-3 for an adapter,
            and 1e-5 for all the weights.
        lora_rank: As in `Config`.
        lora_targets: As in `Config`.
        progress: Whether to show a bar with the loss.

    Returns:
        The fine-tuned `Model`, with any adapter merged into its weights.

    Examples:
        >>> rows = [{"prompt": "The film was", "completion": " good"}]
        >>> options = {"epochs": 60, "learning_rate": 0.03, "lora_rank": None}
        >>> taught = language.finetune(model, rows, key, **options)
        >>> taught.generate(["The film was"], key, temperature=0)
        [' good']
    """
    check_model(model)
    examples = [encode_demonstration(model, row) for row in read_demonstrations(demonstrations)]

    def batch_of(indices: np.ndarray) -> tuple[np.ndarray, ...]:
        sequences, is_learned = zip(*(examples[index] for index in indices), strict=True)
        length = supervised.padded_length(sequences)
        return *padded(sequences, length), padded(is_learned, length)[0]

    init_key, order_key = jax.random.split(plain_key(key))
    params, _ = supervised.descend(
        _cross_entropy,
        supervised.trainable(model, lora_rank, lora_targets, init_key),
        model,
        batch_of,
        np.arange(len(examples)),
        order_key,
        epochs=epochs,
        batch_size=batch_size,
        learning_rate=learning_rate_for(learning_rate, lora_rank),
        progress=progress,
    )
    return model.with_params(params)


def encode_demonstration(model: Model, row: Row) -> tuple[list[int], np.ndarray]:
    """Return a row's tokens, and which of them are learned."""
    prompt, text, tokenizer = row.columns["prompt"], row.columns["text"], model.tokenizer
    with blamed_on(row.where):
        tokens = encode_whole(tokenizer, text)
        supervised.check_length(tokens, model)
        supervised.check_boundary(tokenizer, prompt, tokens)
        is_learned = np.zeros(len(tokens), bool)
        if isinstance(text, str):
            is_learned[shared_length(tokens, tokenizer.encode(prompt or "")) :] = True
            return tokens, is_learned
        for turn in range(len(prompt) if prompt else 1, len(text)):
            if text[turn]["role"] == "assistant":
                start = shared_length(tokens, tokenizer.encode(text[:turn], for_reply=True))
                end = shared_length(tokens, encode_whole(tokenizer, text[: turn + 1]))
                if end <= start:
                    raise ValueError(
                        "the chat template rewrites earlier turns, so the assistant's tokens "
                        'can\'t be found. Give each turn as a "prompt" and a "completion".'
                    )
                is_learned[start:end] = True
    return tokens, is_learned


def _cross_entropy(params: Weights, model: Model, batch: Any, counts: Array) -> Array:
    tokens, mask, is_learned = batch
    weights = model.weights | params
    hidden = decoder.hidden_states(model.architecture, weights, tokens[:, :-1], mask[:, :-1])
    embeddings = decoder.output_embeddings(model.architecture, weights)
    log_probs = vocabulary.log_probs(hidden, embeddings, tokens[:, 1:], adapters.is_whole(params))
    counted = (is_learned[:, 1:] > 0) & counts[:, None]
    return -jnp.sum(log_probs, where=counted) / jnp.maximum(counted.sum(), 1)
