"""Users' data: JSON Lines in TRL's layouts, a text file of prompts, or the same rows in a list."""

import codecs
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from purejaxppo.config.text import unique
from purejaxppo.util.errors import blamed_on

Messages = list[dict[str, str]]
Text = str | Messages

_MAX_LINE = 10_000_000  # characters, which is far beyond any model's context


class Row(NamedTuple):
    where: str  # such as "prompts.jsonl, line 3"
    columns: dict[str, Any]


def read_prompts(source: Any) -> tuple[Row, ...]:
    """Return rows that each have a `"prompt"`, and perhaps more columns for the reward."""
    rows = []
    for where, value in _values("prompts", source, takes_plain_text=True):
        with blamed_on(where):
            columns = dict(value) if isinstance(value, Mapping) else {"prompt": value}
            columns["prompt"] = _prompt(columns)
        rows.append(Row(where, columns))
    return tuple(rows)


def read_demonstrations(source: Any) -> list[Row]:
    """Return rows with the whole `"text"`, and the `"prompt"` that it starts with, or None."""
    rows = []
    columns: dict[str, Any]
    for where, value in _values("demonstrations", source):
        with blamed_on(where):
            layouts = [x for x in ("text", "messages", "completion") if x in _columns(value)]
            if len(layouts) != 1:
                raise ValueError(
                    'it must have exactly one of "text", "messages" and "completion", but its keys '
                    f"are {list(value)}."
                )
            if layouts != ["text"] and value.get("label") == 0:  # as in TRL's unpaired preferences
                raise ValueError('its "label" is false, so it is no demonstration. Remove it.')
            if layouts == ["completion"]:
                prompt = _prompt(value)
                _check_is_not_repeated(prompt, {"completion": value["completion"]})
                columns = {"prompt": prompt, "text": _joined(prompt, value, "completion")}
            else:
                columns = {"prompt": None, "text": _text(value, layouts[0])}
                if layouts == ["text"] and "prompt" in value:
                    raise ValueError('it has "prompt" and "text". Call the answer "completion".')
            _check_has_reply(columns["text"])
        rows.append(Row(where, columns))
    return rows


def read_preferences(source: Any) -> list[Row]:
    """Return rows with the whole `"chosen"` and `"rejected"` texts, and a `"prompt"` or None."""
    rows = []
    for where, value in _values("preferences", source):
        with blamed_on(where):
            pair = {name: _text(_columns(value), name) for name in ("chosen", "rejected")}
            if type(pair["chosen"]) is not type(pair["rejected"]):
                raise ValueError('"chosen" and "rejected" must both be strings, or both messages.')
            prompt = None
            # Some data sets repeat the first message of whole conversations as a string.
            if "prompt" in value and not _opens_with(pair["chosen"], value["prompt"]):
                prompt = _prompt(value)
                _check_is_not_repeated(prompt, pair)
                pair = {name: _joined(prompt, value, name) for name in pair}
            elif not _start_alike(pair["chosen"], pair["rejected"]):
                raise ValueError(
                    '"chosen" and "rejected" don\'t start with the same prompt, so it needs a '
                    f'"prompt" that they follow. Its keys are {list(value)}.'
                )
            for text in pair.values():
                _check_has_reply(text)
        rows.append(Row(where, {"prompt": prompt, **pair}))
    return rows


def as_plain_text(text: Text) -> str:
    """Return a string as it is, and messages as their contents, each on its own line."""
    return text if isinstance(text, str) else "".join(f"{x['content']}\n" for x in text)


def _values(name: str, source: Any, takes_plain_text: bool = False) -> list[tuple[str, Any]]:
    """Return each row of a file or a list, after the words that say where it is."""
    if isinstance(source, str | os.PathLike):
        values = list(_values_in_file(Path(source), takes_plain_text))
    elif isinstance(source, Iterable) and not isinstance(source, Mapping | bytes):
        values = [x if isinstance(x, Row) else (f"{name}[{i}]", x) for i, x in enumerate(source)]
    else:
        raise ValueError(f"{name} must be a file's path or a list, not {type(source).__name__}.")
    if not values:
        raise ValueError(f"There are no {name} in {source}.")
    for where, value in values:
        for column in ("tools", "chat_template_kwargs"):  # which TRL gives to the template
            if isinstance(value, Mapping) and value.get(column):
                raise ValueError(
                    f'{where}: "{column}" is not supported. Apply the chat template yourself, and '
                    "give strings."
                )
    return values


