"""Ctrl-C, SIGTERM and a closed terminal, put off until the work has been saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from purejaxppo import hosts


class Stop:
    def __init__(self) -> None:
        self.signal: int | None = None  # the first that came

    def requested(self) -> bool:
        return self.signal is not None

    def request(self, number: int = signal.SIGTERM) -> None:
        self.signal = self.signal or number


@contextmanager
def resumable(command: str) -> Iterator[Stop]:
    """For work that `command` picks up again. It stops on leaving, or at a second Ctrl-C."""
    stop = Stop()

    def note(number: int, _: Any) -> None:
        # Only a person repeats a signal on purpose: a job's wrapper may pass SIGTERM on twice.
        if stop.requested() and number == signal.SIGINT:
            raise KeyboardInterrupt
        stop.request(number)

    before = {number: signal.signal(number, note) or signal.SIG_DFL for number in _deferrable()}
    try:
        with hosts.watching_contact():
            yield stop
        # Any process may have had a signal since they last asked each other.
        if any(hosts.on_each(stop.requested)):
            stop.request()
    except OSError as error:
        error.add_note(f"The last checkpoint is whole. To go on: {command}")
        raise
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if stop.signal:
        raise KeyboardInterrupt if stop.signal == signal.SIGINT else SystemExit(128 + stop.signal)


def _deferrable() -> list[int]:
    if threading.current_thread() is not threading.main_thread():
        return []
    heeds_hangup = signal.getsignal(signal.SIGHUP) == signal.SIG_DFL  # nohup ignores it
    return [signal.SIGINT, signal.SIGTERM, *[signal.SIGHUP] * heeds_hangup]
