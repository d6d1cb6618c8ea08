"""The settings of PPO on a language model."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from purejaxppo.config import checks, text
from purejaxppo.config.parts import static, traced
from purejaxppo.language.data import Row, read_prompts
from purejaxppo.util.errors import unknown_name

_FRACTION, _WEIGHT = checks.number(0, 1), checks.number(0)
_WHOLE_RATE = 1e-5
check_rank = checks.optional(checks.whole(1, 4096))


def check_targets(name: str, value: Any) -> tuple[str, ...] | None:
    if value is None:
        return None
    if isinstance(value, str) or not isinstance(value, Sequence) or not value:
        raise ValueError(f"{name}={value!r} must be a list of layers' names, such as ['q_proj'].")
    return tuple(map(str, value))


def learning_rate_for(given: float | None, lora_rank: int | None, lora_rate: float = 1e-3) -> float:
    """Return the learning rate, whose default depends on what is trained."""
    if given is not None:
        return float(_WEIGHT("learning_rate", given))
    return _WHOLE_RATE if lora_rank is None else lora_rate


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Config:
    """The prompts and settings of a run. `docs/language.md` explains each setting.

    Examples:
        >>> language.Config(prompts=["The film was"], total_episodes=1024).num_updates
        32
    """

    prompts: Any
    chat: bool = static(False, checks.switch, "send each plain prompt as a user's message")
    total_episodes: int = static(1600, checks.count, "responses to sample in all")
    batch_size: int = static(32, checks.agents, "responses in each update")
    response_length: int = static(16, checks.agents, "the most tokens in a response")
    temperature: float = traced(1.0, checks.positive, "of the policy and of the reference")
    missing_eos_penalty: float = traced(0.0, _WEIGHT, "taken from a response that doesn't end")

    kl_coef: float = traced(0.02, _WEIGHT, "the weight of the KL from the reference")
    kl_target: float | None = traced(None, checks.optional(checks.positive), "nats, to adapt it")
    kl_horizon: float = traced(10_000, checks.positive, "episodes, over which it adapts")

    baseline: str = static(
        "value_head", checks.choice("value_head", "critic", "group"), "value_head, critic or group"
    )
    group_size: int = static(4, checks.whole(2), "responses to each prompt, for the group baseline")
    gae_lambda: float = traced(0.95, _FRACTION, "from one-step TD at 0 to Monte Carlo at 1")
    vf_coef: float = traced(0.1, _WEIGHT, "the weight of the value loss")
    clip_eps: float = traced(0.2, checks.positive, "PPO's clip range")

    lora_rank: int | None = static(8, check_rank, "the adapter's rank; none trains all weights")
    lora_targets: Sequence[str] | None = static(
        None, check_targets, "the layers to adapt (the attention's inputs)", text.NAMES
    )
    update_epochs: int = static(2, checks.count, "passes over each batch")
    num_minibatches: int = static(2, checks.count, "gradient steps in each pass")
    learning_rate: float | None = traced(
        None, checks.optional(_WEIGHT), "Adam's (0.002 for an adapter, 1e-05 for all weights)"
    )
    value_learning_rate: float = traced(1e-3, _WEIGHT, "Adam's, for the value head")
    anneal_lr: bool = static(True, checks.switch, "lower both rates linearly to 0")
    max_grad_norm: float = traced(1.0, checks.positive, "the gradient's largest norm")
    gradient_checkpointing: bool = static(False, checks.switch, "recompute, to save memory")
    num_samples: int = static(4, checks.whole(0), "responses of each update to keep as metrics")

    def __post_init__(self) -> None:
        for name, field in SETTINGS.items():
            object.__setattr__(self, name, field.metadata["check"](name, getattr(self, name)))
        object.__setattr__(self, "prompts", read_prompts(self.prompts))
        if self.total_episodes < self.batch_size:
            raise ValueError(
                f"total_episodes={self.total_episodes} is less than one batch of {self.batch_size}."
            )
        for name in ("num_minibatches", *["group_size"] * (self.baseline == "group")):
            if self.batch_size % (value := getattr(self, name)):
                raise ValueError(f"{name}={value} must divide batch_size={self.batch_size}.")
        if self.kl_target is not None and not self.kl_coef:
            raise ValueError("kl_target adapts kl_coef by factors, so kl_coef must start above 0.")
        for name, reason in self._unused().items():
            if getattr(self, name) != SETTINGS[name].default:
                raise ValueError(f"{name} has no effect {reason}. Leave it out.")

    def __repr__(self) -> str:
        changed = {name: x for name, x in self.settings().items() if x != SETTINGS[name].default}
        words = [f"prompts=<{len(self.prompts):,}>", *(f"{k}={v!r}" for k, v in changed.items())]
        return f"language.Config({', '.join(words)})"

    @property
    def num_updates(self) -> int:
        """The number of whole batches in `total_episodes`."""
        return self.total_episodes // self.batch_size

    def replace(self, **changes: Any) -> "Config":
        """Return a copy with these changes."""
        return dataclasses.replace(self, **changes)

    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SETTINGS}

    def numbers(self, hparams: Mapping[str, Any] | None = None) -> dict[str, Any]:
        # The traced numbers that have an effect, with `hparams` laid over them.
        unused = self._unused()
        names = [
            name for name, x in SETTINGS.items() if x.metadata["traced"] and name not in unused
        ]
        found = {name: getattr(self, name) for name in names}
        found["learning_rate"] = learning_rate_for(
            self.learning_rate, self.lora_rank, lora_rate=2e-3
        )
        for name in hparams or ():
            if name in unused:
                raise ValueError(f"hparams has {name}, which has no effect {unused[name]}.")
            if name not in found:
                raise unknown_name("name in hparams", name, found)
        return found | dict(hparams or {})

    def rows(self) -> tuple[Row, ...]:
        return as_chat(self.prompts) if self.chat else tuple(self.prompts)

    def _unused(self) -> dict[str, str]:
        """Return the settings that the others switch off, each with the reason."""
        unused: dict[str, str] = {}
        if self.baseline == "group":
            names = ("gae_lambda", "vf_coef", "value_learning_rate")
            unused |= dict.fromkeys(names, 'with baseline="group"')
        else:
            unused["group_size"] = 'without baseline="group"'
        if self.kl_target is None:
            unused |= dict.fromkeys(
                ("kl_target", "kl_horizon"), "unless the config has a kl_target"
            )
        if self.lora_rank is None:
            unused["lora_targets"] = "with lora_rank=None"
        return unused


def as_chat(rows: Sequence[Row]) -> tuple[Row, ...]:
    """Turn each prompt that is a string into a user's message."""

    def changed(row: Row) -> Row:
        if not isinstance(prompt := row.columns["prompt"], str):
            return row
        return Row(row.where, row.columns | {"prompt": [{"role": "user", "content": prompt}]})

    return tuple(map(changed, rows))


SETTINGS = {field.name: field for field in dataclasses.fields(Config) if field.metadata}
