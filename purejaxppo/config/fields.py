"""`Config`: each field is declared once, with its default, its check and whether it is traced."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from purejaxppo.config import checks
from purejaxppo.config.algorithms import (
    A3C,
    ADVANTAGES,
    ALGORITHMS,
    AlgorithmSettings,
    check_advantage,
    check_algorithm,
)
from purejaxppo.config.extensions import (
    HOOKS,
    AdaptiveKL,
    adaptive_rate,
    check_extensions,
    check_log_info,
    check_schedules,
    extension_part,
)
from purejaxppo.config.hints import unknown_keys
from purejaxppo.config.networks import NETWORKS, Recurrent, check_network
from purejaxppo.config.parts import setting_fields, static, traced
from purejaxppo.config.ranges import check_randomize

ACTIVATIONS = ("tanh", "relu", "elu", "gelu", "silu", "swish", "leaky_relu")
BUILT_IN: dict[str, dict[str, Any]] = {
    "network": NETWORKS,
    "algorithm": ALGORITHMS,
    "advantage": ADVANTAGES,
    "reward": {},
}
_INT32_MAX = 2**31 - 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """A config holds the settings of a run. It is frozen, and checked when it is built.

    Every field is a keyword, and only `env` is needed. `docs/config.md` explains each of them.

    Examples:
        >>> config = Config(env="Pendulum-v1", num_envs=4, total_timesteps=10_000)
        >>> config.batch_size, config.replace(num_steps=50).num_updates
        (512, 50)
    """

    env: Any = static(dataclasses.MISSING, checks.environment)
    env_params: Any = static(None, checks.copied)
    env_kwargs: Mapping[str, Any] | None = static(None, checks.optional(checks.keywords))
    randomize: Any = static(None, check_randomize)
    total_timesteps: int = static(500_000, checks.count)

    num_envs: int = static(16, checks.count)
    num_steps: int = static(128, checks.count)
    update_epochs: int = static(4, checks.count)
    num_minibatches: int = static(8, checks.count)
    extra_critic_steps: int = static(0, checks.count_or_zero)

    learning_rate: float = traced(1e-3, checks.number(0))
    gamma: float = traced(0.99, checks.number(0, 1))
    gae_lambda: float = traced(0.95, checks.number(0, 1))
    clip_eps: float = traced(0.2, checks.number(0, above=True, inf=True))
    ent_coef: float = traced(0.01, checks.number(0))
    vf_coef: float = traced(0.5, checks.number(0))
    max_grad_norm: float = traced(0.5, checks.number(0, above=True, inf=True))
    target_kl: float | None = traced(None, checks.optional(checks.number(0, above=True, inf=True)))
    initial_std: float = traced(1.0, checks.number(0, above=True))

    anneal_lr: bool = static(True, checks.switch)
    clip_value: bool = static(False, checks.switch)
    normalize_advantages: bool = static(True, checks.switch)
    normalize_obs: bool = static(False, checks.switch)
    normalize_reward: bool = static(True, checks.switch)
    bootstrap_truncation: bool = static(True, checks.switch)
    stagger_resets: bool = static(False, checks.switch)
    squash_actions: bool = static(False, checks.switch)
    privileged_critic: bool = static(False, checks.switch)

    network: Any = static("mlp", check_network)
    hidden_sizes: tuple[int, ...] = static((64, 64), checks.counts)
    critic_hidden_sizes: tuple[int, ...] | None = static(None, checks.optional(checks.counts))
    activation: str = static("tanh", checks.choice(*ACTIVATIONS))
    shared_trunk: bool = static(False, checks.switch)
    layer_norm: bool = static(False, checks.switch)
    precision: str = static("float32", checks.choice("float32", "bfloat16"))
    distribution: Any = static("gaussian", checks.distribution)

    algorithm: Any = static("ppo", check_algorithm)
    advantage: Any = static("gae", check_advantage)
    reward: Any = static(None, checks.optional(checks.reward_stage))
    optimizer: str | Callable[[Any], Any] = static("adam", checks.optimizer)
    weight_decay: float = static(0.0, checks.number(0))
    kernel: str = static("auto", checks.choice("auto", "xla", "fused"))

    schedules: Mapping[str, Any] | None = static(None, check_schedules)
    extensions: Sequence[Any] = static((), check_extensions)
    eval_every: int | None = static(None, checks.optional(checks.count))
    eval_episodes: int = static(128, checks.count)
    log_info: Sequence[str] = static((), check_log_info)

    if not TYPE_CHECKING:

        def __new__(cls, *args: Any, **settings: Any) -> Self:
            # The generated __init__ would raise a TypeError that suggests nothing.
            if unknown := [name for name in settings if name not in FIELDS]:
                raise unknown_keys("config field", unknown, FIELDS)
            return super().__new__(cls)

    def __post_init__(self) -> None:
        for name in FIELDS:
            object.__setattr__(self, name, check_field(name, getattr(self, name)))
        if self.env_kwargs and not isinstance(self.env, str):
            raise ValueError(
                f"env_kwargs={self.env_kwargs!r} needs env to be a name. An environment object is "
                "already built: pass the arguments to its constructor instead."
            )
        self._check_shapes()
        self._check_algorithm()
        self._check_schedules()
        if self.squash_actions and self.distribution != "gaussian":
            raise ValueError("squash_actions=True is for distribution='gaussian'. Set it to False.")

    @property
    def batch_size(self) -> int:
        """One update takes so many environment steps."""
        return self.num_envs * self.num_steps

    @property
    def num_updates(self) -> int:
        """So many whole updates fit into `total_timesteps`."""
        return self.total_timesteps // self.batch_size

    def replace(self, **changes: Any) -> Self:
        """Return a checked copy with these fields changed."""
        return dataclasses.replace(self, **changes)

    @property
    def traits(self) -> AlgorithmSettings:
        """A user's own objective has the usual ones."""
        settings = part_settings("algorithm", self.algorithm)
        return settings if isinstance(settings, AlgorithmSettings) else AlgorithmSettings()

    @property
    def _parts(self) -> dict[str, Any]:
        """Return the settings that may hold traced numbers, by what their names start with."""
        return {
            "algorithm": part_settings("algorithm", self.algorithm),
            "reward": self.reward,
            AdaptiveKL.part: adaptive_rate(self.schedules),
            **{extension_part(extension): extension for extension in self.extensions},
        }

    @property
    def _traced(self) -> dict[str, dataclasses.Field[Any]]:
        """Return the field of each traced number, by the name that it has in `hparams`."""
        fields = dict(FIELDS)
        for part, settings in self._parts.items():
            fields |= setting_fields(part, settings)
        return {name: field for name, field in fields.items() if field.metadata["traced"]}

    @property
    def ignored_fields(self) -> set[str]:
        """Return the fields that nothing reads, given the others."""
        ignored = set(self.traits.ignores)
        if "learning_rate" in (self.schedules or {}):
            ignored.add("anneal_lr")
        if self.distribution != "gaussian":
            ignored.add("initial_std")
        if self.extra_critic_steps:
            ignored.discard("num_minibatches")
        if self.clip_value and "clip_value" not in ignored:
            ignored.discard("clip_eps")
        return ignored

    @functools.cached_property
    def effective(self) -> Self:
        """This config with every switch that its algorithm ignores turned off."""
        off: dict[str, Any] = {
            name: False for name in self.ignored_fields if getattr(self, name) is True
        }
        if self.weight_decay and "weight_decay" in self.ignored_fields:
            off["weight_decay"] = 0.0
        return self.replace(**off) if off else self

    @property
    def effective_minibatches(self) -> int:
        return 1 if "num_minibatches" in self.ignored_fields else self.num_minibatches

    @property
    def gradient_steps(self) -> int:
        """The policy takes so many in one update."""
        return (
            1
            if "update_epochs" in self.ignored_fields
            else self.update_epochs * self.effective_minibatches
        )

    def _check_algorithm(self) -> None:
        traits, algorithm = self.traits, f"algorithm={self.algorithm!r}"
        if self.extra_critic_steps and not traits.has_critic:
            raise ValueError(
                f"extra_critic_steps={self.extra_critic_steps} needs a critic, and {algorithm} has "
                "none. Set it to 0."
            )
        if self.advantage != "gae" and "advantage" in self.ignored_fields:
            raise ValueError(
                f"advantage={self.advantage!r} needs a critic, and {algorithm} has none: it learns "
                "from the returns of whole episodes. See algorithm.returns."
            )
        hooks = [x for x in HOOKS if x != "init" and callable(getattr(self.algorithm, x, None))]
        if hooks and not any(x is self.algorithm for x in self.extensions):
            raise ValueError(
                f"{type(self.algorithm).__name__}.{hooks[0]} would never be called, as only "
                "extensions have that method. Put the object in extensions too."
            )
        workers = traits.workers if isinstance(traits, A3C) else 1
        if self.num_envs % workers:
            raise ValueError(
                f"algorithm.workers={workers} does not divide num_envs={self.num_envs}. The "
                f"nearest that does is {_nearest_divisor(self.num_envs, workers)}."
            )
        if self.batch_size == workers and self.normalize_advantages:
            raise ValueError(
                "normalize_advantages=True makes every advantage 0 when a batch is one step. Set "
                "it to False, or raise num_steps to 2 or more."
            )

    def _check_schedules(self) -> None:
        changeable = [name for name in self._traced if name != "initial_std"]
        if "initial_std" in (self.schedules or {}):
            raise ValueError("initial_std can't have a schedule, as only init reads it.")
        if unknown := [name for name in self.schedules or {} if name not in changeable]:
            error = unknown_keys("number to schedule", unknown, changeable)
            raise ValueError(f"{error} No other setting can change during a run.")
        if unread := self.ignored_fields.intersection(self.schedules or {}):
            raise ValueError(
                f"A schedule for {min(unread)} has no effect with algorithm={self.algorithm!r}."
            )
        if adaptive_rate(self.schedules) and "target_kl" in self.ignored_fields:
            raise ValueError(
                "An adaptive learning rate follows the KL of an update's gradient steps, which "
                f"algorithm={self.algorithm!r} doesn't measure."
            )

    def _check_shapes(self) -> None:
        batch = f"num_envs * num_steps = {self.num_envs} * {self.num_steps} = {self.batch_size}"
        if self.batch_size > _INT32_MAX:
            raise ValueError(f"{batch} is too large: the most is {_INT32_MAX}.")
        if isinstance(part_settings("network", self.network), Recurrent):
            check_sequences(self)
        if self.batch_size % self.effective_minibatches:
            raise ValueError(
                f"num_minibatches={self.num_minibatches} does not divide {batch}. The nearest "
                f"that does is {_nearest_divisor(self.batch_size, self.num_minibatches)}."
            )
        if not 1 <= self.num_updates <= _INT32_MAX:
            raise ValueError(
                f"total_timesteps={self.total_timesteps} is out of range: one update takes "
                f"{batch} steps, so it must be from {self.batch_size} to "
                f"{self.batch_size * _INT32_MAX}. For a shorter run, lower num_envs or num_steps, "
                "or let preset(env, total_timesteps=...) fit them."
            )


