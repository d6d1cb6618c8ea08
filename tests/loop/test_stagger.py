import jax
import numpy as np
import pytest

from purejaxppo import GRU, make_sharded_trainer, make_train, make_trainer
from tests.helpers import keys, recorded_updates, tiny_config
from tests.probes import Probe


class Timed(Probe):
    time_limit = 12


CONFIG = tiny_config(
    Timed(),
    env_params={"length": 12, "terminates": False, "clock": 1.0},
    num_steps=3,
    stagger_resets=True,
    log_info=["time"],
)


@pytest.mark.slow
def test_each_environment_is_cut_once_and_only_whole_episodes_count():
    updates = recorded_updates(CONFIG.replace(network=GRU(size=4)), 8)
    truncated = np.concatenate([update.rollout.truncated for update in updates])
    ends = [(np.flatnonzero(steps) + 1).tolist() for steps in truncated.T]
    assert ends == [[12, 24], [3, 15], [6, 18], [9, 21]]
    assert not any(update.rollout.terminated.any() for update in updates)

    # The cut episode is valued from where it had got to, and the next one remembers nothing.
    first = updates[0]
    assert first.rollout.next_obs[0][-1, :, 1].tolist() == [3, 3, 3, 3]
    assert first.state.envs.obs[0][:, 1].tolist() == [3, 0, 3, 3]
    assert first.state.carry["actor"].any(1).tolist() == [True, False, True, True]

    assert [int(update.metrics["episodes"]) for update in updates] == [0, 0, 0, 1, 1, 1, 1, 1]
    for name in ("episode_return", "episode_length", "info/time"):
        np.testing.assert_array_equal([x.metrics[name] for x in updates], [np.nan] * 3 + [12] * 5)


@pytest.mark.slow
def test_a_cut_is_bootstrapped_even_where_time_limits_are_not():
    rollout = recorded_updates(CONFIG, 1)[0].rollout
    assert rollout.truncated[-1].tolist() == [False, True, False, False]
    at_limit = rollout._replace(truncated=rollout.truncated | np.array([True, False, False, False]))
    assert at_limit.final(bootstrap_truncation=False)[-1].tolist() == [True, False, False, False]
    assert not at_limit.final(bootstrap_truncation=True).any()


@pytest.mark.slow
@pytest.mark.devices(2)
def test_devices_that_share_an_agent_take_different_turns():
    trainer = make_sharded_trainer(CONFIG.replace(total_timesteps=36), 2, devices_per_agent=2)
    state = jax.jit(trainer.train)(keys(1)).state
    assert state.envs.state.time.tolist() == [[9, 6, 3, 0]]


@pytest.mark.slow
def test_a_team_is_cut_together():
    config = tiny_config("jaxmarl/MPE_simple_spread_v3", total_timesteps=64, stagger_resets=True)
    state = jax.jit(make_train(config))(keys(1)[0]).state
    assert state.episodes.lengths.tolist() == np.repeat([16, 8, 0, 16], 3).tolist()


@pytest.mark.parametrize("env", [Probe(), "gymnasium/CartPole-v1"])
def test_it_needs_a_time_limit_on_the_device(env):
    with pytest.raises(ValueError, match="JAX environments with a time limit"):
        make_trainer(tiny_config(env, stagger_resets=True))
