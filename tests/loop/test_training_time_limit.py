import jax
import numpy as np
import pytest

from purejaxppo import Range, make_train, make_trainer
from purejaxppo.runs.training import task_record
from tests.helpers import keys, recorded_updates, tiny_config
from tests.loop.test_stagger import CONFIG as STAGGERED

CONFIG = STAGGERED.replace(stagger_resets=False, training_time_limit=5)


def ends(updates):
    truncated = np.concatenate([update.rollout.truncated for update in updates])
    return [(np.flatnonzero(steps) + 1).tolist() for steps in truncated.T]


@pytest.mark.slow
def test_an_episode_ends_with_the_rollout_that_reaches_the_limit_but_not_in_evaluation():
    updates = recorded_updates(CONFIG, 4)
    assert ends(updates) == [[6, 12]] * 4
    assert updates[1].rollout.next_obs[0][-1, :, 1].tolist() == [6] * 4
    assert updates[1].state.envs.obs[0][:, 1].tolist() == [0] * 4
    for bootstrap_truncation in (True, False):
        assert not updates[1].rollout.final(bootstrap_truncation).any()
    for name in ("episode_return", "episode_length", "info/time"):
        np.testing.assert_array_equal([x.metrics[name] for x in updates], [np.nan, 6, 6, 6])
    played = make_trainer(CONFIG).evaluate(updates[-1].state, keys(1)[0], 2)
    assert played.lengths.tolist() == [12, 12]


@pytest.mark.slow
def test_the_count_starts_again_when_an_episode_ends_by_itself():
    """Episodes of 4 steps have 3, 2, 1 and 0 steps at the rollouts' ends, so none reaches 4."""
    short = CONFIG.replace(env_params=CONFIG.env_params | {"length": 4}, training_time_limit=4)
    assert ends(recorded_updates(short, 4)) == [[4, 8, 12]] * 4
    longer_rollouts = short.replace(num_steps=7, training_time_limit=3)
    assert ends(recorded_updates(longer_rollouts, 2)) == [[4, 7, 11, 14]] * 4


@pytest.mark.slow
def test_staggering_spreads_the_episodes_over_the_limit():
    updates = recorded_updates(CONFIG.replace(stagger_resets=True), 4)
    assert ends(updates) == [[6, 12]] * 2 + [[3, 9]] * 2
    assert [int(x.metrics["episodes"]) for x in updates] == [0, 2, 2, 2]


@pytest.mark.slow
def test_a_team_reaches_the_limit_together():
    config = tiny_config("jaxmarl/MPE_simple_spread_v3", total_timesteps=96, training_time_limit=9)
    state = jax.jit(make_train(config))(keys(1)[0]).state
    assert state.episodes.lengths.tolist() == [8] * 12
    assert state.episodes.mean_length == 16


def test_the_diagnosis_is_told_how_long_a_training_episode_can_be():
    for limit, expected in [(5, 5), (50, 12), (None, 12)]:
        trainer = make_trainer(CONFIG.replace(training_time_limit=limit))
        assert task_record(trainer)["recorded_time_limit"] == expected


def test_an_algorithm_that_ignores_it_does_not_refuse_it():
    settings = {"algorithm": "reinforce", "num_steps": 500, "total_timesteps": 4000}
    trainer = make_trainer(tiny_config("gymnasium/CartPole-v1", training_time_limit=5, **settings))
    assert trainer.setup.time_limit == 500


class Choosing:
    def at_reset(self, update, drawn):
        return {}


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("gymnasium/CartPole-v1", {}),
        ("pgx/tic_tac_toe", {}),
        ("CartPole-v1", {"extensions": [Choosing()], "randomize": {"length": Range(0.1, 1)}}),
    ],
)
def test_it_is_refused_where_it_would_be_wrong(env, settings):
    with pytest.raises(ValueError, match="training_time_limit"):
        make_trainer(tiny_config(env, training_time_limit=5, **settings))
