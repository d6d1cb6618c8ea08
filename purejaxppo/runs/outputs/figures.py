"""The figures of a report."""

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

# Okabe and Ito's, which stay apart for colour-blind readers. Green is kept for healthy ranges.
_COLOURS = ("#0072B2", "#D55E00", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_LINES = ("-", "--", ":", "-.")
_HEALTHY, _TROUBLE = "#009E73", "#B00020"
_POINTS_OF_CURVE, _POINTS_OF_DIAGNOSTIC = 150, 40
_DPI = 200
_TITLES = {"episode_return": "episode return", "eval_return": "evaluation return"}

Size = tuple[float, float] | None  # in inches


class Curves(NamedTuple):
    """One run, as the figures need it."""

    label: str
    env: str
    metrics: Mapping[str, np.ndarray]  # each of shape `[seeds, updates]`
    metric: str = "episode_return"  # the one to compare
    every: int = 1  # updates from one of its measurements to the next, which hold it

    @property
    def measured(self) -> "Curves":
        """Keep the updates that measured the metric. The last one does, unless it was cut off."""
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
        last = _known(values[:, -max(values.shape[1] // 20, 1) :])
        return np.asarray(last.mean(axis=1).filled(np.nan))


class _Panel(NamedTuple):
    metric: str
    healthy: str
    scale: str = "linear"
    band: tuple[float, float] | None = None
    trouble: float | None = None


_DIAGNOSTICS = (
    _Panel("approx_kl", "0.001 to 0.01, fading as the rate anneals", "log", HEALTHY_KL, HIGH_KL),
    _Panel("clip_fraction", "0.05 to 0.2", band=HEALTHY_CLIP_FRACTION, trouble=HIGH_CLIP_FRACTION),
    _Panel("entropy", "falls slowly"),
    _Panel("value_loss", "level, or falling", "log"),
    _Panel("explained_variance", "rises towards 1", band=(0, 1), trouble=0),
    _Panel("episode_length", "the spread over seeds narrows"),
)


def learning_curves(runs: Sequence[Curves], size: Size = None) -> Figure:
    """Draw a panel for each environment, since their returns have different scales."""
    figure, panels = _by_env(runs, size, height=3.6)
    for index, run in _coloured(runs):
        _draw_curve(panels[run.env], run.measured, run.metric, index, _POINTS_OF_CURVE)
    for axes in panels.values():
        axes.set_ylabel(runs[0].title)
        axes.legend(frameon=False)
    return figure


def diagnostics(runs: Sequence[Curves], _: Size = None) -> Figure:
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
    """Draw each run's final value: the interquartile mean, its interval, and every seed."""
    figure, panels = _by_env(runs, size, height=1.3 + 0.4 * len(runs))
    for env, axes in panels.items():
        of_env = [(index, run) for index, run in _coloured(runs) if run.env == env]
        for row, (index, run) in enumerate(of_env):
            colour, finals = style(index)["color"], run.finals
            axes.barh(
                row,
                np.ptp(bootstrap_interval(finals)),
                0.5,
                bootstrap_interval(finals)[0],
                color=colour,
                alpha=0.25,
            )
            axes.plot(finals, np.full(len(finals), row), "o", color=colour, markersize=3.5)
            axes.plot(interquartile_mean(finals), row, "|", color=colour, markersize=22, mew=2.5)
        axes.set_yticks(range(len(of_env)), [run.label for _, run in of_env])
        axes.use_sticky_edges = False
        axes.set(xlabel=f"final {runs[0].title}", ylim=(len(of_env) - 0.5, -0.5))
    return figure


def as_file(figure: Figure, format: str) -> bytes:
    """If its text doesn't fit, the page grows, so that nothing is cut off."""
    for _ in range(2):  # the layout changes the ticks, which change the layout
        figure.draw_without_rendering()
    page, file = Bbox.union([figure.bbox_inches, figure.get_tightbbox().padded(0.03)]), io.BytesIO()
    figure.savefig(file, format=format, dpi=_DPI, bbox_inches=page)
    return file.getvalue()


def _figure(size: tuple[float, float]) -> Figure:
    return Figure(size, layout=ConstrainedLayoutEngine(w_pad=0.08, h_pad=0.06))


def _coloured(runs: Sequence[Curves]) -> list[tuple[int, Curves]]:
    """Give a label one style, in every panel."""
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
    # A legend leaves out a label that starts with an underscore.
    label = f"{' ' * run.label.startswith('_')}{run.label} ({seeds} seed{'s' * (seeds > 1)})"
    marker = "o" if len(steps) < 3 else None
    axes.plot(steps, interquartile_mean(values), label=label, marker=marker, **look)
    axes.fill_between(steps, *bootstrap_interval(values), color=look["color"], alpha=0.2, lw=0)
    axes.set_xlabel("environment steps")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _thinned(values: np.ndarray, points: int) -> np.ndarray:
    """Merge neighbouring updates, so that a long run gives a readable line."""
    groups = np.array_split(values, min(values.shape[1], points), axis=1)
    return np.stack(
        [np.ma.median(_known(group), axis=1).filled(np.nan) for group in groups], axis=1
    )


def _known(values: np.ndarray) -> Any:
    return np.ma.masked_invalid(values.astype(float))


def style(index: int) -> dict[str, Any]:
    turn, colour = divmod(index, len(_COLOURS))
    return {"color": _COLOURS[colour], "linestyle": _LINES[turn % len(_LINES)]}


def tidy(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
