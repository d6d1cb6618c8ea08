"""Loads the compiled library, once for each process, and registers it with XLA."""

import ctypes
import functools
import tempfile
from contextlib import suppress
from pathlib import Path

import jax

from purejaxppo.backends.cpu.build import (
    INSTRUCTION_SETS,
    KernelUnavailableError,
    build,
    cached_path,
    is_intact,
)

FORWARD = "purejaxppo_mlp_forward"
BACKWARD = "purejaxppo_mlp_backward"
ADAM = "purejaxppo_adam"


def instruction_sets() -> tuple[str, ...]:
    """List those that this CPU runs, widest first, or raise `KernelUnavailableError`."""
    outcome = _register()
    if isinstance(outcome, str):
        raise KernelUnavailableError(outcome)
    return outcome


@functools.cache
def _register() -> tuple[str, ...] | str:
    """A failure is returned, so that it is cached too and the compiler runs only once."""
    try:
        library = _load()
    except KernelUnavailableError as error:
        return str(error)
    except OSError as error:
        return f"it could not be loaded ({error})"
    for name in (FORWARD, BACKWARD, ADAM):
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library[name]), platform="cpu")
    library.purejaxppo_supports.restype = ctypes.c_bool
    return tuple(name for name in INSTRUCTION_SETS if library.purejaxppo_supports(name.encode()))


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
