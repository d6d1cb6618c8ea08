import json
import re
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from PIL import Image

from purejaxppo import Config, runs
from purejaxppo.cli import main
from purejaxppo.config.records import to_record
from purejaxppo.runs.outputs.figures import comparison, learning_curves
from purejaxppo.runs.store.curves import Curves


def write_run(path, final_returns, updates=40, env="CartPole-v1", **settings):
    """A run's two text files, with returns that rise in a straight line and then hold."""
    path.mkdir(parents=True)
    config = Config(env=env, total_timesteps=2048 * 40, **settings)
    metadata = {"format_version": 1, "seed": 0, "seeds": len(final_returns), "versions": {}}
    metadata |= {"checkpoint_seconds": 60, "tensorboard": False}
    metadata["action_space"] = {"continuous": False, "size": 2}
    (path / "config.json").write_text(json.dumps(to_record(config) | metadata))
    rows = [
        f"{seed},{update},{2048 * (update + 1)},{final * min(update / 30, 1) or 'nan'},0.5\n"
        for update in range(updates)
        for seed, final in enumerate(final_returns)
    ]
    (path / "metrics.csv").write_text(
        "".join(["seed,update,step,episode_return,approx_kl\n", *rows])
    )
    return str(path)


@pytest.mark.slow
def test_a_report_compares_runs_in_one_self_contained_page(tmp_path, capsys):
    first = write_run(tmp_path / "_<a>$^$/run", [0.5, 100, 200, 9000])
    second = write_run(tmp_path / "b/run", [60], updates=16, gamma=0.5)
    main(["report", first, second, "--out", str(out := tmp_path / "out")])
    assert capsys.readouterr().out.strip() == str(out / "report.html")
    for name in ("learning-curves", "comparison", "diagnostics"):
        assert Image.open(out / f"{name}.png").width > 1000
        assert (out / f"{name}.pdf").read_bytes().startswith(b"%PDF")
        assert "<svg" in (out / f"{name}.svg").read_text()

    page = (out / "report.html").read_text()
    assert re.findall(r'(?:src|href)="(.{14})', page) == ["data:image/png"] * 3
    rows = [re.findall(r"<td>(.*?)</td>", row) for row in page.split("<details>")[0].split("<tr>")]
    assert [row[:6] for row in rows if row] == [
        ["_&lt;a&gt;$^$/run", "CartPole-v1", "4", "81,920", "-", "150.0"],
        ["b/run", "CartPole-v1", "1", "32,768 of 81,920", "-", "30.0"],
        ["gamma", "0.99", "0.5"],
    ]
    assert "approx_kl stays above" in page
    assert "b/run has a single seed" in page


def test_the_curve_is_the_interquartile_mean_inside_its_interval(tmp_path):
    metrics = runs.read_metrics(write_run(tmp_path / "run", [0.5, 100, 200, 9000]))
    (axes,) = learning_curves([Curves("run", "env", metrics)]).axes
    np.testing.assert_allclose(axes.lines[0].get_xydata()[[15, -1]], [[32768, 75], [81920, 150]])
    band = axes.collections[0].get_paths()[0].vertices
    low, *_, high = sorted(band[band[:, 0] == 81920, 1])
    assert 0.5 <= low < 150 < high <= 9000


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_a_run_with_one_update_and_no_episode_still_has_a_report(tmp_path):
    assert (
        runs.report(write_run(tmp_path / "run", [1], updates=1)).parent == tmp_path / "run/report"
    )
    with pytest.raises(ValueError, match="no metrics yet"):
        runs.report([write_run(tmp_path / "new", [1], updates=0)])


def test_a_held_metric_is_drawn_only_where_it_was_measured():
    metrics = {"step": np.arange(1, 8)[None], "eval_return": np.array([[np.nan, 1, 1, 2, 2, 3, 4]])}
    run = Curves("run", "env", metrics | {"update": metrics["step"] - 1}, "eval_return", every=2)
    assert learning_curves([run]).axes[0].lines[0].get_xydata().tolist() == [
        [2, 1],
        [4, 2],
        [6, 3],
        [7, 4],
    ]
    assert run.finals.tolist() == [4]


@pytest.mark.slow
def test_labels_the_metric_and_the_size_can_be_chosen(tmp_path):
    folders = [write_run(tmp_path / name, [1, 2]) for name in "ab"]
    flags = ["--labels", "base", "$ours$", "--metric", "approx_kl", "--size", "3.25", "2"]
    main(["report", *folders, *flags, "--out", str(tmp_path)])
    assert Image.open(tmp_path / "learning-curves.png").size == (650, 400)
    page = (tmp_path / "report.html").read_text()
    assert "<th>final approx_kl</th>" in page
    assert re.search(r"<td>\$ours\$</td>.*?<td>0.500</td>", page)

    table = runs.dataframe(folders, labels=["base", "ours"])
    last = table[table["update"] == 39].set_index(["run", "seed"])["episode_return"]
    assert last.to_dict() == {("base", 0): 1, ("base", 1): 2, ("ours", 0): 1, ("ours", 1): 2}
    for options, problem in [
        ({"labels": ["one"]}, "one entry for each of 2"),
        ({"metric": "aprox_kl"}, "Did you mean 'approx_kl'"),
        ({"size": 3}, "a width and a height"),
    ]:
        with pytest.raises(ValueError, match=problem):
            runs.report(folders, **options)


@pytest.mark.parametrize("size", [None, (3.25, 2.2), (2, 1.6)])
@pytest.mark.parametrize("name", ["learning-curves", "comparison"])
def test_nothing_touches_the_edge_of_a_figure(tmp_path, name, size):
    """The curve ends at 500, and the last step is a round number, with a tick of its own."""
    steps = np.tile(np.arange(1, 41) * 12_500, (3, 1))
    metrics = {
        "step": steps,
        "update": steps // 12_500 - 1,
        "episode_return": np.minimum(steps / 400, 500),
    }
    draw = learning_curves if name == "learning-curves" else comparison
    figure = draw([Curves("a label of some length", "CartPole-v1", metrics)], size)
    (tmp_path / "figure.png").write_bytes(figure.as_file("png"))
    pixels = np.asarray(Image.open(tmp_path / "figure.png").convert("L"))
    assert min(pixels[[0, 1, -2, -1]].min(), pixels[:, [0, 1, -2, -1]].min()) == 255
    (axes,) = figure.axes
    low, high = axes.get_ylim() if name == "learning-curves" else axes.get_xlim()
    assert high > 500 + (high - low) / 50


@pytest.mark.parametrize("scale", ["log", "symlog"])
def test_a_log_scale_is_typeset_while_labels_stay_text(tmp_path, scale):
    figure = runs.plot([write_run(tmp_path / "run", [100, 200])], labels=["$x^2$"])
    figure.axes[0].set_xscale(scale)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(tmp_path / "figure.svg")
    texts = "".join(ElementTree.parse(tmp_path / "figure.svg").getroot().itertext())
    assert "$x^2$" in texts
    assert "mathdefault" not in texts
