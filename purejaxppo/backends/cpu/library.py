"""Loads the compiled library, once for each process, and registers it with XLA."""

import ctypes
import functools
import tempfile
from contextlib import suppress
from pathlib import Path

import jax
import numpy as np

from purejaxppo.backends.cpu.build import (
    INSTRUCTION_SETS,
    KernelUnavailableError,
    build,
    cached_path,
    is_intact,
)

UPDATE = "purejaxppo_update"
FORWARD = "purejaxppo_forward"
BACKWARD = "purejaxppo_backward"
ADAM = "purejaxppo_adam"


def instruction_sets() -> tuple[str, ...]:
    """List those that this CPU runs, widest first, or raise `KernelUnavailableError`."""
    supports = _library().purejaxppo_supports
    return tuple(name for name in INSTRUCTION_SETS if supports(name.encode()))


def floats_kept(layers: np.ndarray) -> int:
    """Ask how much a tower's forward pass leaves for its backward pass, for each row."""
    return int(_library().purejaxppo_kept(layers.ctypes, ctypes.c_int64(layers.size)))


def _library() -> ctypes.CDLL:
    if isinstance(outcome := _register(), str):
        raise KernelUnavailableError(outcome)
    return outcome


@functools.cache
def _register() -> ctypes.CDLL | str:
    """A failure is returned, so that it is cached too and the compiler runs only once."""
    try:
        library = _load()
    except KernelUnavailableError as error:
        return str(error)
    except OSError as error:
        return f"it could not be loaded ({error})"
    for name in (UPDATE, FORWARD, BACKWARD, ADAM):
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library[name]), platform="cpu")
    library.purejaxppo_supports.restype = ctypes.c_bool
    library.purejaxppo_kept.restype = ctypes.c_int64
    return library


def _load() -> ctypes.CDLL:
    path = cached_path()
    with suppress(OSError):  # not built yet
        if is_intact(path):
            return ctypes.CDLL(str(path))
    with suppress(OSError):  # the cache may be read-only
        build(path)
        return ctypes.CDLL(str(path))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, path.name)
        build(path)
        return ctypes.CDLL(str(path))
