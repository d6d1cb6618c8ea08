"""Settings to start from: tuned here, translated from a suite's own, or chosen by the spaces."""

import math
import tomllib
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any, Literal, NamedTuple

from purejaxppo.config import Config, as_config, built_in_name, check_field
from purejaxppo.config.mapping import by_field, overlaid
from purejaxppo.envs import make_env
from purejaxppo.envs.spec import LONG_EPISODE
from purejaxppo.envs.suites import canonical_name
from purejaxppo.presets.derived import TABLES, published_settings, settings_for_spaces

# For each environment and algorithm, a table of settings.
TUNED = tomllib.loads((files(__package__) / "tuned.toml").read_text("utf-8"))
BORROWED = tomllib.loads((files(__package__) / "borrowed.toml").read_text("utf-8"))
_FEWEST_STEPS = 8  # of a rollout that is shortened to fit a run


class Preset(NamedTuple):
    settings: dict[str, Any]  # where they differ from `Config`'s defaults
    source: Literal["tuned", "borrowed", "translated", "untuned"]
    spaces: str = ""  # in words, if the settings were chosen by them
    shrunk: tuple[str, ...] = ()  # the sizes that were fitted to a short run


def preset(env_name: str, algorithm: Any = "ppo", **changes: Any) -> Config:
    """Return a `Config` that is tuned for an environment, by us or its suite, or suits its spaces.

    Args:
        env_name: A name, as for `Config.env`.
        algorithm: A name, or an object that replaces the preset's settings of that algorithm.
        **changes: Settings in place of the preset's, as flags are on the command line.
            `env_kwargs` add to the preset's. If you give fewer `total_timesteps` than one of
            PPO's batches, the sizes that you didn't give shrink to fit.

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
    """Return the preset for the `given` settings' environment and algorithm, with those on top.

    The environment is built only if need be, as that is slow and starts JAX.
    """
    env, algorithm = check_field("env", given["env"]), given.get("algorithm", "ppo")
    if isinstance(env, str) and env not in TUNED:  # importing gymnax starts JAX too
        env = canonical_name(env)
    name = built_in_name("algorithm", check_field("algorithm", algorithm)) or "ppo"
    kwargs = check_field("env_kwargs", given.get("env_kwargs")) or {}
    spec = cache(lambda: make_env(env, given.get("env_params"), kwargs, needs_final_obs=False))
    found = _by_name(env, name) if isinstance(env, str) else None
    if found is None:
        spaces, settings = settings_for_spaces(spec().observations, spec().default_actions)
        found = Preset(settings | TABLES["algorithms"].get(name, {}), "untuned", spaces)

    settings = found.settings | {"algorithm": name}
    if name == "reinforce":
        settings["num_steps"] = spec().time_limit or LONG_EPISODE
    kwargs = settings.get("env_kwargs", {}) | kwargs
    settings = overlaid(settings, {**given, "env": env, "env_kwargs": kwargs or None})
    # The other algorithms depend on their sizes, as REINFORCE does on whole episodes.
    smaller = _smaller_batch(settings, given) if name == "ppo" else {}
    return found._replace(settings=settings | smaller, shrunk=tuple(smaller))


def _smaller_batch(settings: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, int]:
    """Return sizes for a run that is shorter than one batch, among those that weren't `given`."""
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
