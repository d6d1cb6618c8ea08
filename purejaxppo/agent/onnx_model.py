"""A policy's step as an ONNX model, through jax2onnx, and checked in onnxruntime."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from purejaxppo.core.types import PyTree
from purejaxppo.util.errors import summarize
from purejaxppo.util.extras import from_extra

TOLERANCE = 1e-5
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


def to_onnx(step: Callable[..., Any], inputs: Mapping[str, PyTree]) -> bytes:
    """`step` takes one entry of the batches in `inputs`, on which the model is then checked."""
    jax2onnx, onnx, onnxruntime = (
        from_extra(name, "onnx") for name in ("jax2onnx", "onnx", "onnxruntime")
    )
    arguments = tuple(inputs.values())
    with jax.default_matmul_precision("highest"):  # as in onnxruntime, but not by default on a GPU
        result = jax.jit(jax.vmap(step))(*arguments)
    outputs = {"action": result}
    if "carry" in inputs:
        outputs["action"], outputs["next_carry"] = result
    given, expected = _by_name(inputs), _by_name(outputs)
    program = jax.make_jaxpr(step)(*jax.tree.map(lambda x: x[0], arguments))

    def batched(*arrays: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(jax.vmap(lambda *row: _replay(program, *row))(*arrays))

    # It warns, hundreds of times, of constants whose shapes it then leaves to be inferred.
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
            f"jax2onnx can't convert this network, but StableHLO may serve: {summarize(error)}"
        ) from error
    for (name, wanted), array in zip(expected.items(), got, strict=True):
        if not np.allclose(array, wanted, rtol=TOLERANCE, atol=TOLERANCE):
            raise ValueError(
                f"The ONNX model's {name} is off by {np.abs(array - wanted).max():.2g} in "
                f"onnxruntime, more than {TOLERANCE}, so it was not written."
            )
    return bytes(model)


def _without_unused_constants(model: Any) -> Any:
    """onnxruntime warns of each, whenever the model is loaded."""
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
    """Evaluate a jaxpr without what only concerns XLA, which jax2onnx doesn't know."""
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
