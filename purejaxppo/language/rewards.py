"""What every reward provides, and the reward from a JAX function of tokens."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from purejaxppo.language.data import Row
from purejaxppo.language.episodes import Episodes, response_texts
from purejaxppo.language.models.tokenizer import Tokenizer
from purejaxppo.util.errors import name_of


@dataclass(frozen=True)
class Corpus:
    """What turns episodes back into text: the run's prompts, and the policy's tokenizer."""

    rows: Sequence[Row]
    tokenizer: Tokenizer

    @cached_property
    def further_columns(self) -> set[str]:
        return {name for row in self.rows for name in row.columns} - {"prompt"}

    def rows_of(self, episodes: Episodes) -> list[Row]:
        return [self.rows[index] for index in np.asarray(episodes.prompt_index)]


class Reward(ABC):
    """A pytree that gives each response one score."""

    @abstractmethod
    def score_episodes(self, episodes: Episodes, corpus: Corpus) -> Array:
        """Return `[batch]` scores. This is called both inside and outside `jit`."""

    def check(self, corpus: Corpus, response_length: int) -> None:  # noqa: B027
        """Raise `ValueError` before training starts if this reward can't score these prompts."""

    def choices(self) -> str:
        """Name what decides the scores besides the arrays. A resume must have the same."""
        return ""

    def without_arrays(self) -> Self:
        """Return a copy that a function on the host can close over, as it holds no tracers."""
        copy: Self = jax.tree.map(lambda _: None, self)
        return copy


@struct.dataclass
class TokenReward(Reward):
    function: Callable[..., Any] = struct.field(pytree_node=False)
    arguments: tuple[Any, ...]

    def choices(self) -> str:
        return name_of(self.function)

    def score_episodes(self, episodes: Episodes, corpus: Corpus) -> Array:
        scores = jnp.asarray(self.function(episodes, *self.arguments), jnp.float32)
        if scores.shape != episodes.prompt_index.shape:
            raise ValueError(
                f"The reward {name_of(self.function)} must return one number for each response, in "
                f"the shape {episodes.prompt_index.shape}, but its shape is {scores.shape}."
            )
        return scores


def token_reward(function: Callable[..., Any], *arguments: Any) -> Reward:
    """Make a reward from a JAX function of tokens, which runs on the device.

    Args:
        function: Takes `(episodes, *arguments)`, and returns `[batch]` scores. See `Episodes`.
        *arguments: Pytrees of arrays, such as weights. What the function closes over instead is
            compiled into the program.

    Returns:
        The reward, to pass to `train`.

    Examples:
        >>> brevity = language.token_reward(lambda episodes: -episodes.response_mask.sum(1))
    """
    return TokenReward(as_function(function), arguments)


def check_reward(reward: Any) -> None:
    if not isinstance(reward, Reward):
        raise ValueError(
            f"reward is {reward!r:.80}. Wrap a function in language.text_reward or token_reward, "
            "or use load_classifier, fit_reward_model or load_reward_model."
        )


def checked_scores(scores: Array, episodes: Episodes, corpus: Corpus) -> Array:
    """Stop the run if a score isn't finite. Only then, or under `vmap`, is the host called."""

    def check(arguments: tuple[Any, Episodes]) -> Any:
        scores, episodes = np.asarray(arguments[0]), arguments[1]
        if not np.isfinite(scores).all():
            bad = np.isfinite(scores).argmin()
            raise ValueError(
                f"The reward gave {scores[bad]} for the response "
                f"{response_texts(episodes, corpus.tokenizer)[bad]!r}, to "
                f"{corpus.rows_of(episodes)[bad].where}."
            )
        return scores

    if not _is_traced(scores):
        return jnp.asarray(check((scores, episodes)))
    checked: Array = jax.lax.cond(
        jnp.isfinite(scores).all(),
        lambda: scores,
        lambda: on_host(check, one_float_each(episodes), (scores, episodes)),
    )
    return checked


def on_host(function: Callable[[Any], Any], result_shapes: Any, arrays: Any) -> Any:
    """Call a Python function on arrays. Outside `jit` the call is direct, and so are its errors."""
    if _is_traced(arrays):
        return jax.pure_callback(function, result_shapes, arrays, vmap_method="sequential")
    return jax.tree.map(jnp.asarray, function(arrays))


def _is_traced(arrays: Any) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(arrays))


def one_float_each(episodes: Episodes) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(episodes.prompt_index.shape, jnp.float32)


def as_function(function: Any) -> Callable[..., Any]:
    if not callable(function):
        raise ValueError(f"A reward must be a function, not {function!r:.80}.")
    return function
