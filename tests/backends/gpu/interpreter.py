"""Runs the kernel's own source in Triton's interpreter, in place of a card.

The interpreter changes `triton.language` for good, so it gets a process of its own.
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from types import SimpleNamespace

import jax
import numpy as np

from purejaxppo.backends.gpu.launch import constants, result_shapes

MARGIN = 64  # of NaNs around each array, to show a load or a store that strays


def interpreted(plan, arrays):
    """It stands for `launch`."""

    def call(arrays):
        return _worker().submit(_run, plan, jax.tree.map(np.array, arrays)).result()

    return jax.pure_callback(call, result_shapes(arrays), arrays)


@cache
def _worker():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=_prepare)


def _prepare():
    os.environ["TRITON_INTERPRET"] = "1"
    np.seterr(all="ignore")
    from triton.runtime import interpreter

    # These two would copy PyTorch's tensors to the host and back.
    interpreter.GridExecutor._init_args_hst = lambda self, args, kwargs: (args, kwargs)
    interpreter.GridExecutor._restore_args_dev = lambda *_: None
    exact = interpreter.InterpreterBuilder.create_dot

    def as_on_a_card(self, left, right, start, precision, *others):
        if precision.name == "TF32":
            left, right = (
                interpreter.TensorHandle((x.data.view(np.int32) & -(2**13)).view("f"), x.dtype)
                for x in (left, right)
            )
        return exact(self, left, right, start, precision, *others)

    interpreter.InterpreterBuilder.create_dot = as_on_a_card


def _run(plan, arrays):
    from purejaxppo.backends.gpu.kernel import ppo_update

    shapes = result_shapes(arrays)
    given = *arrays, *(np.full(x.shape, np.nan, x.dtype) for x in shapes)
    before = jax.tree.map(_with_margins, given)
    memory = jax.tree.map(np.copy, before)
    pointers = jax.tree.map(
        lambda x: SimpleNamespace(data_ptr=lambda: x[MARGIN:].ctypes.data, dtype=x.dtype.name),
        memory,
    )
    ppo_update[(len(arrays.minibatches),)](*pointers, **constants(plan, arrays))

    jax.tree.map(np.testing.assert_array_equal, memory[: len(arrays)], before[: len(arrays)])
    results = memory[len(arrays) :]
    assert all(np.isnan(x[:MARGIN]).all() and np.isnan(x[-MARGIN:]).all() for x in results)
    return [x[MARGIN:-MARGIN].reshape(like.shape) for x, like in zip(results, shapes, strict=True)]


def _with_margins(array):
    return np.pad(array.ravel(), MARGIN, constant_values=np.nan if array.dtype.kind == "f" else 1)
