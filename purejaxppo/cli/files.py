"""Reading a config file in JSON, TOML or YAML, within limits on its size and nesting."""

import json
import re
import tomllib
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

from purejaxppo.config.text import Unquoted, parse_word, unique

MAX_BYTES = 1_000_000
_MAX_DEPTH = 20
_MAX_VALUES = 500_000  # a file within MAX_BYTES has more only if YAML's aliases multiply them
_TOO_NESTED = f"it is nested more than {_MAX_DEPTH} deep, or without end."


def read_file(path: Path) -> dict[str, Any]:
    """Return the file's keys and values. The caller adds the file's name to any `ValueError`."""
    parse = _PARSERS.get(path.suffix.lower())
    if parse is None:
        raise ValueError(f"its name must end in one of {', '.join(_PARSERS)}.")
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ValueError("it is over 1 MB, too large for a config.")
        text = re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data)))
        contents = _normalised(_explaining(parse, text), 0, count())
    except RecursionError:
        raise ValueError(_TOO_NESTED) from None
    except UnicodeError as error:
        raise ValueError(f"it must be saved as UTF-8 or UTF-16: {error}") from error
    except OSError as error:
        raise ValueError(f"it can't be read: {error}") from error
    if not isinstance(contents, dict):
        raise ValueError("it must hold keys and values, such as env and gamma.")
    return contents


def _explaining(parse: Callable[[str], Any], text: str) -> Any:
    """Parse `text`. If that fails, name any cause that wouldn't show in the parser's message."""
    try:
        return parse(text)
    except ValueError as error:
        if not text.strip():
            raise ValueError("it is empty.") from error
        if (at := text.find("\N{NO-BREAK SPACE}")) >= 0:
            line = 1 + text.count("\n", 0, at)
            advice = f"Line {line} has a no-break space: replace it with a plain one."
            raise ValueError(f"{str(error).rstrip('.')}. {advice}") from error
        raise


def _normalised(value: Any, depth: int, visited: Iterator[int]) -> Any:
    """Return `value` with strings for keys and YAML's bare words parsed, within the limits."""
    if next(visited) > _MAX_VALUES or (depth >= _MAX_DEPTH and isinstance(value, dict | list)):
        raise ValueError(_TOO_NESTED)
    if isinstance(value, dict):
        return unique((str(key), _normalised(x, depth + 1, visited)) for key, x in value.items())
    if isinstance(value, list):
        return [_normalised(item, depth + 1, visited) for item in value]
    return parse_word(str(value)) if isinstance(value, Unquoted) else value


def _with_line(problem: object, text: str) -> ValueError:
    """Return an error that quotes the line, as the parsers' messages give only its number."""
    number, lines = re.search(r"line (\d+)", str(problem)), text.rstrip().split("\n")
    line = lines[min(int(number[1]), len(lines)) - 1 if number else -1]
    return ValueError(f"{problem}: {line.strip()[:80]}")


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        before, after = text[: error.pos].rstrip(), text[error.pos :]
        if after.startswith(("//", "/*", "#")):
            raise _with_line(f"JSON has no comments, as on line {error.lineno}", text) from error
        if re.match(r",\s*[]}]", after) or (before.endswith(",") and after[:1] in ("]", "}")):
            number = 1 + before.count("\n")
            raise _with_line(f"JSON has no trailing commas, as on line {number}", text) from error
        raise _with_line(error, text) from error


def _parse_toml(text: str) -> Any:
    # tomllib takes quadratic time over a key with very many dots.
    if re.search(r"(?m)^[ \t\[]*(?:[^.=#,\n]*+\.){200}", text):
        raise ValueError(_TOO_NESTED)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        problem = str(error).replace("Cannot overwrite a value", "a key is set twice")
        raise _with_line(problem, text) from error


def _parse_yaml(text: str) -> Any:
    from purejaxppo.cli.yaml_text import parse_yaml  # imported late, as it is slow to load

    return parse_yaml(text)


_PARSERS: dict[str, Callable[[str], Any]] = {
    ".json": _parse_json,
    ".toml": _parse_toml,
    ".yaml": _parse_yaml,
    ".yml": _parse_yaml,
}
