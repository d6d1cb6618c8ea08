"""How a setting is written as text: in a flag, or in quotes in a config file.

Each setting has a `Form`, which gives its parser and the look of its flag. A parser returns text
that it can't read unchanged, so that the setting's check reports it with the setting's name.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

_SWITCH_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Unquoted(str):
    """A word that has no quotes in a YAML file, and so may spell a boolean or a number."""


def parse_word(text: str) -> Any:
    """Return the number, boolean or None that `text` spells, or else `text` itself."""
    word = text.strip().lower()
    if word in ("none", "null"):
        return None
    if word in _SWITCH_WORDS:
        return _SWITCH_WORDS[word]
    for number_type in (int, float):
        with suppress(ValueError):
            return number_type(word)
    return text


def map_strings(function: Callable[[str], Any], value: Any) -> Any:
    """Apply `function` to every string in `value`, which may be nested mappings and lists."""
    if isinstance(value, Mapping):
        return {key: map_strings(function, item) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(function, item) for item in value]
    return function(value) if isinstance(value, str) else value


def unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Return a dict of `pairs`, and refuse a repeated key, where `dict` would keep the last."""
    contents = {}
    for key, value in pairs:
        if key in contents:
            raise ValueError(f"the key {key!r} is set twice.")
        contents[key] = value
    return contents


def _parse_sizes(text: str) -> Any:
    """Read `64 64`, `64,64`, `[64, 64]` or `none`."""
    words = re.findall(r"[^\s,()\[\]]+", text)
    if any(word.startswith("0") for word in words):  # "1,024" is not the two sizes 1 and 24
        return text
    sizes = [parse_word(word) for word in words]
    return None if sizes == [None] else sizes


def _parse_names(text: str) -> list[str]:
    """Read names with commas between them, or `none`."""
    if text.strip().lower() in ("", "none"):
        return []
    return [name.strip() for name in text.split(",")]


@dataclass(frozen=True)
class Form:
    """The way that one kind of setting is written.

    Attributes:
        parse: Turns the setting's text into its value.
        metavar: What stands for the value in `--help`.
        nargs: How many words the flag takes, as in `argparse`. With `"?"`, the flag alone means
            true, and it has a `--no-` twin.
    """

    parse: Callable[[str], Any]
    metavar: str
    nargs: str | None = None


NUMBER = Form(parse_word, "X")
SWITCH = Form(parse_word, "BOOL", nargs="?")
CHOICE = Form(lambda text: text.strip().lower(), "NAME")
EXACT_NAME = Form(str.strip, "NAME")
NAME_OR_NONE = Form(parse_word, "NAME")
SIZES = Form(_parse_sizes, "N", nargs="*")
NAMES = Form(_parse_names, "NAME", nargs="*")
TABLE = Form(parse_word, "JSON")  # its entries have flags too, such as --env-params.gravity
TABLE_OR_SWITCH = Form(parse_word, "JSON", nargs="?")
