"""Time training beside Rejax on a GPU, or count without one: `python -m benchmarks.gpu`."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
import optax
import tyro

from benchmarks import counts, harness
from benchmarks.harness import Experiment, Options, all_seconds, joined, time_alternately, timed
from benchmarks.pages import Row
from benchmarks.workloads import ALL, GPU, Workload
from purejaxppo import make_trainer
from purejaxppo.util.platforms import compiler_options, tracing_for

_MAX_DISAGREEMENT = 0.02  # as a share of how far the parameters have moved


def disagreement() -> float:
    """Return how far two updates on the default device end from the CPU's, in true float32."""
    trainer = make_trainer(GPU["single"].config(kernel="xla"))
    cpu = jax.devices("cpu")[0]

    def after_two_updates(platform: str, device: Any) -> Any:
        run = jax.jit(lambda x: trainer.run(x, 2), compiler_options=compiler_options(platform))
        with tracing_for(platform), jax.default_matmul_precision("highest"):
            return jax.device_get(run(jax.device_put(start, device)).state.params)

    with jax.default_device(cpu):
        start = jax.device_get(jax.jit(trainer.init)(jax.random.key(0)))
    with ThreadPoolExecutor() as pool:
        expected, found = pool.map(after_two_updates, ("cpu", "gpu"), (cpu, jax.devices()[0]))
    error, moved = (optax.tree.norm(optax.tree.sub(x, expected)) for x in (found, start.params))
    return float(error / moved)


def beside_rejax(workload: Workload, options: Options, precision: str) -> Row:
    """Time each of our paths, with and without CUDA graphs, as a multiple of Rejax's speed."""
    workload = workload.shortened(options.length)
    lowered = counts.lower_each(workload, lambda f, keys: jax.jit(f).lower(keys), precision)
    compilers = {}
    for name, program in lowered.items():
        compilers[name] = program.compile
        if name != "Rejax":
            compilers[f"{name}, with graphs"] = partial(program.compile, compiler_options("gpu"))
    with ThreadPoolExecutor(len(compilers)) as pool:  # side by side, to save minutes
        compile_seconds, programs = zip(*pool.map(timed, compilers.values()), strict=True)
    calls = {name: partial(x, workload.keys()) for name, x in zip(compilers, programs, strict=True)}
    timings = time_alternately(calls, options.repeats)  # the median drops the kernels' loading

    peer, ours = timings["Rejax"].median, [name for name in timings if name != "Rejax"]
    buffers = [program.memory_analysis() for program in programs]
    curves = {  # to show that the kernel learns as plain JAX does
        name: np.nanmean(np.atleast_2d(timings[name].result.metrics["episode_return"]), 0).tolist()
        for name in ours
    }
    return {
        "Rejax, steps/s": round(workload.steps / peer),
        **{name: peer / timings[name].median for name in ours},
        "Compile, s": joined(compile_seconds, ".1f"),
        "Peak MB": joined(
            [(x.temp_size_in_bytes + x.output_size_in_bytes) / 1e6 for x in buffers], ",.1f"
        ),
        "Last return": joined([curve[-1] for curve in curves.values()], ",.1f"),
        "raw": {"steps": workload.steps, "seconds": all_seconds(timings), "returns": curves},
    }


def main(
    workloads: tuple[str, ...] = tuple(GPU),
    precision: Literal["float32", "bfloat16"] = "float32",
    length: float = 1.0,
    minutes: float = 7.5,
    rehearse: bool = False,
    out: Path = harness.OUTPUT_FOLDER / "gpu.json",
) -> None:
    """Time each library's plain call on a card. With none, count what an H100 would run.

    Args:
        workloads: Names from benchmarks/workloads.py.
        precision: The precision of purejaxppo's networks. Rejax has only float32.
        length: The share of each workload's updates to time.
        minutes: When to stop timing. The workloads that are done by then are kept.
        rehearse: Time the GPU's programs on the CPU, to try this command before paying for a card.
        out: The file that each workload's row is added to.
    """
    harness.check_names("Each of --workloads", workloads, ALL)
    if not (length > 0 and minutes > 0):
        sys.exit("--length and --minutes must be above 0.")
    options = Options("gpu", cases=workloads, length=length, out=out)
    flags = "" if precision == "float32" else f" --precision {precision}"
    if not _has_card() and not rehearse:
        print("There is no GPU, so these are counts for each update, and not times.")
        experiment = Experiment("Workload", ALL, partial(counts.updates, precision=precision))
        harness.record("counts updates", experiment, options, flags)
        return

    _stop_after(minutes, out)
    error = disagreement()
    print(f"Two updates differ from the CPU's by {error:.1e} of their step.")
    if not error <= _MAX_DISAGREEMENT:
        sys.exit(f"That is more than {_MAX_DISAGREEMENT}, so no speed is worth measuring.")

    def measure(workload: Workload, options: Options) -> Row:
        try:
            with tracing_for("gpu") if rehearse else nullcontext():
                row = beside_rejax(workload, options, precision)
        except (ValueError, jax.errors.JaxRuntimeError) as failure:  # as on too small a card
            return {"Failed": str(failure).partition("\n")[0]}
        row["raw"]["disagreement_with_cpu"] = error
        return row

    flags += f" --length {length} --rehearse" if rehearse else f" --length {length}"
    rows = harness.record("gpu", Experiment("Workload", ALL, measure), options, flags)
    sys.exit(any("Failed" in row for row in rows.values()))


def _has_card() -> bool:
    """Say whether JAX has a GPU. Without one, only a CPU-only JAX loads its compiler for CUDA."""
    if not any(Path("/dev", name).exists() for name in ("nvidiactl", "dxg")):
        jax.config.update("jax_platforms", "cpu")
    elif jax.config.jax_platforms in ("cuda", "gpu"):
        jax.config.update("jax_platforms", "cuda,cpu")  # `disagreement` needs both
    return jax.default_backend() == "gpu"


def _stop_after(minutes: float, out: Path) -> None:
    def stop() -> None:
        print(f"Stopping, as --minutes is {minutes}. The finished rows are in {out}.", flush=True)
        os._exit(1)  # nothing gentler interrupts a compile

    timer = threading.Timer(60 * minutes, stop)
    timer.daemon = True
    timer.start()


if __name__ == "__main__":
    tyro.cli(main)
