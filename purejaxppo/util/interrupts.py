"""Ctrl-C, as seen from a callback while the main thread waits inside XLA and can't handle it."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

_RECENT_SECONDS = 1.0


class Interrupts:
    def __init__(self) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        self._signals, self._last = _signal_pipe() if is_main else None, -_RECENT_SECONDS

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
def _signal_pipe() -> int | None:
    """Python writes each signal's number to it, unless something else already listens so."""
    reader, writer = os.pipe()
    for end in (reader, writer):
        os.set_blocking(end, False)
    if (other := signal.set_wakeup_fd(writer, warn_on_full_buffer=False)) == -1:
        return reader
    signal.set_wakeup_fd(other)
    return None
