import os
import re
import subprocess
import sys

import pytest

from purejaxppo.cli import main


def python(*args):
    result = subprocess.run([sys.executable, *args], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_defaults_solve_cartpole():
    command = "train CartPole-v1 --seeds 8 --seed 7 --total-timesteps 3e5"
    output = python("-m", "purejaxppo", *command.split())
    assert re.findall(r"^ +(\d) +[\d.]+ +[\d.]+ *$", output, re.MULTILINE) == list("01234567")
    assert float(re.search(r"interquartile mean +[\d.]+ +([\d.]+)", output)[1]) >= 475
    assert re.search(r"2,392,064 steps in .* [\d,]+ steps per second", output)


@pytest.mark.slow
def test_without_a_compiler_it_trains_and_says_so_once(tmp_path):
    command = [sys.executable, "-m", "purejaxppo", "train", "CartPole-v1", "--total-timesteps=4096"]
    bare = {"PATH": "", "CXX": "", "XDG_CACHE_HOME": str(tmp_path), "JAX_PLATFORMS": "cpu"}
    bare["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    result = subprocess.run(command, env=os.environ | bare, capture_output=True, text=True)
    assert "4,096 steps in" in result.stdout
    assert result.stderr.count("no C++ compiler was found") == 1


@pytest.mark.usefixtures("kernel_is_built")
def test_info_names_the_devices_versions_and_path(capsys):
    main(["info"])
    output = capsys.readouterr().out
    for pattern in (r"devices +\d+ x cpu", r"jax +0\.\d+", "path +the fused kernel, with"):
        assert re.search(pattern, output)


def test_help_imports_no_jax():
    script = """
import contextlib, sys
from purejaxppo.cli import main
with contextlib.suppress(SystemExit):
    main(["train", "--help"])
assert "jax" not in sys.modules
"""
    assert "--seeds" in python("-c", script)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("Cartpole", "Did you mean 'CartPole-v1'"),
        ("CartPole-v1 --seeds 0", "--seeds=0"),
        ("CartPole-v1 --seed -1", "--seed=-1"),
        ("CartPole-v1 --total-timesteps 10", "total_timesteps=10"),
        ("CartPole-v1 --total-timesteps nan", "--total-timesteps=nan"),
    ],
)
def test_bad_input_gets_one_line(args, message, capsys):
    with pytest.raises(SystemExit) as stop:
        main(["train", *args.split()])
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert stop.value.code == 2
