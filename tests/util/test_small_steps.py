"""`small_scan` is `lax.scan`, and XLA can compile whole all that it is asked to."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from purejaxppo import gae, make_train
from purejaxppo.util import small_calls, small_steps
from purejaxppo.util.keys import from_key_data
from purejaxppo.util.small_calls import KNOWN_TO_WORK, MAX_SIZE, as_one_function
from purejaxppo.util.small_steps import small_scan
from tests.helpers import assert_close, keys, tiny_config

pytestmark = pytest.mark.every_python
needs_whole_calls = pytest.mark.skipif(
    not small_calls.IS_AVAILABLE or jax.default_backend() != "cpu", reason="it needs jax 0.11's CPU"
)


def everything(x, key_data):
    """Applies each known primitive to a matrix."""
    key, other = jax.random.split(jax.random.fold_in(from_key_data(key_data), 1))
    usual_key = jax.random.wrap_key_data(jax.random.key_data(other))
    whole, small = (100 * x).astype(jnp.int32), jax.nn.sigmoid(x)
    flags = (x > 0) & (x < 1) | ~(x >= 2) ^ (x <= -1) | (x == 3) & (x != 4) & jnp.isfinite(x)
    row = jnp.argmax(x[:, 0]) + jnp.argmin(x[0])
    unary = jnp.abs, jnp.ceil, jnp.floor, jnp.round, jnp.sign, jnp.sin, jnp.cos, jnp.tanh, jnp.exp
    positive = jnp.log, jnp.log1p, jnp.sqrt, lax.rsqrt, jnp.square, lax.stop_gradient, jnp.copy
    parts = [
        *(f(x) for f in unary),
        *(f(small) for f in positive),
        -jnp.arctan2(x, small) / small**x * x**3 - x % 0.3 + lax.clamp(-small, x, small),
        jnp.where(flags, jax.nn.relu(x), jnp.minimum(x, 0.5))[::-1] * jnp.arange(x.shape[1]),
        jax.random.normal(key, x.shape) + jax.random.uniform(usual_key, x.shape),
        x[whole[:, 0] % len(x)] + x.T.reshape(x.shape) + (whole << 2) % 5,
        lax.dynamic_update_slice(x, lax.dynamic_slice(small, (row, 0), (1, 2)), (0, row)),
        jnp.concatenate(jnp.split(x, 2, axis=1)[::-1], axis=1) + jnp.stack(jnp.unstack(x.T)).T,
        x.sum(0) * small.prod(0) + x.max(1, keepdims=True) + x.min() + x.mean() + small.sum(),
        x * flags.all(0) + flags.any(),
    ]
    return sum(parts)


@needs_whole_calls
@pytest.mark.default_compiler
@pytest.mark.parametrize("shape", [(4, 2), (MAX_SIZE // 4, 4)])
def test_every_known_primitive_compiles_in_one_function(shape):
    arguments = np.random.default_rng(0).normal(size=shape).astype("f"), np.uint32([1, 2])
    equations = small_calls.nested(jax.make_jaxpr(everything)(*arguments).eqns)
    assert {x.primitive.name for x in equations} == set(KNOWN_TO_WORK)
    program = jax.jit(as_one_function(everything)).lower(*arguments).compile()
    assert "xla_cpu_small_call" in program.as_text()
    assert_close(program(*arguments), jax.jit(everything)(*arguments), 1e-4, 1e-3)


def scanned(scan, weights, start, xs):
    def step(carry, x):
        hidden = jnp.sort(carry @ weights)  # neither works in one function
        for _ in range(8):
            hidden = jnp.tanh(hidden + x[jnp.argmax(hidden, axis=1)]) * weights[0]
        return hidden, {"before": carry, "positive": hidden > 0}

    return scan(step, start, xs)


def draw(*agents, length=5):
    rng = np.random.default_rng(0)
    return [rng.normal(size=(*agents, *x)).astype("f") for x in ((3, 3), (4, 3), (length, 3, 3))]


@pytest.mark.parametrize("length", [1, 2, 5])
def test_results_and_gradients_are_those_of_lax_scan(length):
    def results(scan):
        def total(*arguments):
            last, ys = scanned(scan, *arguments)
            return last.sum() + jnp.sin(ys["before"]).sum(), (last, ys)

        return jax.jit(jax.value_and_grad(total, (0, 1, 2), has_aux=True))(*draw(length=length))

    assert_close(results(small_scan), results(lax.scan), 1e-4, 1e-5)


@needs_whole_calls
@pytest.mark.parametrize(("agents", "is_whole"), [((2, 3), True), ((20, 30), False)])
def test_many_agents_keep_xlas_threads(agents, is_whole):
    def mapped(scan):
        return jax.jit(jax.vmap(jax.vmap(jax.jit(lambda *x: scanned(scan, *x)))))

    program = mapped(small_scan).lower(*draw(*agents)).compile()
    assert ("xla_cpu_small_call" in program.as_text()) == is_whole
    stacks = rf"\[{agents[0]},{agents[1]},5,4,3\]\S* copy\("
    assert not re.search(stacks, program.as_text())  # they are updated in place
    assert_close(program(*draw(*agents)), mapped(lax.scan)(*draw(*agents)), 1e-3, 1e-4)


@needs_whole_calls
@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_classic_control_steps_in_one_function(env, monkeypatch):
    def calls():
        program = jax.jit(make_train(tiny_config(env))).lower(keys(1)[0])
        return program.as_text().count("xla_cpu_small_call")

    with_the_rollouts = calls()
    monkeypatch.setattr(small_steps, "IS_AVAILABLE", False)
    assert with_the_rollouts > calls()


def random_key_of_a_constant(x, place):
    key = jax.random.key(0)
    return jax.vmap(lambda y: y + jax.random.normal(jax.random.fold_in(key, y[0].astype(int))))(x)


TRAPS = {
    "a large reduction": lambda x, place: x + jnp.zeros((4, 5000)).at[0, place].set(x[0, 0]).mean(),
    "a constant that is folded": random_key_of_a_constant,
    "a use that is simplified": lambda x, place: x + place * 0 + jnp.where(True, x, place),
    "an update that vmap makes a scatter": lambda x, place: lax.dynamic_update_slice(
        x, x[:1, :1], (0, place)
    ),
}


@pytest.mark.default_compiler
@pytest.mark.parametrize("trap", TRAPS)
def test_a_step_that_xla_cannot_take_whole_still_compiles(trap):
    def last(scan, start, place):
        def step(x, _):
            x = TRAPS[trap](x, place)
            for _ in range(8):
                x = 0.9 * jnp.sin(x) + 0.1
            return x, x

        return scan(step, start, jnp.zeros(8))

    start, places = jnp.linspace(0.1, 0.9, 12).reshape(4, 3), jnp.arange(2)

    def results(scan):
        return last(scan, start, places[1]), jax.vmap(last, (None, None, 0))(scan, start, places)

    assert_close(*(jax.jit(results, static_argnums=0)(x) for x in (small_scan, lax.scan)), 1e-4)


@pytest.mark.default_compiler
@pytest.mark.parametrize("steps", [1, 8])
def test_the_advantages_of_one_short_trajectory_compile_and_have_a_derivative(steps):
    ones, never = jnp.ones(steps), jnp.zeros(steps, bool)

    def first(gamma):
        return gae(ones, 0 * ones, 0 * ones, never, never, gamma=gamma, gae_lambda=1.0)[0]

    powers = np.arange(steps)
    assert_close(jax.jit(first)(0.9), np.sum(0.9**powers))
    assert_close(jax.jit(jax.grad(first))(0.9), np.sum(powers * 0.9 ** (powers - 1)))
