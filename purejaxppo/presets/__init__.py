"""Settings to start from: tuned here, translated from a suite's own, or chosen by the spaces."""

from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

from purejaxppo.config import Config, as_config, built_in_name, check_field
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


class Preset(NamedTuple):
    settings: dict[str, Any]  # where they differ from `Config`'s defaults
    untuned_kind: str | None  # the spaces that they were chosen by, unless they are tuned
    is_translated: bool = False


def preset(env_name: str, algorithm: Any = "ppo") -> Config:
    """Return a `Config` that is tuned for an environment, by us or its suite, or suits its spaces.

    Args:
        env_name: A name, as for `Config.env`.
        algorithm: A name, or an object that replaces the preset's settings of that algorithm.

    Examples:
        >>> preset("CartPole-v1").replace(num_envs=32).hidden_sizes
        (32, 32)
    """
    return as_config(find_preset(env_name, algorithm=algorithm).settings)


def find_preset(
    env: Any,
    env_params: Any = None,
    env_kwargs: Mapping[str, Any] | None = None,
    algorithm: Any = "ppo",
    *,
    by_spaces: bool = False,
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
    env_name, kind = env if isinstance(env, str) else "", None
    for_ppo = (TUNED | BORROWED).get(env_name)
    settings = for_ppo if name == "ppo" else TUNED_FAMILY.get(env_name, {}).get(name)
    published = published_settings(env_name) if settings is None and name == "ppo" else None
    settings = settings or published
    if settings is None or by_spaces:
        kind, settings = settings_for_spaces(spec().observations, spec().default_actions)
        settings |= settings_for_algorithm(name)
    if has_own_settings:
        settings = {x: value for x, value in settings.items() if not x.startswith("algorithm.")}
    if name == "reinforce":
        settings = settings | {"num_steps": spec().time_limit or LONG_EPISODE}
    task = {"env": env, "bootstrap_truncation": env not in _END_AT_THE_LIMIT}
    return Preset(task | settings | {"algorithm": algorithm}, kind, bool(published) and not kind)
