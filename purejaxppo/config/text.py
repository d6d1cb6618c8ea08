"""Settings that arrive as text: flags, and numbers that a file has in quotes."""

import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

SWITCH_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
SIZE_FIELDS = (
    *("hidden_sizes", "critic_hidden_sizes"),
    *("network.channels", "network.kernel_sizes", "network.strides", "network.image_shape"),
)
NAME_FIELDS = ("log_info", "extensions")  # lists of names
_CHOICE_FIELDS = (
    *("network", "activation", "algorithm", "algorithm.returns"),
    *("advantage", "optimizer", "kernel", "precision", "distribution"),
)


class Unquoted(str):
    """A bare word in a file, which may spell a switch or a number."""


def from_text(field: str, value: Any) -> Any:
    """Text that makes no sense for `field` is left as it is, for the field's check to name."""
    if field == "env":
        return value.strip() if isinstance(value, str) else value
    if field in _CHOICE_FIELDS:
        return value.strip().lower() if isinstance(value, str) else value
    if field.startswith("schedules.") and isinstance(value, str):
        return parse_word(value.strip().lower())
    if field in NAME_FIELDS:
        names = [x.strip() for x in value.split(",")] if isinstance(value, str) else value
        return [] if str(value).strip().lower() in ("", "none", "['none']") else names
    if field == "env_kwargs":  # which may be text that only looks like a number or a switch
        return value
    if field in SIZE_FIELDS and isinstance(value, str):
        words = re.findall(r"[^\s,()\[\]]+", value)
        if any(word.startswith("0") for word in words):  # such as 1,024
            return value
        sizes = list(map(parse_word, words))
        return None if sizes == [None] else sizes
    return on_each_text(parse_word, value)


def parse_word(text: str) -> Any:
    """Return the number, switch or None that `text` spells, or else `text` itself."""
    word = text.strip().lower()
    if word in ("none", "null"):
        return None
    for read in (SWITCH_WORDS.__getitem__, int, float):
        with suppress(KeyError, ValueError):
            return read(word)
    return text


def unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """A parser would keep the last of two values, in silence."""
    contents = {}
    for key, value in pairs:
        if key in contents:
            raise ValueError(f"the key {key!r} is set twice.")
        contents[key] = value
    return contents


def on_each_text(function: Callable[[str], Any], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: on_each_text(function, item) for key, item in value.items()}
    if isinstance(value, list):
        return [on_each_text(function, item) for item in value]
    return function(value) if isinstance(value, str) else value
