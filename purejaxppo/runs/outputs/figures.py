"""The figures of a report: learning curves, final values and diagnostics."""

import io
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import EngFormatter, LogFormatter
from matplotlib.transforms import Bbox

from purejaxppo.runs.analysis.diagnosis import (
    HEALTHY_CLIP_FRACTION,
    HEALTHY_KL,
    HIGH_CLIP_FRACTION,
    HIGH_KL,
)
from purejaxppo.util.intervals import bootstrap_interval, interquartile_mean

# The Okabe-Ito palette, which colour-blind readers can tell apart. Green marks healthy ranges.
_COLOURS = ("#0072B2", "#D55E00", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_LINES = ("-", "--", ":", "-.")
_HEALTHY, _TROUBLE = "#009E73", "#B00020"
_POINTS_OF_CURVE, _POINTS_OF_DIAGNOSTIC = 150, 40
_DPI = 200
_TITLES = {"episode_return": "episode return", "eval_return": "evaluation return"}

Size = tuple[float, float] | None  # in inches


class Curves(NamedTuple):
    """The metrics of one run, with what the figures need to label them."""

    label: str
    env: str
    metrics: Mapping[str, np.ndarray]  # each of shape `[seeds, updates]`
    metric: str = "episode_return"  # the one to compare
    every: int = 1  # the metric is measured every so many updates, and repeated in between

    @property
    def measured(self) -> "Curves":
        """Keep the updates at which the metric was measured, and the last update."""
        count = self.metrics["step"].shape[1]
        kept = sorted({*range(self.every - 1, count, self.every), count - 1})
        return self._replace(
            metrics={name: x[:, kept] for name, x in self.metrics.items()}, every=1
        )

    @property
    def title(self) -> str:
        return _TITLES.get(self.metric, self.metric)

    @property
    def finals(self) -> np.ndarray:
        """Return each seed's mean over the last twentieth of the measurements."""
        values = self.measured.metrics[self.metric]
        last = np.ma.masked_invalid(values[:, -max(values.shape[1] // 20, 1) :].astype(float))
        return np.asarray(last.mean(axis=1).filled(np.nan))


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


def learning_curves(runs: Sequence[Curves], size: Size = None) -> Figure:
    """Draw the metric against steps. Each environment gets a panel, since their scales differ."""
    figure, panels = _by_env(runs, size, height=3.6)
    for index, run in _coloured(runs):
        _draw_curve(panels[run.env], run.measured, run.metric, index, _POINTS_OF_CURVE)
    for axes in panels.values():
        axes.set_ylabel(runs[0].title)
        axes.legend(frameon=False)
    return figure


def diagnostics(runs: Sequence[Curves], _: Size = None) -> Figure:
    """Draw the KL, entropy and other signs of health, at a fixed size."""
    figure = _figure((12, 6.4))
    for axes, panel in zip(figure.subplots(2, 3).flat, _DIAGNOSTICS, strict=True):
        tidy(axes)
        axes.set_title(f"{panel.metric}\nhealthy: {panel.healthy}", loc="left", fontsize=10)
        if panel.band:
            axes.axhspan(*panel.band, color=_HEALTHY, alpha=0.12, linewidth=0, label="healthy")
        if panel.trouble is not None:
            axes.axhline(panel.trouble, color=_TROUBLE, linestyle=":", label="trouble beyond")
        for index, run in enumerate(runs):
            _draw_curve(axes, run, panel.metric, index, _POINTS_OF_DIAGNOSTIC)
        if panel.scale == "log" and any(np.any(x.metrics.get(panel.metric, 0) > 0) for x in runs):
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter(LogFormatter())
            low, high = axes.get_ylim()
            axes.set_ylim(max(low, high * 1e-7), high)
        if panel.metric == "explained_variance":
            axes.set_ylim(max(min(axes.get_ylim()[0], -0.1), -1), 1.05)
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=4, frameon=False)
    return figure


def comparison(runs: Sequence[Curves], size: Size = None) -> Figure:
    """Draw each run's final value of the metric, with a panel for each environment."""
    figure, panels = _by_env(runs, size, height=1.3 + 0.4 * len(runs))
    for env, axes in panels.items():
        of_env = [(index, run) for index, run in _coloured(runs) if run.env == env]
        for row, (index, run) in enumerate(of_env):
            draw_seeds(axes, row, run.finals, style(index)["color"], tick_size=22)
        axes.set_yticks(range(len(of_env)), [run.label for _, run in of_env])
        axes.use_sticky_edges = False
        axes.set(xlabel=f"final {runs[0].title}", ylim=(len(of_env) - 0.5, -0.5))
    return figure


def draw_seeds(axes: Axes, row: int, scores: np.ndarray, colour: str, tick_size: int) -> None:
    """Draw a dot for each seed, a tick at their interquartile mean, and a bar for its interval."""
    low, high = bootstrap_interval(scores)
    axes.barh(row, high - low, 0.5, low, color=colour, alpha=0.25)
    axes.plot(scores, np.full(len(scores), row), "o", color=colour, markersize=3.5)
    axes.plot(interquartile_mean(scores), row, "|", color=colour, markersize=tick_size, mew=2.5)


def as_file(figure: Figure, format: str) -> bytes:
    """Return the figure as a file's bytes. The page grows if the text would be cut off."""
    for _ in range(2):  # the layout changes the ticks, which change the layout
        figure.draw_without_rendering()
    page, file = Bbox.union([figure.bbox_inches, figure.get_tightbbox().padded(0.03)]), io.BytesIO()
    figure.savefig(file, format=format, dpi=_DPI, bbox_inches=page)
    return file.getvalue()


def _figure(size: tuple[float, float]) -> Figure:
    return Figure(size, layout=ConstrainedLayoutEngine(w_pad=0.08, h_pad=0.06))


def _coloured(runs: Sequence[Curves]) -> list[tuple[int, Curves]]:
    """Pair each run with the index of its style, which runs with the same label share."""
    labels = list(dict.fromkeys(run.label for run in runs))
    return [(labels.index(run.label), run) for run in runs]


def _by_env(runs: Sequence[Curves], size: Size, height: float) -> tuple[Figure, dict[str, Axes]]:
    envs = list(dict.fromkeys(run.env for run in runs))
    columns = min(len(envs), 3)
    rows = -(-len(envs) // columns)
    figure = _figure(size or (2 + 4.4 * columns, height * rows))
    panels = {env: figure.add_subplot(rows, columns, i + 1) for i, env in enumerate(envs)}
    for env, axes in panels.items():
        tidy(axes)
        axes.set_title(env, loc="left")
        axes.margins(0.07)
    return figure, panels


def _draw_curve(axes: Axes, run: Curves, metric: str, index: int, points: int) -> None:
    steps = _thinned(run.metrics["step"][:1], points)[0]
    values = _thinned(run.metrics.get(metric, np.nan * run.metrics["step"]), points)
    seeds, look = len(values), style(index)
    label = f"{run.label} ({seeds} {'seeds' if seeds > 1 else 'seed'})"
    if label.startswith("_"):  # Matplotlib would leave it out of the legend
        label = f" {label}"
    marker = "o" if len(steps) < 3 else None
    axes.plot(steps, interquartile_mean(values), label=label, marker=marker, **look)
    axes.fill_between(steps, *bootstrap_interval(values), color=look["color"], alpha=0.2, lw=0)
    axes.set_xlabel("environment steps")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _thinned(values: np.ndarray, points: int) -> np.ndarray:
    """Take medians of neighbouring updates, so that a long run has at most `points` points."""
    known = np.ma.masked_invalid(values.astype(float))
    groups = np.array_split(known, min(values.shape[1], points), axis=1)
    return np.stack([np.ma.median(group, axis=1).filled(np.nan) for group in groups], axis=1)


def style(index: int) -> dict[str, Any]:
    """Return the colour and line style of the curve with this index."""
    cycle, colour = divmod(index, len(_COLOURS))
    return {"color": _COLOURS[colour], "linestyle": _LINES[cycle % len(_LINES)]}


def tidy(axes: Axes) -> None:
    """Give the axes a faint grid, and no top or right border."""
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