def _values_in_file(path: Path, takes_plain_text: bool) -> Iterator[tuple[str, Any]]:
    suffixes = (".jsonl", ".ndjson", ".json", *[".txt"] * takes_plain_text)
    if not os.path.isfile(path):
        raise ValueError(f"There is no file {path}. To give the rows themselves, use a list.")
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"{path} must end in one of {', '.join(suffixes)}.")
    # A byte that isn't UTF-8 is let through, so that its line can be named.
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE + 1), ""), start=1):
            where = f"{path}, line {number}"
            with blamed_on(where):
                if len(line) > _MAX_LINE:
                    raise ValueError(f"it has over {_MAX_LINE:,} characters.")
                if "\0" in line or not _is_unicode(line):
                    raise ValueError("it is not UTF-8. Save the file as UTF-8.")
                line = line.removeprefix(codecs.BOM_UTF8.decode()).strip()
                value = _parsed(line) if line and path.suffix.lower() != ".txt" else line
            if line:
                yield where, value


def _parsed(line: str) -> dict[str, Any]:
    try:
        value = json.loads(line, object_pairs_hook=unique)
    except RecursionError:
        raise ValueError("it is nested too deeply.") from None
    except json.JSONDecodeError as error:
        raise ValueError(
            f"it is not JSON: {error.msg} at column {error.colno}. Each line must hold one whole "
            "object."
        ) from error
    return _columns(value)


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _columns(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"it must be one object with named columns, not a {type(value).__name__}.")
    return dict(value)


def _text(columns: Mapping[str, Any], name: str) -> Text:
    """Return the column `name`, which must be a string or a list of messages."""
    if name not in columns:
        raise ValueError(f'it has no "{name}". Its keys are {list(columns)}.')
    value = columns[name]
    if not isinstance(value, str):
        if not (isinstance(value, Sequence) and value and all(map(_is_message, value))):
            raise ValueError(
                f'its "{name}" must be a string, or a list of messages that each have the strings '
                f'"role" and "content", but it is {value!r:.80}.'
            )
        value = [dict(message) for message in value]
    if not _is_unicode(as_plain_text(value)):
        raise ValueError(f'its "{name}" has half of a surrogate pair, which is not a character.')
    return value


def _is_message(value: Any) -> bool:
    keys = ("role", "content")
    return isinstance(value, Mapping) and all(isinstance(value.get(key), str) for key in keys)


def _prompt(columns: Mapping[str, Any]) -> Text:
    prompt = _text(columns, "prompt")
    if not prompt:
        raise ValueError("its prompt is empty.")
    if not isinstance(prompt, str) and prompt[-1]["role"] == "assistant":
        raise ValueError("its prompt ends with the assistant's message, which is the response.")
    return prompt


def _joined(prompt: Text, columns: Mapping[str, Any], name: str) -> Text:
    rest = _text(columns, name)
    if isinstance(prompt, str) and isinstance(rest, str):
        return prompt + rest
    if isinstance(prompt, list) and isinstance(rest, list):
        if not any(message["role"] == "assistant" for message in rest):
            raise ValueError(f'its "{name}" has no message whose role is "assistant".')
        return rest if rest[: len(prompt)] == prompt else prompt + rest
    raise ValueError(f'"prompt" and "{name}" must both be strings, or both lists of messages.')


def _check_is_not_repeated(prompt: Text, answers: Mapping[str, Any]) -> None:
    """Refuse strings that might be whole texts, or might be answers that echo the prompt."""
    if not isinstance(prompt, str):
        return
    if all(isinstance(x, str) and x.startswith(prompt) for x in answers.values()):
        raise ValueError(
            f'its "{next(iter(answers))}" starts with its "prompt", which would then come twice. '
            "Give only what follows the prompt."
        )


def _start_alike(chosen: Text, rejected: Text) -> bool:
    """Say whether two strings start the same, or two conversations up to the assistant's turn."""
    if isinstance(chosen, str) or isinstance(rejected, str):
        return chosen[:1] == rejected[:1]
    first_difference = next((x for x in zip(chosen, rejected, strict=False) if x[0] != x[1]), ())
    return all(message["role"] == "assistant" for message in first_difference)


def _opens_with(text: Text, prompt: Any) -> bool:
    return not isinstance(text, str) and {"role": "user", "content": prompt} in text[:-1]


def _check_has_reply(text: Text) -> None:
    if not text:
        raise ValueError("its text is empty.")
    if not isinstance(text, str) and not any(x["role"] == "assistant" for x in text[1:]):
        raise ValueError('it has no reply: no message after the first has the role "assistant".')
