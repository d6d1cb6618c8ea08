import re
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purejaxppo import GRU, rewards
from purejaxppo.rewards.data import on_device, random_steps
from tests.helpers import assert_close, assert_same_bits, random_policy, tiny_config
from tests.probes import Everything, Probe, Target

KEY = jax.random.key(0)
CONFIG = tiny_config(Probe())
ARRAYS = {
    "obs": np.zeros((4, 6, 3)),
    "actions": np.zeros((4, 5), int),
    "lengths": np.array([5, 2, 1, 5]),
    "pairs": np.array([[0, 1], [2, 3]]),
    "labels": np.array([1, 0.5]),
}


def with_entry(name, value):
    array = ARRAYS[name].astype(float)
    array[(1,) * array.ndim] = value
    return {name: array}


@cache
def nested_recording():
    config = tiny_config(Everything("multi-masked"), network=GRU(size=4))
    record = jax.jit(
        lambda policy: rewards.record(config, policy, KEY, 50, greedy=False, max_steps=5)
    )
    return config, record(random_policy(config))


def test_a_recording_has_each_step_the_last_observation_and_zeros_after_it():
    config = CONFIG.replace(env_params={"length": 3, "clock": 1.0, "match_reward": 5.0})
    played = rewards.record(config, lambda obs, key: jnp.int32(obs[0] > 0), KEY, 8, max_steps=5)
    assert played.obs[0, :, 1].tolist() == [0, 1, 2, 3, 0, 0]
    np.testing.assert_array_equal(played.actions[:, 0], played.obs[:, 0, 0] > 0)
    assert 0 < played.actions[:, 0].sum() < 8
    assert (played.lengths.tolist(), played.returns.tolist()) == ([3] * 8, [8] * 8)
    assert played.terminated.all()
    cut = rewards.record(config, lambda obs, key: 0, KEY, 1, max_steps=2)
    assert (cut.lengths[0], cut.terminated[0], cut.obs[0, -1, 1]) == (2, False, 2)
    with pytest.raises(ValueError, match="no time limit, so set max_steps"):
        rewards.record(config, lambda obs, key: 0, KEY)
    with pytest.raises(ValueError, match=r"action of shape \[1\], but this environment takes \[\]"):
        rewards.record(config, lambda obs, key: obs[:1], KEY, max_steps=1)


@pytest.mark.slow
def test_nested_trajectories_come_back_from_a_file_without_needless_padding(tmp_path):
    _, played = nested_recording()
    assert set(played.lengths.tolist()) == {1, 2, 3}
    rewards.simulate_preferences(played, KEY).save(tmp_path / "a.npz")
    assert {"obs.sensors.pixels", "obs.pair.1", "actions.0"} < set(np.load(tmp_path / "a.npz"))
    expected = played.replace(
        obs=jax.tree.map(lambda x: x[:, :4], played.obs),
        actions=jax.tree.map(lambda x: x[:, :3], played.actions),
    )
    assert_same_bits(rewards.load_demonstrations(tmp_path / "a.npz"), expected)
    assert_same_bits(
        rewards.load_preferences(tmp_path / "a.npz"), rewards.simulate_preferences(expected, KEY)
    )


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        (
            {"obs": np.zeros((4, 5, 3))},
            "obs must have shape [trajectories, steps + 1, ...], here [4, 6,",
        ),
        ({"actions": np.zeros(4)}, "actions must have shape"),
        ({"actions": None}, "no array actions"),
        ({"labels": None}, "no array labels"),
        ({"terminate": np.ones(4)}, "Did you mean 'terminated'"),
        ({"terminated": np.ones((4, 5))}, "terminated must have shape [trajectories]"),
        ({name: x[:0] for name, x in ARRAYS.items()}, "lengths is empty"),
        ({"pairs": np.zeros((0, 2))}, "pairs is empty"),
        ({"obs": np.array([{}, {}])}, "array obs can't be read"),
        ({"lengths": np.array(["a"] * 4)}, "lengths must be an array of numbers"),
        ({"obs.x": ARRAYS["obs"]}, "obs is an array, and has parts"),
        ({"format_version": 2}, "format_version is 2"),
        (with_entry("obs", np.nan), "obs[1, 1, 1] is nan"),
        (with_entry("obs", 1e300), "obs[1, 1, 1] is 1e+300"),
        (
            with_entry("lengths", 6),
            "lengths[1] is 6.0, but its values must be whole numbers from 1 to 5",
        ),
        (with_entry("pairs", 4), "pairs[1, 1] is 4"),
        (with_entry("labels", -1), "labels[1] is -1"),
    ],
)
def test_a_bad_file_is_refused_by_the_name_of_the_array(changes, problem, tmp_path):
    np.savez(tmp_path / "a.npz", **{x: y for x, y in (ARRAYS | changes).items() if y is not None})
    with pytest.raises(ValueError, match=rf"a\.npz: .*{re.escape(problem)}"):
        rewards.load_preferences(tmp_path / "a.npz")


@pytest.mark.parametrize(("contents", "problem"), [(b"", "empty.*obs"), (b"obs,actions", "not an")])
def test_what_is_no_archive_is_refused(contents, problem, tmp_path):
    (tmp_path / "a.npz").write_bytes(contents)
    with pytest.raises(ValueError, match=problem):
        rewards.load_demonstrations(tmp_path / "a.npz")


@pytest.mark.parametrize(
    ("env", "changes", "problem"),
    [
        (
            Probe(),
            {"obs": np.zeros((4, 6, 2))},
            "obs has shape (4, 6, 2), but this environment needs (4, 6, 3)",
        ),
        (Probe(), {"obs": {"x": ARRAYS["obs"]}}, "needs an array obs, but there is only obs.x"),
        (Probe(), with_entry("actions", 2), "actions[1, 1] is 2.0, but its values must be whole"),
        (
            Target(),
            {"obs": np.zeros((4, 6, 1)), "actions": np.zeros((4, 5, 2, 2))},
            "actions[0, 0, 0, 0] is 0.0",
        ),
    ],
)
def test_data_from_another_environment_is_refused(env, changes, problem):
    data = rewards.Trajectories(*map((ARRAYS | changes).get, ("obs", "actions", "lengths")))
    with pytest.raises(ValueError, match=re.escape(problem)):
        rewards.clone(tiny_config(env), data, KEY)


def test_an_illegal_action_is_refused():
    config, played = nested_recording()
    with pytest.raises(ValueError, match=r"actions\.0\[.*legal under the action_mask"):
        rewards.clone(
            config, played.replace(actions=(1 - played.actions[0], played.actions[1])), KEY
        )


def test_steps_are_drawn_evenly_and_never_from_the_padding():
    data = on_device(rewards.Trajectories(ARRAYS["obs"], ARRAYS["actions"], ARRAYS["lengths"]))
    counts = np.zeros((4, 5))
    np.add.at(counts, random_steps(data, KEY, 130_000), 1)
    assert_close(counts, 1e4 * (np.arange(5) < ARRAYS["lengths"][:, None]), rtol=0.04)
