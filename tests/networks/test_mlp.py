import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purejaxppo.config.fields import ACTIVATIONS
from purejaxppo.networks.mlp import MLP
from tests.helpers import assert_close


def textbook_mlp(params, x, activation):
    def hidden(layers, x):
        for name in sorted(name for name in layers if name.startswith("hidden")):
            x = getattr(jax.nn, activation)(x @ layers[name]["kernel"] + layers[name]["bias"])
        return x

    def head(layers):
        features = hidden(layers, hidden(params["shared"], x))
        return features @ layers["output"]["kernel"] + layers["output"]["bias"]

    return head(params["actor"]), head(params["critic"])[:, 0]


def random_params(network, x, rng):
    shapes = jax.eval_shape(network.init, jax.random.key(0), x)
    return jax.tree.map(lambda leaf: 0.3 * rng.normal(size=leaf.shape).astype("f"), shapes)


@pytest.mark.parametrize("seed", range(len(ACTIVATIONS)))
def test_values_and_derivatives_match_a_textbook_mlp(seed):
    rng, activation = np.random.default_rng(seed), ACTIVATIONS[seed]
    inputs, outputs, *hidden = map(int, rng.integers(1, 20, size=2 + seed % 4))
    network = MLP(tuple(hidden), activation, bool(seed % 2), outputs, continuous=False)
    x = rng.normal(size=(5, inputs)).astype("f")
    params, direction = random_params(network, x, rng), random_params(network, x, rng)

    def ours(params):
        actor, value = network.apply(params, x)
        return actor.location, value

    def derivatives(apply):
        gradient = jax.grad(lambda params: sum(jnp.sin(out).sum() for out in apply(params)))
        return jax.jit(lambda: (apply(params), jax.jvp(gradient, [params], [direction])))()

    expected = derivatives(lambda params: textbook_mlp(params, x, activation))
    assert_close(derivatives(ours), expected, atol=1e-4)


def test_weights_start_orthogonal_with_the_usual_gains():
    network = MLP((16, 16), "tanh", False, 3, continuous=True)
    params = jax.jit(network.init)(jax.random.key(0), jnp.zeros((1, 5)))
    assert params["shared"] == {}
    np.testing.assert_array_equal(params["actor"].pop("log_std"), np.zeros(3))
    for part, output_gain in (("actor", 0.01), ("critic", 1)):
        for name, layer in params[part].items():
            gain = output_gain if name == "output" else np.sqrt(2)
            np.testing.assert_allclose(np.linalg.svdvals(layer["kernel"]), gain, 1e-5)
            assert not layer["bias"].any()
    assert not np.allclose(*(params[part]["hidden_1"]["kernel"] for part in ("actor", "critic")))


def test_vmapped_initialisation_never_hangs():
    script = """
import jax
from purejaxppo.networks.initialize import orthogonal_matrices
init = jax.jit(jax.vmap(lambda key: orthogonal_matrices(key, [(64, 64)] * 4)))
for seed in range(300):
    jax.block_until_ready(init(jax.random.split(jax.random.key(seed), 8)))
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=300).returncode == 0
