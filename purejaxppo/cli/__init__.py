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
from purejaxppo.util.signals import exit_on_signals, leave


def main(args: Sequence[str] | None = None) -> None:
    """Run a command, and turn an error into one line and an exit status.

    Args:
        args: The words after `purejaxppo`. Without them they come from `sys.argv`, and the command
            also takes over the process's signals, warnings and garbage collection.
    """
    logging.basicConfig(format="%(message)s")  # before Orbax sets a noisier format
    if args is None:
        warnings.formatwarning = lambda message, *_, **__: str(message)
        logging.captureWarnings(True)
        exit_on_signals()
        # Imports and tracing make a million lasting objects, and each full collection scans them.
        gc.set_threshold(5000, 10, 200)
        atexit.register(gc.freeze)
    try:
        arguments = parse(sys.argv[1:] if args is None else args)
        getattr(commands, arguments.pop("command"))(**arguments)
    except (ValueError, OSError) as error:
        message = re.sub(r"(?<![.?])$", ".", str(error))  # end it with a full stop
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
