"""Return, speed and time left, on standard error: a live bar, or plain lines without a terminal."""

import datetime
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
from rich import progress
from rich.console import Console

from purejaxppo.intervals import interquartile_mean

_BAR_SECONDS, _LINE_SECONDS = 0.1, 60


class Progress:
    def __init__(self, total_updates: int, steps_per_update: int, visible: bool) -> None:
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

    def say(self, line: str) -> None:
        self._console.out(line)

    @contextmanager
    def training(self, first_update: int) -> Iterator[None]:
        waited = time.perf_counter() - self._started
        self._first_update = self._done = first_update
        self._started = self._refreshed = time.perf_counter()
        with nullcontext() if self._bar.disable else self._bar:
            yield
        steps = (self._done - first_update) * self._steps_per_update
        seconds = time.perf_counter() - self._started
        self.say(
            f"{steps:,} steps in {seconds:.1f} s: {steps / seconds:,.0f} steps per second, after "
            f"{waited:.1f} s to start."
        )

    def show(self, done: int, returns: np.ndarray, milestone: bool) -> None:
        self._done, now = done, time.perf_counter()
        pause = _LINE_SECONDS if self._bar.disable else _BAR_SECONDS
        if not milestone and now < self._refreshed + pause:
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


def as_text(value: float | np.ndarray) -> str:
    """A return is unknown until an episode has ended."""
    return "-" if np.isnan(value) else f"{value:.{1 if np.abs(value) >= 10 else 3}f}"
