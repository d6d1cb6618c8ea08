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

MILESTONES = 20  # in a run
_BAR_SECONDS, _MILESTONE_SECONDS, _LINE_SECONDS = 0.1, 10, 60  # the least between two reports
_PATIENCE_SECONDS = 2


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
