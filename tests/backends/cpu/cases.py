"""Random networks, parameters and inputs, at sizes on both sides of every tile's edge."""

import jax
import numpy as np

from purejaxppo import CNN, GRU, LSTM, Config
from purejaxppo.agent.families import with_distribution
from purejaxppo.agent.networks.builtin import make_network
from purejaxppo.backends.cpu.library import instruction_sets
from purejaxppo.backends.cpu.network import FusedNetwork, NetworkInputs
from purejaxppo.config.fields import ACTIVATIONS
from purejaxppo.envs.spaces import read_actions, read_observations
from tests.probes import box, discrete

SIZES = [1, 2, 3, 7, 15, 16, 17, 31, 32, 33, 48, 64, 65, 100, 130]
BATCHES = [1, 2, 3, 4, 5, 6, 7, 47, 48, 49, 128, 193, 1025, 1600]
KINDS = ("mlp", "gru", "cnn", "lstm")


def network_for(spaces=5, actions=3, **settings):
    """Numbers stand for a vector of that length, and for so many discrete actions."""
    spaces = box(0, 1, (spaces,)) if isinstance(spaces, int) else spaces
    config = Config(env="CartPole-v1", **{"hidden_sizes": (20, 16)} | settings)
    return make_network(config, read_observations(spaces), actions_for(actions, **settings))


def actions_for(space, squash_actions=False, distribution="gaussian", **_):
    space = discrete(space) if isinstance(space, int) else space
    return with_distribution(read_actions(space, squash_actions), distribution)


def random_settings(seed, kind):
    """Returns observation spaces and settings. Seven seeds in a row try every activation."""
    rng = np.random.default_rng(seed)
    inputs, memory, *hidden = rng.choice(SIZES, 2 + seed % 4).tolist()
    spaces, network = {"vector": box(0, 1, (inputs,))}, kind
    if kind in ("gru", "lstm"):
        network = {"gru": GRU, "lstm": LSTM}[kind](size=memory)
    if kind == "cnn":
        depth = 1 + seed % 2
        draws = {"channels": [3, 5, 16, 19], "kernel_sizes": [1, 2, 3], "strides": [1, 2]}
        network = CNN(**{name: tuple(rng.choice(x, depth).tolist()) for name, x in draws.items()})
        images = {"a": box(0, 1, (8, 7, int(rng.integers(1, 6)))), "z": box(0, 1, (7, 9))}
        spaces = {"a": images["a"]} if seed % 3 == 0 else images | spaces | {"k": discrete(3)}
    shared = bool(rng.integers(2))
    if not shared and seed % 3 == 1:
        spaces["privileged"] = box(0, 1, (2,))
    return spaces, {
        "network": network,
        "hidden_sizes": tuple(hidden),
        "activation": ACTIVATIONS[seed % len(ACTIVATIONS)],
        # The norm of fewer numbers is so nearly a step that rounding decides its gradient.
        "layer_norm": bool(rng.integers(2)) and min(hidden, default=3) > 2,
        "shared_trunk": shared,
        "critic_hidden_sizes": None if shared or seed % 2 else (70, 9),
    }


def fused(network, instruction_set=None):
    return FusedNetwork(**vars(network), instruction_set=instruction_set or instruction_sets()[0])


def draw_data(network, rng, batch, steps=3):
    """`steps` counts only for a recurrent network."""
    rows = batch * steps if network.recurrent else batch

    def of_field(field):
        if field.is_quantity:
            return rng.normal(size=(rows, field.size)).astype("f")
        return rng.integers(field.categories or 2, size=(rows, field.size)).astype(field.dtype)

    inputs = tuple(map(of_field, network.observations.fields))
    carry = jax.tree.map(
        lambda x: rng.uniform(-1, 1, (batch, len(x))).astype("f"), network.initial_carry()
    )
    return NetworkInputs(
        inputs, carry, rng.random((steps, batch)) < 0.2 if network.recurrent else None
    )


def draw_params(network, rng):
    """They keep activations near 1."""
    inputs = draw_data(network, rng, 1, 1).inputs

    def draw(like):
        scale = like.shape[0] ** -0.5 if like.ndim == 2 else 0.5
        return (scale * rng.normal(size=like.shape)).astype("f")

    return jax.tree.map(draw, jax.eval_shape(network.init, jax.random.key(0), inputs))


def assert_agree(actual, expected, tolerance=3e-5):
    """No NaN or infinity may vanish or appear. Which of the two it is depends on jax's version."""
    for got, wanted in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        got, wanted, finite = np.asarray(got), np.asarray(wanted), np.isfinite(wanted)
        np.testing.assert_array_equal(np.isfinite(got), finite)
        scale = np.abs(wanted[finite]).max(initial=1)
        np.testing.assert_allclose(got[finite], wanted[finite], 1e-4, tolerance * scale)
