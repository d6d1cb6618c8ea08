"""A record is a `Config` as flat JSON, the form in which runs, sweeps and checkpoints store it.

A custom object, such as a user's network, is recorded by name only. Reading a record never imports
or runs code, so the caller must supply such objects again.
"""

import dataclasses
import hashlib
import json
import math
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from purejaxppo.config.extensions import adaptive_rate, extension_name, extension_part
from purejaxppo.config.fields import FIELDS, POLICY_FIELDS, Config, built_in_name, part_settings
from purejaxppo.config.mapping import as_config, by_field
from purejaxppo.config.networks import Recurrent
from purejaxppo.config.parts import PARTS, Settings, dotted
from purejaxppo.config.ranges import Range
from purejaxppo.config.text import map_strings
from purejaxppo.util.errors import name_of

_CUSTOM = "own object: "  # stored before the name of a custom object
# The fields of the first release, which every record has. Never add to this list.
_IN_EVERY_RECORD = {
    "env", "env_params", "env_kwargs", "total_timesteps", "num_envs", "num_steps", "update_epochs",
    "num_minibatches", "extra_critic_steps", "learning_rate", "gamma", "gae_lambda", "clip_eps",
    "ent_coef", "vf_coef", "max_grad_norm", "target_kl", "initial_std", "anneal_lr", "clip_value",
    "normalize_advantages", "normalize_obs", "normalize_reward", "bootstrap_truncation",
    "squash_actions", "network", "hidden_sizes", "activation", "shared_trunk", "layer_norm",
    "algorithm", "advantage", "reward", "optimizer", "kernel",
}  # fmt: skip
WITH_DIGEST = ("reward", "opponents")  # two objects of one class may differ in their arrays
# The fields that acting doesn't need, each with the value that switches it off.
ONLY_IN_TRAINING: dict[str, Any] = {
    "reward": None,
    "schedules": None,
    "extensions": (),
    "opponents": None,
}


def to_record(config: Config) -> dict[str, Any]:
    """Return the config's record. Defaults are spelled out too, as a release may change them."""
    record = {}
    for name in FIELDS:
        value = getattr(config, name)
        if name in PARTS and value is not None:
            record.update(_part_record(name, value))
        elif name == "randomize" and isinstance(value, Mapping):
            record[name] = {field: str(span) for field, span in value.items()}
        elif isinstance(value, Range):
            record[name] = str(value)
        elif name == "schedules":
            record.update(_schedules_record(value or {}))
        elif name == "extensions" and value:
            record[name] = _CUSTOM + ", ".join(map(extension_name, value))
            for extension in value:
                record.update(_to_json(dotted(extension_part(extension), extension)))
        elif name == "env_params" and dataclasses.is_dataclass(value):
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
            record[name] = _json_or_name(fields, value)
        elif name in ("env", "optimizer") and not isinstance(value, str):
            record[name] = _CUSTOM + name_of(value)
        else:
            record[name] = _json_or_name(value, value)
    return record


def from_record(record: Mapping[str, Any], source: object, given: Any = None) -> Config:
    """Return the `Config` that a record describes.

    Args:
        record: What `to_record` returned, in this release or an earlier one.
        source: Where the record is stored, for error messages.
        given: Settings to put over the record's, which must include every custom object that it
            names. A whole `Config` is returned as it is.
    """
    if not isinstance(given, Mapping | None):
        return as_config(given)
    supplied = by_field(given or {})
    # An object that the caller supplies brings its own settings.
    replaced = tuple(
        f"{part}."
        for part in (*PARTS, "schedules", "extensions")
        if not isinstance(supplied.get(part, ""), str)
    )
    settings = {
        name: value if name == "log_info" else map_strings(_read_non_finite, value)
        for name, value in record.items()
        if name not in supplied and not name.startswith(replaced)
    }
    if missing := [name for name, value in settings.items() if is_custom(value)]:
        recorded = " and ".join(f"{x}={settings[x].removeprefix(_CUSTOM)}" for x in missing)
        entries = ", ".join(f"{name!r}: ..." for name in missing)
        remedy = f"In Python, pass config={{{entries}}}."
        if "extensions" in missing:
            remedy += " On the command line, use --extensions."
        raise ValueError(f"{source} records {recorded} by name only. {remedy}")
    if is_factory(env := settings.get("env")):
        raise ValueError(
            f"{source} names the code {env!r} as its environment. If you trust it, name it again: "
            f"--env {shlex.quote(str(env))}, or in Python, config={{'env': {env!r}}}."
        )
    return as_config(settings | supplied)


