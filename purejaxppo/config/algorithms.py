"""The settings that only one algorithm, or one estimator of advantages, has."""

from dataclasses import dataclass
from typing import Any, ClassVar

from purejaxppo.config import checks
from purejaxppo.config.parts import Settings, checked_settings, static, traced
from purejaxppo.util.errors import unknown_name

_POSITIVE = checks.number(0, above=True)
_SHARE = checks.number(0, 1)
_OF_EPOCHS = ("update_epochs", "num_minibatches", "target_kl")
# The methods of the built-in algorithms, which a user's object can't replace.
_NEVER_CALLED = ("loss", "estimate_advantages", "value_loss", "learn", "collect")


class AlgorithmSettings(Settings):
    part = "algorithm"
    has_critic: ClassVar[bool] = True
    has_q_values: ClassVar[bool] = False  # in place of a policy's probabilities
    needs_exact_kl: ClassVar[bool] = False
    resets_every_update: ClassVar[bool] = False
    needs_higher_derivatives: ClassVar[bool] = False  # second or forward-mode ones
    ignores: ClassVar[tuple[str, ...]] = ("clip_eps",)  # of `Config`'s fields


@dataclass(frozen=True)
class PPOSettings(AlgorithmSettings):
    """All its settings are `Config`'s own."""

    ignores = ()


@dataclass(frozen=True, kw_only=True)
class PPOPenalty(AlgorithmSettings):
    """These settings give PPO a KL penalty in place of the clip, as `algorithm="ppo_penalty"` does.

    Args:
        beta: The penalty's first weight.
        desired_kl: The mean KL of an update. Beta doubles or halves to reach it.

    Examples:
        >>> config = Config(env="CartPole-v1", algorithm=PPOPenalty(desired_kl=0.02))
    """

    beta: float = traced(1.0, checks.number(0))
    desired_kl: float = traced(0.01, _POSITIVE)

    needs_exact_kl = True


@dataclass(frozen=True, kw_only=True)
class TRPO(AlgorithmSettings):
    """These settings give one natural-gradient step for each batch, as `algorithm="trpo"` does.

    Args:
        max_kl: The limit on the step's mean KL.
        damping: What is added to the Fisher matrix's diagonal.
        cg_steps: The most turns of conjugate gradients.
        line_search_steps: The most step sizes that are tried.

    Examples:
        >>> config = Config(env="CartPole-v1", algorithm=TRPO(max_kl=0.02))
    """

    max_kl: float = traced(0.01, _POSITIVE)
    damping: float = traced(0.01, _POSITIVE)
    cg_steps: int = static(10, checks.count)
    line_search_steps: int = static(10, checks.count)

    needs_exact_kl = True
    needs_higher_derivatives = True
    ignores = ("clip_eps", "clip_value", "vf_coef", "target_kl", "weight_decay")


@dataclass(frozen=True)
class A2C(AlgorithmSettings):
    """All its settings are `Config`'s own."""

    ignores: ClassVar[tuple[str, ...]] = ("clip_eps", "clip_value", *_OF_EPOCHS)


@dataclass(frozen=True, kw_only=True)
class A3C(AlgorithmSettings):
    """These settings give A2C workers with stale parameters, as `algorithm="a3c"` does.

    Args:
        workers: How many take turns. It must divide `num_envs`.

    Examples:
        >>> config = Config(env="CartPole-v1", algorithm=A3C(workers=8), num_steps=32)
    """

    workers: int = static(4, checks.count)

    ignores = (*A2C.ignores, "weight_decay")


@dataclass(frozen=True, kw_only=True)
class REINFORCE(AlgorithmSettings):
    """These settings give the policy gradient of whole episodes, as `algorithm="reinforce"` does.

    Args:
        returns: An action is credited with the discounted rewards `"to_go"` from its step, or with
            its episode's undiscounted `"total"`.
        baseline_rate: The share of the way that the baseline moves to each batch's mean credit.

    Examples:
        >>> config = Config(env="CartPole-v1", algorithm=REINFORCE(returns="total"), num_steps=500)
    """

    returns: str = static("to_go", checks.choice("to_go", "total"))
    baseline_rate: float = traced(0.1, _SHARE)

    has_critic = False
    resets_every_update = True
    ignores = (*A2C.ignores, "advantage", "gae_lambda", "vf_coef", "bootstrap_truncation")
    ignores += ("stagger_resets",)


@dataclass(frozen=True, kw_only=True)
class QLearning(AlgorithmSettings):
    """These settings give Q(lambda) with no replay buffer, as `algorithm="q_learning"` does.

    Args:
        epsilon_start: The chance of a random action at first.
        epsilon_end: The chance that it falls to, in a line.
        exploration_fraction: The share of the run that the fall takes.

    Examples:
        >>> config = Config(env="CartPole-v1", algorithm=QLearning(epsilon_end=0.01))
    """

    epsilon_start: float = traced(1.0, _SHARE)
    epsilon_end: float = traced(0.05, _SHARE)
    exploration_fraction: float = traced(0.2, _SHARE)

    has_critic = False
    has_q_values = True
    ignores = (
        *("clip_eps", "clip_value", "ent_coef", "vf_coef"),
        *("target_kl", "normalize_advantages"),
    )


@dataclass(frozen=True, kw_only=True)
class NStep(Settings):
    """These settings give n-step advantages, as `advantage="n_step"` does.

    Args:
        steps: How many rewards come before the critic's estimate.

    Examples:
        >>> config = Config(env="CartPole-v1", advantage=NStep(steps=3))
    """

    part = "advantage"

    steps: int = static(5, checks.count)


ALGORITHMS: dict[str, Any] = {
    "ppo": PPOSettings(),
    "ppo_penalty": PPOPenalty(),
    "trpo": TRPO(),
    "a2c": A2C(),
    "a3c": A3C(),
    "reinforce": REINFORCE(),
    "q_learning": QLearning(),
}
ADVANTAGES: dict[str, Any] = {"gae": None, "n_step": NStep(), "td": None, "monte_carlo": None}


def check_algorithm(name: str, value: Any) -> Any:
    if isinstance(value, str) and value.lower() in ("ippo", "mappo"):
        raise ValueError(
            "With several agents, algorithm='ppo' is IPPO. For MAPPO, add privileged_critic=True."
        )
    methods = [x for x in _NEVER_CALLED if callable(getattr(value, x, None))]
    if methods or (isinstance(value, AlgorithmSettings) and hasattr(value, "objective")):
        kind = value if isinstance(value, type) else type(value)
        raise ValueError(
            f"{kind.__name__}.{next(iter(methods), 'objective')} would never be called. An "
            "algorithm of your own is an object with no base class and one method, "
            "objective(steps). For more, use an extension's loss or after_advantages. If the "
            "method is a helper, start its name with an underscore."
        )
    if isinstance(value, str | type | AlgorithmSettings):
        return _name_or_settings(name, value, ALGORITHMS)
    if not callable(getattr(value, "objective", None)):
        raise ValueError(
            f"{name}={value!r} must be one of {', '.join(map(repr, ALGORITHMS))}, settings such "
            "as TRPO(max_kl=0.02), or an object of your own with a method objective(steps)."
        )
    checked_settings(name, value)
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
