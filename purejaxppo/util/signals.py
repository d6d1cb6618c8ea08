"""Stopping on Ctrl-C, SIGTERM or a closed terminal, without losing work and without a long wait.

Python runs a signal's handler only in the main thread, and not while that thread is inside XLA. So
there are two layers:

- `deferred` installs handlers for the time of training. They only note the request, so that the
  training loop can save a checkpoint first.
- A listener thread hears of each signal at once, through `signal.set_wakeup_fd`. The command line
  has it end the process (`exit_on_signals`), and a Python environment asks it between its steps
  (`Interrupts`).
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
_GRACE_SECONDS = 1.0  # how long the main thread gets to exit by itself
_RECENT_SECONDS = 1.0
_UNSAVED: list[object] = []  # one entry for each `unsaved_work` block that is open


class _GiveUpError(Exception):
    """Raised by a signal's handler, to end the wait in `Stop.cuts_short`."""


class Stop:
    """Whether a signal has asked training to stop. The loop polls it between updates."""

    def __init__(self) -> None:
        self.signal: int | None = None  # the number of the first signal
        self._is_waiting = False

    def requested(self) -> bool:
        return self.signal is not None

    def request(self, number: int = signal.SIGTERM, _: Any = None) -> None:
        """Note a request to stop. This is the signals' handler."""
        # A second Ctrl-C skips the save. A second SIGTERM doesn't: a job's wrapper may repeat it.
        if self.requested() and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = self.signal or number
        if self._is_waiting:
            self._is_waiting = False
            raise _GiveUpError

    def cuts_short(self, wait: Callable[[], object]) -> bool:
        """Call `wait`, and return whether a request to stop ended it early."""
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
    """Keep `exit_on_signals` from ending the process inside this block."""
    _UNSAVED.append(None)
    try:
        yield
    finally:
        _UNSAVED.pop()


class _Listener:
    """A thread that learns of each signal even while the main thread is inside XLA."""

    def __init__(self) -> None:
        self.heard_ctrl_c = False
        self.ends_process = False
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        if (other := signal.set_wakeup_fd(writer, warn_on_full_buffer=False)) == -1:
            threading.Thread(target=self._listen, args=[reader], daemon=True).start()
        else:  # a process has one such pipe, and something else, such as asyncio, is using it
            signal.set_wakeup_fd(other)

    def _listen(self, reader: int) -> None:
        while True:
            number = os.read(reader, 1)[0]
            if number == signal.SIGINT:
                self.heard_ctrl_c = True
            if self.ends_process and number in _STOPS:
                time.sleep(_GRACE_SECONDS)
                while _UNSAVED:
                    time.sleep(_GRACE_SECONDS)
                leave(128 + number, "interrupted.")


_listener = cache(_Listener)  # the process's only one, started at the first call


def exit_on_signals() -> None:
    """End the process about a second after a signal, or once `unsaved_work` is over.

    Nothing else is worth waiting for, since every file is written whole or not at all.
    """
    # A shell starts a background job with SIGINT ignored, and training obeys it even then.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    _listener().ends_process = True


def leave(status: int, message: str) -> NoReturn:
    """Exit at once. An orderly exit would wait for the device, or for a process that has gone."""
    try:
        cursor = _SHOW_CURSOR if sys.stderr.isatty() else ""
        print(f"{cursor}purejaxppo: {message}", file=sys.stderr, flush=True)
        sys.stdout.flush()
    finally:
        os._exit(status)


class Interrupts:
    """Lets Ctrl-C stop a compiled program, by raising from inside one of its Python callbacks."""

    def __init__(self) -> None:
        self._listener = _listener() if _is_main_thread() else None
        self._last_call = -_RECENT_SECONDS

    @contextmanager
    def heeded(self) -> Iterator[None]:
        """Wrap a callback: raise `KeyboardInterrupt` if there was a Ctrl-C since its last call."""
        if self._listener and self._listener.heard_ctrl_c:
            self._listener.heard_ctrl_c = False
            # After a long pause no program was running, so Python has raised that Ctrl-C already.
            is_new = time.monotonic() < self._last_call + _RECENT_SECONDS
            if is_new and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                raise KeyboardInterrupt
        yield
        self._last_call = time.monotonic()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
