import csv
import json
import os
import shutil
import signal

import jax
import numpy as np
import pytest
from flax import struct
from PIL import Image

from purejaxppo import Config, Range, make_train, make_trainer, runs
from purejaxppo.cli import main
from purejaxppo.runs.driver import memory
from purejaxppo.runs.store.agents import evaluation_key
from purejaxppo.runs.sweeps import ranking
from purejaxppo.runs.sweeps.batches import AgentBatch, Outcomes
from purejaxppo.runs.sweeps.execution import group_settings
from purejaxppo.runs.sweeps.figure import write_figure
from purejaxppo.runs.sweeps.plan import checked_space, choose_settings, make_plan
from purejaxppo.runs.sweeps.ranking import rank
from purejaxppo.scaling.devices import Devices, choose_devices
from purejaxppo.scaling.sharding import Programs
from tests.helpers import keys, tiny_config
from tests.probes import Probe, ProbeParams, discrete

CONFIG = tiny_config("tests.probes:Probe", env_params={"length": 2, "match_reward": 1.0})
# The rate of 1e30 diverges. Otherwise the return is twice the reward, and up to 1 more.
SPACE = {"learning_rate": [1e30, 0.01], "env_params.reward": [1, 3.0, 2]}
OPTIONS = {"seeds": 3, "seed": 5, "fresh_seeds": 4, "num_episodes": 16, "greedy": False}
OPTIONS |= {"max_parallel": 5, "checkpoint_seconds": 0}
FILES = ("ranking.csv", "scores.csv", "best.json")
COMPILED = set()


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    compiled_update = Programs.compiled_update

    def counted(self, state):
        COMPILED.add(program := compiled_update(self, state))
        return program

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Programs, "compiled_update", counted)
        return runs.sweep(CONFIG, SPACE, tmp_path_factory.mktemp("sweeps") / "whole", **OPTIONS)


def assert_same_files(folder, finished):
    for name in FILES:
        assert (folder / name).read_text() == (finished.path / name).read_text()


@pytest.mark.slow
def test_traced_settings_and_fresh_seeds_share_one_program(finished):
    assert len(COMPILED) == 1
    assert len(list(finished.path.glob("batches/group-0/*.npz"))) == 4


def test_the_best_comes_first_and_what_diverged_last(finished):
    assert [tuple(trial.setting.values()) for trial in finished.trials[:3]] == [
        (0.01, 3),
        (0.01, 2),
        (0.01, 1),
    ]
    assert all(np.isnan(trial.scores).all() for trial in finished.trials[3:])
    best = finished.trials[0]
    assert 6 < best.low <= best.score <= best.high < 7
    assert finished.best == CONFIG.replace(
        learning_rate=0.01, env_params={**CONFIG.env_params, "reward": 3.0}
    )


@pytest.mark.slow
def test_the_scores_are_those_of_plain_runs_and_the_fresh_seeds_are_new(finished):
    def score(key):
        state = make_train(finished.best)(key).state
        return (
            make_trainer(finished.best)
            .evaluate(state, evaluation_key(key), 16, False)
            .returns.mean()
        )

    expected = jax.jit(jax.vmap(score))(keys(7, seed=5))
    assert len(set(expected.tolist())) > 2
    np.testing.assert_allclose(finished.trials[0].scores + finished.fresh.scores, expected)


def test_the_files_hold_the_result(finished, capsys):
    ranking, scores = (list(csv.DictReader((finished.path / x).open())) for x in FILES[:2])
    assert [row["diverged"] for row in ranking] == list("000333")
    assert ranking[0]["env_params.reward"] == "3.0"
    assert float(ranking[0]["score"]) == pytest.approx(finished.trials[0].score)
    fresh = {int(row["seed"]): float(row["score"]) for row in scores if row["fresh"] == "1"}
    assert fresh == dict(enumerate(finished.fresh.scores, 3))
    assert len(scores) == 6 * 3 + 4
    assert Image.open(finished.path / "sweep.png").width > 1000

    main(["train", CONFIG.env, "--config", str(finished.path / "best.json"), "--dry-run"])
    assert capsys.readouterr().out == (finished.path / "best.json").read_text()


