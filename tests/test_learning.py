"""Training on probe environments, where the right values and actions are known."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purejaxppo import GRU, Config, make_trainer
from tests.helpers import all_finite, assert_same_bits, keys, pick, tiny_config
from tests.probes import Probe, ProbeParams, Target

SEEDS = 3
UPDATES = 150
CUES = np.array([[-1.0, 0, 0], [1, 0, 0]])
PLAIN = (("normalize_obs", False), ("normalize_reward", False), ("kernel", "xla"))
NORMALIZED = (("normalize_obs", True), ("normalize_reward", True))
plain_and_normalized = pytest.mark.parametrize("switches", [PLAIN, NORMALIZED], ids=["plain", "n"])


@cache
def program(switches):
    config = tiny_config(
        Probe(), num_steps=16, total_timesteps=64 * UPDATES, hidden_sizes=(16,), **dict(switches)
    )
    trainer = make_trainer(config.replace(learning_rate=0.03, gamma=0.9))

    def train(key, env_params):
        state, metrics = trainer.run(trainer.init(key, None, env_params), UPDATES)
        return trainer.policy(state), metrics

    return jax.jit(jax.vmap(train))


def train(switches, **env_params):
    """Each parameter is one value for all seeds, or a list with one for each."""
    params = jax.tree.map(
        lambda default, given: np.full(SEEDS, given, jnp.asarray(default).dtype),
        ProbeParams(),
        ProbeParams(**env_params),
    )
    return program(switches)(keys(SEEDS), params)


def values(policies, obs):
    return jax.vmap(lambda policy: policy.value(obs))(policies)


def actions(policies, obs):
    return jax.vmap(lambda policy: policy.act(obs))(policies)


@pytest.mark.slow
@plain_and_normalized
def test_a_cut_off_episode_is_worth_the_endless_sum(switches):
    policies, _ = train(switches, terminates=False)
    np.testing.assert_allclose(values(policies, CUES), 10, atol=0.1)


@plain_and_normalized
def test_a_finished_episode_is_worth_its_discounted_rewards(switches):
    policies, metrics = train(switches, length=3, clock=1.0, reward=2.0)
    obs = np.array([[1.0, time, 0] for time in range(3)])
    np.testing.assert_allclose(values(policies, obs), [[5.42, 3.8, 2]] * SEEDS, atol=0.1)
    assert (metrics["explained_variance"][:, -1] > 0.99).all()
    np.testing.assert_array_equal(metrics["episode_return"], 6)


@plain_and_normalized
def test_a_late_reward_teaches_the_first_action(switches):
    policies, metrics = train(switches, length=4, clock=1.0, reward=0.0, match_reward=1.0)
    np.testing.assert_array_equal(actions(policies, CUES), [[0, 1]] * SEEDS)
    assert (metrics["episode_return"][:, -10:].mean(1) > 0.9).all()


def test_observations_near_1000_are_normalised():
    policies, _ = train(NORMALIZED, length=1, reward=0.0, match_reward=1.0, offset=1000.0)
    np.testing.assert_array_equal(actions(policies, CUES + 1000), [[0, 1]] * SEEDS)
    np.testing.assert_allclose(policies.obs_moments[0].mean, 1000, atol=0.1)


@plain_and_normalized
def test_the_return_is_unknown_until_an_episode_ends_and_then_held(switches):
    _, metrics = train(switches, length=100, reward=-1.0)
    metrics = pick(metrics, 0)
    unknown, known = np.full(6, np.nan), np.ones(UPDATES - 6)
    np.testing.assert_array_equal(metrics["episode_return"], [*unknown, *-100 * known])
    np.testing.assert_array_equal(metrics["episode_length"], [*unknown, *100 * known])
    np.testing.assert_array_equal(metrics["episodes"][:13], [0] * 6 + [4] + [0] * 5 + [4])


@pytest.mark.slow
@plain_and_normalized
@pytest.mark.parametrize("where", ["bad_reward_at", "bad_obs_at"])
@pytest.mark.parametrize("bad_value", [np.nan, np.inf])
def test_one_bad_step_is_counted_and_spoils_nothing(switches, where, bad_value):
    clean = train(switches, terminates=False)
    spoilt = train(switches, terminates=False, bad_value=bad_value, **{where: [-1, 38, -1]})
    policy, metrics = pick(spoilt, 1)
    assert all_finite((policy, metrics["episode_return"]))
    assert np.flatnonzero(metrics["skipped_steps"]).tolist() == [2]
    np.testing.assert_allclose(policy.value(CUES), 10, atol=0.1)
    assert_same_bits(pick(spoilt, [0, 2]), pick(clean, [0, 2]))


@pytest.mark.slow
def test_continuous_actions_find_a_target_inside_any_bounds():
    config = tiny_config(Target(), num_envs=32, total_timesteps=256 * 100, learning_rate=0.01)
    trainer = make_trainer(config)
    state, _ = jax.jit(lambda key: trainer.run(trainer.init(key), 100))(jax.random.key(0))
    error = trainer.policy(state).act(np.ones(1)) - Target.default_params.target
    np.testing.assert_array_less(abs(error), [[1, 0.002], [0.1, 0.1]])
    assert not state.envs.state.any(), "the environment received an action outside its bounds"


@pytest.mark.slow
def test_minibatches_of_one_sample_learn():
    env_params = {"length": 1, "reward": 0.0, "match_reward": 1.0}
    config = tiny_config(Probe(), env_params=env_params, num_minibatches=32, total_timesteps=1280)
    trainer = make_trainer(config.replace(learning_rate=0.003))
    state, metrics = jax.jit(lambda key: trainer.run(trainer.init(key), 40))(jax.random.key(0))
    assert not metrics["skipped_steps"].any()
    np.testing.assert_array_equal(trainer.policy(state).act(CUES), [0, 1])


@pytest.mark.parametrize(("network", "solves"), [(GRU(size=16), True), ("mlp", False)])
@pytest.mark.slow
def test_only_a_network_with_memory_solves_memory_chain(network, solves):
    shape = {"num_envs": 32, "num_steps": 12, "num_minibatches": 2, "hidden_sizes": (16,)}
    config = Config(env="MemoryChain-bsuite", network=network, total_timesteps=384 * 100, **shape)
    trainer = make_trainer(config.replace(learning_rate=0.01))

    def final_return(key):
        state, _ = trainer.run(trainer.init(key), config.num_updates)
        return trainer.evaluate(state, key, 256).returns.mean()

    returns = jax.jit(jax.vmap(final_return))(keys(SEEDS))
    assert (returns >= 0.95).all() if solves else (returns < 0.3).all()
