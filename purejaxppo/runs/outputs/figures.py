"""The figures of a report: learning curves, final values, aggregates and diagnostics.

A method has one colour in all of them, and each has one legend.
"""

import math
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, LogFormatter, MaxNLocator

from purejaxppo.config import checks
from purejaxppo.runs.analysis.aggregates import Profile
from purejaxppo.runs.analysis.diagnosis import (
    HEALTHY_CLIP_FRACTION,
    HEALTHY_KL,
    HIGH_CLIP_FRACTION,
    HIGH_KL,
)
from purejaxppo.runs.outputs import canvas
from purejaxppo.runs.outputs.canvas import Page, Size, draw_estimate, draw_seeds, styles, tidy
from purejaxppo.runs.store.curves import Curves, Runs, curves_of, labelled, pooled
from purejaxppo.util.intervals import Estimate, bootstrap_interval, interquartile_mean

_HEALTHY, _TROUBLE = "#009E73", "#B00020"
_POINTS_OF_CURVE, _POINTS_OF_DIAGNOSTIC = 150, 40
_TEXT_WIDTH = 6.75  # inches, of a paper's page
_NARROW = 4.5  # inches. A panel under this gets text as small as a caption's.


class _Panel(NamedTuple):
    """One panel of the diagnostics. `band` is the healthy range, and `trouble` a limit to mark."""

    metric: str
    healthy: str
    scale: str = "linear"
    band: tuple[float, float] | None = None
    trouble: float | None = None


_DIAGNOSTICS = (
    _Panel(
        "approx_kl",
        "0.001 to 0.01, falling as the learning rate anneals",
        "log",
        HEALTHY_KL,
        HIGH_KL,
    ),
    _Panel("clip_fraction", "0.05 to 0.2", band=HEALTHY_CLIP_FRACTION, trouble=HIGH_CLIP_FRACTION),
    _Panel("entropy", "falls slowly"),
    _Panel("value_loss", "level, or falling", "log"),
    _Panel("explained_variance", "rises towards 1", band=(0, 1), trouble=0),
    _Panel("episode_length", "the spread over seeds narrows"),
)


def plot(
    runs: Runs,
    *,
    labels: Iterable[str] | None = None,
    tasks: Iterable[str] | None = None,
    metric: str = "episode_return",
    size: tuple[float, float] | None = None,
) -> Page:
    """Draw learning curves: the interquartile mean over seeds, with its 95% bootstrap interval.

    Each environment gets a panel. Agents with different `hparams` or `env_params` get a line each.

    Args:
        runs: A `TrainResult`, a run's folder, a folder of runs, or a list of any of them.
        labels: A name for each. Those with the same name share a colour.
        tasks: The task of each, in place of its environment's name.
        metric: The metric to draw.
        size: The width and height, in inches.

    Returns:
        A Matplotlib figure, which a notebook shows. Its `savefig` writes a file.

    Examples:
        >>> out = jax.jit(jax.vmap(make_train(config)))(keys)
        >>> runs.plot(out, metric="entropy").savefig("entropy.pdf")
    """
    curves = curves_of(labelled(runs, labels, tasks), metric)
    return learning_curves(pooled(curves), checked_size(size))


def checked_size(size: Any) -> Size | None:
    if size is None:
        return None
    if np.shape(size) != (2,):
        raise ValueError(f"size={size!r} must be a width and a height in inches, such as (5.5, 3).")
    width, height = (checks.number(1, 50)("size", side) for side in size)
    return width, height


def learning_curves(runs: Sequence[Curves], size: Size | None = None) -> Page:
    """Draw the metric against steps. Each environment gets a panel, since their scales differ."""
    looks = styles(run.label for run in runs)
    with _by_env(runs, size, ("environment steps", runs[0].title)) as panels:
        for run in runs:
            _draw_curve(panels[run.env], run.measured, run.metric, looks, _POINTS_OF_CURVE)
    return panels[runs[0].env].figure  # type: ignore[return-value]


