"""A sweep's plan: its search space, the settings that it tries, and its `sweep.json`."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from purejaxppo.config import Config, Range, as_config, built_in_name, checks, traced_checks
from purejaxppo.config.fields import FIELDS
from purejaxppo.config.mapping import OPEN_PARTS, STATIC_SETTINGS, by_field
from purejaxppo.config.parts import PARTS
from purejaxppo.config.ranges import parse_range, rounded_at, value_at
from purejaxppo.config.records import (
    completed,
    is_custom,
    read_values,
    record_values,
    to_record,
)
from purejaxppo.envs import make_env
from purejaxppo.envs.params import is_whole, override_params
from purejaxppo.runs.driver.memory import check_episodes
from purejaxppo.runs.store.agents import GivenConfig, recorded_config, with_canonical_name
from purejaxppo.runs.store.folder import SWEEP
from purejaxppo.util.storage import read_json

# The options in `_SCORING` decide the results, so only those in `PACING` may change on a resume.
_SCORING = {
    "seeds": checks.agents,
    "seed": checks.seed,
    "fresh_seeds": checks.extra_agents,
    "num_episodes": checks.episodes,
    "greedy": checks.switch,
}
PACING = {"max_parallel": checks.optional(checks.count), "checkpoint_seconds": checks.number(0)}
ENV_PARAMS, ENV_KWARGS = "env_params.", "env_kwargs."
_MAX_SETTINGS = 100_000

Space = dict[str, Range | list[Any]]
Setting = dict[str, Any]  # a value for each name in the space


@dataclass(frozen=True)
class SweepPlan:
    """The checked arguments of `runs.sweep`, and the settings chosen from its space."""

    config: Config
    space: Space
    settings: list[Setting]
    seeds: int
    seed: int
    fresh_seeds: int
    num_episodes: int
    greedy: bool
    max_parallel: int | None
    checkpoint_seconds: float

    def record(self) -> dict[str, Any]:
        """Return the plan as `sweep.json` holds it."""
        space = {
            name: str(values) if isinstance(values, Range) else record_values(values)
            for name, values in self.space.items()
        }
        return {
            "config": to_record(self.config),
            **{name: getattr(self, name) for name in _SCORING | PACING},
            "space": space,
            "settings": [record_values(list(setting.values())) for setting in self.settings],
        }


def make_plan(
    config: Config | Mapping[str, Any], space: Mapping[str, Any], trials: Any, **options: Any
) -> SweepPlan:
    """Check the arguments of `runs.sweep`, and choose the settings."""
    config, space = with_canonical_name(as_config(config)), checked_space(space)
    options = _checked(options)
    check_episodes(max(options["seeds"], options["fresh_seeds"]), options["num_episodes"])
    for name, check in traced_checks(config).items():
        if isinstance(span := space.get(name), Range):
            check(name, span.low)
            check(name, span.high)
    trials = checks.optional(checks.count)("trials", trials)
    settings = choose_settings(space, trials, options["seed"], _whole_numbers(config, space))
    return SweepPlan(config, space, settings, **options)


def read_metadata(folder: Path) -> dict[str, Any]:
    """Read a sweep's `sweep.json`."""
    required = {"config": dict, "space": dict, "settings": list, "versions": dict}
    return read_json(folder / SWEEP, "sweep", required)


def stored_plan(folder: Path, metadata: Mapping[str, Any], given: GivenConfig) -> SweepPlan:
    """Rebuild the plan from `sweep.json`, with the user's custom objects from `given`."""
    config = recorded_config(metadata["config"], folder, given)
    space: Space = {}
    for name, values in metadata["space"].items():
        space[name] = parse_range(name, values) if isinstance(values, str) else read_values(values)
        if any(map(is_custom, values)):
            raise ValueError(
                f"{folder} records the values of {name} by name only. To continue, call "
                "purejaxppo.runs.sweep again with the same arguments."
            )
    settings = [dict(zip(space, read_values(row), strict=True)) for row in metadata["settings"]]
    return SweepPlan(config, space, settings, **_checked(metadata))


def check_is_same(plan: SweepPlan, folder: Path) -> None:
    """Raise `ValueError` unless the sweep in `folder` has this plan."""
    before, now = read_metadata(folder), plan.record()
    # This is stricter than `resume`, which allows a custom object to have been renamed.
    changed = [
        f"{name} is {now['config'].get(name)!r}, but was {value!r}"
        for name, value in completed(before["config"]).items()
        if now["config"].get(name) != value
    ]
    changed += [
        f"{x} is {now[x]}, but was {before.get(x)}" for x in _SCORING if now[x] != before.get(x)
    ]
    if (list(now["space"]), now["settings"]) != (list(before["space"]), before["settings"]):
        changed.append("it tries other settings")
    if changed:
        raise ValueError(
            f"{folder} holds another sweep: {'; '.join(changed)}. Choose another folder, or "
            f"continue that one with purejaxppo resume {folder}."
        )


def _checked(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: check(name, options.get(name)) for name, check in (_SCORING | PACING).items()}