def completed(record: Mapping[str, Any]) -> dict[str, Any]:
    """Return the record with the default of each field that was added after it was written."""
    added = [field for name, field in FIELDS.items() if name not in _IN_EVERY_RECORD]
    defaults = {field.name: _to_json(field.default) for field in added}
    if record.get("network") == "cnn":
        defaults["network.memory"] = None
    return defaults | dict(record)


def sets_every_field(names: Iterable[str]) -> bool:
    """Say whether `names` has every field that a record of any release has."""
    return _IN_EVERY_RECORD.issubset(names)


def as_once_meant(record: dict[str, Any]) -> dict[str, Any]:
    """Migrate a record from before version 0.2, when any `env_kwargs` gave 9x9 Go a 19x19 board."""
    if record["env"] == "pgx/go_9x9" and record.get("env_kwargs"):
        return record | {"env_kwargs": {"size": 19} | record["env_kwargs"]}
    return record


def for_acting(record: Mapping[str, Any]) -> dict[str, Any]:
    """Return the record without what only training needs, so that no one must supply that again."""
    return {name: x for name, x in record.items() if name.partition(".")[0] not in ONLY_IN_TRAINING}


def task_digest(record: Mapping[str, Any]) -> str:
    """Return a short hash of the settings that make an environment one task and not another."""
    settings = [record.get(name) or None for name in ("env_params", "env_kwargs")]
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:8]


def policy_settings(record: Mapping[str, Any]) -> dict[str, Any]:
    """Return the record's settings that decide what a policy's parameters mean."""
    record = completed(record)
    return {name: x for name, x in record.items() if name.partition(".")[0] in POLICY_FIELDS}


def record_values(values: Sequence[Any]) -> list[Any]:
    """Return a list of values, such as a sweep's, as JSON. A built-in part becomes its `repr`."""
    return [_CUSTOM + repr(x) if isinstance(x, Settings) else _json_or_name(x, x) for x in values]


def read_values(recorded: Sequence[Any]) -> list[Any]:
    """Read back a list that `record_values` returned."""
    return list(map_strings(_read_non_finite, recorded))


def is_factory(name: Any) -> bool:
    """Say whether `name` has the form `module:factory`, and so names code to import and call."""
    return isinstance(name, str) and ":" in name and not is_custom(name)


def is_custom(recorded: Any) -> bool:
    """Say whether a recorded value stands for a custom object."""
    return isinstance(recorded, str) and recorded.startswith(_CUSTOM)


def differences(record: Mapping[str, Any], config: Config) -> list[str]:
    """Describe each setting of `record` that has another value in `config`.

    Two custom objects count as equal, since a class may have been renamed. Extensions don't, as
    their arrays are stored under their names.
    """
    now = to_record(config)
    if "env" in record:  # a whole record, so a schedule that it lacks was off
        record = {name: None for name in now if name.startswith("schedules.")} | completed(record)
    return [
        f"{name} is {now.get(name)!r}, but was {before!r}"
        for name, before in record.items()
        if now.get(name) != before
        and (name == "extensions" or not (is_custom(before) and is_custom(now.get(name))))
    ]


def _part_record(part: str, value: Any) -> dict[str, Any]:
    name = built_in_name(part, value) or _CUSTOM + name_of(value)
    if part in WITH_DIGEST and is_custom(name):
        name += f"#{value.content_digest()}"
    return {part: name, **_to_json(dotted(part, part_settings(part, value)))}


def _schedules_record(schedules: Mapping[str, Any]) -> dict[str, Any]:
    record: dict[str, Any] = {"schedules": None}
    for name, schedule in schedules.items():
        record[f"schedules.{name}"] = _json_or_name(schedule, schedule)
    if adaptive := adaptive_rate(schedules):
        record |= {adaptive.part: "adaptive", **dotted(adaptive.part, adaptive)}
    return record


def _read_non_finite(text: str) -> str | float:
    return float(text) if text in ("inf", "-inf", "nan") else text


def _json_or_name(value: Any, source: Any) -> Any:
    """Return `value` as JSON, or if JSON can't hold it, the name of the object `source`."""
    try:
        return _to_json(value)
    except TypeError:
        return _CUSTOM + name_of(source)


def _to_json(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") and not isinstance(value, type) else value
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)  # JSON has no infinity or NaN
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Recurrent):  # a CNN's memory
        return {"name": built_in_name("network", value), **dataclasses.asdict(value)}
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: _to_json(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return [_to_json(item) for item in value]
    raise TypeError(f"{value!r} has no form in JSON.")
