"""A sweep's figure: the ranking, the learning curves, and the score against each varied name."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from purejaxppo.config import Range
from purejaxppo.runs.outputs.canvas import draw_seeds, style, tidy
from purejaxppo.runs.sweeps.batches import Outcomes
from purejaxppo.runs.sweeps.plan import SweepPlan
from purejaxppo.runs.sweeps.ranking import SweepResult, Trial, value_as_text
from purejaxppo.util.intervals import interquartile_mean
from purejaxppo.util.storage import replacing

_RANKED, _COLOURED, _CURVES, _COLUMNS = 12, 3, 200, 4
_GREY, _DIVERGED = "#909090", "#B00020"


def write_figure(path: Path, plan: SweepPlan, result: SweepResult, outcomes: Outcomes) -> None:
    """Write `sweep.png`. The settings in `outcomes` must be in the order of the ranking."""
    columns = min(len(plan.space), _COLUMNS)
    rows = -(-len(plan.space) // columns)
    figure = Figure((11, 4 + 2.6 * rows), layout="constrained")
    grid = figure.add_gridspec(2, height_ratios=(4, 2.6 * rows))
    top, bottom = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    ranking, curves = top.subplots(1, 2)
    _draw_ranking(ranking, result)
    _draw_curves(curves, outcomes)
    for index, (name, values) in enumerate(plan.space.items()):
        axes = bottom.add_subplot(rows, columns, index + 1)
        _draw_effect(axes, name, values, result.trials)
        axes.set_ylabel("" if index % columns else "score")
    for axes in figure.axes:
        tidy(axes)
    with replacing(path) as file:
        figure.savefig(file, format="png", dpi=110)


def _draw_ranking(axes: Axes, result: SweepResult) -> None:
    rows = [(str(place + 1), place, x) for place, x in enumerate(result.trials[:_RANKED])]
    if result.fresh:
        rows.insert(0, ("1, fresh seeds", 0, result.fresh))
    labels = []
    for row, (label, place, trial) in enumerate(rows):
        draw_seeds(axes, row, np.array(trial.scores), _colour(place), tick_size=14)
        labels.append(f"{label}, diverged" if np.isnan(trial.scores).any() else label)
    axes.set_yticks(range(len(rows)), labels)
    axes.use_sticky_edges = False
    axes.set(xlabel="score", ylabel="rank", ylim=(len(rows) - 0.5, -0.5))
    axes.set_title("Interquartile mean, 95% interval and seeds", loc="left", fontsize=10)


def _draw_curves(axes: Axes, outcomes: Outcomes) -> None:
    for place in range(min(len(outcomes.scores), _CURVES)):
        line = outcomes.steps[place, 0], interquartile_mean(outcomes.returns[place])
        if place < _COLOURED:
            axes.plot(*line, color=_colour(place), label=f"rank {place + 1}", zorder=9 - place)
        else:
            axes.plot(*line, color=_GREY, alpha=0.3, linewidth=0.7)
    axes.set(xlabel="environment steps", ylabel="training return")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.legend(frameon=False)


def _draw_effect(axes: Axes, name: str, values: Range | list, trials: list[Trial]) -> None:
    if isinstance(values, Range):
        axes.set_xscale("log" if values.log else "linear")
        at = np.array([trial.setting[name] for trial in trials])
    else:
        axes.set_xticks(range(len(values)), list(map(_short, values)), fontsize=8, parse_math=False)
        axes.set_xlim(-0.5, len(values) - 0.5)
        texts = list(map(value_as_text, values))
        at = np.array([texts.index(value_as_text(trial.setting[name])) for trial in trials])
    colours = [_colour(place) for place in range(len(trials))]
    axes.scatter(at[::-1], [trial.score for trial in trials[::-1]], s=14, c=colours[::-1])
    if len(diverged := at[[np.isnan(trial.scores).any() for trial in trials]]):
        floor, frame = [0.03] * len(diverged), axes.get_xaxis_transform()
        axes.plot(diverged, floor, "x", color=_DIVERGED, transform=frame, label="diverged")
        axes.legend(frameon=False, fontsize=8)
    axes.set_xlabel(name, parse_math=False)


def _colour(place: int) -> str:
    return str(style(place)["color"]) if place < _COLOURED else _GREY


def _short(value: object) -> str:
    return f"{value:.3g}" if isinstance(value, float) else value_as_text(value)
