"""A greedy policy as StableHLO or ONNX, which run without this library."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core
from jax.flatten_util import ravel_pytree

from purejaxppo.agent import history
from purejaxppo.agent.observations import PRIVILEGED, Field
from purejaxppo.core.normalize import Moments
from purejaxppo.core.types import Flat, PyTree
from purejaxppo.util.errors import summarize
from purejaxppo.util.extras import from_extra
from purejaxppo.util.storage import replacing

_SAMPLE_SIZE = 16
TOLERANCE = 1e-5  # between an ONNX model's outputs and the policy's
# The primitives that call a jaxpr, and the parameter that holds it.
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


def export_policy(policy: Any, path: Path) -> None:
    """Write a `Policy` in the format that the suffix of `path` names."""
    if (format := path.suffix.lower()[1:]) not in ("onnx", "stablehlo"):
        raise ValueError(f"{path} must end in .onnx or .stablehlo. For an .npz, use policy.save.")
    fields = policy.observations.fields
    sample = tuple(map(_synthetic_obs, fields, policy.obs_moments or [None] * len(fields)))
    contents = as_bytes(policy, format, sample)
    with replacing(path) as file:
        file.write(contents)


def _synthetic_obs(field: Field, moments: Moments | None) -> Array:
    """Draw plausible values of a field, since a policy has no environment to get real ones from."""
    normal = np.random.default_rng(field.size).normal(size=(_SAMPLE_SIZE, field.size))
    if moments is not None:
        rows: Any = moments.mean + np.sqrt(moments.var) * normal
    elif jnp.issubdtype(field.dtype, jnp.floating) and field.is_quantity:
        rows = normal
    else:
        rows = field.start + (normal > 0)
    return jnp.asarray(rows).astype(field.dtype)


def as_bytes(policy: Any, format: str, sample: Flat) -> bytes:
    """Serialise a `Policy`'s greedy action.

    Args:
        policy: One agent's policy.
        format: `"onnx"` or `"stablehlo"`.
        sample: A batch of observations, on which an ONNX model is checked against the policy.
    """
    step = _greedy_step(policy)
    layout = policy.observations
    obs = history.frame_layout(layout).unflatten(history.frame_at(layout, sample, -1))
    inputs = {"obs": _without_privileged(obs) if layout.has_privileged else obs}
    if policy.has_carry:
        start = jnp.zeros_like(ravel_pytree(policy.initial_carry())[0])
        inputs["carry"] = jax.jit(jax.vmap(step, (0, None)))(inputs["obs"], start)[1]
    return to_onnx(step, inputs) if format == "onnx" else _to_stablehlo(step, inputs)


def _greedy_step(policy: Any) -> Callable[..., Any]:
    """Return the function to export, which acts on one observation.

    For a policy with a memory or a history it also takes and returns the carry, as one vector of
    differences from the initial carry. So a vector of zeros always starts an episode.
    """
    policy = policy.replace(epsilon=None)  # the greedy action is the largest Q-value's either way
    if not policy.has_carry:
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


def to_onnx(step: Callable[..., Any], inputs: Mapping[str, PyTree]) -> bytes:
    """Convert `step` to an ONNX model that takes a batch, and check it in onnxruntime.

    Args:
        step: A function of one entry of each batch in `inputs`.
        inputs: The batches `"obs"` and optionally `"carry"`, on which the model is checked.

    Raises:
        ValueError: If the conversion fails, or the model's outputs differ from those of `step`.
    """
    jax2onnx, onnx, onnxruntime = (
        from_extra(name, "onnx") for name in ("jax2onnx", "onnx", "onnxruntime")
    )
    arguments = tuple(inputs.values())
    with jax.default_matmul_precision("highest"):  # as onnxruntime multiplies, unlike a GPU
        result = jax.jit(jax.vmap(step))(*arguments)
    outputs = {"action": result}
    if "carry" in inputs:
        outputs["action"], outputs["next_carry"] = result
    given, expected = _by_name(inputs), _by_name(outputs)
    program = jax.make_jaxpr(step)(*jax.tree.map(lambda x: x[0], arguments))

    def batched(*arrays: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(jax.vmap(lambda *row: _replay(program, *row))(*arrays))

    # This logger warns hundreds of times about constants whose shapes are left to be inferred.
    logging.getLogger("onnx_ir.serde").setLevel(logging.ERROR)
    try:
        model = jax2onnx.to_onnx(
            batched,
            [jax.ShapeDtypeStruct(("batch", *x.shape[1:]), x.dtype) for x in given.values()],
            model_name="policy",
            opset=18,  # the default is too new for onnxruntime 1.20
            input_names=list(given),
            output_names=list(expected),
        )
        model.ir_version = onnx.helper.find_min_ir_version_for(model.opset_import)
        model = _without_unused_constants(model).SerializeToString()
        session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
        got = session.run(list(expected), given)
    except Exception as error:
        raise ValueError(
            f"jax2onnx can't convert this network, so try StableHLO instead: {summarize(error)}"
        ) from error
    for (name, wanted), array in zip(expected.items(), got, strict=True):
        if not np.allclose(array, wanted, rtol=TOLERANCE, atol=TOLERANCE):
            raise ValueError(
                f"The ONNX model's {name} is off by {np.abs(array - wanted).max():.2g} in "
                f"onnxruntime, more than {TOLERANCE}, so it was not written."
            )
    return bytes(model)


def _without_unused_constants(model: Any) -> Any:
    """Remove unused constants, as onnxruntime warns of each one whenever the model is loaded.

    A model with subgraphs is left alone, since those may read the constants.
    """
    graph = model.graph
    if not any(attribute.HasField("g") for node in graph.node for attribute in node.attribute):
        used = {name for node in graph.node for name in node.input} | {x.name for x in graph.output}
        for constant in [x for x in graph.initializer if x.name not in used]:
            graph.initializer.remove(constant)
    return model


def _by_name(trees: Mapping[str, PyTree]) -> dict[str, np.ndarray]:
    """Name each array, such as `obs.sensors.pixels`, in the order of `trees`."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): np.asarray(leaf)
        for name, tree in trees.items()
        for path, leaf in jax.tree.leaves_with_path({name: tree})
    }


def _replay(program: Any, *arguments: Any) -> list[Any]:
    """Evaluate a jaxpr without the primitives that jax2onnx can't convert.

    Optimisation barriers are dropped, calls are inlined, and a choice among platforms takes its
    first branch, which is the CPU's.
    """
    jaxpr = program.jaxpr
    values = dict(
        zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *arguments], strict=True)
    )

    def read(variable: Any) -> Any:
        return variable.val if isinstance(variable, core.Literal) else values[variable]

    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        operands = list(map(read, equation.invars))
        if name == "optimization_barrier":
            results = operands
        elif name == "platform_index":
            results = [jnp.int32(0)]
        elif name == "cond" and params.get("branches_platforms"):
            results = _replay(params["branches"][0], *operands[1:])
        elif name in _CALLS:
            results = _replay(params[_CALLS[name]], *operands)
        else:
            result = equation.primitive.bind(*operands, **params)
            results = result if equation.primitive.multiple_results else [result]
        values.update(zip(equation.outvars, results, strict=True))
    return [read(variable) for variable in jaxpr.outvars]
