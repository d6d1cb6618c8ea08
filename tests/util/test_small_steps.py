"""`small_scan` is `lax.scan`, and XLA can compile whole all that it is asked to."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from purejaxppo import make_train
from purejaxppo.util import small_steps
from purejaxppo.util.keys import from_key_data
from purejaxppo.util.small_steps import KNOWN_TO_WORK, MAX_SIZE, small_scan
from tests.helpers import assert_close, keys, tiny_config

pytestmark = pytest.mark.every_python
needs_whole_calls = pytest.mark.skipif(
    not small_steps.IS_AVAILABLE or jax.default_backend() != "cpu", reason="it needs jax 0.11's CPU"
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
    equations = small_steps._nested(jax.make_jaxpr(everything)(*arguments).eqns)
    assert {x.primitive.name for x in equations} == set(KNOWN_TO_WORK)
    program = jax.jit(small_steps.as_one_function(everything)).lower(*arguments).compile()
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
    assert_close(program(*draw(*agents)), mapped(lax.scan)(*draw(*agents)), 1e-3, 1e-4)


@needs_whole_calls
@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_classic_control_steps_in_one_function(env, monkeypatch):
    joined, original = [], small_steps.as_one_function
    monkeypatch.setattr(small_steps, "as_one_function", lambda f: joined.append(f) or original(f))
    jax.eval_shape(make_train(tiny_config(env)), keys(1)[0])
    assert joined