@pytest.mark.slow
def test_a_sweep_goes_on_from_the_middle_of_a_batch(finished, tmp_path, monkeypatch, capsys):
    record, seen = AgentBatch.record, []

    def interrupted(self, done, metrics):
        record(self, done, metrics)
        seen.append(done)
        if len(seen) == 6:
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(AgentBatch, "record", interrupted)
    with pytest.raises(KeyboardInterrupt):
        runs.sweep(CONFIG, SPACE, tmp_path, **OPTIONS)
    with pytest.raises(ValueError, match="name it again"):
        runs.resume(tmp_path)
    smaller = shutil.copytree(tmp_path, tmp_path.with_name("smaller"))
    main(["resume", str(tmp_path), "--env", CONFIG.env])
    assert seen == [1, 2, 3, 4] * 5  # no update was trained twice
    assert_same_files(tmp_path, finished)
    assert not list(tmp_path.rglob("*.checkpoint"))
    output = capsys.readouterr().out
    assert "3 diverged" in output
    assert "On 4 fresh seeds" in output

    seen[:] = [0] * 7
    runs.sweep(
        CONFIG,
        SPACE,
        smaller,
        **OPTIONS | {"max_parallel": 3, "devices": min(jax.device_count(), 2)},
    )
    assert seen[7:12] == [3, 4, 3, 4, 1]  # the batch under way was split, and went on
    assert_same_files(smaller, finished)
    assert json.loads((smaller / "sweep.json").read_text())["max_parallel"] == 3


@pytest.mark.slow
def test_a_damaged_batch_is_trained_again_and_is_named(finished, tmp_path, caplog):
    folder = shutil.copytree(finished.path, tmp_path / "sweep")
    (folder / "batches/group-0/5-10.npz").write_bytes(b"PK\3\4")
    (folder / "batches/group-0/0-5.npz").unlink()
    assert runs.sweep(CONFIG, SPACE, folder, **OPTIONS).best == finished.best
    assert "5-10.npz is damaged" in caplog.text
    assert_same_files(folder, finished)


@pytest.mark.slow
def test_a_population_too_large_for_memory_runs_in_batches(finished, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "least_bytes", lambda trainer: 1)
    monkeypatch.setattr(Devices, "capacity", lambda _: 40_000)
    counted, program_bytes = [], memory.program_bytes
    monkeypatch.setattr(
        memory, "program_bytes", lambda x: counted.append(program_bytes(x)) or counted[-1]
    )
    started, start = set(), Programs.start
    monkeypatch.setattr(Programs, "start", lambda x, *rest: started.add(x.size) or start(x, *rest))
    runs.sweep(CONFIG, SPACE, tmp_path, **OPTIONS | {"max_parallel": None})
    assert len(started) == 1  # no batch that is too large was ever allocated
    assert counted[-2] > 0.7 * 40_000 > counted[-1]
    assert len(list(tmp_path.glob("batches/group-0/*"))) > 4
    assert_same_files(tmp_path, finished)


@pytest.mark.slow
def test_a_batch_that_the_compiler_refuses_is_halved(finished, tmp_path, monkeypatch):
    compile_update = Programs.compiled_update

    def as_on_a_tpu(stepper, state):
        if stepper.size > 6:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in hbm")
        return compile_update(stepper, state)

    monkeypatch.setattr(Programs, "compiled_update", as_on_a_tpu)
    runs.sweep(CONFIG, SPACE, tmp_path, **OPTIONS | {"max_parallel": None})
    assert_same_files(tmp_path, finished)


