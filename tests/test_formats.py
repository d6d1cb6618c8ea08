"""Files that released versions wrote. They are never made again: each must keep opening."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from purejaxppo import load_policy, make_trainer, runs
from tests.helpers import assert_close

VERSIONS = sorted((Path(__file__).parent / "data").glob("format-*"))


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

    unbroken = np.genfromtxt(folder / "unbroken.csv", delimiter=",", names=True)
    metrics = runs.read_metrics(runs.resume(run))
    for name in ("step", "episode_return", "value_loss", "learning_rate"):
        assert_close(metrics[name].T.ravel(), unbroken[name], rtol=1e-3)


@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
def test_a_stored_sweep_resumes(folder, tmp_path):
    """It has one finished batch, one under way, and one to come."""
    sweep = runs.resume(shutil.copytree(folder / "sweep", tmp_path / "sweep"))
    paths = sweep / "scores.csv", folder / "sweep-scores.csv"
    assert_close(*(np.loadtxt(path, delimiter=",", skiprows=1) for path in paths), rtol=1e-3)