def comparison(runs: Sequence[Curves], size: Size | None = None) -> Page:
    """Draw each run's final value of the metric, with a panel for each environment."""
    looks, envs = styles(run.label for run in runs), len({run.env for run in runs})
    row_height = 0.4 if envs == 1 else 0.16
    height = 0.65 + row_height * len(looks)
    with _by_env(runs, size, (f"final {runs[0].title}", ""), height) as panels:
        for run in runs:
            row, colour = list(looks).index(run.label), looks[run.label]["color"]
            draw_seeds(panels[run.env], row, run.finals, colour, round(55 * row_height))
        for axes in panels.values():
            axes.set(yticks=[], ylim=(len(looks) - 0.5, -0.5))
    return panels[runs[0].env].figure  # type: ignore[return-value]


@matplotlib.rc_context(canvas.SETTINGS | {"font.size": 8})
def aggregate_figure(
    iqm: Mapping[str, Estimate],
    improvement: Mapping[str, Estimate],
    profiles: Mapping[str, Profile],
    baseline: str,
) -> Page:
    """Draw the members of a `Comparison` side by side."""
    looks = styles(iqm)
    page = Page((_TEXT_WIDTH, max(2.2, 0.9 + 0.16 * len(looks))))
    intervals = {"IQM of the normalised score": iqm}
    if improvement:
        intervals[textwrap.fill(f"probability of beating {baseline}", 34)] = improvement
    *panels, last = page.subplots(1, len(intervals) + 1)
    for axes, (name, estimates) in zip(panels, intervals.items(), strict=True):
        for row, method in enumerate(looks):
            if method in estimates:
                draw_estimate(axes, row, estimates[method], looks[method]["color"], tick_size=11)
        axes.set(xlabel=name, yticks=[], ylim=(len(looks) - 0.5, -0.5))
        if estimates is improvement:
            axes.axvline(0.5, color="grey", linestyle=":", linewidth=1)
            axes.set_xlim(-0.03, 1.03)
    for method, profile in profiles.items():
        _draw_band(last, profile.thresholds, profile[1:], looks[method])
    last.set(xlabel="normalised score", ylabel="share of runs above it", ylim=(-0.03, 1.03))
    for axes in page.axes:
        tidy(axes)
    page.add_legend(looks.items())
    return page


def diagnostics(runs: Sequence[Curves]) -> Page:
    """Draw the KL, entropy and other signs of health. Several environments get a row each."""
    looks, envs = styles(run.label for run in runs), list(dict.fromkeys(run.env for run in runs))
    is_one = len(envs) == 1
    with matplotlib.rc_context(canvas.SETTINGS | {"font.size": 10 if is_one else 8}):
        page = Page((12, 6.4 if is_one else 0.9 + 1.3 * len(envs)))
        grid = page.subplots(2, 3) if is_one else page.subplots(len(envs), len(_DIAGNOSTICS))
        for env, row in zip(envs, grid.reshape(len(envs), -1), strict=True):
            for axes, panel in zip(row, _DIAGNOSTICS, strict=True):
                _draw_diagnostic(axes, panel, [run for run in runs if run.env == env], looks)
                if env == envs[0]:
                    advice = textwrap.fill(f"healthy: {panel.healthy}", 60 if is_one else 28)
                    axes.set_title(f"{panel.metric}\n{advice}", loc="left", fontsize="medium")
                if env == envs[-1]:
                    axes.set_xlabel("environment steps")
            row[0].set_ylabel("" if is_one else _panel_name(env, envs, 17))
        marks: list[tuple[str, dict[str, Any]]] = [
            ("healthy", {"color": _HEALTHY, "alpha": 0.2, "linewidth": 8}),
            ("trouble beyond", {"color": _TROUBLE, "linestyle": ":"}),
        ]
        page.add_legend([*_legend(runs), *marks])
    return page


def _draw_diagnostic(
    axes: Axes, panel: _Panel, runs: Sequence[Curves], looks: Mapping[str, Any]
) -> None:
    tidy(axes)
    if panel.band:
        axes.axhspan(*panel.band, color=_HEALTHY, alpha=0.12, linewidth=0)
    if panel.trouble is not None:
        axes.axhline(panel.trouble, color=_TROUBLE, linestyle=":")
    for run in runs:
        _draw_curve(axes, run, panel.metric, looks, _POINTS_OF_DIAGNOSTIC)
    if panel.scale == "log" and any(np.any(x.metrics.get(panel.metric, 0) > 0) for x in runs):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(LogFormatter())
        low, high = axes.get_ylim()
        axes.set_ylim(max(low, high * 1e-7), high)
    if panel.metric == "explained_variance":
        axes.set_ylim(max(min(axes.get_ylim()[0], -0.1), -1), 1.05)


