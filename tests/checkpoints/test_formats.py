"""Files that released versions wrote. They are never made again: each must keep opening."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from purejaxppo import load_checkpoint, load_policy, make_trainer, rewards, runs
from tests.helpers import assert_close

VERSIONS = sorted((Path(__file__).parents[1] / "data").glob("format-*"))


@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
def test_stored_policies_act_as_they_did(folder):
    for name, case in json.loads((folder / "expected.json").read_text()).items():
        policy = load_policy(folder / f"{name}.npz")
        step = jax.jit(policy.step)
        action, _ = step(case["obs"], step(case["obs"], policy.initial_carry())[1])
        assert_close(np.asarray(action), np.asarray(case["second_action"]), atol=1e-5)
        assert_close(jax.jit(policy.value)(case["obs"]), case["value"], atol=1e-5)


@pytest.mark.every_python
@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
def test_a_stored_run_opens_and_resumes(folder, tmp_path):
    run = shutil.copytree(folder / "run", tmp_path / "run")
    config, state = runs.load(run)
    policy = make_trainer(config).policy(jax.tree.map(lambda x: x[1], state))
    assert_close(
        jax.tree.leaves(policy), jax.tree.leaves(load_policy(folder / "pendulum.npz")), 0, 0
    )

    with pytest.raises(ValueError, match="precision is 'bfloat16', but was 'float32'"):
        runs.resume(run, config={"precision": "bfloat16"})
    unbroken = np.genfromtxt(folder / "unbroken.csv", delimiter=",", names=True)
    metrics = runs.read_metrics(runs.resume(run))
    for name in ("step", "episode_return", "value_loss", "learning_rate"):
        assert_close(metrics[name].T.ravel(), unbroken[name], rtol=1e-3)


@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
def test_stored_preferences_rewards_and_q_values_are_as_they_were(folder):
    expected = np.load(folder / "parts/expected.npz")
    played = rewards.load_preferences(folder / "parts/preferences.npz").trajectories
    assert_close(
        rewards.load_reward_model(folder / "parts/reward.npz").score(played), expected["scores"]
    )
    assert_close(load_policy(folder / "parts/q.npz").value(played.obs[:, 0]), expected["values"])


@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
def test_the_stored_states_of_algorithms_and_stages_open(folder):
    parts = folder / "parts"
    played = rewards.load_demonstrations(parts / "preferences.npz")
    model = rewards.load_reward_model(parts / "reward.npz")
    stages = {
        "ppo_penalty": rewards.KLPenalty(load_policy(parts / "reference.npz"), model),
        "a3c": rewards.AIRL(played, hidden_sizes=(2,)),
        "reinforce": None,
    }
    for name, stage in stages.items():
        config, state = load_checkpoint(parts / name, {"reward": stage})
        assert config.algorithm == name
        total = sum(
            np.abs(x).sum(dtype=float)
            for x in jax.tree.leaves((state.algorithm_state, state.reward_state))
        )
        assert_close(total, np.load(parts / "expected.npz")[name])


@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
def test_a_stored_sweep_resumes(folder, tmp_path):
    """It has one finished batch, one under way, and one to come."""
    sweep = runs.resume(shutil.copytree(folder / "sweep", tmp_path / "sweep"))
    paths = sweep / "scores.csv", folder / "sweep-scores.csv"
    assert_close(*(np.loadtxt(path, delimiter=",", skiprows=1) for path in paths), rtol=1e-3)


def test_a_32_bit_run_goes_on_in_64_bit_mode(tmp_path):
    run = shutil.copytree(VERSIONS[0] / "run", tmp_path / "run")
    with jax.enable_x64(), pytest.warns(UserWarning, match="without JAX_ENABLE_X64"):
        runs.resume(run)
    unbroken = np.genfromtxt(VERSIONS[0] / "unbroken.csv", delimiter=",", names=True)
    assert runs.read_metrics(run)["step"].size == len(unbroken)
