"""Aggregates over tasks and seeds, their intervals, and the tables that hold them."""

import csv
import json
import re

import numpy as np
import pytest
from matplotlib.colors import to_hex
from scipy import stats

from purejaxppo import runs
from purejaxppo.cli import main
from purejaxppo.runs.analysis import aggregates
from tests.helpers import assert_close
from tests.runs.outputs.test_reporting import write_run

OURS = {"A": [10, 20, 30, 40], "B": [100, 300, 500, 900]}
PPO = {"A": [5, 20, 25], "B": [200, 400, 1100]}
BOUNDS = {"A": (0, 50), "B": (100, 1100), "unused": (0, 1)}


def write_methods(folder, **methods):
    """A folder for each method, with a run in it for each task."""
    for name, tasks in methods.items():
        for task, finals in tasks.items():
            write_run(folder / name / task.replace("/", "-"), finals, env=task)
    return [folder / name for name in methods]


def test_the_aggregates_are_those_worked_by_hand(tmp_path):
    found = runs.compare(write_methods(tmp_path, ours=OURS, PPO=PPO), baseline="PPO", bounds=BOUNDS)
    # Ours are 0.2, 0.4, 0.6, 0.8 and 0, 0.2, 0.4, 0.8. PPO's are 0.1, 0.4, 0.5 and 0.1, 0.3, 1.
    assert found.iqm["ours"].estimate == pytest.approx((0.2 + 0.4 + 0.4 + 0.6) / 4)
    assert found.iqm["PPO"].estimate == pytest.approx((0.1 + 0.3 + 0.4 + 0.5) / 4)
    # Of 12 pairs on each task, ours wins 8 and ties 1 on A, and wins 5 on B.
    assert list(found.probability_of_improvement) == ["ours"]
    assert found.probability_of_improvement["ours"][0] == pytest.approx((8.5 + 5) / 24)
    profile = found.profiles["ours"]
    assert profile.share[[0, 10, 30, 50, 70, 90]].tolist() == [1, 7 / 8, 5 / 8, 3 / 8, 2 / 8, 0]

    own = runs.compare([tmp_path / "ours", tmp_path / "PPO"])
    assert (own.baseline, own.bounds) == ("ours", {"A": (5, 40), "B": (100, 1100)})
    assert "lowest and highest" in repr(own)


def test_the_intervals_are_those_of_scipys_bootstrap_over_each_task():
    rng = np.random.default_rng(0)
    ours, theirs = rng.normal(np.arange(4)[:, None], size=(2, 4, 9))

    def iqm(*tasks, axis):
        return stats.trim_mean(np.concatenate(tasks, axis), 0.25, axis=axis)

    def improvement(*both, axis):
        pairs = zip(both[:4], both[4:], strict=True)
        return (
            np.mean([stats.mannwhitneyu(*x, axis=axis, method="asymptotic")[0] for x in pairs], 0)
            / 81
        )

    def above_one(*tasks, axis):
        return (np.concatenate(tasks, axis) > 1).mean(axis)

    profile = aggregates.performance_profile(ours, np.array([1.0]))
    for found, statistic, samples in [
        (aggregates.aggregate_iqm(ours), iqm, ours),
        (aggregates.probability_of_improvement(ours, theirs), improvement, [*ours, *theirs]),
        ([x[0] for x in profile[1:]], above_one, ours),
    ]:
        assert found[0] == pytest.approx(statistic(*samples, axis=-1))
        oracle = stats.bootstrap(tuple(samples), statistic, method="percentile", random_state=rng)
        low, high = oracle.confidence_interval
        assert_close(tuple(found[1:]), (low, high), atol=0.11 * (high - low))


@pytest.mark.slow
def test_the_intervals_cover_the_truth_about_as_often_as_they_claim():
    """Tasks differ far more than seeds do, so a bootstrap over all runs would always cover it."""
    rng, centres = np.random.default_rng(1), np.linspace(-3, 3, 6)[:, None]
    truths = 0.5, stats.norm.cdf(0.5 / np.sqrt(2)), 0.5  # by symmetry about 0.5
    covered = np.zeros(3)
    for _ in range(300):
        ours, theirs = rng.normal(centres + 0.5, size=(6, 10)), rng.normal(centres, size=(6, 10))
        found = [
            aggregates.aggregate_iqm(ours),
            aggregates.probability_of_improvement(ours, theirs),
            [x[0] for x in aggregates.performance_profile(ours, np.array([0.5]))[1:]],
        ]
        covered += [low <= x <= high for x, (_, low, high) in zip(truths, found, strict=True)]
    assert np.all((covered / 300 > 0.89) & (covered / 300 < 0.985)), covered


@pytest.mark.parametrize(
    ("other", "problem"),
    [
        ({"A": [1, 2]}, "other has no run on B"),
        ({"A": [1], "B": [1, 2]}, "other has a single seed on A"),
        ({"A": [1, 2, 3], "B": [1, 2]}, "3 seeds on most tasks but 2 on B"),
        ({"A": [1, 1], "B": [1, 2]}, "one seed twice on A"),
        ({"A": [1, 2], "B": [1, np.nan]}, "no final score for 1 of its seeds on B"),
    ],
)
def test_what_an_average_would_hide_is_named(tmp_path, other, problem):
    with pytest.raises(ValueError, match=problem):
        runs.compare(write_methods(tmp_path, ours=OURS, other=other))


