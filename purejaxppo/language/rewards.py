"""What every reward provides, and rewards from a user's function of text or of tokens."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from purejaxppo.language.data import Row
from purejaxppo.language.episodes import Episodes, response_texts
from purejaxppo.language.models.tokenizer import Tokenizer
from purejaxppo.util.errors import name_of, summarize


class Corpus(NamedTuple):
    """What turns episodes back into text: the run's prompts, and the policy's tokenizer."""

    rows: Sequence[Row]
    tokenizer: Tokenizer

    def rows_of(self, episodes: Episodes) -> list[Row]:
        return [self.rows[index] for index in np.asarray(episodes.prompt_index)]


class Reward(ABC):
    """A pytree that gives each response one score."""

    @abstractmethod
    def score_episodes(self, episodes: Episodes, corpus: Corpus) -> Array:
        """Return `[batch]` scores. This is called both inside and outside `jit`."""

    def check(self, corpus: Corpus) -> None:  # noqa: B027
        """Raise `ValueError` before training starts if this reward can't score these prompts."""

    def choices(self) -> str:
        """Name what decides the scores besides the arrays. A resume must have the same."""
        return ""

    def without_arrays(self) -> Self:
        """Return a copy that a function on the host can close over, as it holds no tracers."""
        copy: Self = jax.tree.map(lambda _: None, self)
        return copy


@struct.dataclass
class TextReward(Reward):
    function: Callable[..., Any] = struct.field(pytree_node=False)
    columns: tuple[str, ...] = struct.field(pytree_node=False)

    def choices(self) -> str:
        return name_of(self.function)

    def check(self, corpus: Corpus) -> None:
        for row in corpus.rows:
            if missing := [name for name in self.columns if name not in row.columns]:
                raise ValueError(
                    f"{row.where}: it has no {missing[0]!r}, which the reward "
                    f"{name_of(self.function)} takes. Its keys are {list(row.columns)}."
                )

    def score_episodes(self, episodes: Episodes, corpus: Corpus) -> Array:
        def call(episodes: Episodes) -> np.ndarray:
            rows, name = corpus.rows_of(episodes), name_of(self.function)
            prompts = [row.columns["prompt"] for row in rows]
            columns = {x: [row.columns[x] for row in rows] for x in self.columns}
            responses = response_texts(episodes, corpus.tokenizer)
            try:
                result = self.function(prompts, responses, **columns)
            except Exception as error:
                raise ValueError(f"The reward {name} raised {summarize(error)}") from error
            scores = np.asarray(result)
            if scores.shape != (len(rows),) or scores.dtype.kind not in "biuf":
                raise ValueError(
                    f"The reward {name} must return one number for each of the {len(rows)} "
                    f"responses, but it returned {result!r:.200}."
                )
            return scores.astype(np.float32)

        scores: Array = on_host(call, _one_float_each(episodes), episodes)
        return scores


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


def text_reward(function: Callable[..., Any]) -> Reward:
    """Make a reward from a Python function of text, which the host calls once for each update.

    Args:
        function: Takes `(prompts, responses)`, two lists, and returns a number for each response.
            Each prompt is a string or a list of messages, as the model was given it. A further
            parameter without a default, such as `answer`, gets the prompts' column of that name.

    Returns:
        The reward, to pass to `train`.

    Examples:
        >>> def is_right(prompts, responses, answer):
        ...     return [x.strip() == y for x, y in zip(responses, answer)]
        >>> language.text_reward(is_right).columns
        ('answer',)
    """
    parameters = inspect.signature(_callable(function)).parameters.values()
    named = [x for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
    return TextReward(function, tuple(x.name for x in named[2:] if x.default is x.empty))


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
    return TokenReward(_callable(function), arguments)


def check_reward(reward: Any) -> None:
    if not isinstance(reward, Reward):
        raise ValueError(
            f"reward is {reward!r:.80}. Wrap a function in language.text_reward or token_reward, "
            "or use load_classifier, fit_reward_model or load_reward_model."
        )


def checked_scores(scores: Array, episodes: Episodes, corpus: Corpus) -> Array:
    """Stop the run if a score isn't finite. While all are, the host is not called."""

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
        lambda: on_host(check, _one_float_each(episodes), (scores, episodes)),
    )
    return checked


def on_host(function: Callable[[Any], Any], result_shapes: Any, arrays: Any) -> Any:
    """Call a Python function on arrays. Outside `jit` the call is direct, and so are its errors."""
    if _is_traced(arrays):
        return jax.pure_callback(function, result_shapes, arrays, vmap_method="sequential")
    return jax.tree.map(jnp.asarray, function(arrays))


def _is_traced(arrays: Any) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(arrays))


def _one_float_each(episodes: Episodes) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(episodes.prompt_index.shape, jnp.float32)


def _callable(function: Any) -> Callable[..., Any]:
    if not callable(function):
        raise ValueError(f"A reward must be a function, not {function!r:.80}.")
    return function