@contextmanager
def _by_env(
    runs: Sequence[Curves],
    size: Size | None,
    axis_labels: tuple[str, str],
    panel_height: float | None = None,
) -> Iterator[dict[str, Axes]]:
    """Give a panel for each environment to draw in, on a page that fits a paper's."""
    envs = list(dict.fromkeys(run.env for run in runs))
    columns = min(len(envs) if len(envs) <= 3 else math.ceil(math.sqrt(len(envs))), 5)
    rows = math.ceil(len(envs) / columns)
    width = size[0] if size else (_TEXT_WIDTH if columns > 1 else 6.4)
    panel_width = width / columns
    height = rows * (panel_height or min(0.35 + 0.6 * panel_width, 3.2)) + 0.6
    points = 10 if panel_width >= _NARROW else 8 if panel_width >= 1.6 else 6.5
    with matplotlib.rc_context(
        canvas.SETTINGS | {"font.size": points, "lines.linewidth": points / 7}
    ):
        page = Page(size or (width, height))
        panels = {env: page.add_subplot(rows, columns, i + 1) for i, env in enumerate(envs)}
        yield panels
        for index, (env, axes) in enumerate(panels.items()):
            tidy(axes)
            axes.margins(0.05)
            axes.tick_params(labelsize=points)  # ticks are made later, without these settings
            axes.xaxis.set_major_locator(
                MaxNLocator(max(int(1.4 * panel_width), 3), steps=[1, 2, 5])
            )
            letters = int(panel_width * 72 / (0.68 * points))
            axes.set_title(_panel_name(env, envs, letters), loc="left", fontsize=points)
            if index + columns >= len(envs):  # no panel is below it
                axes.set_xlabel(axis_labels[0])
            if index % columns == 0:
                axes.set_ylabel(axis_labels[1])
        page.add_legend(_legend(runs))


def _panel_name(env: str, envs: Sequence[str], letters: int) -> str:
    """Leave out a suite that several panels share, and break a long name between its words."""
    suite = env.partition("/")[0] + "/"
    if len(envs) > 1 and all(other.startswith(suite) for other in envs):
        env = env.removeprefix(suite)
    lines = [""]
    for word in re.split(r"(?<=[/_-])|(?<=[a-z])(?=[A-Z])", env):
        if lines[-1] and len(lines[-1] + word) > letters:
            lines.append("")
        lines[-1] += word
    return "\n".join(textwrap.fill(line, letters) for line in lines)


def _legend(runs: Sequence[Curves]) -> Iterator[tuple[str, dict[str, Any]]]:
    for label, look in styles(run.label for run in runs).items():
        counts = [len(run.metrics["step"]) for run in runs if run.label == label]
        seeds = " to ".join(map(str, sorted({min(counts), max(counts)})))
        yield f"{label} ({seeds} {'seed' if seeds == '1' else 'seeds'})", look


def _draw_curve(
    axes: Axes, run: Curves, metric: str, looks: Mapping[str, Any], points: int
) -> None:
    steps = _thinned(run.metrics["step"][:1], points)[0]
    values = _thinned(run.metrics.get(metric, np.nan * run.metrics["step"]), points)
    look = looks[run.label] | {"marker": "o" if len(steps) < 3 else None}
    _draw_band(axes, steps, (interquartile_mean(values), *bootstrap_interval(values)), look)
    axes.update_datalim([(0, 0), (steps[-1], 0)], updatey=False)  # also where all is NaN
    axes.autoscale(axis="x")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _draw_band(axes: Axes, x: np.ndarray, statistic: Any, look: Mapping[str, Any]) -> None:
    estimate, low, high = statistic
    axes.plot(x, estimate, **look)
    axes.fill_between(x, low, high, color=look["color"], alpha=0.2, lw=0)


def _thinned(values: np.ndarray, points: int) -> np.ndarray:
    """Take medians of neighbouring updates, so that a long run has at most `points` points."""
    known = np.ma.masked_invalid(values.astype(float))
    groups = np.array_split(known, min(values.shape[1], points), axis=1)
    return np.stack([np.ma.median(group, axis=1).filled(np.nan) for group in groups], axis=1)
