"""Steps per second beside Rejax on a GPU, or counts without one: `python -m benchmarks.gpu`."""

import dataclasses
import os
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
import optax
import tyro
from rich.console import Console
from rich.table import Table

from benchmarks import counts, machine
from benchmarks.workloads import GPU, WORKLOADS, Workload
from purejaxppo import make_trainer
from purejaxppo.backends.choice import obstacle_to_gpu
from purejaxppo.backends.gpu import launch
from purejaxppo.backends.gpu.steps import pays
from purejaxppo.util.errors import summarize
from purejaxppo.util.platforms import compiler_options, shaped_for

Rows = dict[str, dict[str, Any]]  # for each library, its figures on one workload

OURS, FUSED, PEER = "purejaxppo", "kernel=fused", "rejax"
GRAPHS = {OURS: "with CUDA graphs", FUSED: "fused, with graphs"}
_COUNTED_UPDATES = 1000  # so many that what a run does once adds nothing to an update
_REPEATS = 3
_DISAGREEMENT = 0.02  # at most, as a share of how far the parameters have moved
_COLUMNS = {
    "steps_per_second": ("steps/s", 1, ",.0f"),
    "compile_seconds": ("compile s", 1, ".1f"),
    "peak_bytes": ("peak MB", 1e6, ",.1f"),
    "last_return": ("last return", 1, ",.1f"),
    "launches": ("launches", 1, ",.0f"),
    "bytes_written": ("MB written", 1e6, ",.1f"),
    "host_waits": ("host waits", 1, ".0f"),
}
_COMPARED = ("steps_per_second", "launches", "bytes_written")


def disagreement() -> float:
    """How far two updates on the default device end from the CPU's, both in true float32."""
    trainer = make_trainer(GPU["single"].config().replace(kernel="xla"))
    cpu = jax.devices("cpu")[0]

    def after_two_updates(platform: str, device: Any) -> Any:
        run = jax.jit(lambda x: trainer.run(x, 2), compiler_options=compiler_options(platform))
        with shaped_for(platform), jax.default_matmul_precision("highest"):
            return jax.device_get(run(jax.device_put(start, device)).state.params)

    with jax.default_device(cpu):
        start = jax.device_get(jax.jit(trainer.init)(jax.random.key(0)))
    with ThreadPoolExecutor() as pool:
        expected, found = pool.map(after_two_updates, ("cpu", "gpu"), (cpu, jax.devices()[0]))
    error, moved = (optax.tree.norm(optax.tree.sub(x, expected)) for x in (found, start.params))
    return float(error / moved)


def timed(workload: Workload, precision: str, missing: dict[str, str]) -> Rows:
    """The programs compile side by side, to save minutes. Then they are timed in turn."""
    keys = workload.keys()
    lowered, rows = {}, {}
    for name, build in _builders(workload, precision).items():
        started = time.perf_counter()
        try:
            lowered[name] = jax.jit(workload.over_seeds(build(workload).train)).lower(keys)
        except (ValueError, RuntimeError) as error:
            if name != FUSED:
                raise
            missing[FUSED] = summarize(error)  # it failed its check, and the others still count
            continue
        rows[name] = {"compile_seconds": time.perf_counter() - started, "seconds": []}
        if name in GRAPHS:
            lowered[GRAPHS[name]], rows[GRAPHS[name]] = lowered[name], {**rows[name], "seconds": []}

    def compile_one(name: str) -> Any:
        started = time.perf_counter()
        options = compiler_options("gpu") if name in GRAPHS.values() else None
        program = lowered[name].compile(options)
        rows[name]["compile_seconds"] += time.perf_counter() - started
        return program

    with ThreadPoolExecutor(len(lowered)) as pool:
        programs = dict(zip(lowered, pool.map(compile_one, lowered), strict=True))
    for _ in range(_REPEATS):  # the median drops the first run, which loads the kernels
        for name, program in programs.items():
            started = time.perf_counter()
            result = jax.block_until_ready(program(keys))
            rows[name]["seconds"].append(time.perf_counter() - started)
            if name != PEER:  # to show that the kernel learns as plain JAX does
                returns = np.nanmean(np.atleast_2d(result.metrics["episode_return"]), 0).tolist()
                rows[name] |= {"returns": returns, "last_return": returns[-1]}
            del result
    for name, row in rows.items():
        buffers = programs[name].memory_analysis()
        row["steps_per_second"] = workload.steps / statistics.median(row["seconds"])
        row["peak_bytes"] = buffers.temp_size_in_bytes + buffers.output_size_in_bytes
    return rows


