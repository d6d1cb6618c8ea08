"""From a flat mapping of settings to a `Config`.

Presets, config files, flags and stored runs all arrive here as one flat mapping with dotted names,
such as `{"env": "CartPole-v1", "network": "gru", "network.size": 32, "env_params.gravity": 3.7}`.
Keys may be in any letter case, and PureJaxRL's keys work too.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from purejaxppo.config.extensions import AdaptiveKL, adaptive_rate, extension_part
from purejaxppo.config.fields import BUILT_IN, FIELDS, Config, check_field, part_settings
from purejaxppo.config.hints import unknown_keys
from purejaxppo.config.parts import PARTS, dotted, setting_fields
from purejaxppo.util.errors import unknown_name

# The declaration of every built-in setting, by its dotted name.
SETTINGS = {
    **FIELDS,
    **{
        name: field
        for part, choices in BUILT_IN.items()
        for default in choices.values()
        for name, field in setting_fields(part, default).items()
    },
    **setting_fields(AdaptiveKL.part, AdaptiveKL()),
}
STATIC_SETTINGS = {name for name, field in SETTINGS.items() if not field.metadata["traced"]}

# Any name may follow these prefixes, as it depends on a user's object or on the environment.
OPEN_PARTS = ("algorithm.", "reward.", "extensions.", "schedules.", "randomize.")
# The entries of these fields have any names too, and keep their case: `M` and `m` may both exist.
ENV_TABLES = ("env_params", "env_kwargs")
DERIVED_KEYS = ("num_updates", "minibatch_size")  # PureJaxRL writes these into its config
# PureJaxRL's keys, and the fields that each one sets.
_ALIASES: dict[str, tuple[str, ...]] = {
    "lr": ("learning_rate",),
    "env_name": ("env",),
    "normalize_env": ("normalize_obs", "normalize_reward"),
    "debug": (),
    **dict.fromkeys(DERIVED_KEYS, ()),
}


def as_config(config: Config | Mapping[str, Any]) -> Config:
    """Return the `Config` that a flat mapping of settings describes. A `Config` passes through."""
    if isinstance(config, Config):
        return config
    if not isinstance(config, Mapping):
        raise ValueError(
            f"config must be a Config or a mapping, such as Config(env='CartPole-v1'), "
            f"not {config!r}."
        )
    settings = by_field(config)
    if "env" not in settings:
        raise ValueError("The config needs an env, such as {'env': 'CartPole-v1'}.")
    # Each of these steps moves dotted settings into the field that they belong to.
    for part in PARTS:
        _gather_part(settings, part)
    for table in (*ENV_TABLES, "randomize"):
        _gather_table(settings, table)
    _gather_schedules(settings)
    _gather_extensions(settings)
    result = Config(**settings)
    _check_derived_keys(config, result)
    return result


def overlaid(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    """Return `lower | upper`, without the dotted settings of whatever `upper` replaces.

    So `--network mlp` drops a preset's `network.size`, and `--env-params none` drops a file's
    `env_params.gravity`.
    """
    replaced = [name for name in (*ENV_TABLES, "schedules", "randomize") if name in upper]
    for name, value in upper.items():
        if (name in PARTS or name.startswith("schedules.")) and value != lower.get(name, value):
            replaced.append(name)
    prefixes = tuple(f"{name}." for name in replaced)
    kept = {name: value for name, value in lower.items() if not name.startswith(prefixes)}
    return kept | dict(upper)


def is_setting(name: str) -> bool:
    """Say whether `name`, in its canonical spelling, could be a setting of some config."""
    return name in SETTINGS or name.startswith((*OPEN_PARTS, "env_params.", "env_kwargs."))


def by_field(mapping: Mapping[str, Any], also_known: Iterable[str] = ()) -> dict[str, Any]:
    """Return `mapping` with each key in its canonical spelling, and refuse unknown keys.

    Args:
        mapping: Settings, with keys in any letter case or as PureJaxRL has them.
        also_known: Other keys that an error may suggest. The caller has taken them out already.
    """
    names = {key: lower_case(str(key)) for key in mapping}
    unknown = [key for key, name in names.items() if not is_setting(name) and name not in _ALIASES]
    if unknown:
        raise unknown_keys("config key", unknown, (*SETTINGS, *also_known))
    key_of_field: dict[str, str] = {}
    for key, name in names.items():
        for field in _ALIASES.get(name, (name,)):
            if field in key_of_field:
                raise ValueError(
                    f"The config keys {key_of_field[field]!r} and {key!r} both set {field}. "
                    "Keep one of them."
                )
            key_of_field[field] = key
    return {field: mapping[key] for field, key in key_of_field.items()}


def lower_case(key: str) -> str:
    """Put a dotted key in lower case, except for a name that belongs to the environment."""
    field, dot, entry = key.partition(".")
    keeps_case = field.lower() in (*ENV_TABLES, "randomize")
    return field.lower() + dot + (entry if keeps_case else entry.lower())


def entries_of(settings: Mapping[str, Any], field: str) -> dict[str, Any]:
    """Return the dotted settings under `field`, such as `{"gravity": 3.7}` for `env_params`."""
    prefix = f"{field}."
    return {
        name.removeprefix(prefix): value
        for name, value in settings.items()
        if name.startswith(prefix)
    }


def _pop_entries(settings: dict[str, Any], field: str) -> dict[str, Any]:
    return {entry: settings.pop(f"{field}.{entry}") for entry in entries_of(settings, field)}


def _gather_part(settings: dict[str, Any], part: str) -> None:
    if changes := _pop_entries(settings, part):
        chosen = check_field(part, settings.get(part, getattr(Config, part)))
        settings[part] = _with_settings(part, part_settings(part, chosen), changes, chosen)


def _gather_table(settings: dict[str, Any], field: str) -> None:
    if entries := _pop_entries(settings, field):
        table = settings.get(field) or {}
        if not isinstance(table, Mapping):
            raise ValueError(f"{field}={table!r} can't have entries too. Keep one of them.")
        settings[field] = {**table, **entries}


def _gather_schedules(settings: dict[str, Any]) -> None:
    changes = _pop_entries(settings, AdaptiveKL.part)
    schedules = check_field("schedules", settings.get("schedules")) or {}
    schedules |= _pop_entries(settings, "schedules")
    if changes:
        if not (adaptive := adaptive_rate(schedules)):
            name = AdaptiveKL.part
            raise ValueError(f"{name}.{min(changes)} needs {name} to be 'adaptive'.")
        schedules["learning_rate"] = _with_settings(AdaptiveKL.part, adaptive, changes)
    settings["schedules"] = schedules


def _gather_extensions(settings: dict[str, Any]) -> None:
    extensions, known = [], []
    for extension in check_field("extensions", settings.get("extensions")):
        part = extension_part(extension)
        changes = _pop_entries(settings, part)
        extensions.append(_with_settings(part, extension, changes) if changes else extension)
        known += list(dotted(part, extension))
    if unknown := list(entries_of(settings, "extensions")):
        raise unknown_name("setting of an extension", f"extensions.{unknown[0]}", known)
    settings["extensions"] = extensions


def _with_settings(part: str, settings: Any, changes: Mapping[str, Any], chosen: Any = None) -> Any:
    """Return a copy of a part's `settings` with `changes`. An error calls the part `chosen`."""
    known = {name.lower(): name for name in dotted(part, settings)}
    attributes = {}
    for entry, value in changes.items():
        name = f"{part}.{entry}"
        if name not in known:
            for choice, default in BUILT_IN.get(part, {}).items():
                if name in setting_fields(part, default):
                    raise ValueError(
                        f"{name} is a setting of {part}={choice!r}, not of {chosen!r}."
                    )
            owner = f"the {part}" if part in PARTS else part
            raise unknown_name(f"setting of {owner}", name, known)
        attributes[known[name].removeprefix(f"{part}.")] = value
    return dataclasses.replace(settings, **attributes)


def _check_derived_keys(mapping: Mapping[str, Any], config: Config) -> None:
    derived = {
        "num_updates": config.num_updates,
        "minibatch_size": config.batch_size // config.num_minibatches,
    }
    for key, value in mapping.items():
        if key.lower() in derived and value != derived[key.lower()]:
            raise ValueError(
                f"{key}={value!r} can't be set: the other keys make it {derived[key.lower()]}. "
                "Remove it."
            )
