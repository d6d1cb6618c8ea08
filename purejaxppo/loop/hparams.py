"""A run's traced numbers: the config's, the caller's overrides, and a later config's changes."""

import json
import math
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from purejaxppo.config import Config, traced_checks, traced_values
from purejaxppo.config.hints import unknown_keys
from purejaxppo.config.records import ONLY_IN_TRAINING, is_custom, policy_settings, to_record
from purejaxppo.core.types import Configured, Hparams, PyTree, TrainState
from purejaxppo.envs.model_params import named_in, naming

_OF_BUILT_IN_NETWORKS = (
    "hidden_sizes",
    "critic_hidden_sizes",
    "state_dependent_std",
    "activation",
    "shared_trunk",
    "layer_norm",
)


def resolve_hparams(config: Config, overrides: Mapping[str, Any] | None) -> Hparams:
    """Return one float32 scalar for each traced number. A limit of None becomes an infinite one."""
    if not isinstance(overrides, Mapping | None):
        raise ValueError(
            f"hparams must be a dict, such as {{'learning_rate': 3e-4}}, not {overrides!r}."
        )
    values, checks = traced_values(config), traced_checks(config)
    for name, value in _by_name(overrides or {}, checks).items():
        if getattr(value, "ndim", 0) or isinstance(value, list | tuple):
            raise ValueError(
                f"hparams[{name!r}] must be one number. To sweep several, map over them: "
                "jax.vmap(train)(keys, hparams)."
            )
        # A traced value is unknown until the program runs, so its range can't be checked.
        values[name] = value if isinstance(value, jax.core.Tracer) else checks[name](name, value)
    return {
        name: jnp.asarray(math.inf if value is None else value, jnp.float32)
        for name, value in values.items()
    }


def _by_name(overrides: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Rename the keys, which may be in any letter case or be PureJaxRL's `LR`."""
    names = {"lr": "learning_rate"} | {x.lower(): x for x in known}
    named = {key: key if key in known else names.get(str(key).lower()) for key in overrides}
    if unknown := [key for key, name in named.items() if name not in known]:
        error = unknown_keys("hyperparameter", unknown, known)
        if str(unknown[0]).startswith("extensions."):
            raise ValueError(
                f"{error} An extension must be a dataclass, with a field of type float."
            )
        raise ValueError(f"{error} Every other setting is static: set it in the Config.")
    # If a name and its alias are both given, the alias wins: `{**state.hparams, "LR": 1e-4}`.
    keys = sorted(overrides, key=lambda key: key not in known)
    return {str(named[key]): overrides[key] for key in keys}


def meaning_of_params(config: Config | dict[str, Any]) -> tuple[tuple[str, str], ...]:
    """Return the settings of a config, or of its record, that a trained agent can't change."""
    record = to_record(config.replace(**ONLY_IN_TRAINING)) if isinstance(config, Config) else config
    settings = policy_settings(record)
    if settings["activation"] == "swish":
        settings["activation"] = "silu"
    if is_custom(settings["network"]):
        settings = {name: x for name, x in settings.items() if name not in _OF_BUILT_IN_NETWORKS}
    # A user's own object may have been renamed.
    named = {name: "your own" if is_custom(x) else x for name, x in settings.items()}
    return tuple(sorted((name, json.dumps(x)) for name, x in named.items()))


def source_of_starts(config: Config | dict[str, Any]) -> str:
    """Return the `env_kwargs` of a config, or of its record, on which a kept start depends."""
    record = to_record(config.replace(**ONLY_IN_TRAINING)) if isinstance(config, Config) else config
    return json.dumps(record["env_kwargs"] or {}, sort_keys=True)


def check_same_meaning(
    of_agent: tuple[tuple[str, str], ...], of_config: tuple[tuple[str, str], ...]
) -> None:
    """Refuse a config, such as one with another activation, that would change the policy."""
    now = dict(of_config)
    for name, value in of_agent:
        # Giving an image's shape may only confirm that its channels are last.
        if now.get(name, value) != value and (name, value) != ("network.image_shape", "null"):
            raise ValueError(
                f"This state has {name}={json.loads(value)!r}, but the config has "
                f"{json.loads(now[name])!r}. Use the settings that it was trained with."
            )


def with_changes(state: TrainState, now: Configured) -> TrainState:
    """Apply the hparams and `env_params` that differ between the state's config and `now`.

    A state's numbers may differ from its config's on purpose, as in a sweep, and those must stay.
    """
    before = state.configured
    check_same_meaning(before.policy_settings, now.policy_settings)
    all_params = state.env_params, before.env_params, now.env_params
    own, old, new = (naming(params, named_in(*all_params)) for params in all_params)
    # A static field of the parameters is a part of their structure.
    is_alike = len({jax.tree.structure(old), jax.tree.structure(new)}) == 1
    return state.replace(
        hparams=_merged(state.hparams, state.hparams, before.hparams, now.hparams),
        env_params=_merged(own if is_alike else new, own, old, new),
        configured=now,
    )


def _merged(structure: PyTree, own: PyTree, before: PyTree, now: PyTree) -> PyTree:
    """Fill `structure` with the leaves of `own`, or of `now` where that differs from `before`."""
    own, before, now = (dict(jax.tree.leaves_with_path(x)) for x in (own, before, now))

    def choose(path: Any, leaf: Any) -> Any:
        if path not in now or path not in own or isinstance(own[path], jax.ShapeDtypeStruct):
            return leaf
        if path not in before or jnp.shape(before[path]) != jnp.shape(now[path]):
            return now[path]
        old, new = before[path], now[path]
        is_same = (old == new) | ((old != old) & (new != new))  # NaN too
        return jnp.where(is_same.all(), own[path], new)

    return jax.tree.map_with_path(choose, structure)