@pytest.mark.slow
def test_static_settings_get_a_program_each_and_keep_their_own_scores(tmp_path):
    space = {"env_params.reward": [2, 1, float("nan")], "total_timesteps": [32, 64]}
    config = CONFIG.replace(env_params={"length": 2})
    result = runs.sweep(config, space, tmp_path, **OPTIONS | {"seeds": 1, "fresh_seeds": 0})
    assert (result.best.env_params["reward"], result.fresh) == (2, None)
    assert len(list(tmp_path.glob("batches/group-*"))) == 2
    expected = [2 * trial.setting["env_params.reward"] for trial in result.trials]
    np.testing.assert_array_equal([trial.score for trial in result.trials], expected)
    np.testing.assert_array_equal(expected, [4, 4, 2, 2, np.nan, np.nan])


@pytest.mark.slow
def test_a_ranking_of_settings_that_changed_nothing_gets_a_warning(finished, tmp_path, caplog):
    runs.resume(finished.path, config={"env": CONFIG.env})
    assert "means nothing" not in caplog.text
    runs.sweep(CONFIG, {"env_params.bad_value": [1.0, 2.0]}, tmp_path, seeds=1, fresh_seeds=0)
    assert "means nothing" in caplog.text


@struct.dataclass
class Masses(ProbeParams):
    M: float = 1
    m: float = 0.1


class Cart(Probe):
    default_params = Masses()


def test_params_that_differ_only_in_case_stay_apart():
    config = tiny_config(Cart(), env_params={"LENGTH": 3})
    settings = make_plan(config, {"env_params.M": Range(0.5, 1.5)}, 3, **OPTIONS).settings
    (group,) = group_settings(config, settings, choose_devices(1, 1))
    params = group.overrides(range(3))[1]
    assert len(set(params.M)) == 3  # it is declared a float, though its default is whole
    np.testing.assert_allclose([params.m, params.length], [[0.1] * 3, [3] * 3])


def test_nothing_is_overwritten(finished, tmp_path):
    with pytest.raises(ValueError, match="another sweep: seeds is 2, but was 3"):
        runs.sweep(CONFIG, SPACE, finished.path, **OPTIONS | {"seeds": 2})
    with pytest.raises(ValueError, match="another sweep: it tries other settings"):
        runs.sweep(CONFIG, {"gamma": [0.9]}, finished.path, **OPTIONS)
    with pytest.raises(ValueError, match="another sweep: env is 'own object: Probe'"):
        runs.sweep(CONFIG.replace(env=Probe()), SPACE, finished.path, **OPTIONS)
    with pytest.raises(ValueError, match="A sweep is never overwritten"):
        runs.train(CONFIG, finished.path)
    with pytest.raises(ValueError, match=r"is a sweep.*best\.json"):
        runs.evaluate(finished.path)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ValueError, match="not an empty folder"):
        runs.sweep(CONFIG, SPACE, tmp_path, **OPTIONS)


def test_a_dry_run_prints_the_settings_and_counts_the_programs(capsys):
    main(f"sweep {CONFIG.env} --vary gamma=0.9,1 --vary num_steps=8,16,32 --dry-run".split())
    plan = json.loads(capsys.readouterr().out)
    assert (len(plan["settings"]), plan["settings"][1], plan["programs"]) == (6, [0.9, 16], 3)


def test_an_environments_static_params_are_grouped():
    @struct.dataclass
    class Params(ProbeParams):
        level: int = struct.field(pytree_node=False, default=0)

    space = checked_space({"env_params.level": [1, 2], "env_params.reward": [1, 2], "LR": [0, 1]})
    env = type("Levels", (Probe,), {"default_params": Params()})()
    groups = group_settings(tiny_config(env), choose_settings(space, None, 0), choose_devices(1, 1))
    for group, level in zip(groups, (1, 2), strict=True):
        hparams, params = group.overrides(list(group.configs))
        assert (params.level, params.reward.tolist()) == (level, [1, 2, 1, 2])
        assert hparams["learning_rate"].tolist() == [0, 0, 1, 1]


