"""A run's settings: flags over the config file, over the defaults."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from purejaxppo.config import Config, as_config, checks
from purejaxppo.config.files import read_file, unique
from purejaxppo.config.mapping import DERIVED_KEYS, by_field
from purejaxppo.config.records import is_factory, is_own
from purejaxppo.config.text import from_text, parse_word

MAPPINGS = ("env_params", "env_kwargs")
# What a file may hold besides the config. With these, a run's `config.json` is a config file.
_OPTIONS = {
    "seeds": checks.count,
    "seed": checks.seed,
    "checkpoint_seconds": checks.number(0),
    "tensorboard": checks.switch,
}
_OF_A_RUN = ("format_version", "versions", "action_space")


def resolve(flags: Mapping[str, Any], file: Path | None) -> tuple[Config, dict[str, Any]]:
    """The config, and the other arguments of `runs.train`."""
    contents = {} if file is None else read_file(file)
    from_file = _flat(contents)
    from_flags = _flat({name: _from_flag(name, value) for name, value in flags.items()})
    networks = [source["network"] for source in (from_file, from_flags) if "network" in source]
    if networks[1:] and networks[0] != networks[1]:
        from_file = {name: x for name, x in from_file.items() if not name.startswith("network.")}
    settings = from_file | from_flags

    if "env" not in settings:
        raise ValueError("Name an environment, such as CartPole-v1, or set env in a --config file.")
    if own := [name for name, value in settings.items() if is_own(value)]:
        raise ValueError(f"{own[0]} is recorded by name only. Train it from Python.")
    if "format_version" in contents and is_factory(settings["env"]) and "env" not in from_flags:
        raise ValueError(
            f"env={settings['env']!r} is code that a run names. If you trust it, give it as ENV."
        )
    options = {
        name: check(f"--{name.replace('_', '-')}" if name in flags else name, settings.pop(name))
        for name, check in _OPTIONS.items()
        if name in settings
    }
    return as_config(_nested(settings)), options


def _from_flag(name: str, value: Any) -> Any:
    if isinstance(value, list):
        return " ".join(value)
    if not name.startswith(MAPPINGS):
        return value
    if not value.startswith(("{", "[")):
        return parse_word(value)
    try:
        return json.loads(value, object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"--{name.replace('_', '-')} is not valid JSON: {error}") from error


def _flat(source: Mapping[str, Any]) -> dict[str, Any]:
    """Each value, read from any text, under its one proper and perhaps dotted name."""
    given = unique(_dotted(source))
    entries = tuple(f"{field}." for field in MAPPINGS)
    apart = [name for name in given if name in _OPTIONS or name.startswith(entries)]
    settings = {name: given.pop(name) for name in apart} | by_field(given)
    for name in DERIVED_KEYS:
        if name in given:
            raise ValueError(f"{name} can't be set, since it follows from the others. Remove it.")
    return {
        name: from_text("env_kwargs" if name.startswith("env_kwargs") else name, value)
        for name, value in settings.items()
    }


def _dotted(source: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in source.items():
        field, dot, entry = key.strip().replace("-", "_").partition(".")
        field = field.lower()
        if field in (*MAPPINGS, "network") and not dot and isinstance(value, Mapping):
            for entry, item in value.items():
                yield from _dotted({f"{field}.{entry}": item})
        elif field == "network" and entry.lower() == "name":
            yield field, value
        elif field == "env_kwargs" and dot:
            # Arguments can't be listed to match against. N, Kp and gridSize keep their case.
            is_capitalised = len(entry) > 2 and entry[0].isupper()
            yield f"{field}.{entry.lower() if is_capitalised else entry}", value
        elif field not in _OF_A_RUN:
            yield field + dot + entry.lower(), value


def _nested(settings: Mapping[str, Any]) -> dict[str, Any]:
    nested = {name: x for name, x in settings.items() if name.partition(".")[0] not in MAPPINGS}
    for field in MAPPINGS:
        prefix = f"{field}."
        entries = {x.removeprefix(prefix): settings[x] for x in settings if x.startswith(prefix)}
        checks.optional(checks.keywords)(field, settings.get(field))
        nested[field] = entries or None
    return nested
