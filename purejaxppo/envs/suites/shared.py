"""What several adapters need."""

from typing import Any, NamedTuple

from jax import Array

from purejaxppo.types import PyTree

_TRAINING_WRAPPERS = ("AutoReset", "Episode", "Vmap")


class Timed(NamedTuple):
    """A suite's own state, with the steps taken in this episode."""

    inner: PyTree
    time: Array


def refuse_wrappers(env: Any, instead: str) -> None:
    """A suite's wrappers for training would hide the final observation, or the real start."""
    while env is not None:
        name = type(env).__name__
        if name.endswith("Wrapper") and any(word in name for word in _TRAINING_WRAPPERS):
            raise ValueError(
                f"env is wrapped in {name}, but the trainer batches, times and resets episodes "
                f"itself. Pass the bare environment, from {instead}."
            )
        env = vars(env).get("env", vars(env).get("_env"))
