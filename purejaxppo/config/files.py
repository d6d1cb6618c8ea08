"""Config files, in JSON, TOML or YAML."""

import json
import re
import tomllib
from collections.abc import Callable, Iterable
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from purejaxppo.config.text import parse_word

MAX_BYTES = 1_000_000
_MAX_DEPTH = 20
_MAX_VALUES = 500_000  # no file that is small enough has more, unless aliases multiply them
_TOO_NESTED = f"it is nested more than {_MAX_DEPTH} deep, or without end."
_YAML_WORDS = {"": None, "~": None, ".inf": float("inf"), "-.inf": float("-inf")}


def read_file(path: Path) -> dict[str, Any]:
    """The file's keys and values. The caller adds the file's name to any `ValueError`."""
    parse = _PARSERS.get(path.suffix.lower())
    if parse is None:
        raise ValueError(f"its name must end in one of {', '.join(_PARSERS)}.")
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ValueError("it is over 1 MB, too large for a config.")
        contents = parse(re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data))))
        _check_depth(contents, _MAX_DEPTH)
    except RecursionError:
        raise ValueError(_TOO_NESTED) from None
    except UnicodeError as error:
        raise ValueError(f"it must be saved as UTF-8 or UTF-16: {error}") from error
    except (OSError, yaml.YAMLError) as error:
        raise ValueError(f"it can't be read: {error}") from error
    if not isinstance(contents, dict):
        raise ValueError("it must hold keys and values, such as env and gamma.")
    return contents


def unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Both JSON and YAML would keep the last of two values, in silence."""
    contents = {}
    for key, value in pairs:
        if key in contents:
            raise ValueError(f"the key {key!r} is set twice.")
        contents[key] = value
    return contents


def _check_depth(value: Any, allowed: int) -> None:
    if isinstance(value, dict | list):
        if not allowed:
            raise ValueError(_TOO_NESTED)
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, allowed - 1)


def _parse_toml(text: str) -> Any:
    # tomllib takes quadratic time over a key with very many dots.
    if re.search(r"(?m)^[ \t\[]*(?:[^.=#,\n]*+\.){200}", text):
        raise ValueError(_TOO_NESTED)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        # Its message has the line's number, but not the key.
        number = re.search(r"at line (\d+)", str(error))
        lines = text.rstrip().split("\n")
        line = lines[min(int(number[1]), len(lines)) - 1 if number else -1]
        problem = str(error).replace("Cannot overwrite a value", "a key is set twice")
        raise ValueError(f"{problem}: {line.strip()[:80]}") from error


def _parse_yaml(text: str) -> Any:
    """Only its structure. PyYAML's own values have traps: 3e-4 is text, 010 is 8, 1:30 is 90."""
    visited = count()

    def build(node: Any) -> Any:
        if next(visited) > _MAX_VALUES:
            raise ValueError(_TOO_NESTED)
        if not re.fullmatch(r"tag:yaml.org,2002:(str|int|float|bool|null|seq|map)", node.tag):
            raise ValueError(
                f"the tag {node.tag} on line {node.start_mark.line + 1} is not allowed."
            )
        if isinstance(node, yaml.MappingNode):
            if not all(isinstance(key, yaml.ScalarNode) for key, _ in node.value):
                raise ValueError(f"a key near line {node.start_mark.line + 1} is not a name.")
            return unique((key.value, build(item)) for key, item in node.value)
        if isinstance(node, yaml.SequenceNode):
            return [build(item) for item in node.value]
        if node.style:  # quoted
            return node.value
        return _YAML_WORDS.get(node.value.lower(), parse_word(node.value))

    root = yaml.compose(text, yaml.BaseLoader)
    return root and build(root)


_PARSERS: dict[str, Callable[[str], Any]] = {
    ".json": lambda text: json.loads(text, object_pairs_hook=unique),
    ".toml": _parse_toml,
    ".yaml": _parse_yaml,
    ".yml": _parse_yaml,
}
