"""The settings and traits of each built-in algorithm and advantage estimator."""

from dataclasses import dataclass
from typing import Any, ClassVar

from purejaxppo.config import checks
from purejaxppo.config.parts import Settings, checked_settings, static, traced
from purejaxppo.util.errors import unknown_name

_FRACTION = checks.number(0, 1)
# Methods of the built-in algorithms. On a custom algorithm nothing would call them.
_NEVER_CALLED = ("loss", "estimate_advantages", "value_loss", "learn", "collect")


class AlgorithmSettings(Settings):
    """The traits of an algorithm, which other code reads in place of the algorithm's name.

    Attributes:
        has_critic: Whether the network has a value head.
        has_q_values: Whether the network's outputs are Q-values, and not a policy's logits.
        needs_exact_kl: Whether it needs the KL between two action distributions in closed form.
        resets_every_update: Whether each rollout starts from fresh episodes.
        needs_higher_derivatives: Whether it differentiates the network twice, or in forward mode.
        optimizes_only_critic: Whether its optimiser holds the critic's parameters alone.
        ignores: The fields of `Config` that have no effect with it.
    """

    part = "algorithm"
    has_critic: ClassVar[bool] = True
    has_q_values: ClassVar[bool] = False
    needs_exact_kl: ClassVar[bool] = False
    resets_every_update: ClassVar[bool] = False
    needs_higher_derivatives: ClassVar[bool] = False
    optimizes_only_critic: ClassVar[bool] = False
    ignores: ClassVar[tuple[str, ...]] = ("clip_eps",)


@dataclass(frozen=True)
class PPOSettings(AlgorithmSettings):
    """PPO with the clipped objective. All its settings are fields of `Config`."""

    ignores = ()


@dataclass(frozen=True, kw_only=True)
class PPOPenalty(AlgorithmSettings):
    """Settings for PPO with a KL penalty in place of the clip: `algorithm="ppo_penalty"`.

    Args:
        beta: The initial weight of the penalty.
        desired_kl: The target for an update's mean KL. `beta` doubles or halves to reach it.

    Examples:
        >>> config = Config(env="CartPole-v1", algorithm=PPOPenalty(desired_kl=0.02))
    """

    beta: float = traced(1.0, checks.number(0), "the KL penalty's first weight")
    desired_kl: float = traced(0.01, checks.positive, "the KL of an update to aim for")

    needs_exact_kl = True


@dataclass(frozen=True, kw_only=True)
class TRPO(AlgorithmSettings):
    """Settings for TRPO, which takes one natural-gradient step per batch: `algorithm="trpo"`.

    Args:
        max_kl: The limit on the step's mean KL.
        damping: The constant that is added to the Fisher matrix's diagonal.
        cg_steps: The maximum number of conjugate-gradient iterations.
        line_search_steps: The maximum number of step sizes that the line search tries.

    Examples:
        >>> config = Config(env="CartPole-v1", algorithm=TRPO(max_kl=0.02))
    """

    max_kl: float = traced(0.01, checks.positive, "the limit on TRPO's mean KL")
    damping: float = traced(0.01, checks.positive, "added to the Fisher matrix's diagonal")
    cg_steps: int = static(10, checks.whole(1, 1_000_000), "conjugate-gradient iterations")
    line_search_steps: int = static(10, checks.whole(1, 1_000_000), "step sizes that TRPO tries")

    needs_exact_kl = True
    needs_higher_derivatives = True
    optimizes_only_critic = True
    ignores = ("clip_eps", "clip_value", "vf_coef", "target_kl", "weight_decay")


@dataclass(frozen=True)
class A2C(AlgorithmSettings):
    """A2C, with one gradient step per batch. All its settings are fields of `Config`."""

    ignores = ("clip_eps", "clip_value", "update_epochs", "num_minibatches", "target_kl")


@dataclass(frozen=True, kw_only=True)
class A3C(AlgorithmSettings):
    """Settings for A3C, which is A2C with workers whose parameters are stale: `algorithm="a3c"`.

    Args:
        workers: The number of workers, which update one after another. It must divide `num_envs`.

    Examples:
        >>> config = Config(env="CartPole-v1", algorithm=A3C(workers=8), num_steps=32)
    """

    workers: int = static(4, checks.count, "A3C's workers")

    ignores = (*A2C.ignores, "weight_decay")


@dataclass(frozen=True, kw_only=True)
class REINFORCE(AlgorithmSettings):
    """Settings for REINFORCE, the policy gradient of whole episodes: `algorithm="reinforce"`.

    Args:
        returns: What weights an action's log-probability: `"to_go"` for the discounted return from
            its step on, or `"total"` for its episode's undiscounted return.
        baseline_rate: The step size of the baseline, a moving average of each batch's mean return.

    Examples:
        >>> config = Config(env="CartPole-v1", algorithm=REINFORCE(returns="total"), num_steps=500)
    """

    returns: str = static("to_go", checks.choice("to_go", "total"), "to_go, total")
    baseline_rate: float = traced(0.1, _FRACTION, "the step size of REINFORCE's baseline")

    has_critic = False
    resets_every_update = True
    ignores = (
        *A2C.ignores, "advantage", "gae_lambda", "vf_coef", "bootstrap_truncation",
        "stagger_resets", "training_time_limit",
    )  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class QLearning(AlgorithmSettings):
    """Settings for Q(lambda) with no replay buffer: `algorithm="q_learning"`.

    Args:
        epsilon_start: The probability of a random action at the start.
        epsilon_end: The probability of a random action once it has decayed, which it does linearly.
        exploration_fraction: The fraction of the run over which epsilon decays.

    Examples:
        >>> config = Config(env="CartPole-v1", algorithm=QLearning(epsilon_end=0.01))
    """

    epsilon_start: float = traced(1.0, _FRACTION, "the first chance of a random action")
    epsilon_end: float = traced(0.05, _FRACTION, "the last chance of a random action")
    exploration_fraction: float = traced(0.2, _FRACTION, "the part of the run that anneals it")

    has_critic = False
    has_q_values = True
    ignores = (
        "clip_eps", "clip_value", "ent_coef", "vf_coef", "target_kl", "normalize_advantages"
    )  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class NStep(Settings):
    """Settings for n-step advantages: `advantage="n_step"`.

    Args:
        steps: The number of rewards that are summed before bootstrapping from the critic.

    Examples:
        >>> config = Config(env="CartPole-v1", advantage=NStep(steps=3))
    """

    part = "advantage"

    steps: int = static(5, checks.count, "rewards before bootstrapping")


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
    """Accept a built-in algorithm's name or settings, or an object with `objective(steps)`."""
    if isinstance(value, str) and value.lower() in ("ippo", "mappo"):
        raise ValueError(
            "With several agents, algorithm='ppo' is IPPO. For MAPPO, add privileged_critic=True."
        )
    methods = [x for x in _NEVER_CALLED if callable(getattr(value, x, None))]
    if isinstance(value, AlgorithmSettings) and hasattr(value, "objective"):
        methods.append("objective")
    if methods:
        kind = value if isinstance(value, type) else type(value)
        raise ValueError(
            f"{kind.__name__}.{methods[0]} would never be called. An "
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
    """Accept a built-in choice. Default settings become their name, so equal configs are equal."""
    checks.instance(name, value)
    for choice, default in defaults.items():
        if isinstance(value, str) and value == choice:
            return choice
        if default and type(value) is type(default):
            return choice if value == default else value
    raise unknown_name(name, value, defaults)
