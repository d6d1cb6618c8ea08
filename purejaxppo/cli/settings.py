"""A run's settings: flags over the config file, over the defaults."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from purejaxppo.config import Config, as_config, checks
from purejaxppo.config.files import read_file, unique
from purejaxppo.config.mapping import DERIVED_KEYS, by_field
from purejaxppo.config.ranges import parse_range
from purejaxppo.config.records import is_factory, is_own
from purejaxppo.config.text import from_text, parse_word

MAPPINGS = ("env_params", "env_kwargs")
# What a file may hold besides the config. With these, a run's `config.json` is a config file.
_SHARED_OPTIONS = {
    "seeds": checks.count,
    "seed": checks.seed,
    "devices": checks.count,
    "devices_per_agent": checks.count,
    "checkpoint_seconds": checks.number(0),
}
_TRAIN_OPTIONS = _SHARED_OPTIONS | {"tensorboard": checks.switch}
_SWEEP_OPTIONS = _SHARED_OPTIONS | {
    **dict.fromkeys(("trials", "num_episodes", "max_parallel"), checks.count),
    "fresh_seeds": checks.count_or_zero,
    "greedy": checks.switch,
}
_OPTIONS = _TRAIN_OPTIONS | _SWEEP_OPTIONS
_SHAPES = ("total_timesteps", "num_envs", "num_steps", "num_minibatches")
_OF_A_RUN = ("format_version", "versions", "action_space")


def resolve(flags: Mapping[str, Any], file: Path | None) -> tuple[Config, dict[str, Any]]:
    """The config, and the other arguments of `runs.train`."""
    contents = {} if file is None else read_file(file)
    if _vary_keys(contents):
        raise ValueError("it has a vary table, so it is for purejaxppo sweep.")
    config, options = _resolve(flags, contents)
    if others := options.keys() - _TRAIN_OPTIONS:
        raise ValueError(f"{min(others)} is for purejaxppo sweep. Remove it.")
    return config, options


def resolve_sweep(flags: Mapping[str, Any], file: Path | None) -> tuple[Config, dict[str, Any]]:
    """The config, and the other arguments of `runs.sweep`."""
    flags, contents = dict(flags), {} if file is None else read_file(file)
    tables = [contents.pop(key) for key in _vary_keys(contents)]
    if len(tables) > 1 or not all(isinstance(table, Mapping) for table in tables):
        raise ValueError("vary must be one table, of names and their values.")
    from_flags = _space([_split_vary(text) for text in flags.pop("vary", ())])
    if both := from_flags.keys() & flags.keys() - {"env"}:
        raise ValueError(f"{min(both)} is both varied and set by a flag. Keep one of them.")
    from_file = _space([pair for table in tables for pair in table.items()])
    space = {name: x for name, x in from_file.items() if name not in flags} | from_flags
    if not space:
        raise ValueError("Say what to vary, such as --vary learning_rate=1e-4,1e-3.")
    # The base must make a config, though its value of a varied field is never used.
    firsts = {x: space[x][0] for x in _SHAPES if isinstance(space.get(x), list) and space[x]}
    config, options = _resolve(flags, contents, **firsts)
    if options.pop("tensorboard", False):
        raise ValueError("tensorboard is for purejaxppo train. Remove it.")
    return config, options | {"space": space}


def _resolve(
    flags: Mapping[str, Any], contents: Mapping[str, Any], **fixed: Any
) -> tuple[Config, dict[str, Any]]:
    from_file = _flat(contents)
    from_flags = _flat({name: _from_flag(name, value) for name, value in flags.items()})
    networks = [source["network"] for source in (from_file, from_flags) if "network" in source]
    if networks[1:] and networks[0] != networks[1]:
        from_file = {name: x for name, x in from_file.items() if not name.startswith("network.")}
    settings = from_file | from_flags | fixed

    if "env" not in settings:
        raise ValueError("Name an environment, such as CartPole-v1, or set env in a --config file.")
    if own := [name for name, value in settings.items() if is_own(value)]:
        raise ValueError(f"{own[0]} is recorded by name only. Train it from Python.")
    if "format_version" in contents and is_factory(settings["env"]) and "env" not in from_flags:
        raise ValueError(
            f"env={settings['env']!r} is code that a run names. If you trust it, give it as ENV."
        )
    options = {
        name: check(_flag(name) if name in flags else name, settings.pop(name))
        for name, check in _OPTIONS.items()
        if name in settings
    }
    return as_config(_nested(settings)), options


def device_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _OPTIONS[name](_flag(name), parse_word(text)) for name, text in flags.items()}


def _flag(name: str) -> str:
    return f"--{name.replace('num_episodes', 'episodes').replace('_', '-')}"


def _vary_keys(contents: Mapping[str, Any]) -> list[str]:
    return [key for key in contents if key.strip().lower() == "vary"]


def _split_vary(text: str) -> tuple[str, str]:
    name, equals, values = text.partition("=")
    if not equals:
        raise ValueError(f"--vary {text} must be NAME=VALUES, such as learning_rate=1e-4,1e-3.")
    return name, values


def _space(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    if any(name.strip().lower().replace("-", "_") == "normalize_env" for name, _ in pairs):
        raise ValueError("normalize_env is two fields. Vary normalize_obs or normalize_reward.")
    space = {}
    for name, values in _named(unique(pairs)).items():
        if isinstance(values, str) and ":" in values:
            values = parse_range(name, values)
        elif isinstance(values, str):
            words = re.split(r",(?![^\[(]*[\])])", values)  # at commas outside brackets
            values = [_from_text(name, _from_flag(name, word.strip())) for word in words]
        elif isinstance(values, list):
            values = [_from_text(name, value) for value in values]
        space[name] = values
    return space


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
        raise ValueError(f"{_flag(name)} is not valid JSON: {error}") from error


def _flat(source: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _from_text(name, value) for name, value in _named(source).items()}


def _named(source: Mapping[str, Any]) -> dict[str, Any]:
    """Each value under its one proper and perhaps dotted name."""
    given = unique(_dotted(source))
    entries = tuple(f"{field}." for field in MAPPINGS)
    apart = [name for name in given if name in _OPTIONS or name.startswith(entries)]
    settings = {name: given.pop(name) for name in apart} | by_field(given)
    for name in DERIVED_KEYS:
        if name in given:
            raise ValueError(f"{name} can't be set, since it follows from the others. Remove it.")
    return settings


def _from_text(name: str, value: Any) -> Any:
    return from_text("env_kwargs" if name.startswith("env_kwargs") else name, value)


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
