"""Count what a program would do on an H100: `python -m benchmarks.counts [EXPERIMENT]`.

The counts are read from the compiled HLO. They need the cuda extra, but no card.
"""

import math
import re
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies

from benchmarks import contenders, harness, workloads
from benchmarks.harness import Experiment, Options
from benchmarks.pages import Row
from benchmarks.workloads import Workload

_COUNTED_UPDATES = 1000  # so many that what a run does once adds nothing to an update

# Operations that only name existing arrays, or wait for a kernel that is counted at its start.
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


def lower_for_h100(function: Any, *arguments: Any) -> Any:
    """Lower `function` for the card that h100.textproto describes."""
    if not (find_spec("jax_cuda13_plugin") or find_spec("jax_cuda12_plugin")):
        sys.exit("Counting needs JAX's compiler for a GPU: pip install '.[cuda]'")
    description = Path(__file__).with_name("h100.textproto").read_text()
    cards = topologies.get_topology_desc(
        "h100", "cuda", target_config=description, topology="1x1x1"
    )
    jitted = jax.jit(function, in_shardings=jax.sharding.SingleDeviceSharding(cards.devices[0]))
    return jitted.lower(*jax.eval_shape(lambda: arguments))


def count_lowered(lowered: Any) -> Counts:
    """Compile and count a program. Nothing is autotuned, so a card may pick other kernels."""
    # CUB's sort would ask the card how much memory it needs.
    return count(lowered.compile({"xla_gpu_enable_cub_radix_sort": False}).as_text())


def count(hlo: str) -> Counts:
    """Count one run of a compiled program.

    A loop whose length depends on data counts as one iteration, and a branch as its longest arm.
    """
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
        if iterations := re.search(r'"known_trip_count":\{"n":"(\d+)"', details):
            return int(iterations[1]) * inner
        return inner + np.array([0, 0, operation != "call"])

    return Counts(*total("ENTRY").tolist())


def _stored_by_kernel(result: str) -> int:
    """Our kernel copies the parameters and Adam's moments, then stores them at every step."""
    *vectors, rows = (match[0] for match in _ARRAY.finditer(result))
    steps = int(rows.split(",")[1])
    return (1 + steps) * sum(map(_bytes, vectors)) + _bytes(rows)


def _bytes(result: str) -> int:
    total = 0
    for dtype, shape in _ARRAY.findall(result):
        bits = int(re.sub(r"\D", "", dtype) or 8)
        total += bits * math.prod(map(int, re.findall(r"\d+", shape))) // 8
    return total


def lower_each(workload: Workload, lower: Callable[..., Any], precision: str) -> dict[str, Any]:
    """Lower the workload in plain JAX, with our GPU kernel if that takes it, and in Rejax."""

    def lowered(build: Callable[[Workload], contenders.Contender]) -> Any:
        return lower(workload.over_seeds(build(workload).train), workload.keys())

    ours = partial(contenders.purejaxppo, precision=precision)
    programs = {"Plain JAX": lowered(partial(ours, kernel="xla"))}
    try:
        fused = lowered(partial(ours, kernel="fused"))
    except (ValueError, RuntimeError) as error:  # a missing extra, or a failed check on a card
        print(f"The GPU kernel is left out: {error}", file=sys.stderr)
    else:
        if "triton_kernel_call" in fused.as_text():
            programs["Kernel"] = fused
    return programs | {"Rejax": lowered(contenders.rejax)}


def updates(workload: Workload, options: Options, precision: str = "float32") -> Row:
    """Count one update of each of our paths, with its share of Rejax's in brackets."""
    programs = lower_each(
        replace(workload, num_updates=_COUNTED_UPDATES), lower_for_h100, precision
    )
    counts = {
        name: Counts(*(total / _COUNTED_UPDATES for total in count_lowered(program)))
        for name, program in programs.items()
    }
    row: Row = {"Host waits": round(max(x.host_waits for x in counts.values()))}
    row["raw"] = {name: x._asdict() for name, x in counts.items()}
    peer = counts.pop("Rejax")
    for name, ours in counts.items():
        megabytes, share = ours.bytes_written / 1e6, ours.bytes_written / peer.bytes_written
        row[f"{name}, launches"] = f"{ours.launches:,.0f} ({ours.launches / peer.launches:.2f})"
        row[f"{name}, MB written"] = f"{megabytes:,.1f} ({share:.2f})"
    return row


def resets(name: str, options: Options) -> Row:
    """Count one reset of 256 environments of a Craftax game."""
    from craftax.craftax_env import make_craftax_env_from_name

    env = make_craftax_env_from_name(name, auto_reset=False)
    reset = jax.vmap(lambda key: env.reset(key, env.default_params))
    counts = count_lowered(lower_for_h100(reset, jax.random.split(jax.random.key(0), 256)))
    return {
        "Launches": round(counts.launches),
        "MB written for each environment": counts.bytes_written / 256 / 1e6,
    }


_UPDATES = workloads.GPU | {x: workloads.ALL[x] for x in ("continuous", "acrobot", "invaders")}
_CRAFTAX = ("Craftax-Classic-Symbolic-v1", "Craftax-Symbolic-v1")
EXPERIMENTS = {
    "updates": Experiment("Workload", _UPDATES, updates),
    "resets": Experiment("Environment", {name: name for name in _CRAFTAX}, resets),
}

if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")  # with no card, only then is CUDA's compiler loaded
    harness.run("counts", EXPERIMENTS)