def _whole_numbers(config: Config, space: Space) -> list[str]:
    """Name the ranges over an environment's integer parameters, whose draws must be whole."""
    names = [x for x in space if x.startswith(ENV_PARAMS) and isinstance(space[x], Range)]
    if not names:
        return []
    env = make_env(config.env, config.env_params, config.env_kwargs, needs_final_obs=False)
    return [name for name in names if is_whole(env.default_params, name.removeprefix(ENV_PARAMS))]


def checked_space(given: Mapping[str, Any]) -> Space:
    """Check a search space. Return it with `Config`'s own names, and its sequences as lists."""
    if not isinstance(given, Mapping) or not given:
        raise ValueError("space must name what to vary, such as {'learning_rate': [1e-4, 1e-3]}.")
    of_env = [name for name in given if str(name).startswith((ENV_PARAMS, ENV_KWARGS))]
    space = by_field({name: given[name] for name in given if name not in of_env})
    if len(space) + len(of_env) != len(given):
        raise ValueError(
            f"Each name in the space must be one field, but the names are {list(given)}."
        )
    if "env" in space:
        raise ValueError("env can't vary, as returns can't be ranked across environments.")
    for name in ("env_params", "env_kwargs"):
        if name in space:
            raise ValueError(f"To vary {name}, name one entry at a time: '{name}.NAME'.")
    space |= {name: given[name] for name in of_env}
    return {name: _checked_values(name, values) for name, values in space.items()}


def choose_settings(
    space: Space, trials: int | None, seed: int, whole_numbers: Sequence[str] = ()
) -> list[Setting]:
    """Return the whole grid, or up to `trials` distinct random settings."""
    if trials is None and any(isinstance(values, Range) for values in space.values()):
        raise ValueError("A range can't be part of a grid. Set trials, for a random search.")
    choices = {
        name: _integers(name, values) if isinstance(values, Range) else values
        for name, values in space.items()
        if isinstance(values, list) or name in whole_numbers
    }
    size = math.prod(map(len, choices.values())) if len(choices) == len(space) else math.inf
    if (count := min(size, trials or size)) > _MAX_SETTINGS:
        raise ValueError(f"{count:,} settings are too many. Set trials to {_MAX_SETTINGS} or less.")
    if count == size:
        return [dict(zip(space, values, strict=True)) for values in product(*choices.values())]

    rng = random.Random(seed)  # `random()` gives the same numbers in every version of Python

    def draw(name: str) -> tuple[Any, Any]:
        """Return a hashable identity for one draw, by which repeats are found, and its value."""
        values, share = space[name], rng.random()
        if isinstance(values, list):
            return (index := int(share * len(values))), values[index]
        if name not in choices:
            return share, rounded_at(values, share)
        widened = Range(choices[name][0], choices[name][-1] + 1, values.log)
        return (whole := math.floor(value_at(widened, share))), whole

    settings: dict[tuple[Any, ...], Setting] = {}
    while len(settings) < count:
        identity, values = zip(*map(draw, space), strict=True)
        settings[identity] = dict(zip(space, values, strict=True))
    return list(settings.values())


def _integers(name: str, span: Range) -> Sequence[Any]:
    if max(-span.low, span.high) >= 2**31:
        raise ValueError(f"{name} is a whole number, and {span} is too large for JAX's integers.")
    if integers := range(math.ceil(span.low), math.floor(span.high) + 1):
        return integers
    raise ValueError(f"{name} is a whole number, and there is none in {span}.")


def config_with(base: Config, setting: Setting) -> Config:
    """Return `base` with the setting's values."""
    fields = {name: getattr(base, name) for name in FIELDS}
    fields |= {x: setting[x] for x in setting if not x.startswith((ENV_PARAMS, ENV_KWARGS))}
    for part in filter(setting.__contains__, PARTS):
        if setting[part] == (built_in_name(part, getattr(base, part)) or ""):
            fields[part] = getattr(base, part)  # keep the base's settings for that part
    if changes := entries(setting, ENV_KWARGS):
        fields["env_kwargs"] = {**(base.env_kwargs or {}), **changes}
    if changes := entries(setting, ENV_PARAMS):
        is_object = not isinstance(base.env_params, Mapping | None)
        fields["env_params"] = (
            override_params(base.env_params, changes)
            if is_object
            else {**(base.env_params or {}), **changes}
        )
    return as_config(fields)


def entries(setting: Setting, prefix: str) -> dict[str, Any]:
    """Return the setting's values whose names start with `prefix`, without that prefix."""
    return {x.removeprefix(prefix): setting[x] for x in setting if x.startswith(prefix)}


def _checked_values(name: str, values: Any) -> Range | list[Any]:
    if isinstance(values, Range):
        is_of_a_part = name.startswith((ENV_PARAMS, *OPEN_PARTS))
        is_traced = name in FIELDS and FIELDS[name].metadata["traced"]
        if not is_traced and (name in STATIC_SETTINGS or not is_of_a_part):
            raise ValueError(f"{name} is static, so each value is a compile: list its values.")
        return values
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, str) or not isinstance(values, Sequence) or not values:
        raise ValueError(f"{name}={values!r} must be a list of values to try, or a range.")
    values = [x.tolist() if hasattr(x, "tolist") else x for x in values]
    for index, value in enumerate(values):
        if value in values[:index]:
            raise ValueError(f"{name} has the value {value!r} twice.")
    return values
