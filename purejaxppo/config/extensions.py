"""The checks of `Config.extensions`, `schedules` and `log_info` that need no JAX."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

from purejaxppo.config import checks
from purejaxppo.config.parts import Settings, checked_settings, traced
from purejaxppo.util.errors import unknown_name

HOOKS = (
    "init", "before_update", "at_reset", "after_rollout", "after_advantages", "loss",
    "after_update",
)  # fmt: skip
REDUCTIONS = ("last", "sum", "mean", "max")  # how `log_info` reduces an entry over an episode
SCHEDULES = ("linear", "cosine", "adaptive")


def check_extensions(name: str, value: Any) -> tuple[Any, ...]:
    if isinstance(value, str) or not isinstance(value, Sequence | None):
        raise ValueError(f"{name}={value!r} must be a list of objects, such as [RND()].")
    seen = set()
    for extension in value or ():
        _check_extension(extension)
        if (called := extension_name(extension)) in seen:
            raise ValueError(f"Two extensions are called {called!r}. Give each an attribute name.")
        seen.add(called)
    return tuple(value or ())


def extension_name(extension: Any) -> str:
    """Return the extension's attribute `name`, or else its class's name in snake case."""
    words = re.findall(r"[A-Z]+(?![a-z])\d*|[A-Z]?[a-z\d]+", type(extension).__name__)
    name: str = getattr(extension, "name", None) or "_".join(words).lower()
    return name


def extension_part(extension: Any) -> str:
    """Return the prefix of the extension's dotted settings, such as `extensions.rnd`."""
    return f"extensions.{extension_name(extension)}"


def having_hook(extensions: Sequence[Any], hook: str) -> list[Any]:
    """Return the extensions that have this method."""
    return [x for x in extensions if callable(getattr(x, hook, None))]


def _check_extension(extension: Any) -> None:
    kind = type(extension).__name__
    if isinstance(extension, type):
        raise ValueError(f"extensions has a class; pass {extension.__name__}() instead.")
    methods = [x for x in dir(type(extension)) if callable(getattr(type(extension), x, None))]
    unused_hooks = [hook for hook in HOOKS if hook not in methods]
    for method in methods:
        if method in HOOKS or method.startswith("_"):
            continue
        # A misspelt hook would otherwise be skipped in silence.
        if similar := get_close_matches(method, unused_hooks, n=1, cutoff=0.9):
            raise ValueError(
                f"{kind}.{method} would never be called. Did you mean {similar[0]}? If it is a "
                "helper, start its name with an underscore."
            )
    if not any(callable(getattr(extension, hook, None)) for hook in HOOKS):
        raise ValueError(
            f"{extension!r} is no extension, as it has none of the methods {', '.join(HOOKS)}."
        )
    name = extension_name(extension)
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise ValueError(f"{kind} needs an attribute name in snake case, unlike {name!r}.")
    checked_settings(extension_part(extension), extension)


def check_log_info(name: str, value: Any) -> tuple[str, ...]:
    entries = [value] if isinstance(value, str) else value or []
    if not isinstance(entries, Sequence) or not all(isinstance(x, str) for x in entries):
        raise ValueError(f"{name}={value!r} must be a list of names, such as ['success'].")
    if unusable := [x for x in entries if not x or not x.isprintable()]:
        raise ValueError(f"{name} has {unusable[0]!r}, which can't name a metric.")
    return tuple(dict.fromkeys(entries))


def info_entry(logged: str) -> tuple[str, str | None]:
    """Split `"speed:mean"` into the entry's name and its reduction, if it has one."""
    entry, _, reduction = logged.rpartition(":")
    return (entry, reduction) if entry and reduction in REDUCTIONS else (logged, None)


def matching_entries(entry: str, known: Collection[str]) -> list[str]:
    """Return the entries of `info` that a name stands for. In it, `*` is any text."""
    if "*" not in entry or entry in known:
        return [entry]
    pattern = re.sub(r"[?[]", r"[\g<0>]", entry)  # these two are plain text
    if found := [name for name in known if fnmatchcase(name, pattern)]:
        return found
    raise ValueError(f"log_info's {entry!r} matches none of: {', '.join(known) or 'no entries'}.")


@dataclass(frozen=True, kw_only=True)
class AdaptiveKL(Settings):
    """Settings for a learning rate that adapts to the KL: the schedule `"adaptive"`.

    After an update whose `approx_kl` is over twice `desired_kl`, the learning rate is divided by
    1.5. After one whose `approx_kl` is under half of `desired_kl`, it is multiplied by 1.5.

    Args:
        desired_kl: The target for an update's mean KL.
        min_rate: The lower bound on the learning rate.
        max_rate: The upper bound on the learning rate.

    Examples:
        >>> config = config.replace(schedules={"learning_rate": AdaptiveKL(desired_kl=0.02)})
    """

    part = "schedules.learning_rate"

    desired_kl: float = traced(0.01, checks.positive, "the KL of an update to aim for")
    min_rate: float = traced(1e-5, checks.positive, "the lowest learning rate")
    max_rate: float = traced(1e-2, checks.positive, "the highest learning rate")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_rate > self.max_rate:
            raise ValueError(f"min_rate={self.min_rate} is above max_rate={self.max_rate}.")


def check_schedules(name: str, value: Any) -> dict[str, Any] | None:
    """Accept a schedule for each name. None is no schedule, so a flag can remove a file's."""
    if not isinstance(value, Mapping | None):
        raise ValueError(f"{name}={value!r} must be a mapping, such as {{'ent_coef': 'linear'}}.")
    given = {str(key): x for key, x in (value or {}).items() if x is not None}
    return {key: _check_schedule(key, schedule) for key, schedule in given.items()} or None


def adaptive_rate(schedules: Mapping[str, Any] | None) -> AdaptiveKL | None:
    """Return the settings of the adaptive learning rate, or None if `schedules` has none."""
    schedule = (schedules or {}).get("learning_rate")
    if isinstance(schedule, AdaptiveKL):
        return schedule
    return AdaptiveKL() if schedule == "adaptive" else None


def _check_schedule(number: str, schedule: Any) -> Any:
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
    return "adaptive" if schedule == AdaptiveKL() else schedule  # so that equal configs are equal