def test_params_that_change_the_observation_space_are_grouped():
    class Counter(Probe):
        def observation_space(self, params):
            return discrete(params.length + 1)

        def observe(self, state, params):
            return state.time

    settings = choose_settings({"env_params.length": [5, 20], "env_params.reward": [1, 2]}, None, 0)
    groups = group_settings(tiny_config(Counter()), settings, choose_devices(1, 1))
    assert [list(group.configs) for group in groups] == [[0, 1], [2, 3]]


def test_random_draws_follow_their_ranges():
    space = {"learning_rate": Range(1e-5, 1e-1, log=True), "gamma": Range(0.999, 1)}
    space |= {"activation": ["tanh", "relu"], "env_params.length": Range(2, 4)}
    options = OPTIONS | {"seed": 1}
    settings = make_plan(CONFIG, space, 2000, **options).settings
    rates, gammas, activations, lengths = zip(*(x.values() for x in settings), strict=True)
    np.testing.assert_allclose(np.quantile(np.log10(rates), [0, 0.5, 1]), [-5, -3, -1], atol=0.15)
    np.testing.assert_allclose(np.quantile(gammas, [0, 0.5, 1]), [0.999, 0.9995, 1], atol=5e-5)
    assert len(set(gammas)) > 100
    assert 900 < activations.count("relu") < 1100
    assert all(600 < list(map(repr, lengths)).count(x) < 730 for x in "234")
    assert make_plan(CONFIG, space, 3, **options).settings == settings[:3]


def test_samples_from_lists_are_distinct_and_end_with_the_grid():
    space = {"gamma": [0, 0.5, 1], "num_steps": [8, 16]}
    assert len({tuple(x.values()) for x in choose_settings(space, 5, 0)}) == 5
    assert choose_settings(space, 99, 0) == choose_settings(space, None, 0)
    assert choose_settings({"n": Range(1.5, 4)}, 99, 0, ["n"]) == [{"n": 2}, {"n": 3}, {"n": 4}]


def test_the_order_of_the_ranking():
    scores = [[9, 9, 9, np.nan], [0, 5, 5, 5], [5, 5, 5, 5], [5, 5, 5, 5], [-9, 6, 6, 6], [-1] * 4]
    curves = np.zeros((6, 4, 2))
    curves[3] = [np.nan, 1]
    assert rank(Outcomes(np.array(scores), curves, curves)) == [4, 3, 2, 1, 5, 0]


def test_one_bad_update_is_not_divergence(tmp_path):
    batch = AgentBatch(tmp_path, 0, 2, Config(env="any", total_timesteps=5 * 2048))
    for done, skipped in enumerate([[1, 0], [1, 0], [0, 1], [0, 1], [1, 1]], 1):
        batch.record(done, {"episode_return": np.zeros(2), "skipped_steps": np.array(skipped)})
    assert batch.keeps_skipping().tolist() == [False, True]


def probe_named(tag):
    return Probe()


def test_swept_text_stays_text(tmp_path):
    tags = ["$A_$B", "=1+1", "-x", "@y"]
    config = tiny_config("tests.runs.sweeps.test_sweeps:probe_named", env_kwargs={"tag": ""})
    plan = make_plan(config, {"env_kwargs.tag": tags, "env_params.reward": [-1.5]}, None, **OPTIONS)
    scores = np.ones((4, 3))
    result = ranking.SweepResult(tmp_path, ranking.trials_of(plan.settings, scores), None, None)
    write_figure(tmp_path / "a.png", plan, result, Outcomes(scores, *np.ones((2, 4, 3, 5))))
    assert Image.open(tmp_path / "a.png").width > 1000
    ranking.write_csv(tmp_path / "a.csv", ranking.ranking_rows(result))
    table = csv.DictReader((tmp_path / "a.csv").read_text().splitlines())
    rows = [(x["env_kwargs.tag"], x["env_params.reward"]) for x in table]
    assert rows == [(tag, "-1.5") for tag in ("$A_$B", "'=1+1", "'-x", "'@y")]
