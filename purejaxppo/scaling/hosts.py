"""Processes joined by `jax.distributed`. All must call these functions, in the same order.

With one process, none of them sends anything.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from purejaxppo.util.errors import LostContactError, summarize

Result = TypeVar("Result")

_NETWORK_STATUS = re.compile("(UNKNOWN|UNAVAILABLE|ABORTED|DEADLINE_EXCEEDED): |.*(Gloo|NCCL)")


def is_leader() -> bool:
    """Say whether this is the one process that writes files."""
    return jax.process_index() == 0


def on_each(function: Callable[[], Result]) -> list[Result]:
    """Gather each process's result as JSON. If one raises, all do, so that none waits."""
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
    """Only the leader calls `function`. All wait for its result, or raise with it."""
    results: list[Any] = on_each(lambda: function() if is_leader() else None)
    return results[0]


def check_agreement(settings: dict[str, Any]) -> None:
    """Processes that differ would hang, or average gradients that don't belong together."""
    first, *others = on_each(lambda: settings)
    for index, other in enumerate(others, 1):
        for name in sorted(first.keys() | other.keys()):
            if first.get(name) != other.get(name):
                raise ValueError(
                    f"{name} is {first.get(name)!r} in process 0, but {other.get(name)!r} in "
                    f"process {index}. It must be the same in all."
                )


def is_spread(tree: Any) -> bool:
    """Say whether other processes hold part of it."""
    return not all(getattr(x, "is_fully_addressable", True) for x in jax.tree.leaves(tree))


def gathered(tree: Any) -> Any:
    """Bring all of `tree` into this process's own memory. Its arrays must share a mesh."""
    if is_spread(tree):
        everywhere = jax.NamedSharding(jax.tree.leaves(tree)[0].sharding.mesh, jax.P())
        with watching_contact():
            tree = jax.block_until_ready(jax.jit(_same, out_shardings=everywhere)(tree))
        tree = jax.tree.map(lambda x: x.addressable_data(0), tree)
    return jax.device_get(tree)


@contextmanager
def watching_contact() -> Iterator[None]:
    """Say in plain words what a failed collective operation means."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # which, depends on who waited
        if jax.process_count() == 1 or not _NETWORK_STATUS.match(str(error)):
            raise
        raise LostContactError(
            f"Process {jax.process_index()} of {jax.process_count()} has lost contact with "
            f"another, which has probably died ({summarize(error)})."
        ) from error


def _exchange(value: Any) -> list[Any]:
    text = json.dumps(value).encode()
    with watching_contact():
        longest = int(process_allgather(np.int32(len(text))).max())
        padded = text.ljust(max(256, 1 << longest.bit_length()))  # each length is a compile
        return [json.loads(row.tobytes()) for row in process_allgather(np.frombuffer(padded, "u1"))]


def _same(tree: Any) -> Any:
    return tree
