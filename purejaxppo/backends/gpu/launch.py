"""The GPU kernel's arguments and its launch. Triton imports slowly, so only `launch` imports it."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from purejaxppo.agent.observations import network_inputs
from purejaxppo.backends.arrays import (
    METRICS,
    Inputs,
    Results,
    hparams_vector,
    plain_update,
    results_from,
    schedule,
)
from purejaxppo.backends.gpu.plan import WARPS, TritonPlan
from purejaxppo.util.platforms import tracing_for


class KernelArrays(NamedTuple):
    """The kernel's inputs, in the order of its arguments. The shapes here are for one agent."""

    start: tuple[Array, ...]  # the parameters and Adam's two moments, as vectors
    samples: tuple[Array, ...]  # features, actions, masks, log_probs, advantages, targets, values
    minibatches: Array  # `[steps, size]`
    hparams: Array  # in the order of `HPARAMS`
    schedule: Array  # `[steps, 2]`: Adam's learning rate and epsilon, after each count of steps


# Runs the kernel, and returns the new parameters, Adam's two moments and the rows of metrics.
# Every array has the agents on its first axis.
Launch = Callable[[TritonPlan, KernelArrays], tuple[Array, ...]]


@dataclass(frozen=True)
class TritonUpdate:
    """PPO's gradient steps in two forms that should agree: plain JAX, and the kernel."""

    plan: TritonPlan
    loss: Callable[..., Any]  # `PPO.loss`
    precision: str | None  # JAX's default matmul precision at the time of tracing

    def plain(self, inputs: Inputs) -> Results:
        """Update one agent in plain JAX."""
        with tracing_for("gpu"), jax.default_matmul_precision(self.precision):
            return plain_update(self.loss, inputs)

    def fused(self, launch: Launch, inputs: Inputs) -> Results:
        """Update many agents in the kernel. They are on the first axis of every array."""
        return jax.vmap(results_from)(inputs, *launch(self.plan, jax.vmap(kernel_arrays)(inputs)))


def kernel_arrays(inputs: Inputs) -> KernelArrays:
    """Convert one agent's inputs to the flat arrays that the kernel reads."""
    adam, policy, batch = inputs.opt_state, inputs.policy, inputs.batch
    network: Any = policy.network
    fields = zip(
        network.observations.fields, network_inputs(batch.obs, policy.obs_moments), strict=True
    )
    features = jnp.hstack([field.features(x) for field, x in fields if not field.is_mask])
    legal = policy.observations.mask(batch.obs)
    per_sample = batch.log_prob, batch.advantage, batch.target, batch.value
    return KernelArrays(
        start=(ravel_pytree(inputs.params)[0], adam.mean, adam.mean_square),
        samples=(
            features.astype(jnp.float32),
            batch.action.astype(jnp.float32 if network.continuous else jnp.int32),
            jnp.zeros(1, jnp.int8) if legal is None else legal.astype(jnp.int8),
            *(x.astype(jnp.float32) for x in per_sample),
        ),
        minibatches=inputs.minibatches.astype(jnp.int32),
        hparams=hparams_vector(inputs),
        schedule=schedule(inputs),
    )


def card() -> Any:
    """Return this process's first GPU, or None."""
    return next((device for device in jax.local_devices() if device.platform == "gpu"), None)


def compute_capability() -> int:
    """Return the card's version, such as 86 for 8.6. With no card, return an H100's."""
    version = getattr(card(), "compute_capability", "9.0")
    return 0 if version.startswith("gfx") else round(10 * float(version))  # "gfx" is AMD


def why_unavailable() -> str | None:
    """Return why this machine can't run the kernel, as a clause to follow "because", or None."""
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
        # Triton's default version of PTX is newer than the assemblers that JAX installs.
        "ptx_version": 90 if capability == 110 else 80 if capability <= 90 else 88,
    }


def constants(plan: TritonPlan, arrays: KernelArrays) -> dict[str, Any]:
    """Return the kernel's `constexpr` arguments."""
    _, steps, size = arrays.minibatches.shape
    return {"plan": plan, "batch_size": arrays.samples[0].shape[1], "steps": steps, "size": size}


def result_shapes(arrays: KernelArrays) -> list[jax.ShapeDtypeStruct]:
    shapes = [x.shape for x in arrays.start] + [(*arrays.minibatches.shape[:2], len(METRICS) + 2)]
    return [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]


def launch(plan: TritonPlan, arrays: KernelArrays) -> tuple[Array, ...]:
    """Launch the kernel with one program for each agent."""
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
