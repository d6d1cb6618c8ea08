"""From the names and text of flags and files to proper names and values."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from purejaxppo.config import checks
from purejaxppo.config.mapping import DERIVED_KEYS, by_field
from purejaxppo.config.parts import PARTS
from purejaxppo.config.ranges import parse_range
from purejaxppo.config.text import NAME_FIELDS, from_text, parse_word, unique

MAPPINGS = ("env_params", "env_kwargs")
WITH_ENTRIES = (*MAPPINGS, "schedules", "extensions", "randomize")  # any name may follow the dot
# What a file may hold besides the config. With these, a run's `config.json` is a config file.
_SHARED_OPTIONS = {
    "seeds": checks.count,
    "seed": checks.seed,
    "devices": checks.count,
    "devices_per_agent": checks.count,
    "checkpoint_seconds": checks.number(0),
    "preset": checks.switch,
}
ONLY_FOR_TRAIN = {
    **dict.fromkeys(("tensorboard", "wandb"), checks.switch),
    "init_from": checks.optional(lambda _, path: Path(str(path)).expanduser()),
}
TRAIN_OPTIONS = _SHARED_OPTIONS | ONLY_FOR_TRAIN
_SWEEP_OPTIONS = _SHARED_OPTIONS | {
    **dict.fromkeys(("trials", "num_episodes", "max_parallel"), checks.count),
    "fresh_seeds": checks.count_or_zero,
    "greedy": checks.switch,
}
OPTIONS = TRAIN_OPTIONS | _SWEEP_OPTIONS
_OF_A_RUN = (
    "format_version",
    "versions",
    "action_space",
    "by_seed",
    "recorded_time_limit",
    "earlier_timesteps",
    "wandb_id",
)


def flag_of(name: str) -> str:
    return f"--{name.replace('num_episodes', 'episodes').replace('_', '-')}"


def split_vary(text: str) -> tuple[str, str]:
    name, equals, values = text.partition("=")
    if not equals:
        raise ValueError(f"--vary {text} must be NAME=VALUES, such as learning_rate=1e-4,1e-3.")
    return name, values


def read_space(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    if any(name.strip().lower().replace("-", "_") == "normalize_env" for name, _ in pairs):
        raise ValueError("normalize_env is two fields. Vary normalize_obs or normalize_reward.")
    space = {}
    for name, values in _named(unique(pairs)).items():
        if isinstance(values, str) and ":" in values:
            values = parse_range(name, values)
        elif isinstance(values, str):
            words = re.split(r",(?![^\[(]*[\])])", values)  # at commas outside brackets
            values = [_from_text(name, from_flag(name, word.strip())) for word in words]
        elif isinstance(values, list):
            values = [_from_text(name, value) for value in values]
        space[name] = values
    return space


def from_flag(name: str, value: Any) -> Any:
    if isinstance(value, list):
        return value if name in NAME_FIELDS and len(value) != 1 else " ".join(value)
    if not name.startswith(MAPPINGS) and name not in ("schedules", "randomize"):
        return value
    if not value.startswith(("{", "[")):
        return parse_word(value)
    try:
        return json.loads(value, object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{flag_of(name)} is not valid JSON: {error}") from error


def flat(source: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _from_text(name, value) for name, value in _named(source).items()}


def _named(source: Mapping[str, Any]) -> dict[str, Any]:
    """Return each value under its one proper and perhaps dotted name."""
    given = unique(_dotted(source))
    entries = tuple(f"{field}." for field in MAPPINGS)
    apart = [name for name in given if name in OPTIONS or name.startswith(entries)]
    settings = {name: given.pop(name) for name in apart} | by_field(given, also_known=OPTIONS)
    for name in DERIVED_KEYS:
        if name in given:
            raise ValueError(f"{name} can't be set, since it follows from the others. Remove it.")
    return settings


def _from_text(name: str, value: Any) -> Any:
    if name == "init_from":
        return value
    return from_text("env_kwargs" if name.startswith("env_kwargs") else name, value)


def _dotted(source: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in source.items():
        field, dot, entry = key.strip().replace("-", "_").partition(".")
        field = field.lower()
        if field in (*MAPPINGS, *PARTS, "randomize") and not dot and isinstance(value, Mapping):
            for entry, item in value.items():
                yield from _dotted({f"{field}.{entry}": item})
        elif field in ("schedules", "extensions") and isinstance(value, Mapping):
            for inner, item in value.items():  # as in a table of a name and settings
                yield from _dotted({key if inner.lower() == "name" else f"{key}.{inner}": item})
        elif field in PARTS and entry.lower() == "name":
            yield field, value
        elif field in MAPPINGS:  # only the environment knows whether M is also m
            yield field + dot + entry, value
        elif field not in _OF_A_RUN:
            yield field + dot + entry.lower(), value


def nested_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    nested = {name: x for name, x in settings.items() if name.partition(".")[0] not in MAPPINGS}
    for field in MAPPINGS:
        prefix = f"{field}."
        entries = {x.removeprefix(prefix): settings[x] for x in settings if x.startswith(prefix)}
        checks.optional(checks.keywords)(field, settings.get(field))
        nested[field] = entries or None
    return nested
