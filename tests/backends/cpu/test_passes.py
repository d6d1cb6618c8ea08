"""The forward and backward pass against plain JAX, on every instruction set that this CPU has."""

import os
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purejaxppo import CNN
from purejaxppo.backends.cpu.library import BACKWARD, FORWARD, call, instruction_sets
from purejaxppo.backends.cpu.network import LayerSpec, NetworkInputs, TowerPlan
from purejaxppo.config.fields import ACTIVATIONS
from purejaxppo.util.platforms import tracing_for
from tests.backends.cpu.cases import (
    BATCHES,
    KINDS,
    assert_agree,
    draw_data,
    draw_params,
    fused,
    network_for,
    random_settings,
)
from tests.helpers import assert_close, assert_same_bits
from tests.probes import box

pytestmark = pytest.mark.usefixtures("kernel_is_built")

SHAPES = int(os.environ.get("KERNEL_TEST_SHAPES", 7))
REFUSED = partial(pytest.raises, (jax.errors.JaxRuntimeError, ValueError), match="fused kernel")


def draw(network, rng, batch=9, steps=3):
    """Returns the passes, and a case: parameters, data, and the cotangents of both results."""
    passes, params = fused(network).passes(draw_params(network, rng))
    data = draw_data(network, rng, batch, steps)
    shapes = jax.eval_shape(passes.reference, params, data)
    cotangents = tuple((rng.normal(size=x.shape) / batch**0.5).astype("f") for x in shapes)
    return passes, (np.array(params), data, cotangents)


def value_and_gradient(function, params, data, cotangents):
    outputs, pullback = jax.vjp(lambda params: function(params, data), params)
    return outputs, pullback(cotangents)[0]


def check_against_plain(passes, cases):
    @jax.jit
    @tracing_for("cpu")
    def every_way(*case):
        sets = [replace(passes, instruction_set=name) for name in instruction_sets()]
        found = [(value_and_gradient(x.train, *case), x.infer(*case[:2])) for x in sets]
        return value_and_gradient(passes.reference, *case), found

    for case in cases:
        expected, found = jax.device_get(every_way(*case))
        for trained, inferred in found:
            assert_same_bits(inferred, trained[0])
            assert_agree(trained, expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(SHAPES))
def test_odd_shapes(seed, kind):
    rng, (spaces, settings) = np.random.default_rng(seed), random_settings(seed, kind)
    network = network_for(spaces, int(rng.choice([1, 2, 5, 18, 40])), **settings)
    batch = rng.choice(BATCHES[:11]) if kind != "mlp" else BATCHES[-1 - seed % len(BATCHES)]
    passes, (params, data, cotangents) = draw(network, rng, int(batch), int(rng.choice([1, 2, 11])))
    sparse = tuple(x * (rng.random(x.shape) < 0.1) for x in data.inputs)
    inputs = [data.inputs, sparse, tuple(0 * x for x in sparse)]
    check_against_plain(passes, [(params, data._replace(inputs=x), cotangents) for x in inputs])


@pytest.mark.slow
@pytest.mark.parametrize("length", [24, 29])
def test_an_image_at_the_start_of_a_vector(length):
    spaces = {"a": box(0, 1, (3,)), "b": box(0, 1, (length,)), "privileged": box(0, 1, (40,))}
    network = network_for(spaces, network=CNN(channels=(5,), image_shape=(3, 4, 2)))
    passes, case = draw(network, np.random.default_rng(0), 17)
    check_against_plain(passes, [case])


@pytest.mark.parametrize("dtype", ["bool", "uint8"])
@pytest.mark.parametrize("hidden", [(), (9,)])
def test_bytes_give_the_bits_of_floats(dtype, hidden):
    rng = np.random.default_rng(0)
    passes, (params, data, cotangents) = draw(network_for(70, hidden_sizes=hidden), rng, 50)
    run = jax.jit(partial(value_and_gradient, passes.train, params, cotangents=cotangents))
    for share in (0.1, 0.9):
        x = (200 * (rng.random((50, 70)) < share)).astype(dtype)
        assert_same_bits(*(run(data._replace(inputs=(y,))) for y in (x, x.astype("f"))))


@pytest.mark.slow
@pytest.mark.parametrize("activation", ["tanh", "relu"])
@pytest.mark.parametrize("inputs", [3, 70])
def test_huge_values_nan_and_infinity(activation, inputs):
    rng, cases = np.random.default_rng(0), []
    passes, clean = draw(network_for(inputs, activation=activation), rng)
    for bad in (1e15, -1e15, np.nan, np.inf, -np.inf):
        for argument in (0, 1, 2) * 8:
            cases.append(jax.tree.map(np.copy, clean))
            arrays = jax.tree.leaves(cases[-1])
            arrays[1][:, rng.random(inputs) < 0.85] = 0  # a bad weight must not hide behind a zero
            arrays[argument].flat[rng.integers(arrays[argument].size)] = bad
    check_against_plain(passes, cases)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_activation_is_accurate_to_the_last_few_bits(activation):
    x = np.geomspace(1e-20, 100, 50_000).astype("f")
    x = np.concatenate([x, -x, [0, 1e12, -1e12]], dtype="f")[:, None]
    network = network_for(1, 1, hidden_sizes=(1,), activation=activation)
    params = draw_params(network, np.random.default_rng(0))
    identity = jax.tree.map(lambda x: np.full_like(x, x.ndim - 1), params)
    with jax.enable_x64():
        expected = getattr(jax.nn, activation)(x.astype(float))
    # These two subtract nearly equal numbers in their lower tail, as JAX's own do.
    tail = {"gelu": 1e-6, "silu": 1e-30, "swish": 1e-30}.get(activation, 0)
    for name in instruction_sets():
        found = fused(network, name).apply(identity, (x,), ()).actor.location
        np.testing.assert_allclose(found, expected, rtol=5e-7, atol=tail)
        assert activation != "tanh" or abs(found).max() == abs(found[abs(x) > 9]).min() == 1


