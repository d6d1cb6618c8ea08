"""A `Config` from a mapping: keys in any letter case, PureJaxRL's among them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from purejaxppo.config.fields import FIELDS, Config
from purejaxppo.config.networks import CNN, GRU, NETWORKS
from purejaxppo.errors import unknown_name

_NETWORK_SETTINGS = {
    f"network.{field.name}": kind for kind in (CNN, GRU) for field in dataclasses.fields(kind)
}
DERIVED_KEYS = ("num_updates", "minibatch_size")  # PureJaxRL writes them into its config
SETTINGS = (*FIELDS, *_NETWORK_SETTINGS)
_FIELDS_OF_KEY: dict[str, tuple[str, ...]] = {
    **{name: (name,) for name in SETTINGS},
    "lr": ("learning_rate",),
    "env_name": ("env",),
    "normalize_env": ("normalize_obs", "normalize_reward"),
    "debug": (),
    **dict.fromkeys(DERIVED_KEYS, ()),
}


def as_config(config: Config | Mapping[str, Any]) -> Config:
    """`config` itself, or the `Config` that the mapping spells."""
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
    if dotted := {name: settings.pop(name) for name in _NETWORK_SETTINGS if name in settings}:
        settings["network"] = _with_settings(settings.get("network", Config.network), dotted)
    result = Config(**settings)
    _check_derived_keys(config, result)
    return result


def by_field(mapping: Mapping[str, Any]) -> dict[str, Any]:
    """The values under the names of the `SETTINGS` that their keys spell."""
    key_of_field: dict[str, str] = {}
    for key in mapping:
        if str(key).lower() not in _FIELDS_OF_KEY:
            raise unknown_name("config key", key, _FIELDS_OF_KEY)
        for field in _FIELDS_OF_KEY[key.lower()]:
            if field in key_of_field:
                raise ValueError(
                    f"The config keys {key_of_field[field]!r} and {key!r} both set {field}. "
                    "Keep one of them."
                )
            key_of_field[field] = key
    return {field: mapping[key] for field, key in key_of_field.items()}


def _with_settings(given: Any, dotted: Mapping[str, Any]) -> Any:
    network: Any = NETWORKS.get(given) if isinstance(given, str) else given
    for name in dotted:
        if not isinstance(network, kind := _NETWORK_SETTINGS[name]):
            raise ValueError(
                f"{name} is a setting of network={kind.__name__.lower()!r}, not of {given!r}."
            )
    changes = {name.removeprefix("network."): value for name, value in dotted.items()}
    return dataclasses.replace(network, **changes)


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
