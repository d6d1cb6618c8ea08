"""Return, speed and time left, on standard error: a live bar, or plain lines without a terminal."""

import datetime
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
from rich import progress
from rich.console import Console

from purejaxppo.scaling.hosts import is_leader
from purejaxppo.util.intervals import interquartile_mean

_BAR_SECONDS, _MILESTONE_SECONDS, _LINE_SECONDS = 0.1, 10, 60  # the least between two reports
_PATIENCE_SECONDS = 2


class Progress:
    """It counts updates, or, where they differ in size, single steps."""

    def __init__(self, total_updates: int, steps_per_update: int, visible: bool) -> None:
        visible = visible and is_leader()
        self._total, self._steps_per_update = total_updates, steps_per_update
        self._console = Console(stderr=True, quiet=not visible, highlight=False)
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=20),
            progress.TextColumn("{task.description}"),
            console=self._console,
            disable=not (visible and self._console.is_terminal),
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("", total=total_updates)
        self._started = self._refreshed = time.perf_counter()
        self._first_update = self._done = 0
        self._waited = 0.0

    def say(self, line: str) -> None:
        self._console.out(line)

    @contextmanager
    def training(self, first_update: int, total: int | None = None) -> Iterator[None]:
        self._total = total or self._total
        self._bar.update(self._task, completed=first_update, total=self._total)
        self._waited = time.perf_counter() - self._started
        self._first_update = self._done = first_update
        self._started = self._refreshed = time.perf_counter()
        with nullcontext() if self._bar.disable else self._bar:
            yield
        steps = (self._done - self._first_update) * self._steps_per_update
        seconds, self._started = time.perf_counter() - self._started, time.perf_counter()
        if steps:
            self.say(
                f"{steps:,} steps in {seconds:.1f} s: {steps / seconds:,.0f} steps per second, "
                f"after {self._waited:.1f} s to start."
            )

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """It says nothing of the speed or the time left."""
        before = time.perf_counter()
        with announced("Compiling", self.say):
            yield
        seconds = time.perf_counter() - before
        self._started += seconds
        self._waited += seconds

    def skip(self, updates: int) -> None:
        """Count work that an earlier process did."""
        self._first_update += updates
        self._done += updates

    def advance(self, updates: int, returns: np.ndarray) -> None:
        before, after = (20 * x // self._total for x in (self._done, self._done + updates))
        self.show(self._done + updates, returns, milestone=after > before)

    def show(self, done: int, returns: np.ndarray, milestone: bool) -> None:
        self._done, now = done, time.perf_counter()
        for_lines = _MILESTONE_SECONDS if milestone else _LINE_SECONDS
        pause = for_lines if self._bar.disable else _BAR_SECONDS
        if done < self._total and now < self._refreshed + pause:
            return
        rate = (done - self._first_update) / (now - self._started)
        left = datetime.timedelta(seconds=round((self._total - done) / rate))
        line = (
            f"{done / self._total:4.0%}  return {as_text(interquartile_mean(returns))}  "
            f"{rate * self._steps_per_update:,.0f} steps/s  {left} left"
        )
        self._refreshed = now
        if self._bar.disable:
            self.say(line)
        else:
            self._bar.update(self._task, completed=done, description=line)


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
