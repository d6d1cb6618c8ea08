"""What a program would do on an H100, read from its compiled HLO. No card is needed."""

import math
import re
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies

# These only name arrays that are already there, or wait for a kernel that is counted at its start.
_FREE = re.compile(
    r"parameter|constant|tuple|get-tuple-element|bitcast|opt-barrier|after-all|.*-done"
)
_KERNEL = 'custom_call_target="triton_kernel_call'
_HEADING = re.compile(r"(ENTRY )?%(\S+) .*\{")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.+?) ([a-z][a-z-]*)\((.*)")
_CALLED = re.compile(r"(?:body|to_apply|(?:true|false|branch)_computations?)=(\{.*?\}|%[^\s,]+)")
_ARRAY = re.compile(r"(pred|[a-z]+\d+)\w*\[([\d,]*)\]")


class Counts(NamedTuple):
    launches: float  # of kernels
    bytes_written: float  # by them, leaving out updates in place
    host_waits: float  # loops and branches whose condition the host reads from the device


def compile_for_h100(function: Any, *arguments: Any) -> Any:
    """It needs the cuda extra. Nothing is autotuned, so a card may pick other kernels."""
    description = Path(__file__).with_name("h100.textproto").read_text()
    cards = topologies.get_topology_desc(
        "h100", "cuda", target_config=description, topology="1x1x1"
    )
    jitted = jax.jit(function, in_shardings=jax.sharding.SingleDeviceSharding(cards.devices[0]))
    # This sort asks the card how much memory it needs.
    options = {"xla_gpu_enable_cub_radix_sort": False}
    return jitted.lower(*jax.eval_shape(lambda: arguments)).compile(options)


def count(hlo: str) -> Counts:
    """A loop whose length depends on data counts as one turn, and a branch as its longest arm."""
    computations: dict[str, list[tuple[str, ...]]] = {}
    for line in hlo.splitlines():
        if heading := _HEADING.fullmatch(line):
            instructions = computations["ENTRY" if heading[1] else heading[2]] = []
        elif instruction := _INSTRUCTION.fullmatch(line):
            instructions.append(instruction.groups())

    @cache
    def total(computation: str) -> np.ndarray:
        return sum((cost(*x) for x in computations[computation]), np.zeros(3))

    def cost(name: str, result: str, operation: str, details: str) -> np.ndarray:
        if _FREE.fullmatch(operation):
            return np.zeros(3)
        if operation not in ("while", "conditional", "call"):
            in_place = re.search("dynamic.update.slice", name)
            stores = _stored_by_kernel(result) if _KERNEL in details else _bytes(result)
            return np.array([1, 0 if in_place else stores, 0])
        called = re.findall(r"%([^\s,}]+)", " ".join(_CALLED.findall(details)))
        inner = max(map(total, called), key=lambda counts: counts[0])
        if turns := re.search(r'"known_trip_count":\{"n":"(\d+)"', details):
            return int(turns[1]) * inner
        return inner + np.array([0, 0, operation != "call"])

    return Counts(*total("ENTRY").tolist())


def _stored_by_kernel(result: str) -> int:
    """It copies the parameters and Adam's moments, and then stores them again at every step."""
    *vectors, rows = (match[0] for match in _ARRAY.finditer(result))
    steps = int(rows.split(",")[1])
    return (1 + steps) * sum(map(_bytes, vectors)) + _bytes(rows)


def _bytes(result: str) -> int:
    total = 0
    for dtype, shape in _ARRAY.findall(result):
        bits = int(re.sub(r"\D", "", dtype) or 8)
        total += bits * math.prod(map(int, re.findall(r"\d+", shape))) // 8
    return total
