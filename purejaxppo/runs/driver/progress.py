"""Where updates are shown: on the terminal, to a callback, in TensorBoard and in W&B."""

import datetime
import math
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from typing import Any

import numpy as np
from rich import progress
from rich.console import Console

from purejaxppo.runs.store.folder import RunFolder
from purejaxppo.runs.store.metrics_file import INDEX_COLUMNS
from purejaxppo.scaling.hosts import is_leader
from purejaxppo.util.extras import from_extra
from purejaxppo.util.intervals import interquartile_mean

MILESTONES = 20  # in a run
_BAR_SECONDS, _MILESTONE_SECONDS, _LINE_SECONDS = 0.1, 10, 60  # the least between two reports
_PATIENCE_SECONDS = 2
Callback = Callable[[dict[str, Any]], object]
Rows = Mapping[str, np.ndarray]  # columns
Logger = Callable[[Rows], None]


class Progress:
    """Progress counts environment steps. Time spent compiling is left out of the speed."""

    def __init__(self, visible: bool) -> None:
        console = Console(stderr=True, quiet=not (visible and is_leader()), highlight=False)
        self.say = console.out
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=20),
            progress.TextColumn("{task.description}"),
            console=console,
            disable=console.quiet or not console.is_terminal,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("")
        self._started = self._shown = time.perf_counter()
        self._total = self._done = self._trained = 0

    @contextmanager
    def training(self, total: int) -> Iterator[None]:
        waiting_since, self._total, self._done, self._trained = self._started, total, 0, 0
        self._bar.update(self._task, completed=0, total=total)
        self._started = self._shown = time.perf_counter()
        with nullcontext() if self._bar.disable else self._bar:
            yield
        if steps := self._trained:
            seconds, waited = time.perf_counter() - self._started, self._started - waiting_since
            self.say(
                f"{steps:,} steps in {seconds:.1f} s: {steps / seconds:,.0f} steps per second, "
                f"after {waited:.1f} s to start."
            )
        self._started = time.perf_counter()

    @contextmanager
    def compiling(self) -> Iterator[None]:
        before = time.perf_counter()
        with announced("Compiling", self.say):
            yield
        self._started += time.perf_counter() - before

    def skip(self, steps: int) -> None:
        """Count work that an earlier process did."""
        self._done += steps

    def advance(self, steps: int, returns: np.ndarray) -> None:
        self._done, self._trained = self._done + steps, self._trained + steps
        is_milestone = MILESTONES * self._done % self._total < MILESTONES * steps
        for_lines = _MILESTONE_SECONDS if is_milestone else _LINE_SECONDS
        now, pause = time.perf_counter(), for_lines if self._bar.disable else _BAR_SECONDS
        if self._done < self._total and now < self._shown + pause:
            return
        self._shown, rate = now, self._trained / (now - self._started)
        left = datetime.timedelta(seconds=round((self._total - self._done) / rate))
        line = (
            f"{self._done / self._total:4.0%}  return {as_text(interquartile_mean(returns))}  "
            f"{rate:,.0f} steps/s  {left} left"
        )
        self._bar.update(self._task, completed=self._done, description=line)
        if self._bar.disable:
            self.say(line)


@contextmanager
def announced(doing: str, say: Callable[[str], object]) -> Iterator[None]:
    """Say what the block is `doing`, if it takes long enough for anyone to wonder."""
    timer = threading.Timer(_PATIENCE_SECONDS, say, [f"{doing}..."])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def as_text(value: float | np.ndarray) -> str:
    """A return is unknown until an episode has ended."""
    return "-" if np.isnan(value) else f"{value:.{1 if np.abs(value) >= 10 else 3}f}"


def records(rows: Rows) -> Iterator[dict[str, Any]]:
    """Yield a dict of Python numbers for each row."""
    for row in zip(*(column.tolist() for column in rows.values()), strict=True):
        yield dict(zip(rows, row, strict=True))


def import_tracker(name: str) -> Any:
    return from_extra({"tensorboard": "tensorboardX"}.get(name, name), name)


@contextmanager
def tensorboard_logger(run: RunFolder, updates: int) -> Iterator[Logger]:
    """It starts from the first `updates` of `metrics.csv`, since a kill loses buffered events."""
    library, folder = import_tracker("tensorboard"), run.path / "tensorboard"
    shutil.rmtree(folder, ignore_errors=True)
    with closing(library.FileWriter(str(folder), flush_secs=5)) as writer:

        def log(rows: Rows) -> None:
            # An event has a fixed cost, so all seeds and metrics of an update share one.
            summary = library.summary.Summary()
            for tag, value in _series(rows):
                summary.value.add(tag=tag, simple_value=value)
            writer.add_summary(summary, int(rows["step"][0]))

        earlier = run.metrics(updates)
        for update in range(updates):
            log({name: column[:, update] for name, column in earlier.items()})
        yield log


@contextmanager
def wandb_logger(run: RunFolder, updates: int) -> Iterator[Logger]:
    """Log to the W&B run that the caller has begun, or else to one that a resume finds again."""
    wandb = import_tracker("wandb")
    settings = {"id": run.metadata["wandb_id"], "name": run.path.name, "config": dict(run.metadata)}
    is_ours = wandb.run is None
    tracked = wandb.init(dir=run.path, resume="allow", **settings) if is_ours else wandb.run
    defined: set[str] = set()

    def log(rows: Rows) -> None:
        # W&B's own step may not go back, as ours does after a kill.
        for name in sorted(rows.keys() - defined - set(INDEX_COLUMNS)):
            for series in ("seed_*", "iqm"):
                tracked.define_metric(f"{name}/{series}", step_metric="step")
        defined.update(rows)
        tracked.log({"step": int(rows["step"][0]), **dict(_series(rows))})

    try:
        yield log
    finally:
        if is_ours:
            tracked.finish()


LOGGERS = {"tensorboard": tensorboard_logger, "wandb": wandb_logger}


def _series(rows: Rows) -> Iterator[tuple[str, float]]:
    """Name a series for each seed, and for several, one for their interquartile mean."""
    for name in (name for name in rows if name not in INDEX_COLUMNS):
        values = {f"seed_{seed}": value for seed, value in enumerate(rows[name].tolist())}
        if len(values) > 1:
            values["iqm"] = float(interquartile_mean(rows[name]))
        yield from ((f"{name}/{tag}", x) for tag, x in values.items() if math.isfinite(x))
