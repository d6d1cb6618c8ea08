"""Each algorithm through a run folder: resumed, evaluated, exported and reported."""

import shutil

import jax
import numpy as np
import onnxruntime
import pytest

from purejaxppo import load_policy, make_trainer, runs
from purejaxppo.config.algorithms import ALGORITHMS
from tests.algorithms.test_policy_gradients import Clipped
from tests.helpers import assert_close, assert_same_bits, pick, tiny_config

OTHERS = [*(name for name in ALGORITHMS if name != "ppo"), Clipped(0.3)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("algorithms")


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", OTHERS, ids=str)
def test_a_run_resumes_evaluates_and_exports(algorithm, folder):
    config = tiny_config("tests.probes:Probe", algorithm=algorithm, learning_rate=0.03)
    config = config.replace(env_params={"match_reward": 1.0}, total_timesteps=384)
    run = runs.train(config, folder / str(algorithm), seeds=2, checkpoint_seconds=0)
    own = {"env": config.env} | ({} if isinstance(algorithm, str) else {"algorithm": algorithm})
    loaded, unbroken = runs.load(run, config=own)
    assert loaded == config
    for newest in ("11", "12"):
        shutil.rmtree(run / "checkpoints" / newest)
    assert_same_bits(runs.load(runs.resume(run, config=own), config=own)[1], unbroken)
    assert set(runs.evaluate(run, num_episodes=8, config=own).returns.ravel().tolist()) <= {5, 6}

    policy, obs = (
        make_trainer(config).policy(pick(unbroken, 0)),
        np.float32([[1, 0, 0], [-1, 2, 0]]),
    )
    saved = load_policy(runs.export(run, format="npz", config=own))
    assert_same_bits(saved, policy)
    if algorithm == "q_learning":  # the others' policies differ from PPO's only in their weights
        session = onnxruntime.InferenceSession(runs.export(run, format="onnx", config=own))
        assert_close(session.run(None, {"obs": obs})[0], policy.act(obs))
    if algorithm in ("q_learning", "reinforce"):
        exported = jax.export.deserialize(runs.export(run, config=own).read_bytes())
        assert_close(exported.call(obs), policy.act(obs))
        assert (
            "algorithm" in runs.report(sorted(folder.glob("[!.]*")), folder / ".report").read_text()
        )
