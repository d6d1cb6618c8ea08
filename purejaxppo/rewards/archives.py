"""Nested arrays in an `.npz` file, under dotted names and without pickle, and their digests."""

import hashlib
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from purejaxppo.core.types import PyTree
from purejaxppo.util.storage import FORMAT_VERSIONS, DamagedError, replacing

_VERSION = "format_version"


def by_name(tree: PyTree, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each array, under the name that it has in a file and in errors."""
    if isinstance(tree, Mapping | tuple):
        items = getattr(tree, "_asdict", lambda: tree)()
        for key, item in items.items() if isinstance(items, Mapping) else enumerate(items):
            yield from by_name(item, f"{name}.{key}".removeprefix("."))
    elif tree is not None:
        yield name, tree


def write_archive(path: Path, contents: Mapping[str, PyTree]) -> None:
    arrays: dict[str, Any] = {name: np.asarray(x) for name, x in by_name(contents)}
    arrays[_VERSION] = FORMAT_VERSIONS["trajectories"]
    with replacing(path) as file:
        np.savez_compressed(file, **arrays)


def read_archive(path: Path) -> dict[str, PyTree]:
    arrays = {}
    with path.open("rb") as file:
        if not file.read(1):
            raise DamagedError("it is empty, so it has no array obs.")
        name = None
        try:
            archive = np.lib.npyio.NpzFile(file)
            for name in archive:
                arrays[name] = np.asarray(archive[name])
        except (zipfile.BadZipFile, zlib.error, ValueError, OSError, EOFError) as error:
            problem = f"its array {name} can't be read" if name else "it is not an .npz archive"
            raise DamagedError(f"{problem}: {error}") from error
    version, newest = arrays.pop(_VERSION, np.array(1)), FORMAT_VERSIONS["trajectories"]
    if version.tolist() not in range(1, newest + 1):
        raise ValueError(f"its {_VERSION} is {version}, but this purejaxppo reads up to {newest}.")
    return dict(_groups(arrays, ""))


def _groups(arrays: Mapping[str, np.ndarray], prefix: str) -> Iterator[tuple[str, PyTree]]:
    """Names that count up from 0 make a tuple."""
    heads = (x.removeprefix(prefix).partition(".")[0] for x in arrays if x.startswith(prefix))
    for head in dict.fromkeys(heads):
        parts = dict(_groups(arrays, f"{prefix}{head}."))
        indices = list(map(str, range(len(parts))))
        if not parts:
            yield head, arrays[prefix + head]
        elif prefix + head in arrays:
            raise ValueError(f"{prefix}{head} is an array, and has parts as well.")
        else:
            yield head, tuple(map(parts.get, indices)) if parts.keys() == set(indices) else parts


def digest_of(tree: PyTree) -> str:
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        digest.update(np.asarray(leaf, np.float32).tobytes())  # as training reads them
    return digest.hexdigest()[:8]
