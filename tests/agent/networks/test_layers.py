"""The hand-written layers against Flax's and XLA's own."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purejaxppo.agent.networks.layers import ConvolutionShape, by_patches, natively
from purejaxppo.agent.networks.memory import GRULayer
from tests.helpers import assert_close

RNG = np.random.default_rng(0)


def draw(*shape):
    return RNG.normal(size=shape).astype("f")


def derivatives(function, arguments):
    """Its value, gradient, and second derivative along a direction."""
    gradient = jax.grad(lambda x: sum(jnp.sin(y).sum() for y in jax.tree.leaves(function(*x))))
    return jax.jit(lambda x: (function(*x), jax.jvp(gradient, [x], [x])))(arguments)


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (4, 3), (1, 2)])
def test_both_convolutions_agree(size, stride):
    shape, arguments = ConvolutionShape(3, size, stride), (draw(size**2 * 2, 3), draw(8, 7, 2, 5))
    got, expected = (derivatives(partial(f, shape), arguments) for f in (by_patches, natively))
    assert_close(got, expected, 1e-3, 1e-2)


def test_the_memory_matches_flaxs_gru_with_resets():
    params = {"kernel": draw(5, 12), "bias": draw(12), "recurrent_kernel": draw(4, 12)}
    arguments = (params, draw(6, 3, 5), draw(3, 4))
    ended = RNG.random((6, 3)) < 0.3

    def ours(params, x, carry):
        outputs, carry = GRULayer(4).apply({"params": params}, x.reshape(-1, 5).T, carry, ended)
        return outputs.T.reshape(6, 3, 4), carry

    def flaxs(params, x, carry):
        thirds = {name: jnp.split(array, 3, axis=-1) for name, array in params.items()}
        weights = {}
        for index, gate in enumerate("rzn"):
            weights[f"i{gate}"] = {name: thirds[name][index] for name in ("kernel", "bias")}
            weights[f"h{gate}"] = {"kernel": thirds["recurrent_kernel"][index]}
        weights["hn"]["bias"] = jnp.zeros(4)

        def step(carry, now):
            carry, output = nn.GRUCell(4).apply({"params": weights}, carry, now[0])
            return jnp.where(now[1][:, None], 0, carry), output

        return jax.lax.scan(step, carry, (x, ended))[::-1]

    assert ended[:-1].any()
    assert_close(derivatives(ours, arguments), derivatives(flaxs, arguments), 1e-3, 1e-4)
