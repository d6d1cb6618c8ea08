"""The `purejaxppo` command. Commands import JAX only when they run, so that `--help` is quick."""

import logging
import os
import re
import sys
from collections.abc import Sequence

from purejaxppo.cli import commands
from purejaxppo.cli.parser import parse
from purejaxppo.errors import LostContactError


def main(args: Sequence[str] | None = None) -> None:
    logging.basicConfig(format="%(message)s")  # notices; Orbax would set a noisier format
    try:
        arguments = parse(sys.argv[1:] if args is None else args)
        getattr(commands, arguments.pop("command"))(**arguments)
    except (ValueError, OSError) as error:
        message = re.sub(r"(?<![.?])$", ".", str(error))
        notes = getattr(error, "__notes__", ())
        print("purejaxppo:", *" ".join([message, *notes]).split(), file=sys.stderr)
        if isinstance(error, LostContactError):
            sys.stderr.flush()
            os._exit(1)  # at an orderly exit, JAX would wait for the process that has gone
        sys.exit(2 if isinstance(error, ValueError) else 1)
    except KeyboardInterrupt:
        print("purejaxppo: interrupted.", file=sys.stderr)
        sys.exit(130)
