"""A run that goes on past its budget, starts from another, or comes from Python."""

import json
import re
import shutil
import sys
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import partial
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purejaxppo import load_policy, make_train, make_trainer, runs
from purejaxppo.cli import main
from tests.helpers import assert_close, assert_same_bits, keys, pick, tiny_config, without_times
from tests.probes import Probe

ENV, MINE = "tests.probes:Probe", "tests.runs.test_life:Tally"
CONFIG = tiny_config(
    ENV,
    env_params={"length": 4, "match_reward": 1.0},
    normalize_obs=True,
    learning_rate=0.03,
    eval_every=1,
    eval_episodes=4,
    log_info=["nested/peak, of two"],
    schedules={"ent_coef": "linear", "learning_rate": "adaptive"},
)
OWN, NAMED = {"env": ENV}, ["--env", ENV]


@dataclass(frozen=True)
class Tally:
    """Its first update is its best, as the reward falls after it."""

    step: float = 1.0

    def init(self, update):
        return {"state": 0.0, "params": jnp.zeros(2)}

    def loss(self, update, minibatch):
        return update.params.sum()

    def after_update(self, update):
        tally = update.state + self.step
        return {"state": tally, "metrics": {"tally": tally}, "env_params": {"reward": -tally}}


EXTENDED = CONFIG.replace(extensions=[Tally(2.0)])


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "finished"
    return runs.train(EXTENDED, out, seeds=2, checkpoint_seconds=0)


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def exported(run, **options):
    return load_policy(runs.export(run, format="npz", config=OWN, **options))


@pytest.mark.slow
def test_extensions_and_schedules_resume_exactly(run, finished, capsys):
    shutil.rmtree(run / "checkpoints/4")
    shutil.rmtree(run / "checkpoints/3")
    with pytest.raises(SystemExit):
        main(["resume", str(run), *NAMED])
    assert "--extensions" in capsys.readouterr().err
    for changes in (
        {"extensions": [Tally()]},
        {"extensions": [Tally(2.0), type("Other", (), {"after_update": lambda *_: None})()]},
        {"schedules": {**CONFIG.schedules, "gamma": "linear"}},
    ):
        with pytest.raises(ValueError, match="but was"):
            runs.resume(run, config=EXTENDED.replace(**changes))
    main(["resume", str(run), *NAMED, "--extensions", MINE])
    assert (run / "metrics.csv").read_text() == (finished / "metrics.csv").read_text()
    assert_same_bits(*(runs.load(x, config=EXTENDED)[1] for x in (run, finished)))


@pytest.mark.slow
def test_a_longer_budget_goes_on_with_the_schedules_of_that_budget(run, finished):
    with pytest.raises(ValueError, match="can't be under the 128"):
        runs.resume(run, config=EXTENDED, total_timesteps=96)
    with pytest.raises(ZeroDivisionError):  # before any checkpoint with the new budget
        runs.resume(run, config=EXTENDED, total_timesteps=256, callback=lambda _: 1 / 0)
    main(["resume", str(run), *NAMED, "--extensions", MINE, "--total-timesteps", "2.56e2"])
    assert without_times(run / "metrics.csv")[:9] == without_times(finished / "metrics.csv")
    metrics = runs.read_metrics(run)
    left = np.array([4 / 4, 3 / 4, 2 / 4, 1 / 4, 4 / 8, 3 / 8, 2 / 8, 1 / 8])
    assert_close(metrics["ent_coef"][0], 0.01 * left)
    assert metrics["tally"][0].tolist() == list(range(2, 17, 2))
    assert metrics["info/nested/peak, of two"].tolist() == [[-2] * 8] * 2
    assert json.loads((run / "config.json").read_text())["earlier_timesteps"] == [128]


