"""Checks for single settings. Each takes a name and a value, and returns the value tidied."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from purejaxppo.util.errors import unknown_name

Check = Callable[[str, Any], Any]

# Far above real use. Past them, a slip of the finger would hang or abort the process.
_LIMITS = {
    "total_timesteps": 2**62,
    **dict.fromkeys(("devices", "devices_per_agent", "num_processes"), 65_536),
    **dict.fromkeys(("seeds", "fresh_seeds", "population"), 1_000_000),
    **dict.fromkeys(("num_episodes", "episodes", "eval_episodes", "max_steps"), 10_000_000),
    **dict.fromkeys(("update_epochs", "extra_critic_steps"), 1_000_000),
    **dict.fromkeys(("cg_steps", "line_search_steps"), 1_000_000),
    **dict.fromkeys(("hidden_sizes", "size", "channels", "kernel_sizes", "strides"), 1_000_000),
    "image_shape": 1_000_000,
    **dict.fromkeys(("critic_hidden_sizes", "window", "heads"), 1_000_000),
    "layers": 100,
}
_ANY_COUNT = 2**31 - 1


def number(low: float, high: float = math.inf, *, above: bool = False, inf: bool = False) -> Check:
    """Accept a number from `low` (or `above` it) to `high`, and infinity only if `inf`."""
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


def finite(name: str, value: Any) -> float:
    result = _real(name, value, "a finite number")
    if not math.isfinite(result):
        raise ValueError(f"{name}={value!r} must be a finite number.")
    return float(result)


def any_number(name: str, value: Any) -> float:
    if math.isnan(result := _real(name, value, "a number")):
        raise ValueError(f"{name}={value!r} must be a number.")
    return float(result)


def count(name: str, value: Any) -> int:
    """Accept a whole number of 1 or more, such as `5e5`."""
    expected = "a whole number of 1 or more"
    result = _real(name, value, expected)
    if not math.isfinite(result):
        raise ValueError(f"{name}={value!r} must be {expected}.")
    if result < 1 or result != int(result):
        raise ValueError(f"{name}={value!r} must be {expected}, such as {max(1, round(result))}.")
    return _within_limit(name, int(result))


def count_or_zero(name: str, value: Any) -> int:
    result = _real(name, value, "a whole number of 0 or more")
    if not 0 <= result < math.inf or result != int(result):
        raise ValueError(f"{name}={value!r} must be a whole number of 0 or more.")
    return _within_limit(name, int(result))


def _within_limit(name: str, value: int) -> int:
    """`name` may be a flag's, a part's setting's, or that of an entry in a list."""
    bare = name.partition("[")[0].rpartition(".")[2].strip("-").replace("-", "_")
    if value > (limit := _LIMITS.get(bare, _ANY_COUNT)):
        raise ValueError(f"{name}={value:,} is too large: the limit is {limit:,}.")
    return value


def seed(name: str, value: Any) -> int:
    expected = f"a whole number from 0 to {2**32 - 1}"
    result = _real(name, value, expected)
    if not 0 <= result < 2**32 or result != int(result):
        raise ValueError(f"{name}={value!r} must be {expected}.")
    return int(result)


def counts(name: str, value: Any) -> tuple[int, ...]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, str) or not isinstance(value, Sequence):
        raise ValueError(f"{name}={value!r} must be a sequence of sizes, such as (64, 64).")
    return tuple(count(f"{name}[{index}]", item) for index, item in enumerate(value))


def switch(name: str, value: Any) -> bool:
    if getattr(value, "shape", ()) != () or value not in (True, False):
        raise ValueError(f"{name}={value!r} must be True or False.")
    return bool(value)


def choice(*choices: str) -> Check:
    def check(name: str, value: Any) -> str:
        if not isinstance(value, str) or value not in choices:
            raise unknown_name(name, value, choices)
        return value

    return check


def optional(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


def environment(name: str, value: Any) -> Any:
    if isinstance(value, type):
        raise ValueError(f"{name} is the class {value.__name__}; pass {value.__name__}() instead.")
    made = value[0] if type(value) is tuple and len(value) == 2 else value  # with its parameters
    if not isinstance(value, str) and not hasattr(made, "step") and not callable(value):
        raise ValueError(
            f"{name}={value!r} must be a name such as 'CartPole-v1', an environment "
            "object with reset and step methods, or a function that makes one."
        )
    return value


def copied(name: str, value: Any) -> Any:
    """A mapping is copied, so that the caller's later edits don't reach a frozen config."""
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
            f"{name} is a ready-built distribution, which no network could shape. Pass a function "
            "that builds it, such as lambda loc, log_scale: distrax.Laplace(loc, exp(log_scale))."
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
