"""Ctrl-C, SIGTERM and a closed terminal, put off until the work has been saved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import jax

from purejaxppo.scaling import hosts
from purejaxppo.util.storage import unsaved_work

_WAITING = threading.local()


class _GiveUpError(Exception):
    """A signal came while the device was at work."""


class Stop:
    def __init__(self) -> None:
        self.signal: int | None = None  # the first that came

    def requested(self) -> bool:
        return self.signal is not None

    def request(self, number: int = signal.SIGTERM) -> None:
        self.signal = self.signal or number


@contextmanager
def resumable(command: str) -> Iterator[Stop]:
    """Guard work that `command` picks up again. It stops on leaving, or at a second Ctrl-C."""
    stop = Stop()

    def note(number: int, _: Any) -> None:
        # Only a person repeats a signal on purpose: a job's wrapper may pass SIGTERM on twice.
        if stop.requested() and number == signal.SIGINT:
            raise KeyboardInterrupt
        stop.request(number)
        if getattr(_WAITING, "device", False):
            _WAITING.device = False
            raise _GiveUpError

    before = {number: signal.signal(number, note) or signal.SIG_DFL for number in _deferrable()}
    try:
        # Several processes stop together, or the others would take it for a failure.
        with hosts.watching_contact(), unsaved_work() if jax.process_count() > 1 else nullcontext():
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


def is_given_up(result: Any, stop_requested: Callable[[], bool]) -> bool:
    """Wait for the device, unless a stop is requested first. Several processes always wait."""
    if jax.process_count() > 1:
        return False
    try:
        _WAITING.device = True
        if stop_requested():
            return True
        jax.tree.leaves(result)[-1].block_until_ready()  # JAX runs signal handlers while it waits
        _WAITING.device = False
    except _GiveUpError:
        return True
    finally:
        _WAITING.device = False
    return False


def _deferrable() -> list[int]:
    if threading.current_thread() is not threading.main_thread():
        return []
    heeds_hangup = signal.getsignal(signal.SIGHUP) == signal.SIG_DFL  # nohup ignores it
    return [signal.SIGINT, signal.SIGTERM, *[signal.SIGHUP] * heeds_hangup]
