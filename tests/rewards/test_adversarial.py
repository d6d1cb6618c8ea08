import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purejaxppo import GRU, make_sharded_trainer, make_train, make_trainer, rewards
from purejaxppo.rewards import AIRL, GAIL
from tests.helpers import (
    all_finite,
    assert_close,
    assert_same_bits,
    keys,
    pick,
    random_policy,
    tiny_config,
)
from tests.probes import Everything, Probe, Target, box, discrete

KEY = jax.random.key(0)
CUES = np.float32([[-1, 0, 0], [1, 0, 0]])
SMALL = {
    "inputs": ("obs", "action"),
    "hidden_sizes": (8,),
    "steps": 4,
    "batch_size": 64,
    "learning_rate": 0.02,
}
ONE_STEP = tiny_config(Probe(), env_params={"length": 1}, num_envs=16, total_timesteps=12_800)
both = pytest.mark.parametrize("method", [GAIL, AIRL])


def matches_the_cue(config, chance=1.0):
    def expert(obs, key):
        return jnp.int32((obs[0] > 0) == jax.random.bernoulli(key, chance))

    return rewards.record(config, expert, KEY, 4000, max_steps=1)


@both
@pytest.mark.slow
def test_it_imitates_whatever_the_environment_pays(method):
    config = ONE_STEP.replace(reward=method(matches_the_cue(ONE_STEP), **SMALL), learning_rate=0.02)
    scrambled = {
        "match_reward": jnp.array([1.0, -7.0, jnp.nan]),
        "reward": jnp.array([0, 3e4, 1.0]),
    }
    state, metrics = jax.jit(jax.vmap(make_train(config), (None, None, 0)))(KEY, None, scrambled)
    assert metrics["episode_return"][0, -1] > 0.9
    assert not metrics["skipped_steps"].any()
    learned = state.params, state.return_moments, rewards.learned_reward(state)
    for other in (1, 2):
        assert_same_bits(pick(learned, other), pick(learned, 0))


@pytest.mark.slow
@both
def test_against_a_fixed_policy_the_reward_is_the_known_best_discriminators(method):
    stage = method(
        matches_the_cue(ONE_STEP, 0.8), **SMALL | {"batch_size": 512, "learning_rate": 0.005}
    )
    config = ONE_STEP.replace(
        reward=stage, learning_rate=0, num_envs=256, total_timesteps=2048 * 150
    )
    config = config.replace(update_epochs=1)
    _, model, _ = jax.jit(lambda key: rewards.imitate(config, key))(KEY)
    right, wrong = (model(CUES, np.array(actions)) for actions in ([0, 1], [1, 0]))
    if method is GAIL:  # log(1 + expert / policy)
        assert_close((right, wrong), (np.log([2.6, 2.6]), np.log([1.4, 1.4])), atol=0.07)
    else:  # the expert's log-probability, up to a term for each state
        assert_close(right - wrong, np.log([4.0, 4.0]), atol=0.2)


@both
@pytest.mark.slow
def test_continuous_actions_are_judged_as_they_are_carried_out(method):
    """The expert is at a bound, which half of any Gaussian around it would overshoot."""
    params = {"low": jnp.full((2, 2), 10.0), "high": jnp.full((2, 2), 30.0)}
    config = ONE_STEP.replace(env=Target(), env_params=params, learning_rate=0.02)
    target = jnp.array([[30.0, 15], [20, 10]])

    def expert(obs, key):
        return jnp.clip(target + 2 * jax.random.normal(key, (2, 2)), 10, 30)

    config = config.replace(
        reward=method(rewards.record(config, expert, KEY, 500, max_steps=1), **SMALL)
    )
    policy, _, _ = jax.jit(lambda key: rewards.imitate(config, key))(KEY)
    assert_close(policy.act(np.ones(1)), target, atol=2.5)


class Leaving:
    """Action 1 ends the episode, which otherwise lasts ten steps."""

    auto_reset = False

    def observation_space(self, params):
        return box(0, 1, (1,))

    def action_space(self, params):
        return discrete(2)

    def reset(self, key, params):
        return jnp.ones(1), 0

    def step(self, key, time, action, params):
        return jnp.ones(1), time + 1, 0.0, action == 1, time >= 9, {}


@both
@pytest.mark.slow
def test_the_sign_of_the_reward_does_not_decide_whether_to_stay(method):
    config = ONE_STEP.replace(env=Leaving(), env_params=None, learning_rate=0.02)

    def length_after_imitating(action):
        played = rewards.record(config, lambda obs, key: action, KEY, 100, max_steps=10)
        return rewards.imitate(config.replace(reward=method(played, **SMALL)), KEY)[2][
            "episode_length"
        ]

    stays, leaves = jax.jit(jax.vmap(length_after_imitating))(jnp.arange(2))[:, -1]
    assert stays > 9
    assert leaves < 1.1


@pytest.mark.devices(2)
@pytest.mark.slow
def test_it_takes_every_kind_of_space_on_several_devices():
    config = tiny_config(Everything("multi-masked"), network=GRU(size=4), total_timesteps=64)
    played = jax.jit(lambda x: rewards.record(config, x, KEY, max_steps=3))(random_policy(config))
    played.obs.pop("privileged")
    config = config.replace(
        reward=AIRL(played, **SMALL | {"inputs": ("obs", "action", "next_obs")})
    )
    state, metrics = jax.jit(make_sharded_trainer(config, *[min(jax.device_count(), 2)] * 2).train)(
        keys(1)
    )
    assert all_finite((state.extensions, metrics["discriminator_loss"]))
    assert not metrics["skipped_steps"].any()
    for leaf in jax.tree.leaves(state.extensions):
        assert_same_bits(leaf.addressable_shards[0].data, leaf.addressable_shards[-1].data)


def test_what_makes_no_sense_is_refused():
    played = rewards.Trajectories(np.zeros((1, 2, 3)), np.zeros((1, 1)), np.ones(1))
    with pytest.raises(ValueError, match="no array terminated"):
        GAIL(played)
    played = played.replace(terminated=np.ones(1))
    with pytest.raises(ValueError, match="Q-learning"):
        make_trainer(ONE_STEP.replace(reward=AIRL(played), algorithm="q_learning"))
    with pytest.raises(ValueError, match="Expected Trajectories"):
        GAIL("demonstrations.npz")
    with pytest.raises(ValueError, match="Did you mean 'action'"):
        GAIL(played, inputs=["actions"])
    with pytest.raises(ValueError, match="can't be recurrent"):
        GAIL(played, network="gru")
    with pytest.raises(ValueError, match="needs a config with reward=GAIL"):
        rewards.imitate(ONE_STEP, KEY)
