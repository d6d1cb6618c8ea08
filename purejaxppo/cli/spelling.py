"""From flags and config files, as people write them, to a flat dict of settings.

The dict's keys are canonical dotted names, and its values are parsed but not yet checked. So
`--network.size 32`, and `Size = "32"` in a table `[network]`, both give `{"network.size": 32}`.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from purejaxppo.config import checks, text
from purejaxppo.config.mapping import DERIVED_KEYS, ENV_TABLES, SETTINGS, by_field, lower_case
from purejaxppo.config.parts import PARTS
from purejaxppo.config.ranges import parse_range
from purejaxppo.config.text import unique

# Options are the arguments of `runs.train` and `runs.sweep` other than the config. A file may hold
# them too. Each is listed with its check.
OPTIONS = {
    "preset": checks.switch,
    "seeds": checks.agents,
    "seed": checks.seed,
    "devices": checks.devices,
    "devices_per_agent": checks.devices,
    "checkpoint_seconds": checks.number(0),
    "tensorboard": checks.switch,
    "wandb": checks.switch,
    "init_from": checks.optional(lambda _, path: Path(str(path)).expanduser()),
    "trials": checks.count,
    "num_episodes": checks.episodes,
    "max_parallel": checks.count,
    "fresh_seeds": checks.extra_agents,
    "greedy": checks.switch,
}
# The other keys of a run's `config.json`. They are skipped, so that it works as a config file.
_RUN_METADATA = (
    "format_version", "versions", "action_space", "by_seed", "recorded_time_limit",
    "earlier_timesteps", "wandb_id",
)  # fmt: skip


def from_file(contents: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings and options in the contents of a config file."""
    return {name: _parsed(name, value) for name, value in _by_name(contents).items()}


def from_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings and options in the flags, as `parser.parse` returned them."""
    return from_file({name: _flag_value(name, value) for name, value in flags.items()})


def read_space(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    """Return a sweep's space, from the names and values of `--vary` or of a file's `vary` table."""
    if any(name.strip().lower().replace("-", "_") == "normalize_env" for name, _ in pairs):
        raise ValueError("normalize_env is two fields. Vary normalize_obs or normalize_reward.")
    space = {}
    for name, values in _by_name(unique(pairs)).items():
        if isinstance(values, str) and ":" in values:
            values = parse_range(name, values)
        elif isinstance(values, str):
            words = re.split(r",(?![^\[(]*[\])])", values)  # at commas outside brackets
            values = [_parsed(name, _flag_value(name, word.strip())) for word in words]
        elif isinstance(values, list):
            values = [_parsed(name, value) for value in values]
        space[name] = values
    return space


def flag_of(name: str) -> str:
    """Return the flag for a setting or an option."""
    return "--episodes" if name == "num_episodes" else f"--{name.replace('_', '-')}"


def _form(name: str) -> text.Form:
    """Return the form that the setting declares. An option or a custom setting has none."""
    if name.partition(".")[0] in ENV_TABLES:
        return text.TABLE
    return SETTINGS[name].metadata["form"] if name in SETTINGS else text.NUMBER


def _flag_value(name: str, value: Any) -> Any:
    """Return a flag's words as a config file would hold them: one string, a list or a table."""
    if isinstance(value, list):
        return value if _form(name) is text.NAMES and len(value) != 1 else " ".join(value)
    if _form(name) not in (text.TABLE, text.TABLE_OR_SWITCH):
        return value
    if not value.startswith(("{", "[")):
        return text.parse_word(value)
    try:
        return json.loads(value, object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{flag_of(name)} is not valid JSON: {error}") from error


def _parsed(name: str, value: Any) -> Any:
    """Parse whatever text is in the value of the setting `name`."""
    if name == "init_from" or name.startswith("env_kwargs"):  # a path or an id may look like 1e3
        return value
    if isinstance(value, str):
        return _form(name).parse(value.strip().lower() if name.startswith("schedules.") else value)
    return value if _form(name) is text.NAMES else text.map_strings(text.parse_word, value)


def _by_name(source: Mapping[str, Any]) -> dict[str, Any]:
    """Return each value under its canonical dotted name, and refuse unknown and repeated names."""
    given = unique(_flattened(source))
    options = {name: given.pop(name) for name in OPTIONS if name in given}
    settings = by_field(given, also_known=OPTIONS)
    for name in DERIVED_KEYS:
        if name in given:
            raise ValueError(f"{name} can't be set, since it follows from the others. Remove it.")
    return settings | options


def _flattened(source: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the entries of nested tables under dotted names, with underscores and in lower case."""
    for key, value in source.items():
        name = lower_case(key.strip().replace("-", "_"))
        field, _, entry = name.partition(".")
        if field in _RUN_METADATA:
            continue
        nests_deeply = field in ("schedules", "extensions")
        is_table = nests_deeply or name in (*PARTS, *ENV_TABLES, "randomize")
        if is_table and isinstance(value, Mapping):
            for inner, item in value.items():
                is_choice = nests_deeply and inner.lower() == "name"
                yield from _flattened({name if is_choice else f"{name}.{inner}": item})
        elif field in PARTS and entry == "name":  # a table [network] has the choice as its `name`
            yield field, value
        else:
            yield name, value
