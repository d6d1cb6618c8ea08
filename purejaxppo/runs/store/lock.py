"""Taking a folder for a run or a sweep, so that nothing is overwritten."""

import datetime
import fcntl
import logging
import re
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import IO, Any

from purejaxppo.util.errors import name_of
from purejaxppo.util.storage import UNFINISHED, local_path

CONFIG, METRICS, SWEEP, LOCK = "config.json", "metrics.csv", "sweep.json", ".lock"

_log = logging.getLogger(__name__)


def new_folder(parent: str, env: Any) -> Path:
    """Make an empty one, named for the environment and the time."""
    env = env if isinstance(env, str) else name_of(env)
    name = f"{re.sub(r'[^A-Za-z0-9_]+', '-', env)}-{datetime.datetime.now():%Y%m%d-%H%M%S}"
    Path(parent).mkdir(exist_ok=True)
    for attempt in count(1):
        path = Path(parent, name if attempt == 1 else f"{name}-{attempt}")
        with suppress(FileExistsError):
            path.mkdir()
            break
    return path


def check_is_free(path: Path) -> None:
    for name, kind in ((CONFIG, "run"), (SWEEP, "sweep")):
        if (local_path(path) / name).exists():
            raise ValueError(
                f"{path} already exists and has a {name}. A {kind} is never overwritten: choose "
                f"another folder, or go on with purejaxppo resume {path}."
            )
    if path.exists() and not (path.is_dir() and all(map(_is_leftover, path.iterdir()))):
        raise ValueError(f"{path} already exists and is not an empty folder. Choose another.")


def open_locked(path: Path) -> IO[bytes]:
    """Open it to append. The system releases the lock when the process ends, however it ends."""
    file = path.open("a+b", buffering=0)
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise ValueError(f"Another process is writing to {path.parent}.") from None
    except OSError as error:
        _log.warning("%s can't be locked (%s). Start no second process on it.", path, error)
    return file


def _is_leftover(path: Path) -> bool:
    """Say whether a process leaves this if it is killed before its work has begun."""
    is_lock = path.name in (METRICS, LOCK) and not path.stat().st_size
    return is_lock or path.name.startswith(UNFINISHED)
