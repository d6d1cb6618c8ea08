"""Presets: the settings to start from for an environment and an algorithm.

`find_preset` is the one route to them, for `preset()` and for the command line. It takes the first
of these that exists:

1. The task's table in `tuned.toml`, or else in `borrowed.toml`. A table inherits from no other: it
   has every setting that differs from `Config`'s default.
2. The PPO settings that the task's suite publishes, translated by `derived.py`.
3. Untuned settings that suit the task's spaces, also from `derived.py`.
"""

import math
import tomllib
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any, Literal, NamedTuple

from purejaxppo.config import Config, as_config, built_in_name, check_field
from purejaxppo.config.mapping import by_field, entries_of, overlaid
from purejaxppo.envs import make_env
from purejaxppo.envs.spec import LONG_EPISODE, EnvSpec
from purejaxppo.envs.suites import canonical_name
from purejaxppo.presets.derived import TABLES, published_settings, settings_for_spaces

# For each environment and algorithm, a table of settings.
TUNED = tomllib.loads((files(__package__) / "tuned.toml").read_text("utf-8"))
BORROWED = tomllib.loads((files(__package__) / "borrowed.toml").read_text("utf-8"))
_FEWEST_STEPS = 8  # of a rollout that is shortened to fit a run


class Preset(NamedTuple):
    """What `find_preset` found.

    Attributes:
        settings: The preset with the given settings on top, as a flat mapping for `as_config`.
        source: Where the preset came from.
        spaces: For untuned settings, the kind of spaces that they were chosen for, in words.
        shrunk: The names of the sizes that were lowered to fit a short run.
    """

    settings: dict[str, Any]
    source: Literal["tuned", "borrowed", "translated", "untuned"]
    spaces: str = ""
    shrunk: tuple[str, ...] = ()


def preset(env_name: str, algorithm: Any = "ppo", **changes: Any) -> Config:
    """Return a `Config` with good settings for an environment.

    The settings were tuned here, or are those that the environment's suite publishes, or failing
    both, suit its observation and action spaces.

    Args:
        env_name: A name, as for `Config.env`.
        algorithm: A name, or an object that replaces the preset's settings of that algorithm.
        **changes: Settings in place of the preset's, as flags are on the command line.
            `env_kwargs` add to the preset's. If you give fewer `total_timesteps` than one of
            PPO's batches, the sizes that you didn't give shrink to fit.

    Returns:
        The checked config.

    Examples:
        >>> preset("CartPole-v1", num_envs=32).hidden_sizes
        (32, 32)
        >>> preset("Breakout-MinAtar", total_timesteps=4096).num_updates
        2
    """
    if "env" in (changes := by_field(changes)):
        raise ValueError("The environment is preset's first argument. Leave out env=.")
    return as_config(find_preset({"env": env_name, "algorithm": algorithm} | changes).settings)


def find_preset(given: Mapping[str, Any]) -> Preset:
    """Return `preset | given`, for the environment and the algorithm that `given` names.

    Args:
        given: Settings by dotted name. Its `env_kwargs` add to the preset's.
    """
    env = check_field("env", given["env"])
    if isinstance(env, str) and env not in TUNED:  # looking a name up imports gymnax and starts JAX
        env = canonical_name(env)
    chosen = check_field("algorithm", given.get("algorithm", "ppo"))
    algorithm = built_in_name("algorithm", chosen) or "ppo"
    given = {**given, "env": env}
    kwargs = check_field("env_kwargs", given.pop("env_kwargs", None)) or {}
    given |= {f"env_kwargs.{keyword}": value for keyword, value in kwargs.items()}

    @cache  # building an environment is slow, and most presets don't need it
    def spec() -> EnvSpec:
        params = given.get("env_params") or entries_of(given, "env_params") or None
        return make_env(env, params, entries_of(given, "env_kwargs"), needs_final_obs=False)

    found = _by_name(env, algorithm) if isinstance(env, str) else None
    if found is None:
        spaces, settings = settings_for_spaces(spec().observations, spec().default_actions)
        found = Preset(settings | TABLES["algorithms"].get(algorithm, {}), "untuned", spaces)
    settings = found.settings | {"algorithm": algorithm}
    if algorithm == "reinforce":  # a rollout must hold a whole episode
        settings["num_steps"] = spec().time_limit or LONG_EPISODE

    settings = overlaid(settings, given)
    # Only PPO's batch is fitted to a short run, as the other algorithms depend on their sizes.
    smaller = _smaller_batch(settings, given) if algorithm == "ppo" else {}
    return found._replace(settings=settings | smaller, shrunk=tuple(smaller))


def _smaller_batch(settings: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, int]:
    """If the run is shorter than one batch, return smaller values for the sizes not `given`."""
    budget, num_envs, num_steps, num_minibatches = (
        check_field(name, settings.get(name, getattr(Config, name)))
        for name in ("total_timesteps", "num_envs", "num_steps", "num_minibatches")
    )
    if "total_timesteps" not in given or num_envs * num_steps <= budget:
        return {}
    if "num_envs" not in given:
        num_envs = min(num_envs, Config.num_envs)
    sizes = {
        "num_envs": num_envs,
        "num_steps": min(num_steps, Config.num_steps, max(budget // num_envs, _FEWEST_STEPS)),
        "num_minibatches": math.gcd(num_minibatches, Config.num_minibatches, num_envs),
    }
    return {name: size for name, size in sizes.items() if name not in given}


def _by_name(env: str, algorithm: str) -> Preset | None:
    if settings := TUNED.get(env, {}).get(algorithm):
        return Preset(settings, "tuned")
    if settings := BORROWED.get(env, {}).get(algorithm):
        return Preset(settings, "borrowed")
    settings = published_settings(env) if algorithm == "ppo" else None
    return Preset(settings, "translated") if settings else None
