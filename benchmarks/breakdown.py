"""Where the time goes, and the share of the FMA peak: `python -m benchmarks.breakdown`."""

import math
import os
import re
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

import jax
import tyro
from rich.console import Console
from rich.table import Table

from benchmarks import machine
from benchmarks.workloads import EPOCHS, STANDARD, WORKLOADS, Workload
from purejaxppo import make_train

PARTS = {"update": "gradient steps", "forward": "acting and values"}  # for each of the calls


def fma_peak() -> float:
    """FLOP/s of multiply-adds alone, in the widest vectors, on every core."""
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("fma_peak.cc"), f"{folder}/peak"
        flags = ["-std=c++17", "-O2", "-march=native", "-ffp-contract=fast", "-pthread"]
        subprocess.run(["c++", *flags, source, "-o", program], check=True)
        return 1e9 * float(subprocess.check_output([program, str(os.cpu_count())]))


def flops_per_step(params: dict) -> int:
    """One forward pass to act, and in each epoch a forward and a backward pass of twice that."""
    leaves = jax.tree.leaves_with_path(params)
    weights = sum(math.prod(x.shape[-2:]) for path, x in leaves if path[-1].key == "kernel")
    return 2 * weights * (1 + 3 * EPOCHS)


def parts_of_calls(hlo: str) -> dict[str, str]:
    """For the name of each of the kernel's calls in a compiled program, the part that it is."""
    pattern = r'%([\w.]+) = .*? custom-call\(.*custom_call_target="purejaxppo_(\w+)"'
    return {name: PARTS[target] for name, target in re.findall(pattern, hlo)}


def measure(workload: Workload, peak: float) -> dict[str, float | None]:
    """Shares of the unprofiled time: the profiler slows XLA's small kernels, but not long calls."""
    keys = workload.keys()
    train = make_train(workload.config().replace(kernel="fused"))
    program = jax.jit(workload.over_seeds(train)).lower(keys).compile()
    parts, seconds, in_parts = parts_of_calls(program.as_text()), [], []
    for _ in range(3):
        started = time.perf_counter()
        result = jax.block_until_ready(program(keys))
        seconds.append(time.perf_counter() - started)
        with tempfile.TemporaryDirectory() as folder:
            with jax.profiler.trace(folder):
                jax.block_until_ready(program(keys))
            trace = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
        totals: Counter[str | None] = Counter()
        for event in (e for plane in trace.planes for line in plane.lines for e in line.events):
            totals[parts.get(event.name)] += event.duration_ns / 1e9
        in_parts.append(totals)

    total = statistics.median(seconds)
    shares = {x: statistics.median(run[x] for run in in_parts) / total for x in PARTS.values()}
    flops = flops_per_step(result.state.params) * workload.steps / total
    # MinAtar's zeros are skipped, so its nominal work says nothing of the peak.
    of_peak = None if "MinAtar" in workload.env else flops / peak
    return {**shares, "rest, in XLA": 1 - sum(shares.values()), "of FMA peak": of_peak}


def main(
    workloads: tuple[str, ...] = tuple(STANDARD),
    length: float = 0.2,
    out: Path = machine.OUTPUT_FOLDER / "breakdown.json",
) -> None:
    """Profile `length` of each workload's updates. Run nothing else meanwhile."""
    peak, results = fma_peak(), {}
    for name in workloads:
        results[name] = measure(WORKLOADS[name].shortened(length), peak)
    table = Table("workload", *results[workloads[0]])
    table.caption = f"FMA peak {peak / 1e9:.0f} GFLOP/s; {machine.caption()}"
    for name, row in results.items():
        table.add_row(name, *("" if share is None else f"{share:.0%}" for share in row.values()))
    machine.write_json(out, {"fma_peak_flops": peak, "shares": results})
    Console(width=120).print(table)


if __name__ == "__main__":
    tyro.cli(main)
