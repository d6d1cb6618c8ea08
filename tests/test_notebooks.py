"""What a notebook needs: progress, short texts, and figures and tables of a result in memory."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purejaxppo import Config, make_train, make_trainer, preset, runs
from purejaxppo.loop import progress
from purejaxppo.scaling.sharding import RESULT_SPECS
from purejaxppo.util.platforms import tracing_for
from tests.helpers import assert_programs_agree, keys, tiny_config

CONFIG = tiny_config("CartPole-v1", total_timesteps=32 * 13)
RATES = jnp.array([1e-3, 1e-2])


def swept(train):
    """Three seeds for each of two learning rates."""
    return jax.jit(jax.vmap(lambda x: jax.vmap(train, (0, None))(keys(3), {"learning_rate": x})))


@pytest.fixture(scope="module")
def out():
    return swept(make_train(CONFIG))(RATES)


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_one_bar_shows_all_agents_and_changes_nothing(platform, out, monkeypatch, capfd):
    ticks, show = [], progress._Bar.show
    monkeypatch.setattr(progress._Bar, "show", lambda *x: (ticks.append(int(x[1])), show(*x))[1])
    with tracing_for(platform):
        train = swept(make_train(CONFIG, progress=True))
        for _ in range(2):
            shown = jax.block_until_ready(train(RATES))
            jax.effects_barrier()
    assert ticks == [0, 4, 8, 12, 13] * 2
    assert_programs_agree(shown.metrics, out.metrics)
    bars = [line.rpartition("\r")[2] for line in capfd.readouterr().err.split("\n") if "%|" in line]
    assert len(bars) == 2
    assert "416/416" in bars[1]
    mean = float(re.search(r"mean return ([\d.]+)", bars[1])[1])
    assert mean == pytest.approx(np.nanmean(out.metrics["episode_return"][..., -1]), rel=1e-3)


def test_on_a_gpu_the_host_is_called_only_between_loops_of_fixed_length():
    config = CONFIG.replace(total_timesteps=32 * 1000)
    with tracing_for("gpu"):
        program = jax.make_jaxpr(jax.vmap(make_train(config, progress=True)))(keys(3))
    (outer,) = (x for x in program.eqns if x.primitive.name == "scan" and x.effects)
    inside = outer.params["jaxpr"].eqns
    (updates,) = (x for x in inside if x.primitive.name == "scan")
    assert (outer.params["length"], updates.params["length"]) == (50, 20)
    assert [x.primitive.name for x in inside if x.effects] == ["debug_callback"]


def test_everything_prints_in_a_screenful(out):
    state, trainer = jax.tree.map(lambda x: x[0, 0], out.state), make_trainer(CONFIG)
    shapes = jax.eval_shape(lambda x: x, out)
    stats = jax.jit(trainer.evaluate)(state, jax.random.key(0))
    for value in (
        out,
        out.state,
        state,
        trainer.policy(state),
        stats,
        shapes,
        RESULT_SPECS,
        CONFIG,
    ):
        lines = repr(value).splitlines()
        assert sum(len(line) // 100 + 1 for line in lines) <= 24
    assert "agents of shape (2, 3), 107 parameters, updates: 13" in repr(out)
    assert re.search(r"learning_rate +0.0055 \(0.001 to 0.01\)", repr(out.state))
    assert repr(Config(env="Acrobot-v1", gamma=0.9)) == "Config(env='Acrobot-v1', gamma=0.9)"
    assert eval(repr(preset("Breakout-MinAtar"))) == preset("Breakout-MinAtar")


def test_a_result_gives_the_table_and_curves_that_its_folder_does(out, tmp_path):
    table, folder = runs.dataframe(out), runs.save(CONFIG, out, tmp_path / "run")
    labels = ["run, learning_rate=0.001", "run, learning_rate=0.01"]
    assert table.groupby("seed")["run"].first().tolist() == np.repeat(labels, 3).tolist()
    saved = runs.dataframe(folder)
    for name in ("seed", "update", "step", "entropy"):
        np.testing.assert_allclose(table[name], saved[name], rtol=1e-6)

    figure = runs.plot(out, metric="entropy")
    assert [x.get_text() for x in figure.legends[0].texts] == [f"{x} (3 seeds)" for x in labels]
    (axes,) = figure.axes
    assert axes.get_title("left") == "CartPole-v1"
    expected = [32 * np.arange(1, 14), out.metrics["entropy"][1].mean(0)]
    np.testing.assert_allclose(axes.lines[1].get_xydata().T, expected, rtol=1e-6)
    assert figure._repr_png_().startswith(b"\x89PNG")

    later = out._replace(metrics=jax.tree.map(lambda x: x[..., 10:], out.metrics))
    assert sorted(set(runs.dataframe([later], labels=["later"])["step"])) == [352, 384, 416]
    with pytest.raises(ValueError, match=r"runs\.save"):
        runs.report(out)
    with pytest.raises(ValueError, match="folders or TrainResults, not a dict"):
        runs.plot(out.metrics)


@pytest.mark.slow
def test_results_of_other_tasks_are_told_apart_but_keep_one_structure():
    def trained(config, env_params=None):
        return jax.jit(jax.vmap(lambda key: make_train(config)(key, None, env_params)))(keys(2))

    plain, heavy = trained(CONFIG), trained(CONFIG, {"gravity": 200.0})
    other = trained(CONFIG.replace(env="cartpole-v1", num_steps=16, env_params={"gravity": 1.0}))
    assert jax.tree.structure(other.state) == jax.tree.structure(plain.state)
    for second in (heavy, other):
        with pytest.raises(ValueError, match="runs on CartPole-v1 have different env_params"):
            runs.compare([plain, second])


@pytest.mark.slow
def test_the_example_notebook_runs(tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.read(Path(__file__).parent.parent / "examples/notebook.ipynb", 4)
    for cell in notebook.cells:
        cell.source = re.sub(r"total_timesteps=[\d_]+", "total_timesteps=8192", cell.source)
    # Over files, not TCP.
    client = nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}})
    client.km = client.create_kernel_manager()
    client.km.transport, client.km.ip = "ipc", str(tmp_path / "kernel")
    client.execute(cleanup_kc=True)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("100%|" in output.get("text", "") for output in outputs)
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 3
    assert max(x.get("data", {}).get("text/plain", "").count("\n") for x in outputs) < 30
    assert "Normalised IQM" in (tmp_path / "table.tex").read_text()
