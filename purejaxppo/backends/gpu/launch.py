"""The call of the kernel. Triton takes seconds to import, so that waits until here."""

from importlib.util import find_spec
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.backends.gpu.plan import WARPS, Plan
from purejaxppo.backends.gpu.update import Arrays
from purejaxppo.backends.update import METRICS


def card() -> Any:
    """Return this process's first GPU, or None."""
    return next((device for device in jax.local_devices() if device.platform == "gpu"), None)


def compute_capability() -> int:
    """With no card to ask, the kernel is compiled for an H100."""
    version = getattr(card(), "compute_capability", "9.0")
    return 0 if version.startswith("gfx") else round(10 * float(version))  # that is AMD's


def obstacle() -> str | None:
    """Say why this machine can't run the kernel, as a clause that can follow "because"."""
    if not (find_spec("jax_triton") and find_spec("triton")):
        return "the GPU kernel needs pip install 'purejaxppo[triton]', on Python 3.12 or later"
    if compute_capability() < 80:
        return "the GPU kernel needs an NVIDIA card of compute capability 8.0 or more"
    return None


def compiler_options(capability: int) -> dict[str, Any]:
    return {
        "num_warps": WARPS,
        "num_stages": 1,  # more would move loads ahead, and cost registers
        "enable_fp_fusion": True,
        # Triton's own version of PTX is newer than the assemblers that JAX installs.
        "ptx_version": 90 if capability == 110 else 80 if capability <= 90 else 88,
    }


def constants(plan: Plan, arrays: Arrays) -> dict[str, Any]:
    _, steps, size = arrays.minibatches.shape
    return {"plan": plan, "batch_size": arrays.samples[0].shape[1], "steps": steps, "size": size}


def result_shapes(arrays: Arrays) -> list[jax.ShapeDtypeStruct]:
    shapes = [x.shape for x in arrays.start] + [(*arrays.minibatches.shape[:2], len(METRICS) + 2)]
    return [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]


def launch(plan: Plan, arrays: Arrays) -> tuple[Array, ...]:
    import jax_triton

    from purejaxppo.backends.gpu.kernel import ppo_update

    capability = compute_capability()
    results = jax_triton.triton_call(
        *arrays,
        kernel=ppo_update,
        out_type=result_shapes(arrays),
        grid=len(arrays.minibatches),
        compute_capability=capability,
        backend_options=compiler_options(capability),
        **constants(plan, arrays),
    )
    return tuple(results)
