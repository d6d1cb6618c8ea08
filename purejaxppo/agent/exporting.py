"""A greedy policy as StableHLO or ONNX, which run without this library."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from purejaxppo.agent.observations import PRIVILEGED, Field
from purejaxppo.agent.onnx_model import to_onnx
from purejaxppo.core.normalize import Moments
from purejaxppo.core.types import Flat, PyTree
from purejaxppo.util.storage import replacing

_SAMPLE_SIZE = 16


def export_policy(policy: Any, path: Path) -> None:
    if (format := path.suffix.lower()[1:]) not in ("onnx", "stablehlo"):
        raise ValueError(f"{path} must end in .onnx or .stablehlo. For an .npz, use policy.save.")
    fields = policy.observations.fields
    sample = tuple(map(_made_up, fields, policy.obs_moments or [None] * len(fields)))
    contents = as_bytes(policy, format, sample)
    with replacing(path) as file:
        file.write(contents)


def _made_up(field: Field, moments: Moments | None) -> Array:
    """A policy has no environment, so these only resemble its observations."""
    normal = np.random.default_rng(field.size).normal(size=(_SAMPLE_SIZE, field.size))
    if moments is not None:
        rows: Any = moments.mean + np.sqrt(moments.var) * normal
    elif jnp.issubdtype(field.dtype, jnp.floating) and field.is_quantity:
        rows = normal
    else:
        rows = field.start + (normal > 0)
    return jnp.asarray(rows).astype(field.dtype)


def as_bytes(policy: Any, format: str, sample: Flat) -> bytes:
    """`sample` is a batch of real observations, on which an ONNX model is checked."""
    step = _greedy_step(policy)
    inputs = {"obs": _without_privileged(policy.observations.unflatten(sample))}
    if policy.network.recurrent:
        start = jnp.zeros_like(ravel_pytree(policy.initial_carry())[0])
        inputs["carry"] = jax.jit(jax.vmap(step, (0, None)))(inputs["obs"], start)[1]
    return to_onnx(step, inputs) if format == "onnx" else _to_stablehlo(step, inputs)


def _greedy_step(policy: Any) -> Callable[..., Any]:
    """Act on one observation. The memory is one vector, and all zeros starts an episode."""
    policy = policy.replace(epsilon=None)  # Q-values serve as logits, with less to convert
    if not policy.network.recurrent:
        return policy.act
    initial, unravel = ravel_pytree(policy.initial_carry())

    def step(obs: PyTree, carry: Array) -> tuple[PyTree, Array]:
        action, after = policy.step(obs, unravel(initial + carry))
        return action, ravel_pytree(after)[0] - initial

    return step


def _to_stablehlo(step: Callable[..., Any], inputs: Mapping[str, PyTree]) -> bytes:
    (batch,) = jax.export.symbolic_shape("batch")
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct((batch, *x.shape[1:]), x.dtype), inputs)
    exporter = jax.export.export(jax.jit(jax.vmap(step)), platforms=("cpu", "cuda", "tpu"))
    with jax.default_matmul_precision("highest"):  # so that the file acts alike on all three
        return bytes(exporter(*(shapes[name] for name in inputs)).serialize())


def _without_privileged(obs: PyTree) -> PyTree:
    if isinstance(obs, Mapping):
        return {key: _without_privileged(x) for key, x in obs.items() if key != PRIVILEGED}
    return tuple(map(_without_privileged, obs)) if isinstance(obs, tuple) else obs
