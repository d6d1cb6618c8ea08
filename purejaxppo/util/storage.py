"""Files that are either whole or not there, and that say which format they are in."""

import fcntl
import json
import logging
import os
import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from purejaxppo.util.errors import summarize

FORMAT_VERSIONS = {"run": 1, "checkpoint": 3, "policy": 2, "sweep": 1, "trajectories": 1}
LOCK = ".lock"
UNFINISHED = ".unfinished"  # starts the name of whatever is still being written

PathLike = str | os.PathLike[str]

_log = logging.getLogger(__name__)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "purejaxppo")


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Open a file that takes the place of `path` once it is safely on the disk."""
    local_path(path).parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{UNFINISHED}-{uuid.uuid4().hex}")
    try:
        with draft.open("wb") as file:
            yield file
        sync(draft)
        draft.replace(path)
        sync(path.parent)
    finally:
        draft.unlink(missing_ok=True)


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


def local_path(path: PathLike) -> Path:
    """`Path` would take `gs://bucket` for a folder named `gs:`."""
    if re.match(r"(?i)(gs|s3a?|az|abfss?|hdfs|https?|ftp|ssh|file):/", os.fspath(path)):
        raise ValueError(
            f"{path} looks like a URL, and only local paths can be written. Mount the bucket, or "
            "copy the files there afterwards."
        )
    return Path(path)


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, would survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_json(path: Path, kind: str, contents: Mapping[str, Any]) -> None:
    with replacing(path) as file:
        text = json.dumps({"format_version": FORMAT_VERSIONS[kind], **contents}, indent=2)
        file.write(f"{text}\n".encode())


def parse_json(text: str | bytes, kind: str, source: Path) -> dict[str, Any]:
    """Read what `write_json` wrote, or raise a `ValueError` that names the `source`."""
    try:
        contents: dict[str, Any] = json.loads(text)
        newer = contents["format_version"] > FORMAT_VERSIONS[kind]
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise DamagedError(
            f"{source} is damaged, or is not from purejaxppo: {summarize(error)}"
        ) from error
    if newer:
        raise ValueError(
            f"{source} has format version {contents['format_version']}, but this purejaxppo reads "
            f"up to {FORMAT_VERSIONS[kind]}. Upgrade it."
        )
    return contents


class DamagedError(ValueError):
    """A file is not as it was written."""
