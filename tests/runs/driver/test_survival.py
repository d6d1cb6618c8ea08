"""One run meets every kind of death in turn, in real processes, and still ends on the same bits."""

import signal
import sys
from contextlib import suppress

import pytest

from purejaxppo import runs
from tests.helpers import assert_same_bits, without_times
from tests.processes import ends, wait_for

ENV = "tests.probes:Probe"
TRAIN = f"""train {ENV} --seeds 2 --checkpoint-seconds 0 --num-envs 4 --num-steps 8
--total-timesteps 38400 --hidden-sizes 16 --normalize-obs --env-params.match-reward 1 --kernel xla
--out"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it needs prlimit")
def test_a_run_survives_everything(launch, tmp_path):
    unbroken, run = tmp_path / "unbroken", tmp_path / "run"
    table, checkpoints = run / "metrics.csv", run / "checkpoints"
    ends(launch(*TRAIN.split(), unbroken), 0)

    def newest():
        return max(int(path.name) for path in checkpoints.glob("[0-9]*"))

    def being_written():
        with suppress(FileNotFoundError):
            return any(checkpoints.glob(".unfinished*/arrays*tmp*"))

    def resumed_past_its_rows():
        size, process = table.stat().st_size, launch("resume", run, "--env", ENV)
        wait_for(process, lambda: table.stat().st_size > size + 5000)
        return process

    assert "can't be written" in ends(launch(*TRAIN.split(), run, file_size=4000), 1)
    assert not list(checkpoints.iterdir())

    for number in (signal.SIGINT, signal.SIGTERM):
        process = resumed_past_its_rows()
        process.send_signal(number)
        assert f"purejaxppo resume {run} --env {ENV}" in ends(process, 128 + number)
        assert newest() == runs.read_metrics(run)["update"].shape[1]

    process = resumed_past_its_rows()
    with pytest.raises(ValueError, match="Another process"):
        runs.resume(run, config={"env": ENV})
    wait_for(process, being_written)
    process.kill()
    ends(process, -signal.SIGKILL)
    assert any(checkpoints.glob(".unfinished*")), "the kill missed the write"
    assert runs.load(run, config={"env": ENV})[1].update_index[0] == newest()

    for entry in tmp_path.glob("purejaxppo/programs/jit_run-*"):  # a kill can cut these short too
        entry.write_bytes(entry.read_bytes()[:100])
    process = resumed_past_its_rows()
    process.kill()
    ends(process, -signal.SIGKILL)

    full = table.stat().st_size + 12345  # in the middle of a row
    assert "too large" in ends(launch("resume", run, "--env", ENV, file_size=full), 1)
    assert table.stat().st_size == full

    errors = ends(launch("resume", run, "--env", ENV, JAX_LOG_COMPILES="1"), 0)
    assert "cache hit for 'jit_run'" in errors
    assert without_times(table) == without_times(unbroken / "metrics.csv")
    assert_same_bits(
        runs.load(run, config={"env": ENV})[1], runs.load(unbroken, config={"env": ENV})[1]
    )
    assert sorted(path.name for path in checkpoints.iterdir()) == ["1080", "1140", "1200"]