FIELDS = {field.name: field for field in dataclasses.fields(Config)}


def part_settings(part: str, value: Any) -> Any:
    """Return a name's default settings, or None if it has none. Anything else is left as it is."""
    return BUILT_IN[part][value] if isinstance(value, str) else value


def built_in_name(part: str, value: Any) -> str | None:
    """Return what the part is called, whatever its settings, unless it is a user's own."""
    if isinstance(value, str):
        return value
    kinds = {type(default): name for name, default in BUILT_IN[part].items() if default}
    return kinds.get(type(value))


def check_field(name: str, value: Any) -> Any:
    """Return `value` in the form that the field stores, or raise `ValueError`."""
    return FIELDS[name].metadata["check"](name, value)


def check_sequences(config: Config) -> None:
    """Raise unless the environments can be shared out among the minibatches."""
    if config.num_envs % config.effective_minibatches:
        raise ValueError(
            f"num_minibatches={config.num_minibatches} does not divide num_envs={config.num_envs}, "
            "and a recurrent network learns from whole sequences, one from each environment. The "
            f"nearest that does is {_nearest_divisor(config.num_envs, config.num_minibatches)}."
        )


def _nearest_divisor(total: int, wanted: int) -> int:
    small = [d for d in range(1, math.isqrt(total) + 1) if total % d == 0]
    return min(small + [total // d for d in reversed(small)], key=lambda d: abs(d - wanted))


def traced_checks(config: Config) -> dict[str, checks.Check]:
    """Return the check of each, by the name that it has in `hparams`."""
    return {name: field.metadata["check"] for name, field in config._traced.items()}


def traced_values(config: Config) -> dict[str, Any]:
    def value(name: str) -> Any:
        part, _, setting = name.rpartition(".")
        return getattr(config._parts[part] if part else config, setting)

    return {name: value(name) for name in config._traced}


def check_has_effect(name: str, configs: Iterable[Config]) -> None:
    """A search over a setting that nothing reads would take as long as any other."""
    for config in configs:
        ignored = {*config.ignored_fields, *["gae_lambda"] * (config.advantage != "gae")}
        if name not in ignored:
            return
    if name == "initial_std":
        raise ValueError("Varying initial_std has no effect, as the distribution isn't Gaussian.")
    raise ValueError(
        f"Varying {name} has no effect with algorithm={config.algorithm!r} and "
        f"advantage={config.advantage!r}."
    )
