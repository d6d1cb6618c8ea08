"""Ctrl-C while XLA compiles or computes, when Python's own handlers can't run."""

import os
import signal
import sys
import threading
import time
from typing import NoReturn

from purejaxppo.util.storage import UNSAVED

_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_SHOW_CURSOR = "\033[?25h"  # which a progress bar hides
_GRACE_SECONDS = 1.0  # for the orderly way, which is tried first


def watch_for_signals() -> None:
    """Every file is written whole or not at all, so only unsaved training is worth waiting for."""
    # A shell starts a background job with SIGINT ignored, and training heeds it even then.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)

    def watch() -> None:
        while (number := os.read(reader, 1)[0]) not in _STOPS:
            pass
        time.sleep(_GRACE_SECONDS)
        while UNSAVED.is_set():
            time.sleep(_GRACE_SECONDS)
        leave(128 + number, "interrupted.")

    threading.Thread(target=watch, daemon=True).start()


def leave(status: int, message: str) -> NoReturn:
    """Exit at once. An orderly exit would wait for the device, or for a process that has gone."""
    try:
        print(_SHOW_CURSOR * sys.stderr.isatty() + f"purejaxppo: {message}", file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)
