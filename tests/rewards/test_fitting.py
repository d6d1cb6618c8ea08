"""Cloning and reward models, on data whose best fit is known."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purejaxppo import GRU, load_policy, make_train, rewards
from tests.helpers import (
    all_finite,
    assert_close,
    assert_same_bits,
    keys,
    random_policy,
    tiny_config,
)
from tests.probes import Probe, Target

KEY = jax.random.key(0)
CUES = np.float32([[-1, 0, 0], [1, 0, 0]])
MATCHING = tiny_config(Probe(), env_params={"length": 1, "reward": 0.0, "match_reward": 2.0})


def at_random(obs, key):
    return jax.random.randint(key, (), 0, 2)


@pytest.mark.slow
def test_cloning_finds_the_demonstrators_probabilities_for_each_seed():
    config = tiny_config(Probe(), normalize_obs=True, env_params={"offset": 1000.0, "length": 2})

    def chances(key):
        def demonstrator(obs, key):
            return jnp.int32(jax.random.bernoulli(key, jnp.where(obs[0] > 1000, 0.9, 0.3)))

        played = rewards.record(config, demonstrator, key, 4000, max_steps=3)
        policy, _ = rewards.clone(config, played, key, steps=300, learning_rate=0.02)
        return policy.act(jnp.tile(CUES + 1000, (5000, 1, 1)), key).mean(0), policy.obs_moments[
            0
        ].mean

    found, means = jax.jit(jax.vmap(chances))(keys(2))
    assert_close(found, np.array([[0.3, 0.9]] * 2), atol=0.03)
    assert_close(means, np.full((2, 3), 1000.0), atol=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("squash_actions", [False, True])
def test_cloning_works_in_the_environments_own_units(squash_actions):
    config, target = (
        tiny_config(Target(), squash_actions=squash_actions),
        Target.default_params.target,
    )
    played = rewards.record(config, lambda obs, key: target, KEY, 2, max_steps=1)
    policy, _ = jax.jit(
        lambda: rewards.clone(config, played, KEY, steps=300, batch_size=2, learning_rate=0.02)
    )()
    assert_close(policy.act(np.ones(1)), target, rtol=0.01, atol=1e-3)


@pytest.mark.slow
def test_a_recurrent_clone_remembers():
    """The second action repeats what only the first observation showed."""
    obs = np.zeros((2, 4, 3))
    obs[:, 0] = CUES
    played = rewards.Trajectories(obs, np.array([[0, 0, 1], [0, 1, 1]]), np.array([2, 2]))
    config = tiny_config(Probe(), network=GRU(size=4))
    policy, _ = jax.jit(
        lambda: rewards.clone(config, played, KEY, steps=200, batch_size=8, learning_rate=0.05)
    )()
    carry = policy.step(obs[:, 0], policy.initial_carry())[1]
    assert policy.step(obs[:, 1], carry)[0].tolist() == [0, 1]


@pytest.fixture(scope="module")
def fitted():
    @jax.jit
    def fit(key):
        played = rewards.record(MATCHING, at_random, key, 40_000, max_steps=2)
        preferences = rewards.simulate_preferences(played, jax.random.fold_in(key, 1), noise=1.0)
        return rewards.fit_reward_model(
            MATCHING,
            preferences,
            key,
            hidden_sizes=(8,),
            steps=600,
            learning_rate=0.03,
            weight_decay=0,
        )

    return fit(KEY)


@pytest.mark.slow
def test_a_reward_model_recovers_the_differences_that_made_the_preferences(fitted):
    model, metrics = fitted
    right, wrong = (jax.jit(model)(CUES, np.array(actions)) for actions in ([0, 1], [1, 0]))
    assert_close(right - wrong, np.full(2, 2.0), atol=0.2)
    # Half of the pairs are alike, and the labels of the rest are right with chance sigmoid(2).
    assert metrics["held_out_accuracy"] == pytest.approx(0.25 + 0.5 * 0.881, abs=0.025)
    with pytest.raises(ValueError, match="reads action as well"):
        model(CUES)


@pytest.mark.slow
def test_a_policy_learns_from_it_while_the_environment_pays_for_the_opposite(fitted):
    config = MATCHING.replace(reward=fitted[0], total_timesteps=1280, learning_rate=0.02)
    metrics = jax.jit(make_train(config))(KEY, None, {"match_reward": -2.0}).metrics
    assert metrics["episode_return"][-1] < -1.8
    with pytest.raises(ValueError, match=r"model reads .*'obs': \(3,\).*has .*'obs': \(1,\)"):
        make_train(tiny_config(Target(), reward=fitted[0]))


def test_it_comes_back_from_a_file_that_is_not_taken_for_a_policy(fitted, tmp_path):
    fitted[0].save(tmp_path / "model.npz")
    assert_same_bits(rewards.load_reward_model(tmp_path / "model.npz"), fitted[0])
    with pytest.raises(ValueError, match="is a reward model"):
        load_policy(tmp_path / "model.npz")
    random_policy(MATCHING).save(tmp_path / "policy.npz")
    with pytest.raises(ValueError, match="is a policy"):
        rewards.load_reward_model(tmp_path / "policy.npz")


@pytest.mark.slow
def test_held_out_pairs_are_not_trained_on():
    rng = np.random.default_rng(0)
    noise = rewards.Trajectories(rng.normal(size=(240, 2, 3)), np.zeros((240, 1)), np.ones(240))
    preferences = rewards.Preferences(
        noise, np.arange(240).reshape(-1, 2), rng.integers(2, size=120)
    )
    _, metrics = jax.jit(
        lambda: rewards.fit_reward_model(
            MATCHING, preferences, KEY, held_out=0.5, learning_rate=0.03
        )
    )()
    assert metrics["training_accuracy"] > 0.95
    assert metrics["held_out_accuracy"] < 0.7
    with pytest.raises(ValueError, match="leaves none of the 120 pairs"):
        rewards.fit_reward_model(MATCHING, preferences, KEY, held_out=1)


class Clock(nn.Module):
    """Its reward is the time that it sees."""

    @nn.compact
    def __call__(self, transition):
        return transition["next_obs"][:, 1] * self.param("scale", nn.initializers.ones, ())


@pytest.mark.parametrize(("final_only", "score"), [(False, 1 + 2 + 3), (True, 3)])
@pytest.mark.slow
def test_scores_and_rollouts_see_the_same_next_observations(final_only, score, tmp_path):
    config = tiny_config(
        Probe(), env_params={"length": 3, "clock": 1.0}, num_steps=6, total_timesteps=24
    )
    played = rewards.record(config, at_random, KEY, 4, max_steps=5)
    settings = {"network": Clock(), "inputs": "next_obs", "steps": 1, "learning_rate": 0}
    preferences = rewards.simulate_preferences(played, KEY)
    model, _ = rewards.fit_reward_model(config, preferences, KEY, final_only=final_only, **settings)
    model.save(tmp_path / "own.npz")
    model = rewards.load_reward_model(tmp_path / "own.npz", network=Clock())
    assert model.score(played).tolist() == [score] * 4
    with pytest.raises(ValueError, match=r"obs has shape \(4, 6, 1\), but this reward model needs"):
        model.score(played.replace(obs=played.obs[..., :1]))
    padded = played.replace(obs=played.obs.at[:, 4:].set(jnp.nan))  # as a bad token would embed
    slopes = jax.jit(jax.grad(lambda model, data: model.score(data).sum()))(model, padded)
    assert all_finite(slopes)
    metrics = jax.jit(make_train(config.replace(reward=model)))(KEY).metrics
    assert (metrics["learned_reward"][0], metrics["episode_return"][0]) == (score / 3, 3)
