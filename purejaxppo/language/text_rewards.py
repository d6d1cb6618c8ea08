"""The reward from a Python function of text, and how that function's parameters are filled."""

from collections.abc import Callable
from copy import deepcopy
from inspect import signature
from typing import Any, NamedTuple

import numpy as np
from flax import struct
from jax import Array

from purejaxppo.language.episodes import Episodes, response_texts
from purejaxppo.language.rewards import Corpus, Reward, as_function, on_host, one_float_each
from purejaxppo.util.errors import name_of, summarize

_TEXTS = ("prompts", "responses", "completions")  # a reward's parameters that aren't columns


@struct.dataclass
class TextReward(Reward):
    function: Callable[..., Any] = struct.field(pytree_node=False)

    def choices(self) -> str:
        return name_of(self.function)

    def check(self, corpus: Corpus, response_length: int) -> None:
        name, parameters = name_of(self.function), _parameters_of(self.function)
        if columns := [x for x in parameters.by_place if x in corpus.further_columns]:
            raise ValueError(
                f"The reward {name} would get the prompts or the responses as {columns[0]!r}, "
                "which is also a column. Call its parameters prompts and responses."
            )
        for row in corpus.rows:
            if missing := [x for x in parameters.needed_columns if x not in row.columns]:
                raise ValueError(
                    f"{row.where}: it has no {missing[0]!r}, which the reward {name} takes. Its "
                    f"keys are {list(row.columns)}."
                )

    def score_episodes(self, episodes: Episodes, corpus: Corpus) -> Array:
        def call(episodes: Episodes) -> np.ndarray:
            count, name = len(episodes.prompt_index), name_of(self.function)
            by_place, by_name = _arguments(_parameters_of(self.function), corpus, episodes)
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

        scores: Array = on_host(call, one_float_each(episodes), episodes)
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
    return TextReward(as_function(function))


class _Parameters(NamedTuple):
    texts_by_name: bool  # if not, the prompts and the responses are the first two arguments
    by_place: list[str]
    by_name: list[str]
    needed_columns: list[str]  # those of `by_name` that every prompt must have
    takes_the_rest: bool  # whether there is a `**kwargs`


def _parameters_of(function: Callable[..., Any]) -> _Parameters:
    parameters = signature(function).parameters.values()
    texts_by_name = any(x.name in ("responses", "completions") for x in parameters)
    named = [x for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
    by_place, by_name = ([], named) if texts_by_name else (named[:2], named[2:])
    return _Parameters(
        texts_by_name,
        by_place=[x.name for x in by_place],
        by_name=[x.name for x in by_name],
        needed_columns=[x.name for x in by_name if x.default is x.empty and x.name not in _TEXTS],
        takes_the_rest=any(x.kind is x.VAR_KEYWORD for x in parameters),
    )


def _arguments(
    parameters: _Parameters, corpus: Corpus, episodes: Episodes
) -> tuple[list[Any], dict[str, list[Any]]]:
    """Return the positional and keyword arguments, as copies that the function may change."""
    rows = [deepcopy(row.columns) for row in corpus.rows_of(episodes)]
    prompts = [row["prompt"] for row in rows]
    responses = response_texts(episodes, corpus.tokenizer)
    completions = [  # in TRL's form
        text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
        for prompt, text in zip(prompts, responses, strict=True)
    ]
    the_rest = {x: [row.get(x) for row in rows] for x in corpus.further_columns}
    if parameters.texts_by_name:
        the_rest["prompts"] = prompts
    offered = the_rest | {"prompt": prompts, "responses": responses, "completions": completions}
    wanted = [*parameters.by_name, *(the_rest if parameters.takes_the_rest else ())]
    by_place = [] if parameters.texts_by_name else [prompts, responses]
    return by_place, {x: offered[x] for x in wanted if x in offered}
