"""A hash of what a traced function computes, to tell whether its code has changed."""

import hashlib
from enum import Enum
from typing import Any

import jax
import numpy as np
from jax.extend import core

_LITERAL = (bool, int, float, complex, str, Enum, np.dtype, type(None))


def digest(*values: Any) -> str:
    """Hash jaxprs, arrays, plain values and lists of those to 32 hexadecimal digits.

    A jaxpr's variable names, unused results and order of independent operations don't count.
    Another version of JAX may trace a function to other operations, and so give another digest.
    """
    return hashlib.sha256(repr([_canonical(x) for x in values]).encode()).hexdigest()[:32]


def _canonical(value: Any) -> Any:
    """Reduce `value` to nested lists of strings, whose `repr` is the same in every process."""
    if isinstance(value, _LITERAL):
        return str(value)
    if isinstance(value, tuple | list):
        return [_canonical(x) for x in value]
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        inputs = getattr(value, "jaxpr", value).invars
        names = [digest(index, x.aval.str_short()) for index, x in enumerate(inputs)]
        return _output_digests(value, names)
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return _canonical(jax.random.key_data(value))
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        return str(array.dtype), array.shape, hashlib.sha256(array.tobytes()).hexdigest()
    return None  # anything else is ignored, such as a derivative rule, a sharding or a callback


def _output_digests(program: Any, inputs: list[str]) -> list[str]:
    """Name each variable by a digest of the operations that lead to it, and return the outputs'."""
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
            results = _output_digests(equation.params["jaxpr"], operands)
        else:
            settings = [x for x in sorted(equation.params.items()) if x[0] != "name"]
            # A foreign call's settings are left out: Warp's hold a count of the calls so far.
            step = digest(kind, None if kind == "ffi_call" else settings, operands)
            results = [f"{step}.{index}" for index in range(len(equation.outvars))]
        names.update(zip(equation.outvars, results, strict=True))
    return [name_of(x) for x in jaxpr.outvars]
