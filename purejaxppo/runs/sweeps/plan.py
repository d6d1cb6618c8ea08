"""What a sweep will do, and its `sweep.json`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from purejaxppo.config import Config, Range, as_config, checks, traced_checks
from purejaxppo.config.ranges import parse_range
from purejaxppo.config.records import (
    completed,
    is_custom,
    read_values,
    record_values,
    to_record,
)
from purejaxppo.envs import make_env
from purejaxppo.envs.params import is_whole
from purejaxppo.runs.driver.memory import check_episodes
from purejaxppo.runs.store.agents import GivenConfig, recorded_config, with_canonical_name
from purejaxppo.runs.store.lock import SWEEP
from purejaxppo.runs.sweeps.space import (
    ENV_PARAMS,
    Setting,
    Space,
    checked_space,
    choose_settings,
)
from purejaxppo.util.storage import parse_json

# These decide the results, so a sweep can't go on with others.
_SCORING = {
    "seeds": checks.count,
    "seed": checks.seed,
    "fresh_seeds": checks.count_or_zero,
    "num_episodes": checks.count,
    "greedy": checks.switch,
}
PACING = {"max_parallel": checks.optional(checks.count), "checkpoint_seconds": checks.number(0)}


@dataclass(frozen=True)
class Plan:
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
) -> Plan:
    config, space = with_canonical_name(as_config(config)), checked_space(space)
    options = _checked(options)
    check_episodes(max(options["seeds"], options["fresh_seeds"]), options["num_episodes"])
    for name, check in traced_checks(config).items():
        if isinstance(span := space.get(name), Range):
            check(name, span.low)
            check(name, span.high)
    trials = checks.optional(checks.count)("trials", trials)
    settings = choose_settings(space, trials, options["seed"], _whole_numbers(config, space))
    return Plan(config, space, settings, **options)


def read_metadata(folder: Path) -> dict[str, Any]:
    metadata = parse_json((folder / SWEEP).read_bytes(), "sweep", folder / SWEEP)
    for name, kind in {"config": dict, "space": dict, "settings": list, "versions": dict}.items():
        if not isinstance(metadata.get(name), kind):
            raise ValueError(f"{folder / SWEEP} is damaged: its {name} is {metadata.get(name)!r}.")
    return metadata


def stored_plan(folder: Path, metadata: Mapping[str, Any], given: GivenConfig) -> Plan:
    config = recorded_config(metadata["config"], folder, given)
    space: Space = {}
    for name, values in metadata["space"].items():
        space[name] = parse_range(name, values) if isinstance(values, str) else read_values(values)
        if any(map(is_custom, values)):
            raise ValueError(
                f"{folder} records the values of {name} by name only. To go on, call "
                "purejaxppo.runs.sweep again with the same arguments."
            )
    settings = [dict(zip(space, read_values(row), strict=True)) for row in metadata["settings"]]
    return Plan(config, space, settings, **_checked(metadata))


def check_is_same(plan: Plan, folder: Path) -> None:
    before, now = read_metadata(folder), plan.record()
    # Stricter than a resume, which takes it on trust that an own object was only renamed.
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
            f"{folder} holds another sweep: {'; '.join(changed)}. Choose another folder, or go on "
            f"with purejaxppo resume {folder}."
        )


def _checked(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: check(name, options.get(name)) for name, check in (_SCORING | PACING).items()}


def _whole_numbers(config: Config, space: Space) -> list[str]:
    """Return the ranges over an environment's integers, whose draws are rounded."""
    names = [x for x in space if x.startswith(ENV_PARAMS) and isinstance(space[x], Range)]
    if not names:
        return []
    env = make_env(config.env, config.env_params, config.env_kwargs, needs_final_obs=False)
    return [name for name in names if is_whole(env.default_params, name.removeprefix(ENV_PARAMS))]
