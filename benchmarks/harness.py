"""What every benchmark shares: the timer, the record of the machine, and the command line."""

import datetime
import json
import os
import platform
import re
import statistics
import sys
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import jax
import numpy as np
import tyro

from benchmarks import pages
from benchmarks.pages import Row
from purejaxppo.util.intervals import bootstrap_interval, interquartile_mean

OUTPUT_FOLDER = Path(__file__).parent / "out"  # git ignores it


@dataclass(frozen=True)
class Options:
    """Measure an experiment's cases and print its table. Run nothing else during a timing."""

    experiment: tyro.conf.Positional[str]
    """The table to measure."""
    cases: Annotated[tuple[str, ...], tyro.conf.arg(aliases=["--workloads"])] = ()
    """The rows to measure. The default is all of them."""
    length: float = 1.0
    """The share of each case's training steps to run."""
    repeats: int = 3
    """The number of timings of each program, of which the median counts."""
    out: Path = OUTPUT_FOLDER / "results.json"
    """The file to add the rows to. The docs are made from benchmarks/results.json."""


class Experiment(NamedTuple):
    """One table of results: a row for each case, from `measure(case, options)`."""

    heading: str  # of the column of the cases' names
    cases: Mapping[str, Any]
    measure: Callable[[Any, Options], Row]
    draw: Callable[[Options], Any] | None = (
        None  # a figure of all the cases, once they are measured
    )


class Timing(NamedTuple):
    seconds: list[float]
    result: Any  # of the last call

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def timed(call: Callable[[], Any]) -> tuple[float, Any]:
    """Return the seconds until the result of `call` is ready, and that result."""
    started = time.perf_counter()
    result = jax.block_until_ready(call())
    return time.perf_counter() - started, result


def time_alternately(calls: Mapping[str, Callable[[], Any]], repeats: int) -> dict[str, Timing]:
    """Time each call once in each of `repeats` rounds, so that all meet the same noise."""
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    results = {}
    for _ in range(repeats):
        for name, call in calls.items():
            taken, results[name] = timed(call)
            seconds[name].append(taken)
    return {name: Timing(seconds[name], results[name]) for name in calls}


def all_seconds(timings: Mapping[str, Timing]) -> dict[str, list[float]]:
    """Return every timing, to store under a row's "raw"."""
    return {name: [round(x, 4) for x in timing.seconds] for name, timing in timings.items()}


def with_interval(values: Any, digits: int = 1) -> str:
    """Format the interquartile mean over seeds, with its 95% bootstrap interval."""
    mean, (low, high) = interquartile_mean(np.array(values)), bootstrap_interval(np.array(values))
    return f"{mean:,.{digits}f} ({low:,.{digits}f} to {high:,.{digits}f})"


def joined(values: Iterable[Any], style: str, separator: str = " / ") -> str:
    """Format several figures as one cell."""
    return separator.join(format(float(value), style) for value in values)


def run(command: str, experiments: Mapping[str, Experiment]) -> None:
    """Run the command line of `python -m benchmarks.COMMAND`, which defaults to its first table."""
    options = tyro.cli(
        Options,
        default=Options(next(iter(experiments))),
        description=f"{Options.__doc__} The experiments are: {', '.join(experiments)}.",
    )
    check_names("The experiment", [options.experiment], experiments)
    experiment = experiments[options.experiment]
    check_names("Each of --cases", options.cases, experiment.cases)
    if options.repeats < 1 or not options.length > 0:
        sys.exit("--repeats must be 1 or more, and --length above 0.")

    flags = ""
    if options.length != Options.length:
        flags += f" --length {options.length}"
    if options.repeats != Options.repeats:
        flags += f" --repeats {options.repeats}"
    record(f"{command} {options.experiment}", experiment, options, flags)


def record(table: str, experiment: Experiment, options: Options, flags: str = "") -> dict[str, Row]:
    """Measure the chosen cases, save each row as it comes, print the table and return its rows."""
    rows = {}
    for name in options.cases or experiment.cases:
        print(f"Measuring {name}", file=sys.stderr)
        try:
            figures = experiment.measure(experiment.cases[name], options)
        except ModuleNotFoundError as error:
            sys.exit(f"{error}. docs/benchmarks.md says which extra this experiment needs.")
        rows[name] = {experiment.heading: name, **figures, "source": _source(flags)}
        _save(options.out, table, name, rows[name])
    if experiment.draw and not options.cases:
        experiment.draw(options).savefig(OUTPUT_FOLDER / f"{options.experiment}.png", dpi=75)
    print(f"{pages.table(table, rows)}\nWrote {options.out}")
    return rows


def check_names(what: str, names: Collection[str], known: Collection[str]) -> None:
    if not set(names) <= set(known):
        sys.exit(f"{what} must be one of: {', '.join(map(repr, known))}.")


def _save(file: Path, table: str, case: str, row: Row) -> None:
    results = json.loads(file.read_text()) if file.exists() else {}
    results.setdefault(table, {})[case] = row
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(results, indent=1) + "\n")


def _source(flags: str) -> dict[str, str]:
    """Describe how a row is being measured: the command's flags, the machine and the software."""
    versions = [f"{name} {metadata.version(name)}" for name in ("purejaxppo", "jax")]
    return {
        "flags": flags,
        "machine": _machine(),
        "software": ", ".join([*versions, f"Python {platform.python_version()}"]),
        "xla_flags": os.environ.get("XLA_FLAGS", ""),
        "date": datetime.date.today().isoformat(),
    }


def _machine() -> str:
    if jax.default_backend() != "cpu":
        return jax.devices()[0].device_kind
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    model = re.search(r"model name\s*: (.*)", text)
    name = f"{os.cpu_count()} cores of {model[1] if model else platform.machine()}"
    if "avx512f" in text:
        return f"{name} (AVX-512)"
    return f"{name} (AVX2)" if "avx2" in text else name
