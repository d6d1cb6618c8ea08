"""Atomic writes, locks, and the JSON and `.npz` files that carry a format version."""

import fcntl
import json
import logging
import os
import re
import uuid
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from purejaxppo.util.errors import summarize

FORMAT_VERSIONS = {"run": 1, "checkpoint": 3, "policy": 2, "sweep": 1, "trajectories": 1, "tune": 1}
LOCK = ".lock"
UNFINISHED = ".unfinished"  # the prefix of files and folders that are still being written

PathLike = str | os.PathLike[str]

_log = logging.getLogger(__name__)


class DamagedError(ValueError):
    """A file is corrupt or incomplete."""


def cache_folder() -> Path:
    """Return the folder for compiled kernels and programs."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "purejaxppo")


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Open a temporary file that replaces `path` once it is complete and synced to the disk."""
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
    """Open and lock a file. The system releases the lock when the process ends, even by a kill."""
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
    """Refuse a URL, since `Path` would take `gs://bucket` for a folder named `gs:`."""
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


def write_bytes(path: Path, contents: bytes) -> None:
    """Write a file atomically."""
    with replacing(path) as file:
        file.write(contents)


def write_npz(path: Path, arrays: Mapping[str, Any], *, compressed: bool = False) -> None:
    """Write a NumPy archive atomically."""
    with replacing(path) as file:
        (np.savez_compressed if compressed else np.savez)(file, **arrays)


def read_npz(path: Path) -> dict[str, np.ndarray]:
    """Read a NumPy archive without pickle. On a `DamagedError`, the caller should name the file."""
    arrays, name = {}, None
    with path.open("rb") as file:
        try:
            archive = np.lib.npyio.NpzFile(file)
            for name in archive:
                arrays[name] = np.asarray(archive[name])
        except (zipfile.BadZipFile, zlib.error, ValueError, OSError, EOFError) as error:
            problem = f"its array {name} can't be read" if name else "it is not an .npz archive"
            raise DamagedError(f"{problem}: {error}") from error
    return arrays


def write_json(path: Path, kind: str, contents: Mapping[str, Any]) -> None:
    """Write a JSON object atomically, with the format version of this `kind` of file."""
    text = json.dumps({"format_version": FORMAT_VERSIONS[kind], **contents}, indent=2)
    write_bytes(path, f"{text}\n".encode())


def read_json(path: Path, kind: str, required: Mapping[str, Any]) -> dict[str, Any]:
    """Read what `write_json` wrote. `required` gives the type of each key that it must have."""
    contents = parse_json(path.read_bytes(), kind, path)
    for name, expected in required.items():
        if not isinstance(contents.get(name), expected):
            raise DamagedError(f"{path} is damaged: its {name} is {contents.get(name)!r}.")
    return contents


def parse_json(text: str | bytes, kind: str, source: Path) -> dict[str, Any]:
    """Parse JSON and check its format version. Errors name the `source`."""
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
