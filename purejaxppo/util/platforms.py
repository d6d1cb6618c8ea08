"""The two shapes of the training program, and the choice between them.

Both compute the same numbers, up to rounding. A CPU pays for arithmetic, so its shape skips what
isn't needed. A GPU or TPU pays for each kernel that it launches, and for each condition that the
host must read, so its shape has few, large operations and no loop whose length depends on data.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

import jax

_PLATFORM: ContextVar[str | None] = ContextVar("platform", default=None)
DETERMINISTIC = "--xla_gpu_deterministic_ops=true"  # in XLA_FLAGS, for the same bits at every run
# XLA's own list for CUDA graphs, and WHILE. The option takes only a whole list.
_GRAPHS = "CONDITIONAL,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,FUSION,WHILE"


def on_accelerator() -> bool:
    """Say whether the code being traced is for a GPU or a TPU. The CPU's shape runs anywhere."""
    return _PLATFORM.get() not in (None, "cpu")


@contextmanager
def shaped_for(platform: str) -> Iterator[None]:
    """Trace only this platform's shape, unless an outer call has already named one."""
    token = _PLATFORM.set(_PLATFORM.get() or platform)
    try:
        yield
    finally:
        _PLATFORM.reset(token)


def for_each_platform(function: Callable[..., Any], *arguments: Any) -> Any:
    """Trace `function` in both shapes. Lowering keeps the one that suits its platform."""
    if _PLATFORM.get():
        return function(*arguments)
    cpu, accelerator = (jax.jit(shaped_for(x)(function), inline=True) for x in ("cpu", "gpu"))
    effects = cpu.trace(*arguments).jaxpr.effects
    if any(type(effect).__name__ != "NamedAxisEffect" for effect in effects):
        # `vmap` refuses a branch that holds an `io_callback`, so the default device decides.
        return (cpu if default_platform() == "cpu" else accelerator)(*arguments)
    return jax.lax.platform_dependent(*arguments, cpu=cpu, default=accelerator)


def full_precision() -> AbstractContextManager[None]:
    """Multiply in true float32, unless the user has told JAX otherwise.

    By default a GPU rounds their factors to 11 bits, and a TPU to 8.
    """
    return jax.default_matmul_precision(jax.config.jax_default_matmul_precision or "highest")


def compiler_options(platform: str) -> dict[str, Any]:
    """Give the outermost `jit` CUDA graphs for a GPU's loops, unless `XLA_FLAGS` decides."""
    name = "xla_gpu_enable_command_buffer"
    return {name: _GRAPHS} if platform == "gpu" and name not in _xla_flags() else {}


def is_deterministic() -> bool:
    return not {DETERMINISTIC, DETERMINISTIC.removesuffix("=true")}.isdisjoint(_xla_flags().split())


def _xla_flags() -> str:
    return os.environ.get("XLA_FLAGS", "")


def default_platform() -> str:
    device = jax.config.jax_default_device or jax.default_backend()
    return getattr(device, "platform", device)
