"""What fine-tuning and fitting a reward model share: tokenizing whole texts, and descent."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
import optax
from jax import Array
from tqdm import tqdm

from purejaxppo.config import checks
from purejaxppo.language.config import check_rank, check_targets
from purejaxppo.language.data import Text
from purejaxppo.language.model import Model
from purejaxppo.language.models import adapters
from purejaxppo.language.models.layers import Weights
from purejaxppo.language.models.tokenizer import Tokenizer

_SHORTEST = 16  # tokens, in a padded batch


def encode_whole(tokenizer: Tokenizer, text: Text) -> list[int]:
    """Tokenize a text that ends as a sampled response does: with EOS, and nothing after it."""
    if not tokenizer.eos_ids:
        raise ValueError("the model has no EOS token to end it with.")
    tokens = tokenizer.encode(text)
    if not isinstance(text, str):  # a template may put a newline after the last turn's EOS
        start = shared_length(tokens, tokenizer.encode(text[:-1], for_reply=True))
        if ends := [i for i in range(start, len(tokens)) if tokens[i] in tokenizer.eos_ids]:
            return tokens[: ends[-1] + 1]
    return tokens if tokens and tokens[-1] in tokenizer.eos_ids else [*tokens, tokenizer.eos_ids[0]]


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Count the tokens that both start with. A prompt's last token may merge with what follows."""
    differences = (
        i for i, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1]
    )
    return next(differences, min(len(first), len(second)))


def check_boundary(tokenizer: Tokenizer, prompt: Text | None, whole: Sequence[int]) -> None:
    """Refuse a prompt whose last space is a token of its own only until a word follows it."""
    if isinstance(prompt, str) and prompt.endswith(" "):
        alone = tokenizer.encode(prompt)
        if shared_length(alone, whole) < len(alone):
            raise ValueError(
                "its prompt ends with a space, which the tokenizer joins to the next word. The "
                "model would never learn what follows that prompt, so move the space after it."
            )


def check_length(tokens: Sequence[int], model: Model) -> None:
    if len(tokens) > (limit := model.architecture.max_positions):
        raise ValueError(
            f"it has {len(tokens):,} tokens, over the model's {limit:,} positions. Nothing is cut "
            "off, so shorten it or remove it."
        )


def padded_length(sequences: Sequence[Sequence[int]]) -> int:
    """Round the longest's length up to a power of two, so that few programs are compiled."""
    return max(1 << (max(map(len, sequences)) - 1).bit_length(), _SHORTEST)


def trainable(model: Model, rank: Any, targets: Any, key: Array) -> Weights:
    rank, targets = check_rank("lora_rank", rank), check_targets("lora_targets", targets)
    if rank is None and targets:
        raise ValueError("lora_targets has no effect with lora_rank=None. Leave it out.")
    return adapters.initial_params(model.architecture, model.weights, rank, targets, key)


def descend(
    loss: Callable[[Any, Model, Any, Array], Array],
    params: Any,
    model: Model,
    batch_of: Callable[[np.ndarray], Any],
    rows: np.ndarray,
    key: Array,
    *,
    epochs: int,
    batch_size: int,
    learning_rate: float,
    progress: bool,
) -> tuple[Any, np.ndarray]:
    """Minimise `loss(params, model, batch, counts)` with Adam, and return each step's loss too.

    The last batch of an epoch is filled up with repeats, for which `counts` is False.
    """
    size = min(checks.count("batch_size", batch_size), len(rows))
    batches = []
    for epoch_key in jax.random.split(key, checks.count("epochs", epochs)):
        order = np.asarray(jax.random.permutation(epoch_key, rows))
        batches += [order[start : start + size] for start in range(0, len(rows), size)]
    schedule = optax.linear_schedule(learning_rate, 0, len(batches))
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))

    @partial(jax.jit, donate_argnums=1)
    def step(params: Any, state: Any, model: Model, batch: Any, counts: Array) -> Any:
        value, gradient = jax.value_and_grad(loss)(
            params, model, *model.shard_batch((batch, counts))
        )
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(params, updates), state, value

    state, losses = optimizer.init(params), []
    for chosen in (bar := tqdm(batches, unit=" steps", disable=not progress)):
        batch, counts = batch_of(np.resize(chosen, size)), np.arange(size) < len(chosen)
        params, state, value = step(params, state, model, batch, counts)
        losses.append(float(value))
        bar.set_postfix_str(f"loss {losses[-1]:.4g}", refresh=False)
        if not np.isfinite(losses[-1]):
            raise ValueError(f"The loss is {value} at step {len(losses)}. Lower learning_rate.")
    return params, np.array(losses)
