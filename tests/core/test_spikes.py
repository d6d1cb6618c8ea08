from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purejaxppo import Config, make_train, make_trainer
from purejaxppo.core.normalize import Moments, initial_moments, reward_scale
from purejaxppo.core.spikes import min_advantage_std, no_peak, track_peak, without_spikes
from tests.helpers import keys, tiny_config
from tests.probes import box, discrete

NEW = initial_moments(jnp.float32(0))
USED = Moments(jnp.float32(3), jnp.float32(16), jnp.float32(1000))  # a root mean square of 5


@pytest.mark.parametrize(
    ("usual", "odd", "known", "cut"),
    [
        (1, 1e7, NEW, 10),
        (1, -1e7, USED, -50),
        (1e-9, 1e-2, NEW, 1e-8),
        (0, 1e7, USED, 50),
        (0, 1e7, NEW, None),  # the first reward of a sparse task
        (1, 900, NEW, None),
        (1e-3, 4000, USED, None),
        (1, np.inf, USED, None),  # which drops its gradient steps instead
    ],
)
def test_only_a_spike_is_counted_and_kept_out_of_statistics(usual, odd, known, cut):
    values = np.float32([usual] * 30 + [odd] * 2)
    found, count = without_spikes(jnp.asarray(values), known)
    np.testing.assert_allclose(found, values if cut is None else [usual] * 30 + [cut] * 2, 1e-6)
    assert count == (0 if cut is None else 2)


def test_a_blow_up_is_cut_at_each_step_of_its_growth():
    values = jnp.ones((32, 4)).at[5:9, 0].set(jnp.array([1e4, 1e6, 1e8, 1e10]))
    found, count = without_spikes(values, USED)
    assert (found.max(), count) == (50, 4)


def test_a_prize_that_some_environment_wins_at_many_steps_is_no_spike():
    values = jnp.full((32, 64), -1e-3).at[::4, 0].set(100)
    assert without_spikes(values, NEW)[1] == 0


def test_a_change_of_scale_is_no_spike():
    assert without_spikes(jnp.array([1, 1e7] * 8), USED)[1] == 0


def peaks_after(sizes, known=NEW):
    """For rollouts with these largest rewards: which are quiet, and which restart the moments."""
    peak, quiet, forgets = no_peak(), "", ""
    for size in sizes:
        peak, forget = track_peak(peak, jnp.array([[0.0], [size], [np.nan]]), known)
        state = SimpleNamespace(reward_peak=peak, return_moments=USED)
        quiet += "q" if size and min_advantage_std(state, 9) == peak.size / 4 else "-"
        forgets += "f" if forget else "-"
    return quiet, forgets


def test_a_huge_reward_is_forgotten_at_once_but_more_slowly_each_time_it_comes_back():
    quiet, forgets = peaks_after([1, -1e7, 1, 1, 1e7, 1, 1, 1e7, 1, 1, 1e7, 1, 1, 1, 1, 1])
    assert forgets == "--f---f-------f-"
    assert quiet == "-----q--qq-qqq--"


def test_ordinary_changes_and_rollouts_without_rewards_restart_nothing():
    assert peaks_after([0, 1, 0, 25, 1, 0, 0, 1]) == ("-" * 8, "-" * 8)


def test_moments_that_come_without_a_peak_are_forgotten_only_if_they_are_huge():
    assert peaks_after([1, 1], USED)[1] == "--"
    assert peaks_after([1, 1], USED._replace(var=jnp.float32(1e16)))[1] == "f-"


def test_a_spike_is_learned_from_at_its_true_size():
    class Seen:
        def after_rollout(self, update):
            return {"reward": jnp.full_like(update.reward, -0.01).at[3, 0].set(100)}

        def after_advantages(self, update):
            return {"metrics": {"ratio": update.target.max() / update.target.min()}}

    config = tiny_config("CartPole-v1", gamma=0, extensions=[Seen()], num_steps=16)
    metrics = jax.jit(make_train(config))(jax.random.key(0)).metrics
    np.testing.assert_allclose(metrics["ratio"], -1e4, rtol=0.01)
    assert metrics["spikes"][0] == 1


class Road:
    """Slow pays 0.01 a step. Fast pays 0.02, but one step in 1,000 is a crash."""

    auto_reset = False

    def __init__(self):
        self.default_params = {"cost": 0.0}

    def observation_space(self, params):
        return box(0, 1, (1,))

    def action_space(self, params):
        return discrete(2)

    def reset(self, key, params):
        return jnp.ones(1), jnp.int32(0)

    def step(self, key, time, fast, params):
        crash = (fast == 1) & (jax.random.uniform(key) < 1e-3)
        reward = 0.01 * (1 + fast) - params["cost"] * crash
        return jnp.ones(1), time + 1, reward, crash, time >= 99, {}


@pytest.mark.usefixtures("optimised")
@pytest.mark.slow
def test_a_rare_crash_is_avoided_exactly_when_it_costs_more_than_speed_gains():
    config = Config(env=Road(), hidden_sizes=(16,))
    trainer = make_trainer(config)

    def action(key, cost):
        return trainer.policy(make_train(config)(key, None, {"cost": cost}).state).act(jnp.ones(1))

    assert jax.jit(jax.vmap(action))(keys(3), jnp.array([1.0, 1e3, 1e6])).tolist() == [1, 0, 0]


def test_tiny_rewards_are_scaled_up():
    assert reward_scale(Moments(0.0, 1e-18, 1.0)) == pytest.approx(2**0.5 * 1e-9)
    assert reward_scale(Moments(0.0, 0.0, 1.0)) == pytest.approx(1e-4)


class Matching:
    """It pays for repeating a cue, and has one glitch in all its life."""

    def __init__(self):
        self.default_params = {"unit": 1.0, "at": -1.0, "reward": 0.0, "obs": 0.0}

    def observation_space(self, params):
        return box(-1, 1, (1,))

    def action_space(self, params):
        return discrete(2)

    def reset(self, key, params):
        cue = jax.random.rademacher(key, (1,), float)
        return cue, (cue, 0)

    def step(self, key, state, action, params):
        (cue, age), after = state, self.reset(key, params)[0]
        glitch = age == params["at"]
        reward = params["unit"] * (action == (cue[0] > 0)) + glitch * params["reward"]
        obs, ended = after + glitch * params["obs"], age % 4 == 3
        return obs, (after, age + 1), reward, ended, False, {"final_observation": obs}


@pytest.mark.slow
def test_learning_survives_a_spike_and_reports_it():
    names = ("unit", "at", "reward", "obs")
    cases = np.float32(
        [[1, -1, 0, 0], [1, 5, 1e7, 0], [1, 70, -1e5, 0], [1, 70, 0, 1e12], [1e-9, -1, 0, 0]]
    )
    config = Config(
        env=Matching(), num_steps=32, total_timesteps=512 * 40, normalize_obs=True, kernel="xla"
    )
    params = dict(zip(names, cases.T, strict=True))
    metrics = jax.jit(jax.vmap(make_train(config)))(keys(5), None, params).metrics
    assert (metrics["episode_return"][:, -1] / params["unit"] > 3.8).all()
    assert np.argwhere(metrics["spikes"]).tolist() == [[1, 0], [2, 2], [3, 2]]
    assert metrics["spikes"].sum() == 3 * config.num_envs
