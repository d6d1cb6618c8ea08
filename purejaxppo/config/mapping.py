"""A `Config` from a mapping: keys in any letter case, PureJaxRL's among them."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from purejaxppo.config.extensions import AdaptiveKL, adaptive_rate, extension_part
from purejaxppo.config.fields import BUILT_IN, FIELDS, Config, check_field, part_settings
from purejaxppo.config.hints import unknown_keys
from purejaxppo.config.parts import PARTS, dotted, setting_fields
from purejaxppo.util.errors import unknown_name

_OWNERS = {
    setting: name
    for part, choices in BUILT_IN.items()
    for name, default in reversed(choices.items())
    for setting in dotted(part, default)
}
STATIC_SETTINGS = {
    name
    for part, choices in BUILT_IN.items()
    for default in choices.values()
    for name, field in setting_fields(part, default).items()
    if not field.metadata["traced"]
}
# What is in these brings names of its own.
OPEN_PARTS = ("algorithm.", "reward.", "extensions.", "schedules.", "randomize.")
DERIVED_KEYS = ("num_updates", "minibatch_size")  # PureJaxRL writes them into its config
SETTINGS = (*FIELDS, *sorted(_OWNERS), *dotted(AdaptiveKL.part, AdaptiveKL()))
_FIELDS_OF_KEY: dict[str, tuple[str, ...]] = {
    **{name: (name,) for name in SETTINGS},
    "lr": ("learning_rate",),
    "env_name": ("env",),
    "normalize_env": ("normalize_obs", "normalize_reward"),
    "debug": (),
    **dict.fromkeys(DERIVED_KEYS, ()),
}


def as_config(config: Config | Mapping[str, Any]) -> Config:
    """Return `config` itself, or the `Config` that the mapping spells."""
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
    for part in PARTS:
        if changes := _take(settings, part):
            given = check_field(part, settings.get(part, getattr(Config, part)))
            settings[part] = _with_settings(part, part_settings(part, given), changes, given)
    if ranges := {x.partition(".")[2]: y for x, y in _take(settings, "randomize").items()}:
        if not isinstance(others := settings.get("randomize") or {}, Mapping):
            raise ValueError(f"randomize={others!r} can't have ranges too. Keep one of them.")
        settings["randomize"] = {**others, **ranges}
    _gather_schedules(settings)
    _gather_extensions(settings)
    result = Config(**settings)
    _check_derived_keys(config, result)
    return result


def overlaid(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    """Put one set of dotted settings over another.

    Choosing another of any part, or none for a mapping, drops the entries of the one below.
    """
    replaced = [x for x in PARTS if x in lower and upper.get(x, lower[x]) != lower[x]]
    replaced += [x for x in ("env_params", "env_kwargs", "schedules", "randomize") if x in upper]
    replaced += [
        x for x in upper if x.startswith("schedules.") and upper[x] != lower.get(x, upper[x])
    ]
    prefixes = tuple(f"{x}." for x in replaced)
    return {name: x for name, x in lower.items() if not name.startswith(prefixes)} | dict(upper)


def is_setting(name: str) -> bool:
    return name in SETTINGS or name.startswith(OPEN_PARTS)


def by_field(mapping: Mapping[str, Any], also_known: Iterable[str] = ()) -> dict[str, Any]:
    """Return the values under the names of the `SETTINGS` that their keys spell.

    An error may suggest the keys that are `also_known`, which the caller has taken out.
    """
    names = {key: str(key).lower() for key in mapping}
    if unknown := [key for key, x in names.items() if not (x in _FIELDS_OF_KEY or is_setting(x))]:
        raise unknown_keys("config key", unknown, (*SETTINGS, *also_known))
    key_of_field: dict[str, str] = {}
    for key, name in names.items():
        for field in _FIELDS_OF_KEY.get(name, (name,)):
            if field in key_of_field:
                raise ValueError(
                    f"The config keys {key_of_field[field]!r} and {key!r} both set {field}. "
                    "Keep one of them."
                )
            key_of_field[field] = key
    return {field: mapping[key] for field, key in key_of_field.items()}


def _take(settings: dict[str, Any], part: str) -> dict[str, Any]:
    return {x: settings.pop(x) for x in list(settings) if x.startswith(f"{part}.")}


def _gather_schedules(settings: dict[str, Any]) -> None:
    of_rate = _take(settings, AdaptiveKL.part)
    named = {x.removeprefix("schedules."): y for x, y in _take(settings, "schedules").items()}
    schedules = (check_field("schedules", settings.get("schedules")) or {}) | named
    if of_rate:
        if not (adaptive := adaptive_rate(schedules)):
            raise ValueError(f"{min(of_rate)} needs {AdaptiveKL.part} to be 'adaptive'.")
        schedules["learning_rate"] = _with_settings(AdaptiveKL.part, adaptive, of_rate)
    settings["schedules"] = schedules


def _gather_extensions(settings: dict[str, Any]) -> None:
    given = {extension_part(x): x for x in check_field("extensions", settings.get("extensions"))}
    for part, extension in given.items():
        if changes := _take(settings, part):
            given[part] = _with_settings(part, extension, changes)
    for name in _take(settings, "extensions"):
        known = [x for part, extension in given.items() for x in dotted(part, extension)]
        raise unknown_name("setting of an extension", name, known)
    settings["extensions"] = tuple(given.values())


def _with_settings(part: str, settings: Any, changes: Mapping[str, Any], given: Any = None) -> Any:
    known = {name.lower(): name for name in dotted(part, settings)}
    for name in changes:
        if name not in known and name in _OWNERS:
            raise ValueError(f"{name} is a setting of {part}={_OWNERS[name]!r}, not of {given!r}.")
        if name not in known:
            raise unknown_name(f"setting of {'the ' * (part in PARTS)}{part}", name, known)
    by_name = {known[name].removeprefix(f"{part}."): value for name, value in changes.items()}
    return dataclasses.replace(settings, **by_name)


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
