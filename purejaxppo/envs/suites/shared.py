"""Helpers that several suites' adapters share."""

import re
from typing import Any, NamedTuple

import jax
from jax import Array

from purejaxppo.core.types import PyTree
from purejaxppo.envs.wrappers import layers_of

_TRAINING_WRAPPERS = re.compile(r".*(AutoReset|Episode|Vmap)Wrapper|ToGymnax")


class Timed(NamedTuple):
    """A suite's state, with the number of steps taken in this episode."""

    inner: PyTree
    time: Array


def raw_key(key: Array) -> Array:
    """Convert a typed key to the raw integers of `jax.random.PRNGKey`, which suites expect."""
    like, data = jax.eval_shape(lambda: jax.random.PRNGKey(0)), jax.random.key_data(key)
    return data if data.shape == like.shape else jax.random.bits(key, like.shape, like.dtype)


def refuse_wrappers(env: Any, instead: str) -> None:
    """Refuse a suite's wrappers for batching, time limits and automatic resets.

    They lose the final observation, or reuse one first state for every episode.

    Args:
        env: The suite's object.
        instead: The suite's function that returns a bare environment, for the message.
    """
    for layer in layers_of(env):
        if _TRAINING_WRAPPERS.fullmatch(name := type(layer).__name__):
            raise ValueError(
                f"env is wrapped in {name}, but the trainer batches, times and resets episodes "
                f"itself. Pass the bare environment, from {instead}."
            )
