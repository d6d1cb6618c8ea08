"""Run folders, in one process. `test_survival.py` uses real ones."""

import json
import shutil
from collections import namedtuple

import jax
import numpy as np
import pytest
from PIL import Image

from purejaxppo import load_policy, make_train, make_trainer, runs
from purejaxppo.cli import main
from purejaxppo.runs.store.metrics_file import MetricsWriter
from tests.helpers import assert_same_bits, keys, tiny_config, without_times
from tests.probes import Probe

CONFIG = tiny_config(
    "tests.probes:Probe",
    env_params={"length": 4, "match_reward": 1.0},
    normalize_obs=True,
    learning_rate=0.03,
)
OPTIONS = {"seeds": 3, "seed": 5, "checkpoint_seconds": 0}
OWN, NAMED = {"env": CONFIG.env}, ["--env", CONFIG.env]
LOGGED = []


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "finished"
    return runs.train(CONFIG, out, **OPTIONS, callback=LOGGED.append)


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.slow
def test_a_run_holds_what_the_one_call_gives(finished):
    expected = jax.jit(jax.vmap(make_train(CONFIG)))(keys(3, seed=5))
    config, state = runs.load(finished, config=OWN)
    assert config == CONFIG
    assert_same_bits(state, expected.state)

    metrics = runs.read_metrics(finished)
    del metrics["wall_time"]
    assert metrics.pop("step").tolist() == [[32, 64, 96, 128]] * 3
    np.testing.assert_array_equal([metrics.pop("seed"), metrics.pop("update")], np.indices((3, 4)))
    assert_same_bits(jax.tree.map(np.float32, metrics), expected.metrics)

    metadata = json.loads((finished / "config.json").read_text())
    assert (metadata["format_version"], metadata["seed"]) == (1, 5)
    assert metadata["versions"]["jax"] == jax.__version__
    assert names(finished / "checkpoints") == ["2", "3", "4"]


def test_no_record_is_lost_or_doubled_by_a_resume(finished, tmp_path):
    logged = []

    def crash_in_the_third_update(record):
        if record["update"] == 2:
            raise ConnectionError
        logged.append(record)

    own, options = CONFIG.replace(env=Probe()), OPTIONS | {"checkpoint_seconds": 999}
    with pytest.raises(ConnectionError):
        runs.train(own, tmp_path, **options, tensorboard=True, callback=crash_in_the_third_update)
    assert names(tmp_path / "checkpoints") == ["0"]
    with (tmp_path / "metrics.csv").open("a") as table:
        table.write("0,2,96,0.")

    with pytest.raises(ValueError, match=r"env=Probe by name only.*config="):
        runs.resume(tmp_path)
    with pytest.raises(ValueError, match=r"gamma is 0.5, but was 0.99"):
        runs.resume(tmp_path, config=own.replace(gamma=0.5))
    runs.resume(tmp_path, config={"env": Probe()}, callback=logged.append)
    assert [(x["update"], x["seed"]) for x in logged] == list(np.ndindex(4, 3))
    np.testing.assert_equal(*([x | {"wall_time": 0} for x in rows] for rows in (logged, LOGGED)))
    # Rows from before the crash keep their times, and the clock goes on from there.
    times = runs.read_metrics(tmp_path)["wall_time"]
    assert times.T.ravel().tolist() == [x["wall_time"] for x in logged]
    assert (np.diff(times, prepend=0) >= 0).all()
    assert times[0, -1] > times[0, 1] > 0
    assert without_times(tmp_path / "metrics.csv") == without_times(finished / "metrics.csv")
    (events,) = (tmp_path / "tensorboard").iterdir()
    assert events.read_bytes().count(b"value_loss/seed_1") == 4


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(bytes(byte ^ 1 for byte in path.read_bytes())),
        lambda path: path.write_bytes(path.read_bytes().replace(b"0.03", b"0.04") + b" "),
        lambda path: path.unlink(),
    ],
)
@pytest.mark.parametrize("pattern", ["checkpoint.json", "*/ocdbt.process_0/d/*"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(run, damage, pattern, caplog):
    damage(next((run / "checkpoints/4").glob(pattern)))
    assert runs.load(run, config=OWN)[1].update_index.tolist() == [3] * 3
    assert "checkpoints/4" in caplog.text


def test_resume_repairs_the_end_of_a_run(run, finished):
    (run / "checkpoints/4/checkpoint.json").write_text("")
    rows = (run / "metrics.csv").read_text().splitlines(keepends=True)
    rows[-2] = "\0" * 200_000 + "\n"  # as after a power cut
    (run / "metrics.csv").write_text("".join(rows))
    with pytest.raises(ValueError, match=r"metrics\.csv is damaged.*resume"):
        runs.read_metrics(run)
    runs.resume(run, config=OWN, callback=pytest.fail)  # it has had every row before
    assert without_times(run / "metrics.csv") == without_times(finished / "metrics.csv")
    assert_same_bits(runs.load(run, config=OWN)[1], runs.load(finished, config=OWN)[1])
    assert [name[:9] for name in names(run / "checkpoints")] == ["2", "3", "4", "damaged-4"]


def test_resume_never_starts_over_or_drops_rows_in_silence(run):
    table = (run / "metrics.csv").read_text()
    (run / "metrics.csv").write_text("".join(table.splitlines(keepends=True)[:5]))
    with pytest.raises(ValueError, match="lacks the row of seed 1 at update 1"):
        runs.resume(run, config=OWN)
    (run / "metrics.csv").write_text(table)

    metadata = json.loads((run / "config.json").read_text())
    (run / "config.json").write_text(json.dumps(metadata | {"learning_rate": 1}))
    with pytest.raises(ValueError, match=r"learning_rate is 1.0, but was 0.03"):
        runs.resume(run, config=OWN)

    for manifest in run.glob("checkpoints/*/checkpoint.json"):
        manifest.unlink()
    with pytest.raises(ValueError, match=r"no good checkpoint.*checkpoints/4"):
        runs.resume(run, config=OWN)


def test_nothing_is_overwritten(run, tmp_path, capsys):
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    with pytest.raises(ValueError, match=r"never overwritten.*resume"):
        runs.train(CONFIG, run)
    for taken in (tmp_path, run / "metrics.csv"):
        with pytest.raises(ValueError, match="not an empty folder"):
            runs.train(CONFIG, taken)
    runs.resume(run, config=OWN, progress=True)
    assert "already finished" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in run.rglob("*") if path.is_file()} == before


def test_a_folder_that_another_process_has_just_claimed_is_refused(tmp_path):
    claim = MetricsWriter(tmp_path / "metrics.csv")
    with pytest.raises(ValueError, match="Another process"):
        runs.train(CONFIG, tmp_path)
    claim.close()


@pytest.mark.slow
def test_evaluate_is_greedy_or_sampled(finished, capsys):
    stats = runs.evaluate(finished, config=OWN, num_episodes=50, greedy=False)
    greedy = runs.evaluate(finished, config=OWN, num_episodes=50)
    assert not np.array_equal(greedy.returns, stats.returns)
    assert stats.returns.shape == (3, 50)
    assert set(stats.returns.ravel().tolist()) == {4, 5}
    main(["evaluate", str(finished), *NAMED, "--sampled", "--episodes", "50"])
    printed = capsys.readouterr().out
    assert "sampled return (50 episodes)" in printed
    assert all(f"{mean:.3f}" in printed for mean in stats.returns.mean(1))


def test_render_draws_each_step_of_one_episode(run, capsys):
    main(["render", str(run), *NAMED, "--seed-index", "2"])
    gif = Image.open(capsys.readouterr().out.strip())
    lit = []
    for frame in range(gif.n_frames):
        gif.seek(frame)
        lit.append(int(np.argmax(gif.convert("L").resize((3, 2), Image.Resampling.NEAREST))))
    assert lit == [0, 1, 2, 3]
    with pytest.raises(ValueError, match=r"seed_index=3.*0 to 2"):
        runs.render(run, config=OWN, seed_index=3)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["npz", "stablehlo"])
