"""Files that are either whole or not there, and that say which format they are in."""

import json
import os
import re
import threading
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from purejaxppo.util.errors import summarize

FORMAT_VERSIONS = {"run": 1, "checkpoint": 3, "policy": 2, "sweep": 1, "trajectories": 1}
UNFINISHED = ".unfinished"  # starts the name of whatever is still being written

UNSAVED = threading.Event()  # it is set while ending the process at once would lose work

PathLike = str | os.PathLike[str]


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


@contextmanager
def unsaved_work() -> Iterator[None]:
    if UNSAVED.is_set():
        yield
        return
    UNSAVED.set()
    try:
        yield
    finally:
        UNSAVED.clear()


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
