"""What several adapters need."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax import Array

from purejaxppo.types import PyTree

_TRAINING_WRAPPERS = re.compile(r".*(AutoReset|Episode|Vmap)Wrapper|ToGymnax")


class Timed(NamedTuple):
    """A suite's own state, with the steps taken in this episode."""

    inner: PyTree
    time: Array


def layers_of(env: Any) -> Iterator[Any]:
    """`env`, and each environment that it wraps."""
    while env is not None:
        yield env
        attributes = getattr(env, "__dict__", {})
        env = attributes.get("env", attributes.get("_env"))


def refuse_wrappers(env: Any, instead: str) -> None:
    """A suite's wrappers for training would hide the final observation, or the real start."""
    for layer in layers_of(env):
        if _TRAINING_WRAPPERS.fullmatch(name := type(layer).__name__):
            raise ValueError(
                f"env is wrapped in {name}, but the trainer batches, times and resets episodes "
                f"itself. Pass the bare environment, from {instead}."
            )