def counted(workload: Workload, precision: str) -> Rows:
    """For each update."""
    workload = dataclasses.replace(workload, num_updates=_COUNTED_UPDATES)
    keys, rows = workload.keys(), {}
    for name, build in _builders(workload, precision).items():
        started = time.perf_counter()
        program = counts.compile_for_h100(workload.over_seeds(build(workload).train), keys)
        rows[name] = {"compile_seconds": time.perf_counter() - started}
        total = counts.count(program.as_text())._asdict()
        rows[name] |= {key: value / _COUNTED_UPDATES for key, value in total.items()}
    return rows


def main(
    workloads: tuple[str, ...] = tuple(GPU),
    precision: Literal["float32", "bfloat16"] = "float32",
    length: float = 1.0,
    minutes: float = 7.5,
    rehearse: bool = False,
    out: Path = machine.OUTPUT_FOLDER / "gpu.json",
) -> None:
    """Time each library's plain call on a card. With none, count what an H100 would run.

    Args:
        workloads: Names from benchmarks/workloads.py.
        precision: Of purejaxppo's networks. Rejax has only float32.
        length: The share of each workload's updates to time.
        minutes: When to stop timing, with what has been saved.
        rehearse: Time the GPU's programs on the CPU, to try this command before paying for a card.
        out: Where to write the JSON, again after each workload.
    """
    known, is_timed = WORKLOADS | GPU, _has_card() or rehearse
    _check_arguments(workloads, known, length, minutes, is_timed)
    report: dict[str, Any] = {
        "figures": "times" if is_timed else "counts for an H100",
        "precision": precision,
        "workloads": {
            name: dataclasses.asdict(known[name].shortened(length)) for name in workloads
        },
        "results": {},
        "missing": dict.fromkeys(workloads, "not reached"),
    }
    if is_timed:
        _stop_after(minutes, report, out)
        error = report["disagreement_with_cpu"] = disagreement()
        machine.write_json(out, report)
        print(f"Two updates differ from the CPU's by {error:.1e} of their step.", file=sys.stderr)
        if not error <= _DISAGREEMENT:
            sys.exit(f"That is more than {_DISAGREEMENT}, so no speed is worth measuring.")
    measure = partial(timed, missing=report["missing"]) if is_timed else counted
    for name in workloads:
        print(f"{'Timing' if is_timed else 'Counting'} {name}", file=sys.stderr)
        try:
            with shaped_for("gpu") if rehearse else nullcontext():
                rows = measure(known[name].shortened(length), precision)
        except (ValueError, jax.errors.JaxRuntimeError) as error:  # as when the card is too small
            report["missing"][name] = summarize(error)
        else:
            report["results"][name] = rows
            del report["missing"][name]
        machine.write_json(out, report)
    sys.exit(_conclude(report, out))


def _has_card() -> bool:
    """Without one, JAX loads its compiler for CUDA only if it is told to use the CPU alone."""
    if not any(Path("/dev", name).exists() for name in ("nvidiactl", "dxg")):
        jax.config.update("jax_platforms", "cpu")
    elif jax.config.jax_platforms in ("cuda", "gpu"):
        jax.config.update("jax_platforms", "cuda,cpu")  # the check needs both
    return jax.default_backend() == "gpu"


