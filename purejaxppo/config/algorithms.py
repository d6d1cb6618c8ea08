"""The settings that only one algorithm, or one estimator of advantages, has."""

from dataclasses import dataclass
from typing import Any, ClassVar

from purejaxppo.config import checks
from purejaxppo.config.parts import Settings, setting_fields, static, traced
from purejaxppo.util.errors import unknown_name

_POSITIVE = checks.number(0, above=True)
_SHARE = checks.number(0, 1)
_OF_EPOCHS = ("update_epochs", "num_minibatches", "target_kl")


class AlgorithmSettings(Settings):
    part = "algorithm"
    has_critic: ClassVar[bool] = True
    needs_higher_derivatives: ClassVar[bool] = False  # second or forward-mode ones
    ignores: ClassVar[tuple[str, ...]] = ("clip_eps",)  # of `Config`'s fields


@dataclass(frozen=True)
class PPO(AlgorithmSettings):
    """All its settings are `Config`'s own."""

    ignores = ()


@dataclass(frozen=True, kw_only=True)
class PPOPenalty(AlgorithmSettings):
    """PPO with a KL penalty in place of the clip. `algorithm="ppo_penalty"` is `PPOPenalty()`."""

    beta: float = traced(1.0, checks.number(0))
    desired_kl: float = traced(0.01, _POSITIVE)


@dataclass(frozen=True, kw_only=True)
class TRPO(AlgorithmSettings):
    """One natural-gradient step inside a limit on the KL. `algorithm="trpo"` is `TRPO()`."""

    max_kl: float = traced(0.01, _POSITIVE)
    damping: float = traced(0.01, _POSITIVE)
    cg_steps: int = static(10, checks.count)
    line_search_steps: int = static(10, checks.count)

    needs_higher_derivatives = True
    ignores = ("clip_eps", "clip_value", "vf_coef", "target_kl")


@dataclass(frozen=True)
class A2C(AlgorithmSettings):
    """All its settings are `Config`'s own."""

    ignores: ClassVar[tuple[str, ...]] = ("clip_eps", "clip_value", *_OF_EPOCHS)


@dataclass(frozen=True, kw_only=True)
class A3C(AlgorithmSettings):
    """A2C workers with stale copies of the parameters. `algorithm="a3c"` is `A3C()`."""

    workers: int = static(4, checks.count)

    ignores = A2C.ignores


@dataclass(frozen=True, kw_only=True)
class REINFORCE(AlgorithmSettings):
    """The policy gradient of whole episodes. `algorithm="reinforce"` is `REINFORCE()`."""

    returns: str = static("to_go", checks.choice("to_go", "total"))
    baseline_rate: float = traced(0.1, _SHARE)

    has_critic = False
    ignores = (*A2C.ignores, "advantage", "gae_lambda", "vf_coef", "bootstrap_truncation")


@dataclass(frozen=True, kw_only=True)
class QLearning(AlgorithmSettings):
    """Q(lambda) with no replay buffer. `algorithm="q_learning"` is `QLearning()`."""

    epsilon_start: float = traced(1.0, _SHARE)
    epsilon_end: float = traced(0.05, _SHARE)
    exploration_fraction: float = traced(0.2, _SHARE)

    has_critic = False
    ignores = (
        *("clip_eps", "clip_value", "ent_coef", "vf_coef"),
        *("target_kl", "normalize_advantages"),
    )


@dataclass(frozen=True, kw_only=True)
class NStep(Settings):
    """Advantages from so many rewards, and then the critic. `advantage="n_step"` is `NStep()`."""

    part = "advantage"

    steps: int = static(5, checks.count)


ALGORITHMS: dict[str, Any] = {
    "ppo": PPO(),
    "ppo_penalty": PPOPenalty(),
    "trpo": TRPO(),
    "a2c": A2C(),
    "a3c": A3C(),
    "reinforce": REINFORCE(),
    "q_learning": QLearning(),
}
ADVANTAGES: dict[str, Any] = {"gae": None, "n_step": NStep(), "td": None, "monte_carlo": None}


def check_algorithm(name: str, value: Any) -> Any:
    if isinstance(value, str | type | AlgorithmSettings):
        return _name_or_settings(name, value, ALGORITHMS)
    if not callable(getattr(value, "objective", None)):
        raise ValueError(
            f"{name}={value!r} must be one of {', '.join(map(repr, ALGORITHMS))}, settings such "
            "as TRPO(max_kl=0.02), or an object of your own with a method objective(steps)."
        )
    for setting, field in setting_fields(value).items():
        field.metadata["check"](f"{name}.{setting}", getattr(value, setting))
    return value


def check_advantage(name: str, value: Any) -> Any:
    return _name_or_settings(name, value, ADVANTAGES)


def _name_or_settings(name: str, value: Any, defaults: dict[str, Any]) -> Any:
    if isinstance(value, type):
        raise ValueError(f"{name} is the class {value.__name__}; pass {value.__name__}() instead.")
    for choice, default in defaults.items():
        if isinstance(value, str) and value == choice:
            return choice
        if default and type(value) is type(default):
            return choice if value == default else value  # so that equal settings are equal
    raise unknown_name(name, value, defaults)
