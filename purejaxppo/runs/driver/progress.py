"""Progress on the terminal."""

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

_BAR_SECONDS, _LINE_SECONDS = 0.1, 30  # between two reports, with and without a terminal
_PATIENCE_SECONDS = 2  # work that takes longer is announced


class Progress:
    """A progress bar in environment steps, or without a terminal, a line now and then.

    Time spent compiling is left out of the speed. `say` prints a notice above the bar.
    """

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
        """Show the bar for `total` steps during the block, and print the speed after it."""
        waiting_since = self._started
        self._total, self._done, self._trained = total, 0, 0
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
        """Announce a long compile, and leave its time out of the speed."""
        before = time.perf_counter()
        with announced("Compiling", self.say):
            yield
        self._started += time.perf_counter() - before

    def skip(self, steps: int) -> None:
        """Count work that an earlier process did."""
        self._done += steps

    def advance(self, steps: int, returns: np.ndarray) -> None:
        """Count `steps` just trained, and show `returns`, which has one for each agent."""
        self._done += steps
        self._trained += steps
        now, pause = time.perf_counter(), _LINE_SECONDS if self._bar.disable else _BAR_SECONDS
        if self._done < self._total and now < self._shown + pause:
            return
        self._shown, speed = now, self._trained / (now - self._started)
        left = datetime.timedelta(seconds=round((self._total - self._done) / speed))
        line = (
            f"{self._done / self._total:4.0%}  return {as_text(interquartile_mean(returns))}  "
            f"{speed:,.0f} steps/s  {left} left"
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
    """Format a return for a table. NaN, which means that no episode has ended, is a dash."""
    return "-" if np.isnan(value) else f"{value:.{1 if np.abs(value) >= 10 else 3}f}"
