"""A `Config` as flat JSON, and back. A user's own objects are recorded by name only."""

import dataclasses
import math
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from purejaxppo.config.extensions import adaptive_rate, extension_name, extension_part
from purejaxppo.config.fields import FIELDS, Config, built_in_name, part_settings
from purejaxppo.config.mapping import as_config, by_field
from purejaxppo.config.parts import PARTS, Settings, dotted
from purejaxppo.config.text import on_each_text
from purejaxppo.util.errors import name_of

_OWN = "own object: "
# What held before each of these was a setting.
_BEFORE_ADDED: dict[str, Any] = {
    **{"precision": "float32", "distribution": "gaussian", "schedules": None, "extensions": []},
    **{"eval_every": None, "eval_episodes": 128, "log_info": []},
    **{"randomize": None, "privileged_critic": False, "critic_hidden_sizes": None},
    **{"stagger_resets": False, "weight_decay": 0.0},
}
_OF_A_POLICY = (
    *("network", "hidden_sizes", "critic_hidden_sizes", "activation", "shared_trunk", "layer_norm"),
    *("distribution", "squash_actions", "normalize_obs", "normalize_reward", "privileged_critic"),
)
ONLY_IN_TRAINING: dict[str, Any] = {"reward": None, "schedules": None, "extensions": ()}


def to_record(config: Config) -> dict[str, Any]:
    """Every setting is spelled out, so that a change of defaults doesn't reach it."""
    record = {}
    for name in FIELDS:
        value = getattr(config, name)
        if name in PARTS and value is not None:
            record.update(_part_record(name, value))
        elif name == "randomize" and isinstance(value, Mapping):
            record[name] = {field: str(span) for field, span in value.items()}
        elif name == "schedules":
            record.update(_schedules_record(value or {}))
        elif name == "extensions" and value:
            record[name] = _OWN + ", ".join(map(extension_name, value))
            for extension in value:
                record.update(_plain(dotted(extension_part(extension), extension)))
        elif name == "env_params" and dataclasses.is_dataclass(value):
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
            record[name] = _plain_or_named(fields, value)
        else:
            is_object = name in ("env", "optimizer") and not isinstance(value, str)
            record[name] = _OWN + name_of(value) if is_object else _plain_or_named(value, value)
    return record


def from_record(record: Mapping[str, Any], source: object, given: Any = None) -> Config:
    """Return the config that `source` recorded, with the fields of `given` over it.

    A record never supplies code. Whatever it only names, the caller must give.
    """
    if not isinstance(given, Mapping | None):
        return as_config(given)
    supplied = by_field(given or {})
    settings = {
        name: x if name == "log_info" else on_each_text(_read_infinity, x)
        for name, x in record.items()
        if name not in supplied
    }
    for part in (*PARTS, "schedules", "extensions"):
        if not isinstance(supplied.get(part, ""), str):
            settings = {name: x for name, x in settings.items() if not name.startswith(f"{part}.")}
    if named := {name: x.removeprefix(_OWN) for name, x in settings.items() if is_custom(x)}:
        raise ValueError(
            f"{source} records {' and '.join(f'{name}={x}' for name, x in named.items())} by name "
            f"only. In Python, pass config={{{', '.join(f'{name!r}: ...' for name in named)}}}."
            + " On the command line, use --extensions."
            * ("extensions" in named)
        )
    if is_factory(env := settings.get("env")):
        raise ValueError(
            f"{source} names the code {env!r} as its environment. If you trust it, name it again: "
            f"--env {shlex.quote(str(env))}, or in Python, config={{'env': {env!r}}}."
        )
    return as_config(settings | supplied)


def completed(record: Mapping[str, Any]) -> dict[str, Any]:
    """Add the settings that the release which wrote it didn't have."""
    return {**_BEFORE_ADDED, **record}


def as_once_meant(record: dict[str, Any]) -> dict[str, Any]:
    """Spell out a record from before version 0.2, when any `env_kwargs` gave Go 19 lines."""
    if record["env"] == "pgx/go_9x9" and record.get("env_kwargs"):
        return record | {"env_kwargs": {"size": 19} | record["env_kwargs"]}
    return record


def for_acting(record: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out what only training needs, so that no one has to supply it again."""
    return {name: x for name, x in record.items() if name.split(".")[0] not in ONLY_IN_TRAINING}


def policy_settings(record: Mapping[str, Any]) -> dict[str, Any]:
    """Return those that decide what a policy's arrays mean."""
    return {x: y for x, y in completed(record).items() if x.partition(".")[0] in _OF_A_POLICY}


def record_values(values: Sequence[Any]) -> list[Any]:
    """Turn any values into JSON. A built-in part is named with its settings."""
    return [_OWN + repr(x) if isinstance(x, Settings) else _plain_or_named(x, x) for x in values]


def read_values(recorded: Sequence[Any]) -> list[Any]:
    return list(on_each_text(_read_infinity, recorded))


def is_factory(env: Any) -> bool:
    """Say whether it is a `module:factory` name, which is imported and called."""
    return isinstance(env, str) and ":" in env and not is_custom(env)


def is_record(contents: Mapping[str, Any]) -> bool:
    """Say whether this library wrote it, and not a person, who would leave some field out."""
    return "format_version" in contents or completed(contents).keys() >= FIELDS.keys()


def is_custom(recorded: Any) -> bool:
    return isinstance(recorded, str) and recorded.startswith(_OWN)


def differences(record: Mapping[str, Any], config: Config) -> list[str]:
    """List where `config` departs from `record`. A user's object may have been renamed.

    An extension may not, as its name is that of its arrays.
    """
    now = to_record(config)
    if "env" in record:  # it is a whole record, so what it lacks was off
        record = {name: None for name in now if name.startswith("schedules.")} | completed(record)
    return [
        f"{name} is {now.get(name)!r}, but was {before!r}"
        for name, before in record.items()
        if now.get(name) != before
        and (name == "extensions" or not (is_custom(before) and is_custom(now.get(name))))
    ]


def _part_record(part: str, value: Any) -> dict[str, Any]:
    name = built_in_name(part, value) or _OWN + name_of(value)
    if part == "reward":  # two of one kind differ in their data
        name += f"#{value.content_digest()}"
    return {part: name, **_plain(dotted(part, part_settings(part, value)))}


def _schedules_record(schedules: Mapping[str, Any]) -> dict[str, Any]:
    record: dict[str, Any] = {"schedules": None}
    for name, schedule in schedules.items():
        record[f"schedules.{name}"] = _plain_or_named(schedule, schedule)
    if adaptive := adaptive_rate(schedules):
        record |= {adaptive.part: "adaptive", **dotted(adaptive.part, adaptive)}
    return record


def _read_infinity(text: str) -> str | float:
    return float(text) if text in ("inf", "-inf", "nan") else text


def _plain_or_named(value: Any, source: Any) -> Any:
    try:
        return _plain(value)
    except TypeError:
        return _OWN + name_of(source)


def _plain(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") and not isinstance(value, type) else value
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)  # JSON has no infinity
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: _plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return [_plain(item) for item in value]
    raise TypeError(f"{value!r} has no form in JSON.")
