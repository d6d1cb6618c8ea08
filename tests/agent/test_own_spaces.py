"""A policy and its exports give actions as the environment's own space has them."""

import gymnasium
import jax
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces

from purejaxppo import load_policy, make_train
from purejaxppo.envs.spaces import read_actions, read_observations
from tests.helpers import random_policy, tiny_config

KEY = jax.random.key(0)
ALL_OBS = np.int32([-2, -1, 0])


class Strict(gymnasium.Env):
    """It pays 1 for an action inside its space."""

    observation_space = spaces.Discrete(3, start=-2)

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        return -2, {}

    def step(self, action):
        return -1, float(self.action_space.contains(action)), True, False, {}


SPACES = [
    spaces.Discrete(3, start=-7),
    spaces.MultiDiscrete([[2, 3], [3, 2]], start=[[5, -9], [0, 20]]),
    spaces.MultiBinary([2, 3]),
    spaces.Box(-0.1, 0.1, (2,), np.float64),
]


@pytest.mark.slow
@pytest.mark.parametrize("space", SPACES, ids=lambda space: type(space).__name__)
def test_a_stored_policy_and_its_export_act_inside_the_space(space, tmp_path):
    random_policy(tiny_config(Strict(space))).save(tmp_path / "policy.npz")
    policy = load_policy(tmp_path / "policy.npz")
    sampled = jax.jit(policy.act)(ALL_OBS.repeat(20), KEY)
    assert all(space.contains(action) for action in np.asarray(sampled))
    policy.export(tmp_path / "policy.stablehlo")
    exported = jax.export.deserialize((tmp_path / "policy.stablehlo").read_bytes())
    np.testing.assert_allclose(exported.call(ALL_OBS), jax.jit(policy.act)(ALL_OBS), atol=1e-6)


@pytest.mark.slow
def test_onnx_gives_one_array_with_its_starts(tmp_path):
    random_policy(tiny_config(Strict(SPACES[1]))).export(tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    (actions,) = session.run(["action"], {"obs": ALL_OBS})
    assert [SPACES[1].contains(action) for action in actions] == [True] * 3


@pytest.mark.slow
def test_training_stays_inside_bounds_that_float32_cannot_hold():
    space = spaces.Box(np.array([-0.1, 0.1]), np.array([0.1, 0.1]), dtype=np.float64)
    metrics = jax.jit(make_train(tiny_config(Strict(space), total_timesteps=32)))(KEY).metrics
    assert metrics["episode_return"].tolist() == [1]


def test_bounds_are_rounded_inwards_and_infinite_ones_stay():
    low, high = np.array([-0.1, -np.inf, -1e300, 1]), np.array([0.1, np.inf, 1e300, 2])
    actions = read_actions(spaces.Box(low, high, dtype=np.float64))
    assert (np.float64(actions.low) >= low).all()
    assert (np.float64(actions.high) <= high).all()
    assert actions.bounded.tolist() == [True, False, False, True]
    assert (actions.low[3], actions.high[3]) == (1, 2)


def test_a_discrete_observation_is_counted_from_its_start():
    (field,) = read_observations(Strict.observation_space).fields
    assert field.features(ALL_OBS[:, None]).tolist() == np.eye(3).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Minesweeper-v0", "RubiksCube-v0"])
def test_jumanji_takes_a_policys_action_as_it_is(name, tmp_path):
    env = pytest.importorskip("jumanji").make(name)
    policy = random_policy(tiny_config(env))
    obs = jax.jit(env.reset)(jax.random.PRNGKey(0))[1].observation
    if hasattr(obs, "action_mask"):
        obs = obs._replace(action_mask=jax.numpy.zeros_like(obs.action_mask).at[3, 7].set(True))
        policy.export(tmp_path / "policy.onnx")  # which is checked as it is written
        assert policy.act(obs).tolist() == [3, 7]
    assert env.action_spec.validate(policy.act(obs)).shape == env.action_spec.shape
