"""A run's greedy policy as a file that runs without this library."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from purejaxppo.agent.observations import PRIVILEGED
from purejaxppo.agent.policy import Policy
from purejaxppo.core.types import Flat, PyTree
from purejaxppo.runs.outputs.onnx_model import to_onnx
from purejaxppo.runs.store.agents import GivenConfig, open_agent
from purejaxppo.runs.store.folder import open_run
from purejaxppo.util.errors import unknown_name
from purejaxppo.util.storage import PathLike, replacing

FORMATS = ("stablehlo", "onnx", "npz")


def export(
    run: PathLike,
    out: PathLike | None = None,
    *,
    format: str | None = None,
    seed_index: int = 0,
    config: GivenConfig = None,
) -> Path:
    """Write one agent's policy to a file, and return its path. `docs/export.md` shows its use.

    Args:
        run: The run's folder.
        out: The file. By default it is in that folder.
        format: `"stablehlo"`, `"onnx"` or `"npz"`. By default the suffix of `out`, or the first.
        seed_index: Whose policy, from 0.
        config: Your own objects, as for `load`.

    Examples:
        >>> print(runs.export("runs/a", seed_index=1))
        runs/a/seed-1.stablehlo
    """
    suffix = Path(out or "").suffix.lower().removeprefix(".")
    format = format or (suffix if suffix in FORMATS else "stablehlo")
    if format not in FORMATS:
        raise unknown_name("format", format, FORMATS)
    if suffix in FORMATS and suffix != format:
        raise ValueError(f"out={str(out)!r} would hold {format}, not {suffix}. Change one of them.")
    folder = open_run(run)
    path = folder.path / f"seed-{seed_index}.{format}" if out is None else Path(out)
    trainer, state = open_agent(folder, seed_index, config)
    policy = trainer.policy(state)
    if format == "npz":
        policy.save(path)
        return path
    contents = as_bytes(policy, format, state.envs.obs)
    with replacing(path) as file:
        file.write(contents)
    return path


def as_bytes(policy: Policy, format: str, sample: Flat) -> bytes:
    """`sample` is a batch of real observations, on which an ONNX model is checked."""
    step = _greedy_step(policy)
    inputs = {"obs": _without_privileged(policy.observations.unflatten(sample))}
    if policy.network.recurrent:
        start = jnp.zeros_like(ravel_pytree(policy.initial_carry())[0])
        inputs["carry"] = jax.jit(jax.vmap(step, (0, None)))(inputs["obs"], start)[1]
    return to_onnx(step, inputs) if format == "onnx" else _to_stablehlo(step, inputs)


def _greedy_step(policy: Policy) -> Callable[..., Any]:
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
