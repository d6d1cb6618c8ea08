"""What a run does for a GPU, a TPU or several hosts, with stand-ins for what a CPU lacks."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

from purejaxppo import runs
from purejaxppo.checkpoints import folder
from purejaxppo.cli import main
from purejaxppo.runs.analysis import evaluation
from purejaxppo.runs.driver.versions import check_changes
from purejaxppo.runs.store import agents
from purejaxppo.runs.store.folder import open_run
from purejaxppo.scaling import sharding
from purejaxppo.util.platforms import DETERMINISTIC
from tests.helpers import assert_close, assert_same_bits, tiny_config

CONFIG = tiny_config("tests.probes:Probe", env_params={"match_reward": 1.0}, kernel="xla")
OWN = {"env": CONFIG.env}


@pytest.fixture(scope="module")
def spread(tmp_path_factory):
    """Five agents on two devices."""
    return runs.train(CONFIG, tmp_path_factory.mktemp("runs") / "spread", seeds=5, devices=2)


@pytest.mark.slow
@pytest.mark.devices(2)
def test_a_state_that_would_crowd_a_device_is_loaded_on_the_host(spread, monkeypatch):
    _, fitting = runs.load(spread, config=OWN)
    monkeypatch.setattr(folder, "_device_bytes", lambda: 1000)
    _, large = runs.load(spread, config=OWN)
    assert all(isinstance(x, jax.Array) for x in jax.tree.leaves(fitting))
    assert all(isinstance(x, np.ndarray) for x in jax.tree.leaves(large))
    assert_same_bits(large, fitting)


@pytest.mark.slow
@pytest.mark.devices(2)
def test_agents_are_evaluated_as_many_at_a_time_as_a_device_trained(spread, monkeypatch):
    sizes, choose = [], agents.pick_agents
    monkeypatch.setattr(
        evaluation, "pick_agents", lambda x, at: sizes.append(len(at)) or choose(x, at)
    )
    found = runs.evaluate(spread, num_episodes=40, greedy=False, config=OWN)
    assert sizes == [3, 3]

    trainer, state = agents.open_agents(open_run(spread), OWN, best=False)
    play = jax.vmap(
        lambda state, key: trainer.evaluate(state, agents.evaluation_key(key), 40, False)
    )
    assert_close(found, jax.jit(play)(state, agents.seed_keys(open_run(spread))))
    assert len(np.unique(found.returns, axis=0)) == 5


@pytest.mark.slow
def test_a_run_compiles_with_its_platforms_options(tmp_path, monkeypatch):
    monkeypatch.setattr(sharding, "compiler_options", lambda platform: {"no_such_option": True})
    with pytest.raises(jax.errors.JaxRuntimeError, match="no_such_option"):
        runs.train(CONFIG, tmp_path)


@pytest.mark.parametrize(("flags", "warns"), [("", True), (DETERMINISTIC, False)])
def test_a_resume_on_a_gpu_says_what_the_same_bits_need(flags, warns, monkeypatch, caplog):
    monkeypatch.setenv("XLA_FLAGS", flags)
    check_changes(None, {"versions": {}}, SimpleNamespace(platform="gpu", layout={}), {})
    assert (DETERMINISTIC in caplog.text) == warns


@pytest.mark.parametrize(
    "command", ["train CartPole-v1", "sweep CartPole-v1 --vary gamma=1", "resume x"]
)
def test_several_hosts_get_no_compile_cache(command, monkeypatch):
    calls = []
    monkeypatch.setattr("purejaxppo.cli.startup.use_compile_cache", lambda: calls.append(1))
    for flags, expected in (("--process-id 0", 0), ("--devices 64", 1)):  # both are refused later
        with pytest.raises(SystemExit):
            main([*command.split(), *flags.split()])
        assert len(calls) == expected
