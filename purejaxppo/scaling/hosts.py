"""Coordinating the processes that `jax.distributed` has joined.

Every process must call these functions, in the same order. A single process sends nothing.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from purejaxppo.util.errors import LostContactError, summarize

Result = TypeVar("Result")

_NETWORK_STATUS = re.compile("(UNKNOWN|UNAVAILABLE|ABORTED|DEADLINE_EXCEEDED): |.*(Gloo|NCCL)")


def is_leader() -> bool:
    """Say whether this is process 0, the only one that writes files."""
    return jax.process_index() == 0


def on_each(function: Callable[[], Result]) -> list[Result]:
    """Call `function` in every process, and return all the results, which must be JSON values.

    If it raises in one process, an error is raised in all, so that none is left waiting.
    """
    if jax.process_count() == 1:
        return [function()]
    try:
        outcome: dict[str, Any] = {"result": function()}
    except Exception as error:
        is_bad_input = isinstance(error, ValueError)
        text = str(error) if is_bad_input else summarize(error)
        _exchange({"error": text, "is_bad_input": is_bad_input})
        raise
    outcomes = _exchange(outcome)
    for index, outcome in enumerate(outcomes):
        if "error" in outcome:
            kind = ValueError if outcome["is_bad_input"] else OSError
            raise kind(f"In process {index}: {outcome['error']}")
    return [outcome["result"] for outcome in outcomes]


def on_leader(function: Callable[[], Result]) -> Result:
    """Call `function` in the leader alone. Every process gets its result, or an error."""
    results: list[Any] = on_each(lambda: function() if is_leader() else None)
    return results[0]


@contextmanager
def entered_on_leader(
    open_context: Callable[[], AbstractContextManager[Result]],
) -> Iterator[Result | None]:
    """Enter a context, such as a lock, in the leader alone. The other processes get None."""
    entered: list[Result] = []
    with ExitStack() as stack:
        on_leader(lambda: entered.append(stack.enter_context(open_context())))
        yield entered[0] if entered else None


def check_agreement(settings: dict[str, Any]) -> None:
    """Raise unless all processes have these settings, or they would hang or mix their gradients."""
    first, *others = on_each(lambda: settings)
    for index, other in enumerate(others, 1):
        for name in sorted(first.keys() | other.keys()):
            if first.get(name) != other.get(name):
                raise ValueError(
                    f"{name} is {first.get(name)!r} in process 0, but {other.get(name)!r} in "
                    f"process {index}. It must be the same in all."
                )


def is_spread(tree: Any) -> bool:
    """Say whether other processes hold part of `tree`."""
    return not all(getattr(x, "is_fully_addressable", True) for x in jax.tree.leaves(tree))


def gathered(tree: Any) -> Any:
    """Return all of `tree` in this process's host memory. Its arrays must share a mesh."""
    if is_spread(tree):
        everywhere = jax.NamedSharding(jax.tree.leaves(tree)[0].sharding.mesh, jax.P())
        with watching_contact():
            tree = jax.block_until_ready(jax.jit(_identity, out_shardings=everywhere)(tree))
        tree = jax.tree.map(lambda x: x.addressable_data(0), tree)
    return jax.device_get(tree)


@contextmanager
def watching_contact() -> Iterator[None]:
    """Turn the error of a failed collective operation into a `LostContactError`."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # JAX raises either
        if jax.process_count() == 1 or not _NETWORK_STATUS.match(str(error)):
            raise
        raise LostContactError(
            f"Process {jax.process_index()} of {jax.process_count()} has lost contact with "
            f"another, which has probably died ({summarize(error)})."
        ) from error


def _exchange(value: Any) -> list[Any]:
    """Send a JSON value to every process, and return the values of all."""
    text = json.dumps(value).encode()
    with watching_contact():
        longest = int(process_allgather(np.int32(len(text))).max())
        padded = text.ljust(max(256, 1 << longest.bit_length()))  # each new length compiles
        return [json.loads(row.tobytes()) for row in process_allgather(np.frombuffer(padded, "u1"))]


def _identity(tree: Any) -> Any:
    return tree