def test_runs_must_have_the_same_budget_and_task(tmp_path):
    first = write_run(tmp_path / "a", [1, 2])
    with pytest.raises(ValueError, match="unequal: a 81,920, b 79,872 steps"):
        runs.compare([first, write_run(tmp_path / "b", [3, 4], updates=39)])
    with pytest.raises(ValueError, match="different env_params"):
        runs.compare([first, write_run(tmp_path / "c", [3, 4], env_params={"gravity": 1})])
    with pytest.raises(ValueError, match="all the runs of a method one label"):
        runs.compare([first, write_run(tmp_path / "d", [3, 4], env="B")])
    both = [first, tmp_path / "c"]
    assert runs.compare(both, labels=["a", "a"], tasks=["Earth", "Moon"]).tasks == ["Earth", "Moon"]
    slower = write_run(tmp_path / "e", [3, 4], learning_rate=0)
    with pytest.raises(ValueError, match="differ in learning_rate"):
        runs.compare([first, slower], labels=["a", "a"])
    assert len(runs.plot([first, slower], labels=["a", "a"]).axes[0].lines) == 2
    unnamed = [write_run(tmp_path / name, [1, 2], env=lambda: None) for name in "fg"]
    with pytest.raises(ValueError, match="A lambda doesn't say"):
        runs.compare(unnamed)
    seeds = [write_run(tmp_path / f"seed-{x}", [x]) for x in (1, 2, 6)]
    assert runs.compare(seeds, labels=["one"] * 3).scores["one"].tolist() == [[1, 2, 6]]
    for options, problem in [
        ({"baseline": "A"}, "Did you mean 'a'|baseline"),
        ({"bounds": {"Cartpole": (0, 1)}}, "no entry for CartPole-v1"),
        ({"bounds": {"CartPole-v1": (5, 5)}}, "a low and a higher"),
        ({"bounds": {"CartPole-v1": "12"}}, "a low and a higher"),
    ]:
        with pytest.raises(ValueError, match=problem):
            runs.compare(first, **options)


def test_labels_stay_text_in_every_table(tmp_path):
    label = r"=50% a_b|$x$ \end <i> λ"
    folders = write_methods(tmp_path, ours={"[A]": [-1, -2]}, PPO={"[A]": [-3, -5]})
    found = runs.compare(folders, labels=[label, "PPO"], baseline="PPO")
    latex = found.save(tmp_path / "table.tex").read_text().splitlines()
    escaped = r"=50\% a\_b\textbar{}\$x\$ \textbackslash{}end \textless{}i\textgreater{} $\lambda$"
    assert latex[2] == rf"Task & {escaped} & PPO \\"
    assert latex[4] == r"{[}A{]} & $-$1.50 ($-$2.00, $-$1.00) & $-$4.00 ($-$5.00, $-$3.00) \\"
    markdown = found.save(tmp_path / "table.md").read_text().splitlines()
    assert markdown[0] == r"| Task | =50% a\_b\|\$x\$ \\end \<i\> λ | PPO |"
    with found.save(tmp_path / "table.csv").open(encoding="utf-8") as file:
        rows = list(csv.reader(file))
    assert rows[1] == ["[A]", f"'{label}", "-1.5", "-2.0", "-1.0"]
    assert rows[-1] == ["P(beats PPO)", f"'{label}", "1.0", "1.0", "1.0"]
    assert "<i>" not in found._repr_html_()
    assert found.save(tmp_path / "figure.pdf").read_bytes().count(b"Type3") == 0
    with pytest.raises(ValueError, match=r"must end in \.tex"):
        found.save(tmp_path / "table.txt")


@pytest.mark.parametrize("count", [1, 5, pytest.param(30, marks=pytest.mark.slow)])
def test_a_method_has_one_colour_and_no_two_texts_overlap(tmp_path, count):
    tasks = {f"playground/CartpoleSwingupSparse{index}": [1, 2, 3] for index in range(count)}
    some = dict(list(tasks.items())[::-2])
    figure = runs.plot(write_methods(tmp_path, rare=some, common=tasks))
    figure.as_file("png")
    (legend,) = figure.legends
    rare, common = (to_hex(line.get_color()) for line in legend.legend_handles)
    for axes in figure.axes:
        is_in_both = any(x.endswith("".join(axes.get_title("left").split())) for x in some)
        assert [to_hex(x.get_color()) for x in axes.lines] == [rare, common][not is_in_both :]
        assert axes.get_window_extent().width / figure.dpi > 0.9
    boxes = [x.get_tightbbox() for x in (legend, *figure.axes)]
    assert [box.count_overlaps(boxes) for box in boxes] == [1] * (count + 1)


@pytest.mark.slow
def test_a_report_has_the_aggregates_or_says_why_not(tmp_path, caplog):
    folders = list(map(str, write_methods(tmp_path, ours=OURS, PPO=PPO)))
    (bounds := tmp_path / "bounds.json").write_text(json.dumps(BOUNDS))
    out = tmp_path / "out"
    main(["report", *folders, "--baseline", "PPO", "--bounds", str(bounds), "--out", str(out)])
    assert re.search(r"<td>Normalised IQM</td><td>0.40 \(", (out / "report.html").read_text())
    assert "| P(beats PPO) | 0.56 (" in (out / "aggregates.md").read_text()
    assert len(list(out.glob("aggregates.*"))) == 6

    main(["report", folders[0], f"{folders[1]}/A", "--out", str(out)])
    assert "A has no run on B" in caplog.text
    assert "A has no run on B" in (out / "report.html").read_text()
    assert not list(out.glob("aggregates.*"))