@pytest.mark.slow
def test_acting_needs_no_extension_and_takes_the_best_policy_or_other_physics(run, capsys):
    trainer = make_trainer(EXTENDED)
    first = jax.jit(jax.vmap(lambda key: trainer.run(trainer.init(key), 1)))(keys(2)).state
    assert_close(
        exported(run, seed_index=1, best=True).params, trainer.policy(pick(first, 1)).params
    )
    assert not np.allclose(exported(run).obs_moments[0].weight, 32)

    changes = {"reward": 7.0, "match_reward": 0.0}
    assert runs.evaluate(run, env_params=changes, config=OWN).returns.mean(1).tolist() == [28, 28]
    flags = ["--env-params.reward", "7", "--env_params.match-reward=0", "--best"]
    main(["evaluate", str(run), *NAMED, *flags])
    assert " 28.0 " in capsys.readouterr().out
    policy = exported(run)
    assert trainer.evaluate(policy, keys(1)[0], 2, env_params=changes).returns.tolist() == [28, 28]
    with pytest.raises(ValueError, match="The policy has the spaces"):
        make_trainer({"env": "CartPole-v1"}).evaluate(policy, keys(1)[0])


@pytest.mark.slow
def test_a_run_starts_from_anothers_policies_and_network(run, tmp_path):
    flags = ["--total-timesteps", "2048", "--learning-rate", "0", "--seeds", "3", "--no-preset"]
    main(["train", ENV, "--init-from", str(run), *flags, "--out", str(new := tmp_path / "new")])
    for index, source in enumerate([0, 1, 0]):
        assert_same_bits(
            exported(new, seed_index=index).params, exported(run, seed_index=source).params
        )
    shutil.rmtree(new / "checkpoints")  # as if killed before the first
    (new / "metrics.csv").write_text("")
    assert_same_bits(exported(runs.resume(new, config=OWN)).params, exported(run).params)

    frozen, out = (
        CONFIG.replace(learning_rate=0.0, algorithm="reinforce", schedules=None),
        tmp_path / "b",
    )
    runs.train(frozen, out, init_from=run / "seed-1.npz")
    assert_same_bits(exported(out).params["actor"], exported(run, seed_index=1).params["actor"])
    for changes, problem in [
        ({"activation": "relu"}, "activation is 'relu', but was 'tanh'"),
        ({"env": "CartPole-v1", "env_params": None, "log_info": []}, r"shape \(4, 8\).*\(3, 8\)"),
    ]:
        with pytest.raises(ValueError, match=f"can't start from.*{problem}"):
            runs.train(CONFIG.replace(**changes), tmp_path / "c", init_from=run)
    assert not (tmp_path / "c").exists()


@pytest.mark.slow
def test_a_result_from_python_becomes_the_run_that_train_writes(finished, tmp_path):
    result = jax.jit(jax.vmap(make_train(EXTENDED)))(keys(2))
    saved = runs.save(EXTENDED, jax.tree.map(lambda x: x[None], result), tmp_path / "nested")
    assert_close(*(runs.load(x, config=EXTENDED)[1] for x in (saved, finished)))
    assert_close(*(runs.read_metrics(x) | {"wall_time": 0} for x in (saved, finished)))
    assert runs.report(saved, metric="eval_return").exists()
    with pytest.raises(ValueError, match="never overwritten"):
        runs.save(EXTENDED, result, saved)
    with pytest.raises(ValueError, match=r"hidden_sizes=\[8\], but the config has"):
        runs.save(EXTENDED.replace(hidden_sizes=(9,)), result, tmp_path / "other")
    with pytest.raises(ValueError, match="save_checkpoint"):
        runs.save(EXTENDED, result.state, tmp_path / "other")


@pytest.mark.slow
def test_chunks_of_one_agent_are_saved_whole_or_in_part_and_go_on(tmp_path, caplog):
    trainer = make_trainer(tiny_config(Probe()))
    run = jax.jit(partial(trainer.run, num_updates=1))
    first = run(jax.jit(trainer.init)(keys(1)[0], {"gamma": 0.5}))
    second = run(first.state)
    whole = runs.read_metrics(runs.save(trainer.config, [first, second], tmp_path / "whole"))
    assert_close(whole["entropy"][0], np.hstack([x.metrics["entropy"] for x in (first, second)]))
    assert json.loads((tmp_path / "whole/config.json").read_text())["by_seed"] == {"gamma": [0.5]}
    runs.resume(runs.save(trainer.config, second, tmp_path / "part"), config=trainer.config)
    assert "first 1 of 2 updates" in caplog.text
    entropies = runs.read_metrics(tmp_path / "part")["entropy"]
    assert np.isnan(entropies).tolist() == [[True, False, False, False]]


