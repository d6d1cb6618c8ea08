from functools import partial

import jax
import numpy as np
import pytest

from purejaxppo import make_trainer
from purejaxppo.loop import evaluation
from tests.helpers import keys, tiny_config
from tests.probes import Probe

KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def trainer():
    return make_trainer(tiny_config(Probe(), env_params={"reward": 2.0}, normalize_reward=True))


def test_each_seed_is_evaluated_under_its_own_params_in_raw_units(trainer):
    states = jax.jit(jax.vmap(trainer.init))(keys(2), None, {"length": np.array([3, 40])})
    stats = jax.jit(jax.vmap(partial(trainer.evaluate, num_episodes=6)))(states, keys(2))
    np.testing.assert_array_equal(stats.lengths, [[3] * 6, [40] * 6])
    np.testing.assert_array_equal(stats.returns, [[6] * 6, [80] * 6])


@pytest.mark.slow
def test_greedy_takes_the_likeliest_action_and_sampling_does_not(trainer):
    state = jax.jit(trainer.init)(KEY, None, {"reward": 0.0, "match_reward": 1.0})
    # A policy that matches the cue three times in four.
    actor = jax.tree.map(np.zeros_like, state.params["actor"])
    actor["hidden_0"]["kernel"][0, 0] = 100
    actor["output"]["kernel"][0, 1] = np.log(3)
    state = state.replace(params={**state.params, "actor": actor})
    evaluate = jax.jit(trainer.evaluate, static_argnames=("num_episodes", "greedy"))
    np.testing.assert_array_equal(evaluate(state, KEY).returns, np.ones(128))
    assert evaluate(state, KEY, 2000, greedy=False).returns.mean() == pytest.approx(0.75, abs=0.03)


def test_an_endless_episode_is_cut_off(trainer, monkeypatch):
    monkeypatch.setattr(evaluation, "MAX_EPISODE_STEPS", 50)
    stats = jax.jit(lambda: trainer.evaluate(trainer.init(KEY, None, {"length": 10**9}), KEY, 1))()
    assert stats.lengths == 50


def test_no_episodes_is_refused(trainer):
    with pytest.raises(ValueError, match="num_episodes=0"):
        trainer.evaluate(jax.eval_shape(trainer.init, KEY), KEY, 0)
