"""Short descriptions of arrays, so that a state or a result prints in a few lines."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

_MOST_ROWS = 24


def count_in(tree: Any, batch_shape: tuple[int, ...] = ()) -> int:
    """Count the numbers that a tree has for each entry of its leading axes."""
    sizes = (math.prod(shape_of(leaf)) for leaf in jax.tree.leaves(tree))
    return sum(sizes) // max(math.prod(batch_shape), 1)


def shape_of(value: Any) -> tuple[int, ...]:
    return tuple(getattr(value, "shape", ()))


def brief(value: Any, index: Any = ...) -> str:
    """Give the one number in `value[index]`, or the mean and range of them.

    What isn't an array in this process's memory, such as a tracer, gets only its own short text.
    """
    is_here = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    is_here = is_here and not value.is_deleted() and value.is_fully_addressable
    if not (is_here or isinstance(value, np.ndarray | np.number | int | float)):
        return f"<{type(value).__name__}>"
    numbers = np.asarray(value, float)
    numbers = numbers[index] if numbers.ndim and numbers.size else numbers
    if not (known := numbers[~np.isnan(numbers)]).size:
        return "nan"
    if known.min() == known.max():
        text = _short(known.min())
    else:
        text = f"{_short(known.mean())} ({_short(known.min())} to {_short(known.max())})"
    return text if known.size == numbers.size else f"{text}, and {numbers.size - known.size} NaN"


def aligned(rows: Mapping[str, str], indent: str = "  ") -> str:
    """Lay names and values out in two columns. Rows beyond a screenful are only counted."""
    width = max(map(len, rows), default=0)
    lines = [f"{indent}{name:{width}}  {text}" for name, text in rows.items()]
    if len(lines) > _MOST_ROWS:
        lines[_MOST_ROWS - 1 :] = [f"{indent}and {len(lines) - _MOST_ROWS + 1} more"]
    return "\n".join(lines)


def _short(number: float) -> str:
    return f"{number:,.0f}" if abs(number) >= 1000 else f"{number:.4g}"
