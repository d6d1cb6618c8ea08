import os
import re
import subprocess
import sys

import pytest

from purejaxppo.cli import main

COMMANDS_ON_A_RUN = ("resume", "evaluate", "render", "diagnose", "report", "export")


def python(*args, **options):
    command = [sys.executable, *args]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.slow
def test_the_defaults_solve_cartpole_and_no_fault_is_found(tmp_path):
    command = "train CartPole-v1 --seeds 8 --seed 7 --total-timesteps 3e5 --no-preset"
    result = python("-m", "purejaxppo", *command.split(), cwd=tmp_path)
    assert re.findall(r"^ +(\d)(?: +[\d.]+){3} *$", result.stdout, re.M) == list("01234567")
    assert float(re.search(r"interquartile mean +[\d.]+ +([\d.]+)", result.stdout)[1]) >= 475
    assert result.stdout.endswith("No faults found.\n")
    assert re.search(r"2,392,064 steps in .* [\d,]+ steps per second", result.stderr)
    shares = re.findall(r"(?m)^ *(\d+)%  return \S+  [\d,]+ steps/s  \S+ left$", result.stderr)
    assert len(shares) < 20
    assert shares[-1] == "100"
    (run,) = (tmp_path / "runs").iterdir()
    assert f"runs/{run.name}" in result.stdout


@pytest.mark.slow
def test_without_a_compiler_it_trains_and_says_so_once(tmp_path):
    bare = {"PATH": "", "CXX": "", "XDG_CACHE_HOME": str(tmp_path), "JAX_PLATFORMS": "cpu"}
    bare["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    command = f"-m purejaxppo train tests.probes:Probe --total-timesteps=4096 --out {tmp_path}/run"
    result = python(*command.split(), env=os.environ | bare)
    assert "4,096 steps in" in result.stderr
    assert result.stderr.count("no C++ compiler was found") == 1


@pytest.mark.usefixtures("kernel_is_built")
def test_info_names_the_devices_versions_and_path(capsys):
    main(["info"])
    output = capsys.readouterr().out
    for pattern in (r"devices +\d+ x cpu", r"jax +0\.\d+", "path +the fused kernel, with"):
        assert re.search(pattern, output)
    assert "gpu kernel  not available, because JAX has no GPU" in output


def test_help_imports_no_jax():
    script = """
import contextlib, sys
from purejaxppo.cli import main
with contextlib.suppress(SystemExit):
    main(["train", "--help"])
assert "jax" not in sys.modules
"""
    assert "--seeds" in python("-c", script).stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("train Cartpole", "Did you mean 'CartPole-v1'"),
        ("train", "Name an environment"),
        ("train nowhere:Env", "'nowhere:Env' can't be imported"),
        ("train CartPole-v1 --env Acrobot-v1", "given twice"),
        ("train CartPole-v1 --seeds 0", "--seeds=0"),
        ("train CartPole-v1 --seed -1", "--seed=-1"),
        ("train CartPole-v1 --checkpoint-seconds soon", "--checkpoint-seconds='soon'"),
        ("train CartPole-v1 --total-timesteps 10", "total_timesteps=10"),
        ("train CartPole-v1 --total-timesteps nan", "total_timesteps=nan"),
        ("train CartPole-v1 --learning-rat 1", "Did you mean '--learning-rate'"),
        ("train CartPole-v1 --anneal-lr=maybe", "anneal_lr='maybe'"),
        ("train CartPole-v1 --env-params.gravty 1", "Did you mean 'gravity'"),
        ("train CartPole-v1 --config absent.toml", "absent.toml: it can't be read"),
        ("train CartPole-v1 --devices 0", "--devices=0"),
        ("train CartPole-v1 --devices 64", "64 devices are asked for"),
        ("train CartPole-v1 --devices 3 --devices-per-agent 2", "does not divide devices=3"),
        pytest.param(
            "train CartPole-v1 --devices-per-agent 3",
            "does not divide num_envs=16",
            marks=pytest.mark.devices(3),
        ),
        ("train CartPole-v1 --process-id 0", "go together"),
        ("train CartPole-v1 --coordinator here --num-processes 2 --process-id 0", "HOST:PORT"),
        ("resume x --coordinator 127.0.0.1:1 --num-processes 2 --process-id 2", "from 0 to 1"),
        ("sweep CartPole-v1", "Say what to vary"),
        ("sweep CartPole-v1 --vary gamma", "NAME=VALUES"),
        ("sweep CartPole-v1 --vary gama=0.9,1", "Did you mean 'gamma'"),
        ("sweep CartPole-v1 --vary gamma=0.9,2", "With gamma=2: gamma=2 is out of range"),
        ("sweep CartPole-v1 --vary gamma=0.9,0.9", "twice"),
        ("sweep CartPole-v1 --vary gamma=1 --vary gamma=0", "twice"),
        ("sweep CartPole-v1 --vary gamma=0.9,1 --gamma 1", "both varied and set"),
        ("sweep CartPole-v1 --vary gamma=0.9:1", "Set trials"),
        ("sweep CartPole-v1 --vary gamma=0.9:2 --trials 2", "gamma=2.0 is out of range"),
        ("sweep CartPole-v1 --vary gamma=log:0:1 --trials 2", "not a range for gamma"),
        ("sweep CartPole-v1 --vary gamma=1:0 --trials 2", "must be below"),
        ("sweep CartPole-v1 --vary num_envs=4:8 --trials 2", "list its values"),
        ("sweep CartPole-v1 --vary num_minibatches=4,7", "With num_minibatches=7"),
        ("sweep CartPole-v1 --vary env=CartPole-v1,Acrobot-v1", "env can't vary"),
        ("sweep CartPole-v1 --vary env_params.gravty=1,2", "Did you mean 'gravity'"),
        ("train CartPole-v1 --env-params.tau 1 --env-params.TAU 2", "sets 'tau' twice"),
        ("train CartPole-v1 --env-params.max-steps-in-episode 1e10", "too large"),
        ("sweep CartPole-v1 --vary env_params.max_steps_in_episode=1:1e30 --trials 2", "too large"),
        ("sweep CartPole-v1 --vary initial_std=1,2", "these actions are discrete"),
        ("sweep CartPole-v1 --algorithm trpo --vary algorithm.max_kl=-1:9 --trials 1", "=-1.0"),
        (
            "sweep CartPole-v1 --algorithm reinforce --vary env_params.max_steps_in_episode=9,999",
            "Set num_steps=999",
        ),
        ("sweep CartPole-v1 --vary gamma=0,1 --episodes 0", "--episodes=0"),
        ("train CartPole-v1 --seeds 1e9", "--seeds=1,000,000,000 is too large"),
        ("train CartPole-v1 --devices 1e9", "the limit is 65,536"),
        ("train CartPole-v1 --hidden-sizes 1e9", "the limit is 1,000,000"),
        ("train CartPole-v1 --network gru --network.size 1e9", "the limit is 1,000,000"),
        ("sweep CartPole-v1 --vary gamma=0,1 --episodes 1e9", "the limit is 10,000,000"),
        ("trian", "invalid choice: 'trian'"),
        *((f"{name} absent", "absent is not a run") for name in COMMANDS_ON_A_RUN),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(args, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit) as stop:
        main(args.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert stop.value.code == 2
    assert not list(tmp_path.iterdir())
