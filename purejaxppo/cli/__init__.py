"""The `purejaxppo` command. Commands import JAX only when they run, so that `--help` is quick."""

import atexit
import gc
import logging
import re
import sys
import warnings
from collections.abc import Sequence

from purejaxppo.cli import commands
from purejaxppo.cli.parser import parse
from purejaxppo.util.errors import LostContactError
from purejaxppo.util.signals import leave, watch_for_signals


def main(args: Sequence[str] | None = None) -> None:
    logging.basicConfig(format="%(message)s")  # notices; Orbax would set a noisier format
    if args is None:  # the process is ours, and not a caller's
        warnings.formatwarning = lambda message, *_, **__: f"{message}\n"
        watch_for_signals()
        # Imports and tracing make a million lasting objects, and each full collection scans them.
        gc.set_threshold(5000, 10, 200)
        atexit.register(gc.freeze)
    try:
        arguments = parse(sys.argv[1:] if args is None else args)
        getattr(commands, arguments.pop("command"))(**arguments)
    except (ValueError, OSError) as error:
        message = re.sub(r"(?<![.?])$", ".", str(error))
        notes = (x for x in getattr(error, "__notes__", ()) if "JAX_TRACEBACK" not in x)
        message = " ".join(" ".join([message, *notes]).split())
        if isinstance(error, LostContactError):
            leave(1, message)
        print("purejaxppo:", message, file=sys.stderr)
        sys.exit(2 if isinstance(error, ValueError) else 1)
    except SystemExit as stop:
        if args is None and isinstance(stop.code, int) and stop.code > 128:  # after a signal
            leave(stop.code, "interrupted.")
        raise
    except KeyboardInterrupt:
        if args is None:
            leave(130, "interrupted.")
        print("purejaxppo: interrupted.", file=sys.stderr)
        sys.exit(130)
