"""The two variants of the training program, one for CPUs and one for accelerators.

Both variants compute the same numbers, up to rounding. A CPU's cost is arithmetic, so its variant
skips work that isn't needed. A GPU's or TPU's cost is kernel launches and conditions that the host
must read, so its variant has few, large operations and no loop whose length depends on data.

Code that differs between the two asks `on_accelerator()`. Entry points such as `Trainer.run` go
through `for_each_platform`, which traces both variants and lets JAX keep one at lowering.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

# The platform being traced for, or None. A user context is part of the key of JAX's trace cache,
# so a function under `jit` that was traced for one platform is never reused for another.
_platform = jax.make_user_context(None)

DETERMINISTIC = "--xla_gpu_deterministic_ops=true"  # the XLA flag that makes GPU runs repeatable
# XLA's default list of what CUDA graphs may capture, plus WHILE. The option takes only a full list.
_GRAPHS = "CONDITIONAL,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,FUSION,WHILE"


def on_accelerator() -> bool:
    """Return whether the code being traced is for a GPU or a TPU.

    The answer is False when no platform has been named, as the CPU's variant runs anywhere.
    """
    return _platform.value not in (None, "cpu")


@contextmanager
def tracing_for(platform: str) -> Iterator[None]:
    """Trace only one platform's variant. If an outer call has named a platform, that one wins.

    Args:
        platform: `"cpu"`, or any other name for the accelerators' variant.
    """
    with _platform(_platform.value or platform):
        yield


def for_each_platform(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return `function(*arguments)`, in the variant that suits the platform it runs on.

    Under `jit` the platform is known only at lowering, so both variants are traced. A caller that
    already knows the platform can save half of that time with `tracing_for`.
    """
    if _platform.value or not _is_inside_jit():
        with tracing_for(default_platform()):
            return function(*arguments)
    cpu = jax.jit(tracing_for("cpu")(function), inline=True)
    accelerator = jax.jit(tracing_for("gpu")(function), inline=True)
    effects = cpu.trace(*arguments).jaxpr.effects
    if any(type(effect).__name__ != "NamedAxisEffect" for effect in effects):
        # `vmap` refuses a branch that holds an `io_callback`, so the default device decides.
        return (cpu if default_platform() == "cpu" else accelerator)(*arguments)
    return jax.lax.platform_dependent(*arguments, cpu=cpu, default=accelerator)


def _is_inside_jit() -> bool:
    """Return whether operations are being recorded for later, and not run one by one."""
    return isinstance(jax.lax.iota(np.int32, 1), jax.core.Tracer)


@contextmanager
def full_precision() -> Iterator[None]:
    """Trace an environment's code, with true float32 products and the same on every platform.

    By default a GPU rounds a product's factors to 11 bits and a TPU to 8, which is too few for
    physics. A precision that the user has set in JAX is kept. No platform is named, so both
    variants share the trace of a simulator that is under `jit`, which can take seconds.
    """
    precision = jax.config.jax_default_matmul_precision or "highest"
    with jax.default_matmul_precision(precision), _platform(None):
        yield


def compiler_options(platform: str) -> dict[str, Any]:
    """Return the outermost `jit`'s options: CUDA graphs for loops, unless `XLA_FLAGS` sets them."""
    name = "xla_gpu_enable_command_buffer"
    return {name: _GRAPHS} if platform == "gpu" and name not in _xla_flags() else {}


def is_deterministic() -> bool:
    """Return whether `XLA_FLAGS` asks for repeatable results on a GPU."""
    flags = _xla_flags().split()
    return DETERMINISTIC in flags or DETERMINISTIC.removesuffix("=true") in flags


def _xla_flags() -> str:
    return os.environ.get("XLA_FLAGS", "")


def default_platform() -> str:
    """Return the platform of JAX's default device: `"cpu"`, `"gpu"` or `"tpu"`."""
    device = jax.config.jax_default_device or jax.default_backend()
    return getattr(device, "platform", device)
