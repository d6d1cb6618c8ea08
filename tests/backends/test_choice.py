import json

import flax.linen as nn
import jax
import pytest

from purejaxppo import make_sharded_trainer, make_train, runs
from purejaxppo.backends.choice import MAX_AUTO_WIDTH
from purejaxppo.backends.cpu import library
from purejaxppo.backends.cpu.library import FORWARD, KernelUnavailableError
from purejaxppo.cli import main
from purejaxppo.scaling.sharding import Programs
from tests.helpers import tiny_config
from tests.probes import Everything, Probe

pytestmark = pytest.mark.usefixtures("kernel_is_built")

CONFIG = tiny_config(Probe())


class Linear(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return nn.Dense(2)(obs), nn.Dense(1)(obs)[:, 0]


@pytest.mark.slow
@pytest.mark.parametrize(("setting", "used"), [("auto", True), ("fused", True), ("xla", False)])
def test_the_setting_decides_what_the_program_calls(setting, used):
    program = jax.jit(make_train(CONFIG.replace(kernel=setting))).lower(jax.random.key(0))
    assert (FORWARD in program.as_text()) == used


def plan_of(config):
    return Programs(make_sharded_trainer(config, 1), 1).plan()


def assert_plain_because(reason, config=CONFIG):
    plan = plan_of(config)
    assert (plan.level, plan.kernel) == ("none", None)
    assert reason in plan.reason
    with pytest.raises(ValueError, match=f"kernel='fused'.*{reason}.*kernel='xla'"):
        make_train(config.replace(kernel="fused"))


def test_a_users_network_takes_the_plain_path():
    assert_plain_because("the built-in networks", CONFIG.replace(network=Linear()))


def test_an_edited_network_takes_the_plain_path(monkeypatch):
    monkeypatch.setattr("flax.linen.tanh", jax.numpy.sin)
    assert_plain_because("has been edited")


def test_privileged_observations_beside_a_shared_trunk_take_the_plain_path():
    assert_plain_because("privileged", tiny_config(Everything("discrete"), shared_trunk=True))


def test_tpus_take_the_plain_path(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    assert_plain_because("the device is a TPU")


def test_an_algorithm_can_declare_higher_derivatives():
    assert_plain_because("second or forward-mode", CONFIG.replace(algorithm="trpo"))


def test_a_failed_build_takes_the_plain_path(monkeypatch):
    def unavailable():
        raise KernelUnavailableError("the dog ate it")

    monkeypatch.setattr(library, "instruction_sets", unavailable)
    assert_plain_because("the dog ate it")


@pytest.mark.slow
def test_very_wide_layers_are_fused_only_on_request():
    config = CONFIG.replace(hidden_sizes=(MAX_AUTO_WIDTH + 1,))
    assert not plan_of(config).kernel
    assert plan_of(config.replace(kernel="fused")).kernel


def test_a_dry_run_fails_as_the_run_would_without_a_compiler(monkeypatch, capsys):
    def unavailable():
        raise KernelUnavailableError("no C++ compiler was found")

    monkeypatch.setattr(library, "instruction_sets", unavailable)
    main(["train", "CartPole-v1", "--dry-run"])
    with pytest.raises(SystemExit, match="2"):
        main(["train", "CartPole-v1", "--dry-run", "--kernel", "fused"])
    assert "no C++ compiler was found" in capsys.readouterr().err


@pytest.mark.slow
def test_info_says_when_only_the_layers_are_the_kernels(capsys):
    main(["info", "Pendulum-v1", "--hidden-sizes", "8", "--algorithm", "a2c"])
    (path,) = (x for x in capsys.readouterr().out.splitlines() if x.startswith("path"))
    assert "plain JAX for the loss" in path
    assert "algorithm='ppo'" in path


@pytest.mark.slow
def test_the_log_and_the_record_show_an_edited_loss(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr("purejaxppo.algorithms.ppo.approx_kl", lambda log_ratio: -log_ratio)
    run = runs.train(CONFIG, tmp_path, progress=True)
    path = json.loads((run / "config.json").read_text())["versions"]["path"]
    assert "PPO's update has been edited" in path
    assert path in " ".join(capsys.readouterr().err.split())