def _builders(workload: Workload, precision: str) -> dict[str, Any]:
    from benchmarks import contenders  # it starts JAX, so it comes after `_has_card`

    ours = partial(contenders.purejaxppo, kernel="xla", precision=precision)
    builders = {OURS: ours, FUSED: partial(ours, kernel="fused"), PEER: contenders.rejax}
    if obstacle := _obstacle_to_kernel(workload, precision):
        print(f"{FUSED} is left out, because {obstacle}.", file=sys.stderr)
        del builders[FUSED]
    return builders


def _obstacle_to_kernel(workload: Workload, precision: str) -> str | None:
    config = workload.config().replace(kernel="xla", precision=precision)
    trainer = make_trainer(config)
    if not pays(workload.seeds, config.num_envs * config.num_steps // config.num_minibatches):
        return "there are too few agents for such large minibatches"
    parts = trainer.network, trainer.env.default_actions
    return obstacle_to_gpu(config.replace(kernel="fused"), *parts) or launch.obstacle()


def _check_arguments(
    names: tuple[str, ...], known: dict[str, Any], length: float, minutes: float, is_timed: bool
) -> None:
    if not names or not set(names) <= set(known):
        sys.exit(f"--workloads takes one or more of: {', '.join(known)}.")
    if not (length > 0 and minutes > 0):
        sys.exit("--length and --minutes must be above 0.")
    if not find_spec("rejax"):
        sys.exit("Rejax is missing: pip install '.[bench]'")
    if not is_timed and not (find_spec("jax_cuda13_plugin") or find_spec("jax_cuda12_plugin")):
        sys.exit("JAX has no GPU, and counting needs its compiler for one: pip install '.[cuda]'")


def _stop_after(minutes: float, report: dict[str, Any], out: Path) -> None:
    def stop() -> None:
        print(f"Stopping, as --minutes is {minutes}.", file=sys.stderr)
        _conclude(report, out)
        sys.stdout.flush()
        os._exit(1)  # nothing gentler interrupts a compile

    timer = threading.Timer(60 * minutes, stop)
    timer.daemon = True
    timer.start()


def _conclude(report: dict[str, Any], out: Path) -> int:
    """Print the report, and return the exit status."""
    results, is_timed = dict(report["results"]), report["figures"] == "times"
    if results:
        timed_on = f"Timed on {jax.devices()[0].device_kind}"
        title = timed_on if is_timed else "Counts for each update, compiled for an H100. Not times."
        Console(width=110).print(_table(results, title))
    for library in (*GRAPHS, *GRAPHS.values()) if is_timed else ():
        if ratios := [
            rows[library]["steps_per_second"] / rows[PEER]["steps_per_second"]
            for rows in results.values()
            if library in rows
        ]:
            mean = statistics.geometric_mean(ratios)
            print(f"{library}: {mean:.2f} times Rejax, in the geometric mean of {len(ratios)}")
    for name, reason in report["missing"].items():
        print(f"{name} is missing: {reason}")
    machine.write_json(out, report)
    print(f"Wrote {out}")
    return int(bool(report["missing"]))


def _table(results: dict[str, Rows], title: str) -> Table:
    table = Table("workload", "library", title=title, caption=machine.caption())
    keys = [key for key in _COLUMNS if key in next(iter(results.values()))[OURS]]
    for key in keys:
        table.add_column(_COLUMNS[key][0] + " (of Rejax)" * (key in _COMPARED), justify="right")
    for workload, rows in results.items():
        for library, row in rows.items():
            table.add_row(workload, library, *(_cell(key, row, rows[PEER]) for key in keys))
        table.add_section()
    return table


def _cell(key: str, row: dict[str, Any], peer: dict[str, Any]) -> str:
    _, unit, style = _COLUMNS[key]
    ratio = f" ({row[key] / peer[key]:.2f})" if key in _COMPARED else ""
    return f"{row[key] / unit:{style}}{ratio}" if key in row else ""


if __name__ == "__main__":
    tyro.cli(main)
