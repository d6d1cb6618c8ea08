"""Settings to start from: tuned here, translated from a suite's own, or chosen by the spaces."""

from collections.abc import Mapping
from functools import cache
from typing import Any, Literal, NamedTuple

from purejaxppo.config import Config, as_config, built_in_name, check_field
from purejaxppo.config.fields import fitted
from purejaxppo.envs import make_env
from purejaxppo.envs.spec import LONG_EPISODE
from purejaxppo.envs.suites import canonical_name
from purejaxppo.presets.family import TUNED_FAMILY
from purejaxppo.presets.translated import published_settings
from purejaxppo.presets.tuned import BORROWED, TUNED
from purejaxppo.presets.untuned import settings_for_algorithm, settings_for_spaces

# gymnax flags every time limit as a truncation, but in these it is the task's own end.
_END_AT_THE_LIMIT = (
    "BernoulliBandit-misc",
    "DiscountingChain-bsuite",
    "Freeway-MinAtar",
    "GaussianBandit-misc",
    "MetaMaze-misc",
    "PointRobot-misc",
)
_BATCH_SIZES = frozenset({"num_envs", "num_steps", "num_minibatches"})


class Preset(NamedTuple):
    settings: dict[str, Any]  # where they differ from `Config`'s defaults
    source: Literal["tuned", "borrowed", "translated", "untuned"]
    spaces: str = ""  # in words, if the settings were chosen by them

    @property
    def loose(self) -> frozenset[str]:
        """Return the sizes that may give way. Other algorithms depend on theirs."""
        is_ppo = self.settings["algorithm"] == "ppo"
        return _BATCH_SIZES if is_ppo and self.source != "untuned" else frozenset()


def preset(env_name: str, algorithm: Any = "ppo") -> Config:
    """Return a `Config` that is tuned for an environment, by us or its suite, or suits its spaces.

    Args:
        env_name: A name, as for `Config.env`.
        algorithm: A name, or an object that replaces the preset's settings of that algorithm.

    Examples:
        >>> preset("CartPole-v1").replace(num_envs=32).hidden_sizes
        (32, 32)
    """
    found = find_preset(env_name, algorithm=algorithm)
    return fitted(lambda sizes: as_config(found.settings | sizes), found.loose)


def find_preset(
    env: Any,
    env_params: Any = None,
    env_kwargs: Mapping[str, Any] | None = None,
    algorithm: Any = "ppo",
) -> Preset:
    """It builds the environment only if it must, as that is slow and starts JAX."""
    if not isinstance(env, str):
        env = check_field("env", env)
    elif env not in TUNED:  # importing gymnax starts JAX too
        env = canonical_name(env)
    has_own_settings = not isinstance(algorithm, str)  # even if they are the defaults
    algorithm = check_field("algorithm", algorithm)
    name = built_in_name("algorithm", algorithm) or "ppo"
    spec = cache(lambda: make_env(env, env_params, env_kwargs, needs_final_obs=False))
    found = _by_name(env, name) if isinstance(env, str) else None
    if found is None:
        spaces, settings = settings_for_spaces(spec().observations, spec().default_actions)
        found = Preset(settings | settings_for_algorithm(name), "untuned", spaces)

    settings = {"env": env, "bootstrap_truncation": env not in _END_AT_THE_LIMIT} | found.settings
    if has_own_settings:
        settings = {x: value for x, value in settings.items() if not x.startswith("algorithm.")}
    if name == "reinforce":
        settings["num_steps"] = spec().time_limit or LONG_EPISODE
    return found._replace(settings=settings | {"algorithm": algorithm})


def _by_name(env: str, algorithm: str) -> Preset | None:
    if algorithm != "ppo":
        settings = TUNED_FAMILY.get(env, {}).get(algorithm)
        return Preset(settings, "tuned") if settings else None
    if env in TUNED:
        return Preset(TUNED[env], "tuned")
    if env in BORROWED:
        return Preset(BORROWED[env], "borrowed")
    settings = published_settings(env)
    return Preset(settings, "translated") if settings else None
