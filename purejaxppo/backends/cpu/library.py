"""The C++ library: compiling it on first use, loading it once for each process, and calling it."""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
from jax import Array

from purejaxppo.backends.primitive import Apply, Function, chosen_at_lowering, is_shared
from purejaxppo.util.replicas import shardable
from purejaxppo.util.storage import cache_folder

# The names of the foreign calls, which handlers.cc defines.
UPDATE = "purejaxppo_update"
FORWARD = "purejaxppo_forward"
BACKWARD = "purejaxppo_backward"
ADAM = "purejaxppo_adam"
SOURCES = Path(__file__).parent / "cpp"

# The compiler's flags for each instruction set, widest vectors first. All are built, and the
# library asks the CPU at run time which it supports.
INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    INSTRUCTION_SETS = {
        "avx512": ["-mavx512f", "-mavx2", "-mfma"],
        "avx2": ["-mavx2", "-mfma"],
        **INSTRUCTION_SETS,
    }

_FLAGS = [
    "-std=c++17",
    "-O2",
    "-ftree-vectorize",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-fPIC",
    "-pthread",
]
_TIMEOUT_SECONDS = 600


def instruction_sets() -> tuple[str, ...]:
    """List the instruction sets that this CPU supports, widest first.

    The first call builds the library if it is not in the cache.

    Raises:
        KernelUnavailableError: If the library can't be built or loaded.
    """
    supports = _library().purejaxppo_supports
    return tuple(name for name in INSTRUCTION_SETS if supports(name.encode()))


def floats_kept(layers: np.ndarray) -> int:
    """Return how many floats per row a tower's forward pass keeps for its backward pass."""
    return int(_library().purejaxppo_kept(layers.ctypes, ctypes.c_int64(layers.size)))


def _library() -> ctypes.CDLL:
    if isinstance(outcome := _register(), str):
        raise KernelUnavailableError(outcome)
    return outcome


@cache
def _register() -> ctypes.CDLL | str:
    """Load the library and register its calls with XLA.

    A failure is returned as its message, so that it is cached too and the compiler runs only once.
    """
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
    """Load the cached library, or build it in the cache, or build it in a temporary folder."""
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


def call(
    name: str,
    shapes: Sequence[tuple[int, ...]],
    arguments: Sequence[Array],
    overwrites: Sequence[int] = (),
    **settings: Any,
) -> list[Array]:
    """Make a foreign call. Under `vmap` it stays one call, with leading axes on every array.

    Args:
        name: `UPDATE`, `FORWARD`, `BACKWARD` or `ADAM`.
        shapes: The shapes of the results, which are all float32.
        arguments: The arrays, in the order of the call's handler.
        overwrites: The indices of the arguments whose memory the first results reuse.
        settings: The call's static attributes.
    """
    function = jax.ffi.ffi_call(
        name,
        [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes],
        vmap_method="broadcast_all" if overwrites else "expand_dims",
        input_output_aliases={argument: result for result, argument in enumerate(overwrites)},
    )
    return list(shardable(partial(function, **settings))(*arguments))


def on_cpu(kernel: Function, plain: Function, *arguments: Any) -> Any:
    """Return `kernel(*arguments)`, or `plain(*arguments)` where a foreign call can't be used.

    That is in a derivative, in an export, on another platform, or in a program that `jit`
    partitions across devices. Elsewhere `plain` is never traced.
    """

    def instead(module: Any, apply: Apply) -> Any:
        is_for_here = [*module.platforms] == ["cpu"] and not module.lowering_parameters.for_export
        return None if is_for_here and not is_shared(module) else apply(plain)

    return chosen_at_lowering(kernel, instead, plain, *arguments)


class KernelUnavailableError(Exception):
    """The library can't be built or loaded. The message is a clause that can follow "because"."""


def cached_path() -> Path:
    """Return the library's path in the cache, which depends on the sources, system and jaxlib."""
    digest = hashlib.sha256(repr((platform.libc_ver(), os.environ.get("CXX", ""))).encode())
    for source in (Path(__file__), *sorted(SOURCES.iterdir())):
        digest.update(source.read_bytes())
    name = f"cpu-{sys.platform}-{platform.machine()}-{jaxlib.__version__}-{digest.hexdigest()[:16]}"
    return cache_folder() / f"{name}.so"


def build(target: Path) -> None:
    """Compile the library and move it to `target` atomically, so that processes may race."""
    compiler = _compiler()
    flags = [*_FLAGS, "-fvisibility=hidden", "-isystem", jax.ffi.include_dir()]
    units = {"handlers": ["handlers.cc"], "scratch": ["scratch.cc"]} | {
        name: ["arithmetic.cc", f"-DINSTRUCTION_SET={name}", *unit_flags]
        for name, unit_flags in INSTRUCTION_SETS.items()
    }
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as folder, ThreadPoolExecutor() as pool:

        def compile_unit(name: str) -> str:
            source, *unit_flags = units[name]
            output = f"{folder}/{name}.o"
            _run([*compiler, *flags, *unit_flags, "-c", str(SOURCES / source), "-o", output])
            return output

        library = Path(folder, target.name)
        _run([*compiler, *flags, "-shared", *pool.map(compile_unit, units), "-o", str(library)])
        target.with_suffix(".sha256").write_bytes(_checksum(library))
        library.replace(target)


def is_intact(library: Path) -> bool:
    """Return whether the file matches its checksum. Loading a truncated library would crash."""
    return library.with_suffix(".sha256").read_bytes() == _checksum(library)


def _checksum(library: Path) -> bytes:
    return hashlib.sha256(library.read_bytes()).hexdigest().encode()


def _compiler() -> list[str]:
    try:
        chosen = shlex.split(os.environ.get("CXX", ""))
    except ValueError as error:
        raise KernelUnavailableError(f"CXX is not a command ({error})") from error
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    if chosen:
        raise KernelUnavailableError(f"the compiler that CXX names, {chosen[0]}, was not found")
    raise KernelUnavailableError("no C++ compiler was found (install g++ or clang++, or set CXX)")


def _run(command: Sequence[str]) -> None:
    try:
        result = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise KernelUnavailableError(f"{command[0]} could not be run ({error})") from error
    if result.returncode:
        errors = [line for line in result.stderr.splitlines() if "error" in line]
        detail = errors[0] if errors else f"exit status {result.returncode}"
        raise KernelUnavailableError(f"{command[0]} could not compile it ({detail})")
