"""Settings to start from: tuned for some environments, and chosen by their spaces for the rest."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from purejaxppo.config import Config, as_config, check_field
from purejaxppo.envs import make_env
from purejaxppo.envs.suites import canonical_name
from purejaxppo.presets.tuned import TUNED
from purejaxppo.presets.untuned import settings_for_spaces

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


def preset(env_name: str, algorithm: str = "ppo") -> Config:
    """The tuned settings of this environment, or else untuned ones for its kind of spaces."""
    check_field("algorithm", algorithm)
    return as_config(find_preset(env_name).settings | {"algorithm": algorithm})


def find_preset(
    env: Any, env_params: Any = None, env_kwargs: Mapping[str, Any] | None = None
) -> Preset:
    """It builds the environment, so a bad one raises `ValueError` here."""
    env = canonical_name(env) if isinstance(env, str) else check_field("env", env)
    settings = {"env": env, "bootstrap_truncation": env not in _END_AT_THE_LIMIT}
    spec = make_env(env, env_params, env_kwargs, needs_final_obs=False)
    if isinstance(env, str) and env in TUNED:
        return Preset(settings | TUNED[env], None)
    kind, by_spaces = settings_for_spaces(spec.observations, spec.default_actions)
    return Preset(settings | by_spaces, kind)
