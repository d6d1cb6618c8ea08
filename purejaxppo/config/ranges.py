"""Ranges of a number, for random search, population-based training and `randomize`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from purejaxppo.config import checks
from purejaxppo.config.text import parse_word

_SCALE = "scale:"  # before a range, as text


@dataclass(frozen=True)
class Range:
    """An interval that a sweep, a population or `randomize` draws numbers from.

    Args:
        low: The lower end.
        high: The upper end.
        log: Whether draws are log-uniform, and not uniform.

    Examples:
        >>> print(Range(1e-4, 1e-2, log=True))
        log:0.0001:0.01
    """

    low: float
    high: float
    log: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "log", checks.switch("log", self.log))
        check = checks.positive if self.log else checks.finite
        for name in ("low", "high"):
            object.__setattr__(self, name, check(name, getattr(self, name)))
        if self.low >= self.high:
            raise ValueError(f"low={self.low!r} must be below high={self.high!r}.")

    def __str__(self) -> str:
        ends = f"{self.low!r}:{self.high!r}"
        return f"log:{ends}" if self.log else ends


@dataclass(frozen=True)
class Scale:
    """A range for `randomize` to draw a factor from, which multiplies the field's own value.

    Args:
        low: The smallest factor.
        high: The largest factor.
        log: Whether draws are log-uniform, and not uniform.

    Examples:
        >>> print(Scale(0.8, 1.2))
        scale:0.8:1.2
    """

    low: float
    high: float
    log: bool = False

    def __post_init__(self) -> None:
        for name, value in vars(self.factors).items():
            object.__setattr__(self, name, value)

    @property
    def factors(self) -> Range:
        """The range of the factor."""
        return Range(self.low, self.high, self.log)

    def __str__(self) -> str:
        return f"{_SCALE}{self.factors}"


def value_at(span: Range, share: Any) -> Any:
    """Return the number at the quantile `share` of the range. `share` may be an array."""
    if span.log:
        return span.low * (span.high / span.low) ** share
    return span.low + (span.high - span.low) * share


def rounded_at(span: Range, share: float) -> float:
    """Return `value_at`, rounded for tables and files. Any range keeps 100 distinct values."""
    narrowness = max(abs(span.low), abs(span.high)) / (span.high - span.low)
    digits = 3 + max(math.ceil(math.log10(narrowness)), 0)
    return min(max(float(f"{value_at(span, share):.{digits}g}"), span.low), span.high)


def parse_range(name: str, text: str) -> Range:
    """Read a range for the setting `name`, written as `LOW:HIGH` or `log:LOW:HIGH`."""
    log = text.strip().lower().startswith("log:")
    ends = text.split(":")[1:] if log else text.split(":")
    try:
        if len(ends) != 2:
            raise ValueError("write LOW:HIGH or log:LOW:HIGH.")
        return Range(parse_word(ends[0]), parse_word(ends[1]), log)
    except ValueError as error:
        raise ValueError(f"{text!r} is not a range for {name}: {error}") from error


def check_randomize(name: str, value: Any) -> Any:
    """Accept a switch, a function, or a mapping of ranges. A range may be text or a pair too."""
    if value is None or isinstance(value, bool) or callable(value):
        return value or None
    if not isinstance(value, Mapping):
        raise ValueError(
            f"{name}={value!r} must be a mapping such as {{'gravity': Range(5, 15)}}, a function "
            "from a key and env_params to env_params, or True for the suite's own."
        )
    given = {key: span for key, span in value.items() if span is not None}
    return {key: _as_range_or_scale(f"{name}.{key}", span) for key, span in given.items()} or None


def check_delay(name: str, value: Any) -> int | Range:
    """Accept a number of steps, or a range of them, which may be text or a pair too."""
    steps = checks.whole(0, 1000)
    if not isinstance(value, Range | str | list | tuple):
        return int(steps(name, value))
    span = _as_range(name, value)
    if span.log:
        raise ValueError(f"{name}={span} can't be log-uniform. Write it as LOW:HIGH.")
    steps(f"{name}.low", span.low)
    steps(f"{name}.high", span.high)
    return span


def _as_range_or_scale(name: str, span: Any) -> Range | Scale:
    if isinstance(span, str) and span.strip().lower().startswith(_SCALE):
        return Scale(**vars(parse_range(name, span.strip()[len(_SCALE) :])))
    return span if isinstance(span, Scale) else _as_range(name, span)


def _as_range(name: str, span: Any) -> Range:
    if isinstance(span, list | tuple) and len(span) == 2:
        span = "{}:{}".format(*span)
    if not isinstance(span, Range | str):
        raise ValueError(f"{name}={span!r} must be a range, such as Range(5, 15) or 5:15.")
    return parse_range(name, span) if isinstance(span, str) else span
