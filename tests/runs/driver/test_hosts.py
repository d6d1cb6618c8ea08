"""Two real processes, joined on 127.0.0.1."""

import shutil
import signal
import socket
import time

import jax
import pytest

from purejaxppo import runs
from purejaxppo.cli import main
from tests.helpers import assert_same_bits, without_times
from tests.processes import ends, wait_for

pytestmark = pytest.mark.slow

ENV = "tests.probes:Probe"
SETTINGS = f"""{ENV} --num-envs 4 --num-steps 8 --hidden-sizes 16 --normalize-obs
--env-params.match-reward 1 --checkpoint-seconds 0 --kernel xla --update-epochs 1
--num-minibatches 2 --no-preset --learning-rate 0.03"""
CPU = {"JAX_PLATFORMS": "cpu"}


@pytest.fixture
def launch_two(launch):
    def launch_two(line, extra_for_second=""):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            line += f" --coordinator 127.0.0.1:{free.getsockname()[1]} --num-processes 2"
        lines = (f"{line} --process-id 0", f"{line} --process-id 1 {extra_for_second}")
        return [launch(*line.split(), **CPU) for line in lines]

    return launch_two


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="it compares with a run in this process")
def test_one_agent_on_two_hosts_survives_the_death_of_either(launch_two, tmp_path):
    unbroken, run = tmp_path / "unbroken", tmp_path / "run"
    table, resume = run / "metrics.csv", f"resume {run} --env {ENV}"
    train = f"train {SETTINGS} --total-timesteps 2560 --seeds 2 --devices-per-agent 2 --out"
    main([*train.split(), str(unbroken)])

    def trained_a_while(line):
        size, processes = table.stat().st_size if run.exists() else 0, launch_two(line)
        wait_for(processes[0], lambda: table.exists() and table.stat().st_size > size + 1500)
        return processes

    for line, victim in ((f"{train} {run}", 1), (resume, 0)):
        processes = trained_a_while(line)
        processes[victim].kill()
        killed_at, survivor = time.monotonic(), processes[1 - victim]
        errors = survivor.communicate(timeout=150)[1]
        assert survivor.returncode != 0
        assert time.monotonic() - killed_at < 100
        # JAX ends a process by itself if it misses process 0 first.
        ours = "has lost contact with another" in errors and f"purejaxppo {resume}" in errors
        assert ours or (victim == 0 and "another task died" in errors), errors

    first, second = trained_a_while(resume)
    second.send_signal(signal.SIGTERM)
    assert "Saved after update" in ends(first, 143)
    assert "Saved after update" not in ends(second, 143)
    stopped = tmp_path / "stopped"
    done = runs.read_metrics(run)["update"].shape[1]
    assert runs.load(run, config={"env": ENV})[1].update_index.tolist() == [done] * 2
    shutil.copytree(run, stopped)

    for process in launch_two(resume):
        ends(process, 0)
    assert without_times(table) == without_times(unbroken / "metrics.csv")
    assert_same_bits(*(runs.load(path, config={"env": ENV})[1] for path in (run, unbroken)))

    metrics = runs.read_metrics(runs.resume(stopped, config={"env": ENV}, devices=1))
    assert metrics["episode_return"].shape == (2, 80)
    assert metrics["episode_return"][:, -10:].mean() > 5.7


def test_a_physics_task_trains_on_two_hosts(launch_two, tmp_path):
    line = "train playground/PendulumSwingup --no-preset --kernel xla --num-envs 4 --num-steps 4"
    line += f" --total-timesteps 32 --devices-per-agent 2 --out {tmp_path}"
    for process in launch_two(line):
        ends(process, 0)
    assert runs.read_metrics(tmp_path)["update"].shape == (1, 2)


def test_a_sweep_on_two_hosts_is_killed_and_goes_on(launch_two, tmp_path):
    folder = tmp_path / "sweep"
    line = f"sweep {SETTINGS} --total-timesteps 1280 --vary env_params.reward=1,10,100 --seeds 1"
    line += f" --fresh-seeds 2 --devices 4 --out {folder}"
    for process in launch_two(line, "--gamma 0.5"):
        assert "in process 0, but" in ends(process, 2)
    assert not folder.exists()

    processes = launch_two(line)
    wait_for(processes[0], lambda: any(folder.glob("batches/*/*.checkpoint/checkpoint.json")))
    for process in processes:
        process.kill()
        process.wait()
    assert not list(folder.glob("batches/*/*.npz"))
    for process in launch_two(f"resume {folder} --env {ENV}"):
        ends(process, 0)
    rows = [row.split(",") for row in (folder / "ranking.csv").read_text().splitlines()[1:]]
    assert [(row[1], float(row[2]) // 5) for row in rows] == [("100", 100), ("10", 10), ("1", 1)]
