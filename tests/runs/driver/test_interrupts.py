"""Ctrl-C in real processes, while the device is busy for minutes."""

import signal
import time

import jax
import jax.numpy as jnp
import pytest

from purejaxppo import runs
from tests.envs.test_resets import Clock
from tests.processes import ends, wait_for

ENV = "tests.runs.driver.test_interrupts:Slow"
SMALL = "--no-preset --kernel xla --num-envs 2 --num-steps 4 --num-minibatches 1 --hidden-sizes 2"

pytestmark = pytest.mark.slow


class Slow(Clock):
    """Its episodes never end, and it all but hangs after so many steps."""

    def __init__(self, after):
        self.after = after

    def step(self, key, state, action, params):
        turns = jnp.where(state[0] >= self.after, 2**31 - 1, 0)
        noise = jax.lax.fori_loop(0, turns, lambda _, x: jnp.cos(x), state[1])
        obs = jnp.stack([state[0] + 1, noise])
        return obs, obs, noise, False, False, {}


def interrupted(process, number=signal.SIGINT):
    process.send_signal(number)
    started, errors = time.monotonic(), ends(process, 128 + number)
    assert time.monotonic() - started < 20, "it waited for the device"
    return errors


def test_an_update_under_way_is_given_up_and_the_last_is_saved(launch, tmp_path):
    run, table = tmp_path / "run", tmp_path / "run/metrics.csv"
    line = f"train {ENV} {SMALL} --env-kwargs.after 12 --total-timesteps 80 --out {run}"
    process = launch(*line.split())
    wait_for(process, lambda: table.exists() and table.read_text().count("\n") == 4)
    errors = interrupted(process)
    assert "Saved after update 3" in errors
    assert "Compiling..." in errors
    assert runs.load(run, config={"env": ENV})[1].update_index == 3


def test_an_evaluation_stops_and_leaves_the_run_whole(launch, tmp_path):
    run = tmp_path / "run"
    line = f"train {ENV} {SMALL} --env-kwargs.after 50 --total-timesteps 16 --out {run}"
    process = launch(*line.split())
    assert any(line.startswith("Evaluating 128 episodes") for line in process.stderr)
    time.sleep(5)  # past its compile, as a rule; either must stop
    interrupted(process)
    assert runs.load(run, config={"env": ENV})[1].update_index == 2


def test_a_sweep_keeps_the_agents_that_it_was_scoring(launch, tmp_path):
    sweep = tmp_path / "sweep"
    line = f"sweep {ENV} {SMALL} --env-kwargs.after 50 --total-timesteps 16 --vary gamma=0.5,1"
    process = launch(*line.split(), "--out", sweep)
    assert any(line.startswith("100%") for line in process.stderr)
    assert "Saved" in interrupted(process, signal.SIGTERM)
    assert len(list(sweep.glob("batches/*/*.checkpoint/checkpoint.json"))) == 1
