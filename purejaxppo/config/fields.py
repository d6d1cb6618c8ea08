"""`Config`: each field is declared once, with its default, its check and whether it is traced."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self

from purejaxppo.config import checks
from purejaxppo.config.networks import GRU, check_network, settings_of
from purejaxppo.errors import unknown_name

ACTIVATIONS = ("tanh", "relu", "elu", "gelu", "silu", "swish", "leaky_relu")
_INT32_MAX = 2**31 - 1


def _static(default: Any, check: checks.Check) -> Any:
    """A field that shapes the program: changing it compiles again."""
    return dataclasses.field(default=default, metadata={"check": check, "traced": False})


def _traced(default: float | None, check: checks.Check) -> Any:
    """A number that the program takes as data, so `hparams` can override and sweep it."""
    return dataclasses.field(default=default, metadata={"check": check, "traced": True})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """The settings of a run, checked when it is built. `docs/config.md` explains each field."""

    env: Any = _static(dataclasses.MISSING, checks.environment)
    env_params: Any = _static(None, checks.copied)
    env_kwargs: Mapping[str, Any] | None = _static(None, checks.optional(checks.keywords))
    total_timesteps: int = _static(500_000, checks.count)

    num_envs: int = _static(16, checks.count)
    num_steps: int = _static(128, checks.count)
    update_epochs: int = _static(4, checks.count)
    num_minibatches: int = _static(8, checks.count)

    learning_rate: float = _traced(1e-3, checks.number(0))
    gamma: float = _traced(0.99, checks.number(0, 1))
    gae_lambda: float = _traced(0.95, checks.number(0, 1))
    clip_eps: float = _traced(0.2, checks.number(0, above=True, inf=True))
    ent_coef: float = _traced(0.01, checks.number(0))
    vf_coef: float = _traced(0.5, checks.number(0))
    max_grad_norm: float = _traced(0.5, checks.number(0, above=True, inf=True))
    target_kl: float | None = _traced(None, checks.optional(checks.number(0, above=True, inf=True)))
    initial_std: float = _traced(1.0, checks.number(0, above=True))

    anneal_lr: bool = _static(True, checks.switch)
    clip_value: bool = _static(False, checks.switch)
    normalize_advantages: bool = _static(True, checks.switch)
    normalize_obs: bool = _static(False, checks.switch)
    normalize_reward: bool = _static(True, checks.switch)
    bootstrap_truncation: bool = _static(True, checks.switch)
    squash_actions: bool = _static(False, checks.switch)

    network: Any = _static("mlp", check_network)
    hidden_sizes: tuple[int, ...] = _static((64, 64), checks.counts)
    activation: str = _static("tanh", checks.choice(*ACTIVATIONS))
    shared_trunk: bool = _static(False, checks.switch)
    layer_norm: bool = _static(False, checks.switch)

    algorithm: str = _static("ppo", checks.choice("ppo"))
    optimizer: str | Callable[[Any], Any] = _static("adam", checks.optimizer)
    kernel: str = _static("auto", checks.choice("auto", "xla", "fused"))

    if not TYPE_CHECKING:

        def __new__(cls, *args: Any, **settings: Any) -> Self:
            # The generated __init__ would raise a TypeError that suggests nothing.
            for name in settings:
                if name not in FIELDS:
                    raise unknown_name("config field", name, FIELDS)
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

    @property
    def batch_size(self) -> int:
        """The environment steps in one update."""
        return self.num_envs * self.num_steps

    @property
    def num_updates(self) -> int:
        """The whole updates that fit into `total_timesteps`."""
        return self.total_timesteps // self.batch_size

    def replace(self, **changes: Any) -> Self:
        """A checked copy with these fields changed."""
        return dataclasses.replace(self, **changes)

    def _check_shapes(self) -> None:
        batch = f"num_envs * num_steps = {self.num_envs} * {self.num_steps} = {self.batch_size}"
        if self.batch_size > _INT32_MAX:
            raise ValueError(f"{batch} is too large: the most is {_INT32_MAX}.")
        if isinstance(settings_of(self.network), GRU):
            check_sequences(self)
        if self.batch_size % self.num_minibatches:
            raise ValueError(
                f"num_minibatches={self.num_minibatches} does not divide {batch}. The nearest "
                f"that does is {_nearest_divisor(self.batch_size, self.num_minibatches)}."
            )
        if not 1 <= self.num_updates <= _INT32_MAX:
            raise ValueError(
                f"total_timesteps={self.total_timesteps} is out of range: one update takes "
                f"{batch} steps, so it must be from {self.batch_size} to "
                f"{self.batch_size * _INT32_MAX}."
            )
        if self.batch_size == 1 and self.normalize_advantages:
            raise ValueError(
                f"normalize_advantages=True makes every advantage 0 when {batch}. Set it to "
                "False, or raise num_steps to 2 or more."
            )


FIELDS = {field.name: field for field in dataclasses.fields(Config)}
TRACED_FIELDS = tuple(name for name, field in FIELDS.items() if field.metadata["traced"])


def check_field(name: str, value: Any) -> Any:
    """`value` in the form that the field stores, or a `ValueError` that says what is wrong."""
    return FIELDS[name].metadata["check"](name, value)


def check_sequences(config: Config) -> None:
    """Raise unless the environments can be shared out among the minibatches."""
    if config.num_envs % config.num_minibatches:
        raise ValueError(
            f"num_minibatches={config.num_minibatches} does not divide num_envs={config.num_envs}, "
            "and a recurrent network learns from whole sequences, one from each environment. The "
            f"nearest that does is {_nearest_divisor(config.num_envs, config.num_minibatches)}."
        )


def _nearest_divisor(total: int, wanted: int) -> int:
    small = [d for d in range(1, math.isqrt(total) + 1) if total % d == 0]
    return min(small + [total // d for d in reversed(small)], key=lambda d: abs(d - wanted))
