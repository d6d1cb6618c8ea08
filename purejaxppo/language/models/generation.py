"""Sampling responses token by token, with a key-value cache."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from purejaxppo.language.models import decoder, vocabulary
from purejaxppo.language.models.architectures import Architecture
from purejaxppo.language.models.layers import Weights

_GROWTH = 4  # the cache grows in this many stages, if each then has `_SHORTEST_STAGE` tokens
_SHORTEST_STAGE = 32


class Responses(NamedTuple):
    """Sampled responses. Every array starts with `[batch, length]`, and is 0 after EOS."""

    tokens: Array
    mask: Array  # True up to and including EOS
    log_probs: Array
    hidden: Array  # the state from which each token was drawn


class _Decoding(NamedTuple):
    step: Array
    hidden: Array
    cache: decoder.Cache
    is_going: Array
    responses: Responses


def generate(
    architecture: Architecture,
    weights: Weights,
    prompts: Array,
    prompt_mask: Array,
    key: Array,
    length: int,
    eos_ids: Sequence[int],
    temperature: ArrayLike | None,
) -> Responses:
    """Continue prompts that are padded at the start. With no `temperature`, be greedy."""
    embeddings = decoder.output_embeddings(architecture, weights)

    def read(now: _Decoding, token: Array) -> _Decoding:
        arguments = token[:, None], now.is_going[:, None], now.cache
        hidden, cache = decoder.extend(architecture, weights, *arguments)
        return now._replace(hidden=hidden[:, 0], cache=cache)

    def draw(now: _Decoding) -> tuple[_Decoding, Array]:
        logits = vocabulary.logits(now.hidden, embeddings)
        if temperature is None:
            token, log_prob = logits.argmax(-1).astype(jnp.int32), jnp.zeros(len(logits))
        else:
            step_key = jax.random.fold_in(key, now.step)
            token, log_prob = vocabulary.sample(logits / temperature, step_key)
        going = now.is_going
        drawn = Responses(token * going, going, log_prob * going, now.hidden * going[:, None])
        responses = jax.tree.map(lambda xs, x: xs.at[:, now.step].set(x), now.responses, drawn)
        going &= ~jnp.isin(token, jnp.array(eos_ids, jnp.int32))
        return now._replace(step=now.step + 1, is_going=going, responses=responses), token

    hidden, cache = decoder.extend(architecture, weights, prompts, prompt_mask, None)
    zeros = jnp.zeros((len(prompts), length), jnp.float32)
    no_states = jnp.zeros((*zeros.shape, architecture.width), jnp.float32)
    empty = Responses(zeros.astype(jnp.int32), zeros.astype(bool), zeros, no_states)
    now = _Decoding(jnp.int32(0), hidden[:, -1], cache, jnp.ones(len(prompts), bool), empty)

    # Attention reads every slot, full or not, so a long response gets its slots in stages.
    stages, done = min(max(length // _SHORTEST_STAGE, 1), _GROWTH), 0
    for stage in range(1, stages + 1):
        end = (length - 1) * stage // stages
        if end > done:
            now = jax.lax.while_loop(
                lambda now, end=end: (now.step < end) & now.is_going.any(),  # type: ignore[misc]
                lambda now: read(*draw(now)),
                now._replace(cache=decoder.with_room(now.cache, end - done)),
            )
        done = end
    return draw(now)[0].responses  # nothing reads the last token
