"""Settings that differ only in traced numbers, and so share their programs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from purejaxppo.agent.distributions import BoxActions
from purejaxppo.config import Config, check_has_effect, traced_checks, traced_values
from purejaxppo.core.types import PyTree
from purejaxppo.envs.params import as_arrays, override_params
from purejaxppo.runs.driver.memory import check_memory
from purejaxppo.runs.sweeps.space import ENV_PARAMS, Setting, config_with, entries
from purejaxppo.scaling.devices import Devices
from purejaxppo.scaling.sharding import sharded_on
from purejaxppo.util.errors import blamed_on


class Group:
    def __init__(self, config: Config, setting: Setting, devices: Devices) -> None:
        self.trainer = sharded_on(devices, config)
        self.least_bytes = check_memory(self.trainer, 1)
        self.configs: dict[int, Config] = {}  # by the setting's index
        self._env, self._static = self.trainer._trainer._env, _static_part(config, setting)
        self._first_changes = entries(setting, ENV_PARAMS)
        self._env_params: dict[int, PyTree] = {}

    def admit(self, index: int, config: Config, setting: Setting) -> bool:
        """Add the setting, if the group's programs can train it."""
        if _static_part(config, setting) != self._static:
            return False
        changes, defaults = entries(setting, ENV_PARAMS), self._env.default_params
        if changes and self._env.traceable_actions:
            given = override_params(defaults, changes)
            params = jax.device_get(as_arrays(given))
            # They differ in a field that the environment marks as static, say.
            if _types(params) != _types(as_arrays(defaults)) or not self._env.keeps_layout(given):
                return False
            self.trainer._trainer._algorithm.check(replace(self._env, default_params=given))
            self._env_params[index] = params
        elif changes != self._first_changes:
            return False
        self.configs[index] = config
        return True

    def overrides(self, indices: Sequence[int]) -> tuple[PyTree, PyTree]:
        """Return the `hparams` and `env_params` of an agent for each of these settings."""
        hparams, rows = {}, [traced_values(self.configs[index]) for index in indices]
        for name in rows[0]:
            values = (row[name] for row in rows)
            hparams[name] = np.array([math.inf if x is None else x for x in values], np.float32)
        params = [self._env_params.get(index) for index in indices]
        return hparams, jax.tree.map(lambda *leaves: np.stack(leaves), *params)


def group_settings(base: Config, settings: Sequence[Setting], devices: Devices) -> list[Group]:
    """A bad setting raises `ValueError` here, before anything trains."""
    groups: list[Group] = []
    for index, setting in enumerate(settings):
        with blamed_on("With " + ", ".join(f"{name}={x!r}" for name, x in setting.items())):
            config = config_with(base, setting)
            if not any(group.admit(index, config, setting) for group in groups):
                groups.append(Group(config, setting, devices))
                groups[-1].admit(index, config, setting)
    for name in settings[0]:
        check_has_effect(name, (group.trainer.config for group in groups))
    has_std = any(isinstance(group._env.default_actions, BoxActions) for group in groups)
    if "initial_std" in settings[0] and not has_std:
        raise ValueError("Varying initial_std has no effect, as these actions are discrete.")
    return groups


def _static_part(config: Config, setting: Setting) -> Setting:
    traced = {name.lower() for name in traced_checks(config)}
    return {
        name: value
        for name, value in setting.items()
        if name not in traced and not name.startswith(ENV_PARAMS)
    }


def _types(params: PyTree) -> Any:
    leaves, structure = jax.tree.flatten(params)
    return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]
