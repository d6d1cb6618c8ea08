"""What every reward provides, and rewards from a user's function of text or of tokens."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from inspect import Parameter, signature
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from purejaxppo.language.data import Row
from purejaxppo.language.episodes import Episodes, response_texts
from purejaxppo.language.models.tokenizer import Tokenizer
from purejaxppo.util.errors import name_of, summarize

_TEXTS = ("prompts", "responses", "completions")  # a reward's parameters that aren't columns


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
class TextReward(Reward):
    function: Callable[..., Any] = struct.field(pytree_node=False)

    def choices(self) -> str:
        return name_of(self.function)

    def check(self, corpus: Corpus, response_length: int) -> None:
        name, (by_place, by_name) = name_of(self.function), self._parameters()
        if columns := [x.name for x in by_place if x.name in corpus.further_columns]:
            raise ValueError(
                f"The reward {name} would get the prompts or the responses as {columns[0]!r}, "
                "which is also a column. Call its parameters prompts and responses."
            )
        needed = [x.name for x in by_name if x.default is x.empty and x.name not in _TEXTS]
        for row in corpus.rows:
            if missing := [x for x in needed if x not in row.columns]:
                raise ValueError(
                    f"{row.where}: it has no {missing[0]!r}, which the reward {name} takes. Its "
                    f"keys are {list(row.columns)}."
                )

    def _parameters(self) -> tuple[list[Parameter], list[Parameter]]:
        """Return the function's parameters that are filled by their place, and those by name."""
        parameters = signature(self.function).parameters.values()
        named = [x for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
        by_place = 0 if self._names_responses() else 2
        return named[:by_place], named[by_place:]

    def _names_responses(self) -> bool:
        return bool(signature(self.function).parameters.keys() & {"responses", "completions"})

    def _arguments(
        self, corpus: Corpus, episodes: Episodes
    ) -> tuple[list[Any], dict[str, list[Any]]]:
        """Return the positional and keyword arguments, as copies that the function may change."""
        rows = [deepcopy(row.columns) for row in corpus.rows_of(episodes)]
        prompts = [row["prompt"] for row in rows]
        responses = response_texts(episodes, corpus.tokenizer)
        offered = {x: [row.get(x) for row in rows] for x in corpus.further_columns}
        by_place = [] if self._names_responses() else [prompts, responses]
        if not by_place:
            offered["prompts"] = prompts
        kinds = [x.kind for x in signature(self.function).parameters.values()]
        wanted = [x.name for x in self._parameters()[1]]
        wanted += list(offered) if Parameter.VAR_KEYWORD in kinds else []
        completions = [  # in TRL's form
            text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
            for prompt, text in zip(prompts, responses, strict=True)
        ]
        offered |= {"prompt": prompts, "responses": responses, "completions": completions}
        return by_place, {x: offered[x] for x in wanted if x in offered}

    def score_episodes(self, episodes: Episodes, corpus: Corpus) -> Array:
        def call(episodes: Episodes) -> np.ndarray:
            count, name = len(episodes.prompt_index), name_of(self.function)
            by_place, by_name = self._arguments(corpus, episodes)
            try:
                result = self.function(*by_place, **by_name)
            except Exception as error:
                raise ValueError(f"The reward {name} raised {summarize(error)}") from error
            scores = np.asarray(result)
            if scores.shape != (count,) or scores.dtype.kind not in "biuf":
                raise ValueError(
                    f"The reward {name} must return one number for each of the {count} "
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
            parameter, such as `answer`, gets the prompts' column of that name, and `**kwargs` gets
            the rest. If a parameter is called `responses`, or `completions` as in TRL, all are
            filled by name. `completions` are lists of one message wherever the prompt is messages.

    Returns:
        The reward, to pass to `train`.

    Examples:
        >>> def is_right(prompts, responses, answer):
        ...     return [x.strip() == y for x, y in zip(responses, answer)]
        >>> reward = language.text_reward(is_right)
    """
    return TextReward(_callable(function))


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
