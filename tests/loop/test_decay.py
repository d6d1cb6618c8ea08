from functools import partial

import jax
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict

from purejaxppo import make_trainer
from purejaxppo.core.optimizers import with_weight_decay
from tests.helpers import assert_close, tiny_config


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "steps"), [("ppo", 4), ("a2c", 1), ("trpo", 0)])
def test_matrices_shrink_as_under_adamw_at_the_annealed_rate(algorithm, steps):
    """The optimiser takes no step, so decay is all that moves the parameters."""
    config = tiny_config(
        "Pendulum-v1",
        algorithm=algorithm,
        optimizer=lambda rate: optax.set_to_zero(),
        learning_rate=0.002,
        weight_decay=3,
        extra_critic_steps=int(algorithm == "a2c"),  # which must not count
    )
    trainer = make_trainer(config)
    start = jax.jit(trainer.init)(jax.random.key(0))
    start = start.replace(params=jax.tree.map(lambda x: x + 0.5, start.params))
    end = jax.jit(partial(trainer.run, num_updates=4))(start).state

    weight = np.float32(1)
    for rate in np.repeat([0.002, 0.0015, 0.001, 0.0005], steps):
        adamw = optax.adamw(rate, weight_decay=3)
        weight += adamw.update(0 * weight, adamw.init(weight), weight)[0]
    after = flatten_dict(end.params)
    for path, before in flatten_dict(start.params).items():
        if algorithm != "trpo" or path[0] == "critic":  # TRPO moves its actor by itself
            assert_close(after[path], before * (weight if path[-1] == "kernel" else 1), rtol=3e-4)


def test_an_extensions_parameters_are_left_alone():
    params = {"actor": {"w": np.ones((2, 2), "f")}, "extensions": {"own": np.ones((2, 2), "f")}}
    after = with_weight_decay(tiny_config("CartPole-v1", weight_decay=1), params, 0.25)
    assert_close((after["actor"]["w"], after["extensions"]["own"]), (np.exp(-1), 1))