def test_an_empty_batch_has_a_zero_gradient():
    passes, (params, data, cotangents) = draw(network_for(), np.random.default_rng(0))
    empty = NetworkInputs((data.inputs[0][:0],), (), None), tuple(x[:, :0] for x in cotangents)
    (outputs, _), gradient = value_and_gradient(passes.train, params, *empty)
    assert outputs.shape == (4, 0)
    np.testing.assert_array_equal(gradient, 0 * params)


@pytest.mark.slow
@pytest.mark.parametrize("outer", [(0, 0, 0), (0, None, None), (None, 0, None), (None, None, 0)])
def test_nested_vmap_is_one_call_with_the_bits_of_separate_ones(outer):
    rng, network = np.random.default_rng(0), network_for(network="gru")
    (passes, *_), cases = zip(*(draw(network, rng) for _ in range(6)), strict=True)
    whole = jax.tree.map(lambda *xs: np.stack(xs).reshape(2, 3, *xs[0].shape), *cases)

    def at(tree, *index):
        return jax.tree.map(lambda x: x[index], tree)

    arguments = [a if axis == 0 else at(a, 0) for a, axis in zip(whole, outer, strict=True)]
    single = partial(value_and_gradient, passes.train)
    mapped = jax.jit(jax.vmap(jax.vmap(single), outer))
    text = mapped.lower(*arguments).as_text()
    assert (text.count(FORWARD), text.count(BACKWARD), text.count("while")) == (1, 1, 0)
    results, single = mapped(*arguments), jax.jit(single)
    for i, j in np.ndindex(2, 3):
        one = [at(a, i if axis == 0 else 0, j) for a, axis in zip(whole, outer, strict=True)]
        assert_same_bits(at(results, i, j), single(*one))


@pytest.mark.slow
@pytest.mark.every_python
def test_every_other_derivative_matches_plain_jax():
    passes, (params, data, _) = draw(network_for(), np.random.default_rng(0))
    (x,) = data.inputs

    def derivatives(*functions):
        infer, train = (lambda p, x, f=f: f(p, NetworkInputs((x,), (), None))[0] for f in functions)
        gradient = jax.grad(lambda *args: jnp.sin(train(*args)).sum(), (0, 1))
        return (
            jax.jvp(infer, (params, x), (params[::-1], x[::-1])),
            jax.grad(lambda *args: jnp.sin(infer(*args)).sum(), (0, 1))(params, x),
            jax.jvp(gradient, (params, x), (params[::-1], x[::-1])),
            jax.grad(lambda *args: jnp.sin(gradient(*args)[0]).sum(), (0, 1))(params, x),
        )

    found = jax.jit(lambda: derivatives(passes.infer, passes.train))()
    plain = jax.jit(lambda: derivatives(passes.reference, passes.reference))()
    assert_close(found, plain, rtol=1e-3, atol=1e-3)


LAYERS = (
    LayerSpec("input", 2),
    LayerSpec("dense", 3, 0, 2),
    LayerSpec("tanh"),
    LayerSpec("head", 1, 9, 3),
)
NETWORK = [(2, 13), (2, 5, 2), (2, 5, 2), (2, 1, 5, 0), (2, 1, 0)]


def call_with_shapes(name, arguments, results, layers=LAYERS, instruction_set="baseline"):
    arrays = [np.zeros(shape, bool if i == 4 else "f") for i, shape in enumerate(arguments)]
    first, second = (TowerPlan("actor", (), (), x).encoded() for x in (layers, ()))
    settings = {"first": first, "second": second, "instruction_set": instruction_set}
    return jax.block_until_ready(call(name, results, arrays, **settings))


@pytest.mark.parametrize(
    ("name", "arguments", "results"),
    [
        (FORWARD, NETWORK, [(2, 1, 5), (2, 1, 5, 0), (2, 80)]),
        (BACKWARD, [*NETWORK, (2, 80), (2, 1, 5), (2, 1, 5, 0)], [(2, 13)]),
    ],
)
def test_an_array_that_is_too_small_is_an_error(name, arguments, results):
    call_with_shapes(name, arguments, results)
    shapes, count = arguments + results, len(arguments)
    for index, shape in enumerate(shapes):
        shorter = [(*shape[:i], n - 1, *shape[i + 1 :]) for i, n in enumerate(shape) if n and i]
        for wrong in (*shorter, shape[1:], ()) if index != 2 else ():  # one tower has one x
            changed = [*shapes[:index], wrong, *shapes[index + 1 :]]
            with REFUSED():
                call_with_shapes(name, changed[:count], changed[count:])


@pytest.mark.parametrize(
    "change",
    [
        *(
            {"layers": (LAYERS[0], LayerSpec("dense", n, 0, 2), LAYERS[3])}
            for n in (0, -3, 4, 2**62)
        ),
        {"layers": LAYERS[:3]},
        {"layers": LAYERS[1:]},
        {"layers": (LayerSpec("input", 2, 1), *LAYERS[1:])},
        {"layers": (*LAYERS[:3], LayerSpec("head", 1, 10, 3))},
        {"layers": (LAYERS[0], LayerSpec("patches", 2), *LAYERS[1:])},
        {"instruction_set": "abacus"},
    ],
)
def test_a_wrong_setting_is_an_error(change):
    with REFUSED():
        call_with_shapes(FORWARD, NETWORK, [(2, 1, 5), (2, 1, 5, 0), (2, 0)], **change)
