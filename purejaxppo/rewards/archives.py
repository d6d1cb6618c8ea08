"""Nested arrays in an `.npz` file, under dotted names such as `obs.sensors.pixels`."""

import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from purejaxppo.core.types import PyTree
from purejaxppo.util.storage import FORMAT_VERSIONS, DamagedError, read_npz, write_npz

_VERSION = "format_version"


def by_name(tree: PyTree, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each array with its dotted name, which files and error messages use."""
    if hasattr(tree, "_asdict"):  # a named tuple
        tree = tree._asdict()
    if isinstance(tree, Mapping | tuple):
        for key, item in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from by_name(item, f"{name}.{key}".removeprefix("."))
    elif tree is not None:
        yield name, tree


def write_archive(path: Path, contents: Mapping[str, PyTree]) -> None:
    """Write nested arrays, with the format's version."""
    arrays = dict(by_name(contents)) | {_VERSION: FORMAT_VERSIONS["trajectories"]}
    write_npz(path, arrays, compressed=True)


def read_archive(path: Path) -> dict[str, PyTree]:
    """Read nested arrays. The caller adds the file's name to any error."""
    if not path.stat().st_size:
        raise DamagedError("it is empty, so it has no array obs.")
    arrays = read_npz(path)
    version, newest = arrays.pop(_VERSION, np.array(1)), FORMAT_VERSIONS["trajectories"]
    if version.tolist() not in range(1, newest + 1):
        raise ValueError(f"its {_VERSION} is {version}, but this purejaxppo reads up to {newest}.")
    return dict(_nested(arrays, ""))


def _nested(arrays: Mapping[str, np.ndarray], prefix: str) -> Iterator[tuple[str, PyTree]]:
    """Rebuild the nesting under `prefix`. Names that count up from 0 become a tuple."""
    heads = (x.removeprefix(prefix).partition(".")[0] for x in arrays if x.startswith(prefix))
    for head in dict.fromkeys(heads):
        parts = dict(_nested(arrays, f"{prefix}{head}."))
        indices = list(map(str, range(len(parts))))
        if not parts:
            yield head, arrays[prefix + head]
        elif prefix + head in arrays:
            raise ValueError(f"{prefix}{head} is an array, and has parts as well.")
        else:
            yield head, tuple(map(parts.get, indices)) if parts.keys() == set(indices) else parts


def digest_of(tree: PyTree) -> str:
    """Return a short hash of the arrays, which a run records to recognise them on a resume."""
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        digest.update(np.asarray(leaf, np.float32).tobytes())  # in the precision of training
    return digest.hexdigest()[:8]
