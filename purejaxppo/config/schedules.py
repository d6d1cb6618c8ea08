"""The settings of `Config.schedules`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from purejaxppo.config import checks
from purejaxppo.config.parts import Settings, traced
from purejaxppo.util.errors import unknown_name

SCHEDULES = ("linear", "cosine", "adaptive")
_POSITIVE = checks.number(0, above=True)


@dataclass(frozen=True, kw_only=True)
class AdaptiveKL(Settings):
    """These settings give a learning rate that follows the KL, as the schedule `"adaptive"` does.

    After an update whose `approx_kl` is over twice `desired_kl`, the rate is divided by 1.5. After
    one under half of it, the rate is multiplied by 1.5.

    Args:
        desired_kl: The mean KL of an update that it steers to.
        min_rate: The lowest that the rate may fall to.
        max_rate: The highest that it may rise to.

    Examples:
        >>> config = config.replace(schedules={"learning_rate": AdaptiveKL(desired_kl=0.02)})
    """

    part = "schedules.learning_rate"

    desired_kl: float = traced(0.01, _POSITIVE)
    min_rate: float = traced(1e-5, _POSITIVE)
    max_rate: float = traced(1e-2, _POSITIVE)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_rate > self.max_rate:
            raise ValueError(f"min_rate={self.min_rate} is above max_rate={self.max_rate}.")


def check_schedules(name: str, value: Any) -> dict[str, Any] | None:
    """Leave out those that are None, so that a flag can take away a file's."""
    if not isinstance(value, Mapping | None):
        raise ValueError(f"{name}={value!r} must be a mapping, such as {{'ent_coef': 'linear'}}.")
    given = {str(key): x for key, x in (value or {}).items() if x is not None}
    return {key: _checked(key, schedule) for key, schedule in given.items()} or None


def adaptive_rate(schedules: Mapping[str, Any] | None) -> AdaptiveKL | None:
    schedule = (schedules or {}).get("learning_rate")
    if isinstance(schedule, AdaptiveKL):
        return schedule
    return AdaptiveKL() if schedule == "adaptive" else None


def _checked(number: str, schedule: Any) -> Any:
    name = f"schedules[{number!r}]"
    if isinstance(schedule, type):
        raise ValueError(f"{name} is a class; pass {schedule.__name__}() instead.")
    if isinstance(schedule, str) and schedule not in SCHEDULES:
        raise unknown_name(f"schedule for {number}", schedule, SCHEDULES)
    if not isinstance(schedule, str | AdaptiveKL) and not callable(schedule):
        raise ValueError(
            f"{name}={schedule!r} must be 'linear', 'cosine', or a function from the progress, "
            f"which runs from 0 to 1, to a factor on {number}."
        )
    if number != "learning_rate" and (isinstance(schedule, AdaptiveKL) or schedule == "adaptive"):
        raise ValueError(f"{name} can't follow the KL: only learning_rate can.")
    return "adaptive" if schedule == AdaptiveKL() else schedule  # so that equal settings are equal