@pytest.mark.slow
def test_weights_and_biases_gets_a_series_for_each_seed(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := Mock(run=None))
    runs.train(EXTENDED, tmp_path, seeds=2, wandb=True)
    runs.resume(tmp_path, config=EXTENDED, total_timesteps=160)
    logged = [call.args[0] for call in wandb.init.return_value.log.call_args_list]
    metrics = runs.read_metrics(tmp_path)
    assert [row["step"] for row in logged] == metrics["step"][0].tolist()
    for name, expected in {
        "seed_1": metrics["entropy"][1],
        "iqm": metrics["entropy"].mean(0),
    }.items():
        assert_close(np.array([row[f"entropy/{name}"] for row in logged]), expected)
    assert len({call.kwargs["id"] for call in wandb.init.call_args_list}) == 1
    assert wandb.init.return_value.finish.call_count == 2


@pytest.mark.slow
def test_the_users_own_metrics_keep_their_axis_in_weights_and_biases(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := Mock())
    runs.train(tiny_config("CartPole-v1", kernel="xla"), tmp_path, seeds=2, wandb=True)
    patterns = [call.args[0] for call in wandb.run.define_metric.call_args_list]
    ours = {name for call in wandb.run.log.call_args_list for name in call.args[0]} - {"step"}
    names = ours | {"accuracy", "entropy", "entropy/mine"}
    assert {x for x in names if any(fnmatch(x, pattern) for pattern in patterns)} == ours
    assert len(patterns) == len(set(patterns))
    assert not wandb.run.finish.called


@pytest.mark.slow
def test_a_saved_sweep_keeps_its_settings_apart(tmp_path, capsys):
    config = tiny_config("CartPole-v1", kernel="xla")
    hparams = {"learning_rate": jnp.array([1e-6, 7e-3] * 2), "vf_coef": jnp.array([0, 1.0] * 2)}
    out = jax.jit(jax.vmap(make_train(config)))(keys(4), hparams, {"gravity": jnp.full(4, 3.7)})
    run = runs.save(config, out, tmp_path / "a")
    labels = ["a, learning_rate=1e-06, vf_coef=0.0", "a, learning_rate=0.007, vf_coef=1.0"]
    page = runs.report(run).read_text()
    assert all(f"<td>{label}</td><td>CartPole-v1</td><td>2</td>" in page for label in labels)
    assert "<td>learning_rate</td><td>1e-06</td><td>0.007</td>" in page
    assert "<td>env_params.gravity</td><td>3.7</td><td>3.7</td>" in page
    assert runs.dataframe(run).groupby("seed")["run"].first().tolist() == labels * 2
    assert [x.seed for x in runs.diagnose(run) if "vf_coef" in x.problem] == [0, 2]
    main(["evaluate", str(run), "--episodes", "1"])
    assert capsys.readouterr().out.count("interquartile") == 2


@pytest.mark.slow
def test_a_sweep_varies_an_extensions_floats_in_one_program(tmp_path, capsys):
    flags = [ENV, "--no-preset", "--total-timesteps=2048", "--extensions", MINE, "--seeds=1"]
    flags += ["--vary", "extensions.tally.step=1,3", "--fresh-seeds=0"]
    main(["sweep", *flags, "--dry-run"])
    assert json.loads(capsys.readouterr().out)["programs"] == 1
    main(["sweep", *flags, "--out", str(tmp_path)])
    assert [x.split(",")[1] for x in (tmp_path / "ranking.csv").read_text().split()[1:]] == [
        "1",
        "3",
    ]


@pytest.mark.usefixtures("kernel_is_built")
def test_info_says_when_an_extension_needs_plain_jax(capsys):
    main(["info", ENV, "--extensions", MINE])
    assert re.search("plain JAX.*because the extension tally adds a loss", capsys.readouterr().out)
