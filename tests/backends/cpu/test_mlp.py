"""The fused kernel against plain JAX, on every instruction set that this CPU has."""

import dataclasses
import os
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purejaxppo.backends.cpu.library import BACKWARD, FORWARD, instruction_sets
from purejaxppo.backends.cpu.mlp import MLPKernel
from tests.helpers import assert_close, assert_same_bits

pytestmark = pytest.mark.usefixtures("kernel_is_built")

SIZES = [1, 2, 3, 7, 15, 16, 17, 31, 32, 33, 48, 64, 65, 100, 130]
BATCHES = [1, 2, 3, 4, 5, 6, 7, 47, 48, 49, 128, 193, 1025, 1600]


def kernel_for(hidden=(20, 16), heads=(3, 1), shared=False, activation="tanh"):
    return MLPKernel(hidden, heads, shared, activation, instruction_sets()[0])


def draw(kernel, rng, inputs=5, batch=9, leading=()):
    """Parameters that keep activations near 1, inputs, and cotangents."""
    widths, layers = (inputs, *kernel.hidden), []
    for index, head in enumerate(kernel.heads):
        if index == 0 or not kernel.shared:
            layers += zip(widths, kernel.hidden, strict=False)
        layers.append((widths[-1], head))
    params = [rng.normal(size=(*leading, (1 + rows) * size)) / rows**0.5 for rows, size in layers]
    x = rng.normal(size=(*leading, batch, inputs))
    cotangents = rng.normal(size=(*leading, sum(kernel.heads), batch)) / batch**0.5
    return np.concatenate(params, -1).astype("f"), x.astype("f"), cotangents.astype("f")


def value_and_gradient(function, params, x, cotangents):
    outputs, pullback = jax.vjp(lambda params: function(params, x), params)
    return outputs, pullback(cotangents)[0]


def check_against_plain(kernel, cases):
    """No NaN or infinity may vanish or appear. Which of the two it is depends on jax's version."""

    @jax.jit
    def every_way(*case):
        kernels = [dataclasses.replace(kernel, instruction_set=s) for s in instruction_sets()]
        fused = [(value_and_gradient(k.train, *case), k.infer(*case[:2])) for k in kernels]
        return value_and_gradient(kernel.reference, *case), fused

    for case in cases:
        expected, fused = jax.device_get(every_way(*case))
        for trained, inferred in fused:
            assert_same_bits(inferred, trained[0])
            for got, wanted in zip(trained, expected, strict=True):
                finite = np.isfinite(wanted)
                np.testing.assert_array_equal(np.isfinite(got), finite)
                scale = np.abs(wanted[finite]).max(initial=1)
                np.testing.assert_allclose(
                    got[finite], wanted[finite], rtol=1e-4, atol=2e-5 * scale
                )


@pytest.mark.parametrize("seed", range(int(os.environ.get("KERNEL_TEST_SHAPES", 16))))
def test_odd_shapes(seed):
    rng = np.random.default_rng(seed)
    inputs, *hidden = rng.choice(SIZES, 1 + seed % 4).tolist()
    heads = rng.choice([1, 2, 5, 18, 40], rng.integers(1, 3)).tolist()
    activation = str(rng.choice(["tanh", "relu"]))
    kernel = kernel_for(tuple(hidden), tuple(heads), bool(rng.integers(2)), activation)
    params, x, cotangents = draw(kernel, rng, inputs, BATCHES[seed % len(BATCHES)])
    sparse = x * (rng.random(x.shape) < 0.05)
    cases = [(params, obs, cotangents) for obs in (x, sparse, 0 * x)]
    cases.append((params, (40 * abs(sparse)).astype(np.uint8) if seed % 3 else x > 1, cotangents))
    check_against_plain(kernel, [*cases, (0 * params, x, cotangents)])


@pytest.mark.parametrize("activation", ["tanh", "relu"])
@pytest.mark.parametrize("inputs", [3, 70])
def test_huge_values_nan_and_infinity(activation, inputs):
    kernel, rng = kernel_for(activation=activation), np.random.default_rng(0)
    cases = []
    for bad in (1e15, -1e15, np.nan, np.inf, -np.inf):
        for argument in (0, 1, 2) * 8:
            case = draw(kernel, rng, inputs)
            case[1][:, rng.random(inputs) < 0.7] = 0  # a bad weight must not hide behind a zero
            case[argument].flat[rng.integers(case[argument].size)] = bad
            cases.append(case)
    check_against_plain(kernel, cases)


def test_tanh_is_accurate_to_the_last_few_bits():
    x = np.geomspace(1e-20, 30, 100_000).astype("f")
    x = np.concatenate([x, -x, [0, 1e38, np.inf, -np.inf]], dtype="f")
    for name in instruction_sets():
        kernel = MLPKernel((1,), (1,), False, "tanh", name)
        result = kernel.infer(np.array([0, 1, 0, 1], "f"), x[:, None])[0]
        np.testing.assert_allclose(result, np.tanh(x.astype(float)), rtol=5e-7)
        assert abs(result).max() == abs(result[abs(x) > 9]).min() == 1