def test_export_writes_the_chosen_seeds_policy(run, suffix, capsys):
    main(
        [
            "export",
            str(run),
            *NAMED,
            "--seed-index",
            "1",
            "--out",
            str(path := run / f"one.{suffix}"),
        ]
    )
    assert capsys.readouterr().out.strip() == str(path)
    obs = np.random.default_rng(0).normal(size=(200, 3)).astype("f")
    act = (
        load_policy(path).act if suffix == "npz" else jax.export.deserialize(path.read_bytes()).call
    )
    policies = jax.vmap(make_trainer(CONFIG).policy)(runs.load(run, config=OWN)[1])
    expected = jax.jit(jax.vmap(lambda policy: policy.act(obs)))(policies)
    assert [np.array_equal(act(obs), actions) for actions in expected] == [False, True, False]


def test_an_unfinished_run_says_which_checkpoint_it_gives(run, caplog):
    shutil.rmtree(run / "checkpoints/4")
    runs.export(run, format="npz", config=OWN)
    assert "after 3 of its 4 updates" in caplog.text


def test_a_policy_outlives_a_change_to_its_environments_state(run, monkeypatch):
    before = load_policy(runs.export(run, format="npz", config=OWN))
    longer = namedtuple("State", "time total_steps cue matched new", defaults=[0])
    monkeypatch.setattr("tests.probes.ProbeState", longer)
    assert_same_bits(load_policy(runs.export(run, format="npz", config=OWN)), before)
    with pytest.raises(ValueError, match=r"only one of them has envs/state/new"):
        runs.resume(run, config=OWN)


@pytest.mark.parametrize("command", ["resume", "evaluate", "render", "export", "train --config"])
def test_code_that_a_run_names_is_not_imported_unless_named_again(
    run, command, monkeypatch, capsys
):
    (run / "planted.py").write_text("raise SystemExit('it was imported')")
    monkeypatch.syspath_prepend(run)
    monkeypatch.chdir(run)
    metadata = json.loads((run / "config.json").read_text())
    (run / "config.json").write_text(json.dumps(metadata | {"env": "planted:Env"}))
    with pytest.raises(SystemExit, match="2"):
        main([*command.split(), "config.json" if "train" in command else "."])
    assert "'planted:Env'" in capsys.readouterr().err
    main(["diagnose", "."])


def test_a_run_that_cannot_fit_says_what_it_needs_and_leaves_nothing(tmp_path):
    huge = CONFIG.replace(num_envs=10**6, num_steps=1000, total_timesteps=10**9)
    with pytest.raises(ValueError, match=r"needs at least 5\d,\d\d\d\.\d GB.*seeds=1000"):
        runs.train(huge, tmp_path / "run", seeds=1000)
    assert not list(tmp_path.iterdir())
