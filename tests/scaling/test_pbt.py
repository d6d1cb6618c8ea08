import jax
import numpy as np
import pytest

from purejaxppo import Range, make_pbt
from tests.helpers import keys, pick, tiny_config
from tests.lowered import host_waits
from tests.probes import Probe

# 26 updates: five rounds, of which the last has six.
CONFIG = tiny_config(
    Probe(),
    env_params={"length": 2, "reward": 0.0, "match_reward": 1.0},
    num_envs=16,
    total_timesteps=26 * 128,
    anneal_lr=False,
)
SPACE = {"learning_rate": Range(1e-5, 3e-2, log=True), "gae_lambda": Range(0.5, 1)}
STARTS = [5, 10, 15, 20]


@pytest.fixture(scope="module")
def results():
    return jax.jit(jax.vmap(make_pbt(CONFIG, SPACE, population=8, interval=5)))(keys(8))


@pytest.mark.slow
def test_selection_does_not_make_the_host_wait_for_a_gpu():
    assert not host_waits(jax.jit(make_pbt(CONFIG, SPACE, population=4)).trace(keys(1)[0]))


@pytest.mark.slow
def test_the_fittest_comes_first_and_fitness_is_the_last_rounds_return(results):
    assert (np.diff(results.fitness) <= 0).all()
    last_round = results.metrics["episode_return"][..., 20:].mean(-1)
    np.testing.assert_allclose(results.fitness, last_round, rtol=1e-5)
    assert (results.state.update_index == 26).all()


def test_the_schedules_are_what_the_ancestors_trained_with(results):
    np.testing.assert_array_equal(
        results.schedules["learning_rate"], results.metrics["learning_rate"]
    )
    for name, span in SPACE.items():
        schedule = np.asarray(results.schedules[name])
        assert schedule.shape == (8, 8, 26)
        np.testing.assert_array_equal(schedule[..., -1], results.state.hparams[name])
        assert (schedule >= np.float32(span.low)).all()
        assert (schedule <= np.float32(span.high)).all()


def test_only_copies_change_and_only_between_rounds(results):
    moved = np.diff(results.lineage) != 0
    changed = ~np.isclose(np.diff(results.schedules["gae_lambda"]), 0, atol=1e-6)
    assert list(np.flatnonzero(moved.any((0, 1))) + 1) == STARTS
    assert not (changed & ~moved).any()
    assert changed[moved].mean() > 0.7  # a step may be clipped away at a bound
    assert moved[..., 19].sum(1).tolist() == [2] * 8


def test_parents_are_among_the_best_of_their_round(results):
    for index in range(8):
        result = pick(results, index)
        fitness = result.metrics["episode_return"][:, 15:20].mean(1)
        is_copy = result.lineage[:, 19] != result.lineage[:, 20]
        assert fitness[is_copy].min() >= np.sort(fitness[~is_copy])[-2] - 1e-6


def test_a_copy_inherits_weights_but_not_its_key(results):
    """Its entropy goes on from its parent's, which has learned, and not from a slow learner's."""
    entropy, lineage = np.asarray(results.metrics["entropy"]), np.asarray(results.lineage)
    is_copy = lineage[..., 19] != lineage[..., 20]
    assert np.median(entropy[is_copy][:, 20]) < 0.3
    assert all(len(np.unique(data, axis=0)) == 8 for data in results.state.key_data)


@pytest.mark.slow
def test_selection_raises_the_rate_and_the_return(results):
    without = make_pbt(CONFIG, SPACE, population=8, interval=5, replace_fraction=0)
    searched = jax.jit(jax.vmap(without))(keys(8))
    assert (np.diff(searched.lineage) == 0).all()
    rates = [np.log10(x.state.hparams["learning_rate"]).mean() for x in (results, searched)]
    assert rates[0] > rates[1] + 0.5
    assert results.fitness.mean() > searched.fitness.mean() + 0.1


@pytest.mark.slow
def test_a_diverged_member_ranks_last_though_its_return_is_as_good():
    config = CONFIG.replace(env_params={"length": 2}, total_timesteps=128)
    space = {"learning_rate": Range(1e-6, 1e12, log=True)}
    result = jax.jit(make_pbt(config, space, population=8))(keys(1)[0])
    diverged = np.asarray(result.state.hparams["learning_rate"]) > 1e4
    assert diverged.tolist() == sorted(diverged) != sorted(diverged, reverse=True)
    np.testing.assert_array_equal(result.fitness, np.where(diverged, np.nan, 2))


@pytest.mark.slow
def test_no_member_is_replaced_before_an_episode_has_ended():
    config = CONFIG.replace(env_params={"length": 20}, total_timesteps=4 * 128)
    result = jax.jit(make_pbt(config, SPACE, population=4))(keys(1)[0])
    assert np.isnan(result.metrics["episode_return"][0]).tolist() == [True, True, False, False]
    assert (np.diff(result.lineage) != 0).any(0).tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        ({}, {}, "space must be a dict"),
        ({"num_envs": Range(1, 2)}, {}, "No other setting can change"),
        ({"initial_std": Range(1, 2)}, {}, "No other setting can change"),
        ({"gamma": [0.9, 0.99]}, {}, "must be a Range"),
        ({"gamma": Range(0.9, 1.1)}, {}, "gamma=1.1 is out of range"),
        (SPACE, {"population": 1}, "2 or more"),
        (SPACE, {"interval": 14}, "only 26"),
        (SPACE, {"replace_fraction": 0.6}, "replace_fraction=0.6"),
    ],
)
def test_bad_arguments_are_refused(space, options, message):
    with pytest.raises(ValueError, match=message):
        make_pbt(CONFIG, space, **options)