def test_an_empty_batch_has_a_zero_gradient():
    kernel = kernel_for()
    params, x, cotangents = draw(kernel, np.random.default_rng(0))
    outputs, gradient = value_and_gradient(kernel.train, params, x[:0], cotangents[:, :0])
    assert outputs.shape == (4, 0)
    np.testing.assert_array_equal(gradient, 0 * params)


@pytest.mark.parametrize("outer", [(0, 0, 0), (0, None, None), (None, 0, None), (None, None, 0)])
def test_nested_vmap_is_one_call_with_the_bits_of_separate_ones(outer):
    kernel = kernel_for()
    arguments = draw(kernel, np.random.default_rng(0), leading=(2, 3))
    arguments = [a if axis == 0 else a[0] for a, axis in zip(arguments, outer, strict=True)]
    single = partial(value_and_gradient, kernel.train)
    mapped = jax.jit(jax.vmap(jax.vmap(single), outer))
    text = mapped.lower(*arguments).as_text()
    assert (text.count(FORWARD), text.count(BACKWARD), text.count("while")) == (1, 1, 0)
    results, single = mapped(*arguments), jax.jit(single)
    for i, j in np.ndindex(2, 3):
        one = [a[i, j] if axis == 0 else a[j] for a, axis in zip(arguments, outer, strict=True)]
        assert_same_bits(tuple(result[i, j] for result in results), single(*one))


@pytest.mark.every_python
def test_every_other_derivative_matches_plain_jax():
    kernel = kernel_for()
    params, x, _ = draw(kernel, np.random.default_rng(0))

    def derivatives(infer, train):
        gradient = jax.grad(lambda *args: jnp.sin(train(*args)).sum(), (0, 1))
        return (
            jax.jvp(infer, (params, x), (params[::-1], x[::-1])),
            jax.grad(lambda *args: jnp.sin(infer(*args)).sum(), (0, 1))(params, x),
            jax.jvp(gradient, (params, x), (params[::-1], x[::-1])),
            jax.grad(lambda *args: jnp.sin(gradient(*args)[0]).sum(), (0, 1))(params, x),
        )

    fused = jax.jit(lambda: derivatives(kernel.infer, kernel.train))()
    plain = jax.jit(lambda: derivatives(kernel.reference, kernel.reference))()
    assert_close(fused, plain, rtol=1e-3, atol=1e-3)


def call_with_shapes(kernel, name, arguments, results):
    arrays = [np.zeros(shape, "f") for shape in arguments]
    return jax.block_until_ready(kernel.call(name, results, *arrays))


def wrong_versions_of(shape):
    for axis in range(len(shape)):
        yield (*shape[:axis], shape[axis] + 1, *shape[axis + 1 :])
    yield from (shape[1:], (), (*shape[:-1], 0))


@pytest.mark.parametrize(
    ("name", "arguments", "results"),
    [
        (FORWARD, [(2, 13), (2, 5, 2)], [(2, 1, 5), (2, 1, 80)]),
        (BACKWARD, [(2, 13), (2, 5, 2), (2, 1, 80), (2, 1, 5)], [(2, 13), (2, 1, 13)]),
    ],
)
def test_a_wrong_shape_is_an_error(name, arguments, results):
    kernel = kernel_for((3,), (1,))
    call_with_shapes(kernel, name, arguments, results)
    shapes, count = arguments + results, len(arguments)
    also_right = {(FORWARD, 3, (2, 1, 0)), (BACKWARD, 5, (2, 2, 13))}  # no saving; more chunks
    for index, shape in enumerate(shapes):
        for wrong in wrong_versions_of(shape):
            if (name, index, wrong) not in also_right:
                changed = [*shapes[:index], wrong, *shapes[index + 1 :]]
                with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="fused kernel"):
                    call_with_shapes(kernel, name, changed[:count], changed[count:])


@pytest.mark.parametrize(
    "change",
    [
        {"hidden": (0,)},
        {"hidden": (-3,)},
        {"hidden": (2**62,)},
        {"heads": ()},
        {"activation": "gelu"},
        {"instruction_set": "abacus"},
    ],
)
def test_a_wrong_setting_is_an_error(change):
    kernel = dataclasses.replace(kernel_for((3,), (1,)), **change)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="fused kernel"):
        call_with_shapes(kernel, FORWARD, [(13,), (5, 2)], [(1, 5), (1, 0)])


@pytest.mark.slow
def test_any_number_of_threads_gives_the_same_bits():
    script = """
import hashlib, os, jax, numpy as np
from functools import partial
from tests.backends.cpu.test_mlp import draw, kernel_for, value_and_gradient
kernel = kernel_for((64, 64))
case = draw(kernel, np.random.default_rng(0), 40, 3000, (3,))
function = jax.jit(jax.vmap(partial(value_and_gradient, kernel.train)))
digests = {hashlib.sha256(b"".join(map(np.ndarray.tobytes, jax.device_get(function(*case)))))
           .hexdigest() for _ in range(20)}
print(*digests)
"""
    outputs = [
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"PJRT_NPROC": count}, timeout=300
        )
        for count in ("1", "7")
    ]
    assert len(outputs[0].split()) == 1
    assert outputs[0] == outputs[1]
