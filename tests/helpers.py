import os
from functools import partial
from types import SimpleNamespace

import jax
import numpy as np

from purejaxppo import Config, make_trainer
from tests.processes import QUICK_COMPILER


def tiny_config(env, **changes):
    settings = {
        "num_envs": 4,
        "num_steps": 8,
        "num_minibatches": 2,
        "update_epochs": 2,
        "hidden_sizes": (8,),
        "total_timesteps": 128,
    }
    return Config(env=env, **settings | changes)


def recording_trainer(config):
    """Its metrics include each update's whole rollout."""
    trainer = make_trainer(config)
    algorithm, rollouts = trainer.algorithm, []
    estimate, learn = algorithm.estimate_advantages, algorithm.learn

    def note_rollout(state, policy, rollout):
        rollouts.append(rollout)
        return estimate(state, policy, rollout)

    def report_rollout(*arguments):
        state, metrics = learn(*arguments)
        return state, {**metrics, "rollout": rollouts.pop()}

    algorithm.estimate_advantages, algorithm.learn = note_rollout, report_rollout
    return trainer


def recorded_updates(config, count):
    """For each update: the policy before it, its rollout and metrics, and the state after it."""
    trainer, updates = recording_trainer(config), []
    state, run = (
        jax.jit(trainer.init)(jax.random.key(0)),
        jax.jit(partial(trainer.run, num_updates=1)),
    )
    for _ in range(count):
        policy, (state, metrics) = trainer.policy(state), run(state)
        metrics = pick(metrics, 0)
        rollout = metrics.pop("rollout")
        updates.append(
            SimpleNamespace(policy=policy, rollout=rollout, metrics=metrics, state=state)
        )
    return updates


def random_policy(config):
    """Its arrays are random, which is quicker than training and leaves none at its default."""
    trainer, rng = make_trainer(config), np.random.default_rng(0)

    def draw(like):
        return rng.uniform(0.1, 1, like.shape).astype(like.dtype)

    state = jax.tree.map(draw, jax.eval_shape(trainer.init, jax.random.key(0)))
    return trainer.policy(state.replace(params=jax.tree.map(lambda x: x - 0.55, state.params)))


def keys(count, seed=0):
    return jax.random.split(jax.random.key(seed), count)


def pick(tree, *index):
    return jax.tree.map(lambda x: np.asarray(x)[index], tree)


def assert_same_bits(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def assert_close(actual, expected, rtol=1e-4, atol=1e-6):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol, atol), actual, expected)


def assert_programs_agree(actual, expected):
    """The default compiler gives the same bits, but the quick one rounds programs differently."""
    if QUICK_COMPILER in os.environ["XLA_FLAGS"]:
        assert_close(actual, expected, 1e-3, 1e-4)
    else:
        assert_same_bits(actual, expected)


def all_finite(tree):
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))


def without_times(table):
    """The text of a `metrics.csv`, less the one column that differs from run to run."""
    lines = table.read_text().splitlines()
    assert lines[0].endswith(",wall_time")
    return [line.rpartition(",")[0] for line in lines]
