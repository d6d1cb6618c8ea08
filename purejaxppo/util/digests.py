"""A digest of what a traced function computes."""

import hashlib
from enum import Enum
from typing import Any

import jax
import numpy as np
from jax.extend import core

_LITERAL = (bool, int, float, complex, str, Enum, np.dtype, type(None))


def digest(*values: Any) -> str:
    """Digest jaxprs, arrays, and lists of them and of plain values.

    Names, unused results and the order of independent steps don't count. Another version of JAX may
    trace a function to other steps, and so give another digest.
    """
    return hashlib.sha256(repr([_described(x) for x in values]).encode()).hexdigest()[:32]


def _described(value: Any) -> Any:
    if isinstance(value, _LITERAL):
        return str(value)
    if isinstance(value, tuple | list):
        return [_described(x) for x in value]
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        inputs = getattr(value, "jaxpr", value).invars
        return _outputs(value, [digest(i, x.aval.str_short()) for i, x in enumerate(inputs)])
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return _described(jax.random.key_data(value))
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        return str(array.dtype), array.shape, hashlib.sha256(array.tobytes()).hexdigest()
    return None  # such as a derivative's rule, a sharding or a callback


def _outputs(program: Any, inputs: list[str]) -> list[str]:
    """Name each value by a digest of the steps that lead to it."""
    jaxpr = getattr(program, "jaxpr", program)
    names = dict(zip(jaxpr.invars, inputs, strict=True))
    names.update(zip(jaxpr.constvars, map(digest, getattr(program, "consts", ())), strict=False))

    def name_of(atom: Any) -> str:
        if isinstance(atom, core.Literal):
            return digest(np.asarray(atom.val, getattr(atom.aval, "dtype", None)))
        return names.get(atom, "")

    for equation in jaxpr.eqns:
        operands = [name_of(x) for x in equation.invars]
        if (kind := equation.primitive.name) == "jit":
            results = _outputs(equation.params["jaxpr"], operands)
        else:
            settings = [x for x in sorted(equation.params.items()) if x[0] != "name"]
            # A foreign call's settings may hold a count of the calls so far, as Warp's do.
            step = digest(kind, None if kind == "ffi_call" else settings, operands)
            results = [f"{step}.{index}" for index in range(len(equation.outvars))]
        names.update(zip(equation.outvars, results, strict=True))
    return [name_of(x) for x in jaxpr.outvars]
