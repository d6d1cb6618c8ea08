import json
import os
import re
import subprocess
import sys
from pathlib import Path

import gymnax
import jax
import jax.numpy as jnp
import pytest

from purejaxppo import TRPO, Config, make_train, make_trainer, preset
from purejaxppo.cli import main
from purejaxppo.config.records import to_record
from purejaxppo.envs import make_env
from purejaxppo.presets import TUNED, find_preset
from tests.helpers import keys
from tests.probes import Probe, Target, box

pytestmark = pytest.mark.usefixtures("optimised")

NAMES = [name for name in gymnax.registered_envs if not name.startswith("MNIST")]  # it downloads
BUDGETS = {"CartPole-v1": 1e5, "Pendulum-v1": 3e5, "MountainCarContinuous-v0": 2e5}


@pytest.mark.slow
def test_every_gymnax_environment_gets_settings_that_build():
    configs = {name: preset(name.lower()) for name in NAMES}
    for name, config in configs.items():
        assert make_trainer(config.replace(kernel="xla")).config.env == name
    ending = {name.partition("-")[0] for name in NAMES if make_env(name).traits.ends_at_limit}
    assert ending == {
        *("BernoulliBandit", "DiscountingChain", "Freeway"),
        *("GaussianBandit", "MetaMaze", "PointRobot"),
    }


@pytest.mark.parametrize("name", TUNED)
def test_a_tuned_preset_keeps_to_its_budget_and_is_documented(name):
    config = preset(name)
    assert config.total_timesteps <= BUDGETS.get(name, 1e7 if re.search("MinAtar|/", name) else 1e6)
    assert config.env_params is None
    assert set(config.env_kwargs or ()) <= {"action_repeat"}  # which keeps the task's returns
    page = (Path(__file__).parents[2] / "docs/presets.md").read_text()
    assert re.search(rf"\| {name}(, \w+)? \| {config.num_updates * config.batch_size:,} \|", page)


@pytest.mark.slow
def test_the_cartpole_preset_solves_it():
    config = preset("CartPole-v1")

    def score(key):
        return make_trainer(config).evaluate(make_train(config)(key).state, key, 16).returns.mean()

    assert jnp.median(jax.jit(jax.vmap(score))(keys(5, seed=11))) >= 495


class Camera(Probe):
    def __init__(self, shape, dtype):
        self.shape, self.dtype = shape, dtype

    def observation_space(self, params):
        return box(0, 255, self.shape)

    def observe(self, state, params):
        return jnp.zeros(self.shape, self.dtype)


@pytest.mark.parametrize(
    ("env", "kind", "network", "normalized"),
    [
        (Probe(), "vectors and discrete", "mlp", True),
        (Target(), "vectors and continuous", "mlp", True),
        (Camera((10, 10, 4), "float32"), "grids and discrete", "mlp", False),
        (Camera((7, 7, 3), "uint8"), "grids and discrete", "mlp", True),
        (Camera((36, 64, 3), "uint8"), "pixels and discrete", "cnn", False),
    ],
)
def test_untuned_settings_follow_the_spaces(env, kind, network, normalized):
    found = find_preset({"env": env})
    config = make_trainer(found.settings | {"kernel": "xla"}).config
    assert found.spaces == f"{kind} actions"
    assert (config.network, config.normalize_obs) == (network, normalized)


@pytest.mark.slow
def test_unknown_names_are_refused():
    with pytest.raises(ValueError, match="Did you mean 'Acrobot-v1'"):
        preset("Acrobat")
    with pytest.raises(ValueError, match="Unknown algorithm 'sac'"):
        preset("Acrobot-v1", "sac")


def test_an_algorithm_object_keeps_settings_that_are_its_defaults():
    tuned, given = (to_record(preset("CartPole-v1", x)) for x in ("trpo", TRPO(max_kl=0.01)))
    assert given["algorithm.max_kl"] == 0.01 != tuned["algorithm.max_kl"]


@pytest.mark.slow
def test_the_cpu_can_be_split_after_a_tuned_preset():
    trainer = "p.make_sharded_trainer(p.preset('CartPole-v1'), devices=7)"
    command = [sys.executable, "-c", f"import purejaxppo as p; print({trainer}.mesh.size)"]
    variables = os.environ | {"JAX_PLATFORMS": "cpu"}
    assert int(subprocess.check_output(command, timeout=120, env=variables)) == 7


@pytest.fixture
def dry_run(capsys):
    def dry_run(line):
        main(["train", *line.split(), "--dry-run"])
        output = capsys.readouterr()
        return json.loads(output.out), output.err

    return dry_run


def test_flags_beat_a_file_which_beats_the_preset(dry_run, tmp_path):
    assert dry_run("acrobot-v1") == (to_record(preset("Acrobot-v1")), "")
    (file := tmp_path / "a.toml").write_text("env = 'Acrobot-v1'\ngamma = 0.5\nlr = 0.5")
    expected = preset("Acrobot-v1").replace(gamma=0.5, learning_rate=Config.learning_rate)
    assert dry_run(f"--config {file} --learning-rate 0.001")[0] == to_record(expected)
    plain = Config(env="Acrobot-v1", gamma=0.5, learning_rate=0.5)
    assert dry_run(f"--config {file} --no-preset")[0] == to_record(plain)


def test_a_preset_is_named_where_it_may_surprise(dry_run, capsys):
    assert "tuned without your changes" in dry_run("CartPole-v1 --env-params.gravity 1")[1]
    assert "tuned without your changes" in dry_run("CartPole-v1 --num-envs 512")[1]
    with pytest.raises(SystemExit):
        dry_run("CartPole-v1 --num-envs 1024")
    assert "is from the preset for CartPole-v1" in capsys.readouterr().err


def test_another_network_drops_the_presets_network_settings(dry_run):
    assert "network.size" in dry_run("MemoryChain-bsuite")[0]
    assert "network.size" not in dry_run("MemoryChain-bsuite --network mlp")[0]


def test_the_command_line_says_when_settings_are_untuned(dry_run, tmp_path):
    record, notice = dry_run("Reacher-misc")
    assert "untuned settings for vectors and continuous actions" in notice
    (file := tmp_path / "whole.json").write_text(json.dumps(record))
    assert dry_run(f"--config {file}") == (record, "")
