import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purejaxppo.util.loops import bounded_while, count_operations, rollout_scan, split_step
from purejaxppo.util.platforms import tracing_for
from tests.helpers import assert_same_bits, keys


@jax.jit
def draw(key):
    return jax.random.randint(key, (), 0, 2**30)


def primitives(function, *arguments):
    return {x.primitive.name for x in jax.make_jaxpr(function)(*arguments).eqns}


@pytest.mark.every_python
def test_only_what_needs_the_carry_waits_for_it():
    @jax.jit
    def double(x):
        return 2 * x

    def step(carry, x):
        return double(carry) + double(jnp.sin(x)), jnp.cos(carry)

    split = split_step(step, 1.0, 0.5)
    assert primitives(split.ahead, 0.5) == {"sin", "mul"}
    assert primitives(split.rest, 1.0, split.ahead(0.5)) == {"mul", "add", "cos"}
    assert_same_bits(split.rest(3.0, split.ahead(0.25)), step(3.0, 0.25))
    assert split.bytes_ahead == 4


def test_a_scan_counts_each_of_its_iterations():
    program = jax.make_jaxpr(lambda x: jax.lax.scan(lambda c, _: (-c, None), x, length=7))(1.0)
    assert count_operations(program.eqns) == 1 + 7


@pytest.mark.slow
@pytest.mark.every_python
@pytest.mark.parametrize(("num_steps", "width"), [(1, 1), (7, 1), (12, 1), (12, 300), (7, 300)])
def test_a_rollout_in_blocks_is_the_plain_scan(num_steps, width):
    """A wide step makes the blocks short. Its integers are too large for a float32 to hold."""

    def step(total, step_keys):
        drawn = jax.vmap(draw)(step_keys)
        wide = drawn[:, None] + jnp.arange(width) + total[:, None]
        total = (total + wide.sum(1)) % 1000
        return total, {"wide": wide, "half": total / 2, "odd": total % 2 == 1, "key": step_keys}

    def run(scan):
        total, ys = scan(step, jnp.zeros(3, int), keys(num_steps * 3).reshape(num_steps, 3))
        return total, ys | {"key": jax.random.key_data(ys["key"])}

    with tracing_for("gpu"):
        found, expected = (jax.jit(run, static_argnums=0)(x) for x in (rollout_scan, jax.lax.scan))
    assert_same_bits(found, expected)
    assert jax.tree.map(jax.typeof, found) == jax.tree.map(jax.typeof, expected)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_a_bounded_loop_stops_at_its_condition_or_its_limit(platform):
    with tracing_for(platform):
        doubled = jax.vmap(lambda x: bounded_while(lambda x: x < 20, lambda x: 2 * x, x, 3))
        assert doubled(np.array([1, 6, 30])).tolist() == [8, 24, 30]
