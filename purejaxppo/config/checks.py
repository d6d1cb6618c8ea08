"""Checks for single settings and arguments.

A check is called as `check(name, value)`. It returns the value normalised, such as the int 500000
for `5e5`, or raises a `ValueError` that uses `name`. `number`, `whole`, `choice` and `optional`
build checks, and everything else here is one.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from purejaxppo.util.errors import unknown_name

Check = Callable[[str, Any], Any]
INT32_MAX = 2**31 - 1


def number(low: float, high: float = math.inf, *, above: bool = False, inf: bool = False) -> Check:
    """Return a check for a real number.

    Args:
        low: The smallest value allowed.
        high: The largest value allowed.
        above: Whether `low` itself is excluded.
        inf: Whether infinity is allowed.
    """
    if high < math.inf:
        expected = f"a number from {low:g} to {high:g}"
    else:
        expected = f"a number above {low:g}" if above else f"a number of {low:g} or more"

    def check(name: str, value: Any) -> float:
        result = _real(name, value, expected)
        if not low <= result <= high or (above and result == low):
            raise ValueError(f"{name}={value!r} is out of range: it must be {expected}.")
        if math.isinf(result) and not inf:
            raise ValueError(f"{name}={value!r} is out of range: it must be finite.")
        return float(result)

    return check


def whole(low: int, limit: int = INT32_MAX) -> Check:
    """Return a check for a whole number from `low` to `limit`, which may be written as `5e5`.

    A limit is far above real use. It catches a typo that would hang or abort the process.
    """
    expected = f"a whole number of {low} or more"

    def check(name: str, value: Any) -> int:
        result = _real(name, value, expected)
        if not math.isfinite(result):
            raise ValueError(f"{name}={value!r} must be {expected}.")
        if result < low or result != int(result):
            nearest = max(low, round(result))
            raise ValueError(f"{name}={value!r} must be {expected}, such as {nearest}.")
        if result > limit:
            raise ValueError(f"{name}={int(result):,} is too large: the limit is {limit:,}.")
        return int(result)

    return check


positive = number(0, above=True)
count = whole(1)
timesteps = whole(1, 2**62)
layer_size = whole(1, 1_000_000)
agents = whole(1, 1_000_000)  # seeds, or the members of a population
extra_agents = whole(0, 1_000_000)
episodes = whole(1, 10_000_000)  # also the steps of one episode
devices = whole(1, 65_536)  # also processes


def finite(name: str, value: Any) -> float:
    result = _real(name, value, "a finite number")
    if not math.isfinite(result):
        raise ValueError(f"{name}={value!r} must be a finite number.")
    return float(result)


def any_number(name: str, value: Any) -> float:
    if math.isnan(result := _real(name, value, "a number")):
        raise ValueError(f"{name}={value!r} must be a number.")
    return float(result)


def seed(name: str, value: Any) -> int:
    expected = f"a whole number from 0 to {2**32 - 1}"
    result = _real(name, value, expected)
    if not 0 <= result < 2**32 or result != int(result):
        raise ValueError(f"{name}={value!r} must be {expected}.")
    return int(result)


def counts(name: str, value: Any) -> tuple[int, ...]:
    """Accept a sequence of layer sizes."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, str) or not isinstance(value, Sequence):
        raise ValueError(f"{name}={value!r} must be a sequence of sizes, such as (64, 64).")
    return tuple(layer_size(f"{name}[{index}]", item) for index, item in enumerate(value))


def noise(name: str, value: Any) -> Any:
    """Accept a standard deviation, one for each feature, or a dict of either by part."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(key): _deviations(f"{name}[{key!r}]", x) for key, x in value.items()}
    return _deviations(name, 0.0 if value is None else value)


def _deviations(name: str, value: Any) -> float | tuple[float, ...]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple) and value:
        return tuple(number(0)(f"{name}[{index}]", x) for index, x in enumerate(value))
    return float(number(0)(name, value))


def switch(name: str, value: Any) -> bool:
    if getattr(value, "shape", ()) != () or value not in (True, False):
        raise ValueError(f"{name}={value!r} must be True or False.")
    return bool(value)


def choice(*choices: str) -> Check:
    """Return a check for one of these strings. Its error suggests the nearest."""

    def check(name: str, value: Any) -> str:
        if not isinstance(value, str) or value not in choices:
            raise unknown_name(name, value, choices)
        return value

    return check


def optional(check: Check) -> Check:
    """Return a check that accepts None too."""
    return lambda name, value: None if value is None else check(name, value)


def instance(name: str, value: Any) -> Any:
    """Refuse a class where an instance of it was meant."""
    if isinstance(value, type):
        raise ValueError(f"{name} is the class {value.__name__}; pass {value.__name__}() instead.")
    return value


def environment(name: str, value: Any) -> Any:
    instance(name, value)
    env = value[0] if type(value) is tuple and len(value) == 2 else value  # (env, params)
    if not isinstance(value, str) and not hasattr(env, "step") and not callable(value):
        raise ValueError(
            f"{name}={value!r} must be a name such as 'CartPole-v1', an environment "
            "object with reset and step methods, or a function that makes one."
        )
    return value


def copied(name: str, value: Any) -> Any:
    """Accept anything, but copy a mapping so that the caller's later edits don't reach a config."""
    return dict(value) if isinstance(value, Mapping) else value


def keywords(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"{name}={value!r} must be a mapping of keyword arguments.")
    return dict(value)


def optimizer(name: str, value: Any) -> Any:
    if hasattr(value, "init") and hasattr(value, "update"):
        raise ValueError(
            f"{name} is a ready-built transformation, which would ignore learning_rate, its "
            "annealing and its sweeps. Pass a function of the learning rate instead, such as "
            "optax.rmsprop or lambda rate: optax.sgd(rate, momentum=0.9)."
        )
    if not callable(value) and value not in ("adam", "muon"):
        raise ValueError(
            f"{name}={value!r} must be 'adam', 'muon', or a function from a learning rate to an "
            "optax transformation, such as optax.rmsprop."
        )
    return value


def reward_stage(name: str, value: Any) -> Any:
    if isinstance(value, type) or not hasattr(value, "make_stage"):
        raise ValueError(
            f"{name}={value!r} must be None, or a stage from purejaxppo.rewards, such as "
            "KLPenalty(reference) or GAIL(demonstrations)."
        )
    return value


def distribution(name: str, value: Any) -> Any:
    if hasattr(value, "log_prob") and not isinstance(value, type):
        raise ValueError(
            f"{name} is a ready-built distribution, so the network's outputs can't reach it. Pass "
            "a function that builds it, such as "
            "lambda loc, log_scale: distrax.Laplace(loc, exp(log_scale))."
        )
    return value if callable(value) else choice("gaussian", "beta")(name, value)


def _real(name: str, value: Any, expected: str) -> int | float:
    """Accept Python's, NumPy's and JAX's scalars, but not booleans or text."""
    shape = getattr(value, "shape", None)
    if shape or "Tracer" in type(value).__name__:
        raise ValueError(
            f"{name} must be {expected}, not an array or a traced value. To sweep a "
            "hyperparameter, vmap over the hparams argument of train."
        )
    result = value.item() if shape == () else value
    if isinstance(result, bool) or not isinstance(result, int | float):
        raise ValueError(f"{name}={value!r} must be {expected}.")
    if isinstance(result, int) and result.bit_length() > 1000:  # no float can hold it
        raise ValueError(f"{name} is far too large.")
    return result
