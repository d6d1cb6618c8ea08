"""A state under another config than it began with: what the config changed holds.

A state's numbers may differ from its config's on purpose, as in a sweep. So the state remembers
what its config said, and a number is replaced only where the config now says something else.
"""

import json
from typing import Any

import jax
import jax.numpy as jnp

from purejaxppo.config import Config
from purejaxppo.config.records import ONLY_IN_TRAINING, is_custom, policy_settings, to_record
from purejaxppo.core.types import Configured, PyTree, TrainState

_OF_BUILT_IN_NETWORKS = (
    *("hidden_sizes", "critic_hidden_sizes", "activation", "shared_trunk", "layer_norm"),
)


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


def check_same_meaning(
    of_agent: tuple[tuple[str, str], ...], of_config: tuple[tuple[str, str], ...]
) -> None:
    """Under another activation, say, the same parameters would be another policy."""
    now = dict(of_config)
    for name, value in of_agent:
        if now.get(name, value) != value:
            raise ValueError(
                f"This state has {name}={json.loads(value)!r}, but the config has "
                f"{json.loads(now[name])!r}. Use the settings that it was trained with."
            )


def with_changes(state: TrainState, now: Configured) -> TrainState:
    """Give `state` the numbers in which `now` differs from what its own config said."""
    before = state.configured
    check_same_meaning(before.policy_settings, now.policy_settings)
    # A static field of the parameters is a part of their structure.
    is_alike = len({jax.tree.structure(x.env_params) for x in (before, now)}) == 1
    structure = state.env_params if is_alike else now.env_params
    return state.replace(
        hparams=_merged(state.hparams, state.hparams, before.hparams, now.hparams),
        env_params=_merged(structure, state.env_params, before.env_params, now.env_params),
        configured=now,
    )


def _merged(structure: PyTree, own: PyTree, before: PyTree, now: PyTree) -> PyTree:
    own, before, now = (dict(jax.tree.leaves_with_path(x)) for x in (own, before, now))

    def choose(path: Any, leaf: Any) -> Any:
        if path not in now or path not in own:
            return leaf
        if path not in before or jnp.shape(before[path]) != jnp.shape(now[path]):
            return now[path]
        old, new = before[path], now[path]
        is_same = (old == new) | ((old != old) & (new != new))  # NaN too
        return jnp.where(is_same.all(), own[path], new)

    return jax.tree.map_with_path(choose, structure)
