"""Ctrl-C, SIGTERM and a closed terminal, for which Python's handlers can't run while XLA works.

Training defers them until it has saved. The command line watches for them in a thread, and a Python
environment looks for them between its steps.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NoReturn

_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_SHOW_CURSOR = "\033[?25h"  # which a progress bar hides
_GRACE_SECONDS = 1.0  # for the orderly way, which is tried first
_RECENT_SECONDS = 1.0
_UNSAVED: list[object] = []  # it has an entry while ending the process at once would lose work


class _GiveUpError(Exception):
    """A signal came while the device was at work."""


class Stop:
    """A request to stop, which is put off until the work has been saved."""

    def __init__(self) -> None:
        self.signal: int | None = None  # the first that came
        self._is_waiting = False

    def requested(self) -> bool:
        return self.signal is not None

    def request(self, number: int = signal.SIGTERM, _: Any = None) -> None:
        # Only a person repeats a signal on purpose: a job's wrapper may pass SIGTERM on twice.
        if self.requested() and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = self.signal or number
        if self._is_waiting:
            self._is_waiting = False
            raise _GiveUpError

    def cuts_short(self, wait: Callable[[], object]) -> bool:
        """Call `wait`, unless a stop is requested before it returns."""
        try:
            with suppress(_GiveUpError):
                self._is_waiting = True
                if not self.requested():
                    wait()
                    self._is_waiting = False
                    return False
            return True
        finally:
            self._is_waiting = False


@contextmanager
def deferred() -> Iterator[Stop]:
    """Let a signal take effect only on leaving the block, or at a second Ctrl-C."""
    stop, numbers = Stop(), list(_STOPS) if _is_main_thread() else []
    if numbers and signal.getsignal(signal.SIGHUP) != signal.SIG_DFL:  # nohup ignores it
        numbers.remove(signal.SIGHUP)
    before = {number: signal.signal(number, stop.request) or signal.SIG_DFL for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if stop.signal:
        raise KeyboardInterrupt if stop.signal == signal.SIGINT else SystemExit(128 + stop.signal)


@contextmanager
def unsaved_work() -> Iterator[None]:
    _UNSAVED.append(None)
    try:
        yield
    finally:
        _UNSAVED.pop()


def watch_for_signals() -> None:
    """Every file is written whole or not at all, so only unsaved training is worth waiting for."""
    # A shell starts a background job with SIGINT ignored, and training heeds it even then.
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def watch(reader: int) -> None:
        while (number := os.read(reader, 1)[0]) not in _STOPS:
            pass
        time.sleep(_GRACE_SECONDS)
        while _UNSAVED:
            time.sleep(_GRACE_SECONDS)
        leave(128 + number, "interrupted.")

    if (reader := _signal_pipe(blocking=True)) is not None:
        threading.Thread(target=watch, args=[reader], daemon=True).start()


def leave(status: int, message: str) -> NoReturn:
    """Exit at once. An orderly exit would wait for the device, or for a process that has gone."""
    try:
        cursor = _SHOW_CURSOR if sys.stderr.isatty() else ""
        print(f"{cursor}purejaxppo: {message}", file=sys.stderr, flush=True)
        sys.stdout.flush()
    finally:
        os._exit(status)


class Interrupts:
    """Ctrl-C, as seen from a callback while the main thread waits inside XLA."""

    def __init__(self) -> None:
        self._signals = _signal_pipe(blocking=False) if _is_main_thread() else None
        self._last = -_RECENT_SECONDS

    @contextmanager
    def heeded(self) -> Iterator[None]:
        """Raise `KeyboardInterrupt` if there was a Ctrl-C since the block last ran, just now."""
        numbers = b""
        with suppress(BlockingIOError):
            numbers = b"" if self._signals is None else os.read(self._signals, 2**16)
        # An older one came while no program ran, and so Python has already raised it.
        is_new = signal.SIGINT in numbers and time.monotonic() < self._last + _RECENT_SECONDS
        if is_new and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            raise KeyboardInterrupt
        yield
        self._last = time.monotonic()


@cache
def _signal_pipe(blocking: bool) -> int | None:
    """Python writes each signal's number to it, unless something else already listens so."""
    reader, writer = os.pipe()
    os.set_blocking(reader, blocking)
    os.set_blocking(writer, False)
    if (other := signal.set_wakeup_fd(writer, warn_on_full_buffer=False)) == -1:
        return reader
    signal.set_wakeup_fd(other)
    return None


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
