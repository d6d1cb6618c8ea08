"""What all figures share: the page, the colours, and the legend."""

import io
import math
import textwrap
from collections.abc import Iterable
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.transforms import Bbox

from purejaxppo.util.intervals import bootstrap_interval, interquartile_mean

# Okabe and Ito's palette and then Tol's, which colour-blind readers can tell apart. The first's
# green is left out, as it marks healthy ranges.
_COLOURS = (
    "#0072B2", "#D55E00", "#CC79A7", "#E69F00", "#56B4E9", "#000000",
    "#117733", "#882255", "#999933", "#332288", "#44AA99", "#888888",
)  # fmt: skip
_LINES = ("-", "--", ":", "-.")
_DPI = 200
# Labels are not parsed as TeX. PDFs get TrueType fonts, since many publishers refuse Type 3.
SETTINGS: dict[Any, Any] = {"text.parse_math": False, "pdf.fonttype": 42}

Size = tuple[float, float]  # in inches


class Page(Figure):
    """A figure that a notebook shows without pyplot, and that keeps `SETTINGS` when it is saved."""

    def __init__(self, size: Size) -> None:
        super().__init__(size, layout=ConstrainedLayoutEngine(w_pad=0.06, h_pad=0.05))

    def draw(self, renderer: Any) -> None:
        # If a user has chosen a log scale, Matplotlib writes its powers of ten in TeX.
        for axis in (axis for axes in self.axes for axis in (axes.xaxis, axes.yaxis)):
            if axis.get_scale() != "linear":
                for tick in (*axis.get_major_ticks(), *axis.get_minor_ticks()):
                    tick.label1.set_parse_math(True)
        super().draw(renderer)

    def savefig(self, *arguments: Any, **options: Any) -> None:
        with matplotlib.rc_context(SETTINGS):
            super().savefig(*arguments, **options)

    def as_file(self, format: str, dpi: int = _DPI) -> bytes:
        """Return the figure as a file's bytes. The page grows if the text would be cut off."""
        return self.as_files([format], dpi)[format]

    @matplotlib.rc_context(SETTINGS)
    def as_files(self, formats: Iterable[str], dpi: int = _DPI) -> dict[str, bytes]:
        """Do `as_file` for several formats, with one layout."""
        for _ in range(2):  # the layout changes the ticks, which change the layout
            self.draw_without_rendering()
        page = Bbox.union([self.bbox_inches, self.get_tightbbox().padded(0.03)])
        engine, files = self.get_layout_engine(), {}
        self.set_layout_engine("none")
        for format in formats:
            self.savefig(file := io.BytesIO(), format=format, dpi=dpi, bbox_inches=page)
            files[format] = file.getvalue()
        self.set_layout_engine(engine)
        return files

    def _repr_png_(self) -> bytes:
        return self.as_file("png", dpi=100)

    def add_legend(self, entries: Iterable[tuple[str, dict[str, Any]]]) -> None:
        """Put one legend under all the panels. Each entry is a label and a line's style."""
        points = matplotlib.rcParams["font.size"]
        letters = int(self.get_figwidth() * 72 / (0.6 * points))  # that fit across the page
        pairs = [(textwrap.fill(label, max(letters - 8, 16)), look) for label, look in entries]
        widest = max(len(line) for label, _ in pairs for line in label.split("\n")) + 8
        rows = math.ceil(len(pairs) / max(letters // widest, 1))
        legend = self.legend(
            [Line2D([], [], **look) for _, look in pairs],
            ["x"] * len(pairs),
            loc="outside lower center",
            ncols=math.ceil(len(pairs) / rows),
            frameon=False,
        )
        # Afterwards, as Matplotlib may leave out a label that starts with an underscore.
        for text, (label, _) in zip(legend.get_texts(), pairs, strict=True):
            text.set_text(label)
        if rows > 1:  # so that the panels keep their height
            self.set_figheight(self.get_figheight() + (rows - 1) * 1.5 * points / 72)


def style(index: int) -> dict[str, Any]:
    """Return the colour and line style of the method with this index."""
    cycle, colour = divmod(index, len(_COLOURS))
    return {"color": _COLOURS[colour], "linestyle": _LINES[cycle % len(_LINES)]}


def styles(labels: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Give each label a style, in the order in which they first appear."""
    return {label: style(index) for index, label in enumerate(dict.fromkeys(labels))}


def tidy(axes: Axes) -> None:
    """Give the axes a faint grid, and no top or right border."""
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def draw_seeds(axes: Axes, row: int, scores: np.ndarray, colour: str, tick_size: int) -> None:
    """Draw a dot for each seed, a tick at their interquartile mean, and a bar for its interval."""
    draw_estimate(
        axes, row, (interquartile_mean(scores), *bootstrap_interval(scores)), colour, tick_size
    )
    axes.plot(scores, np.full(len(scores), row), "o", color=colour, markersize=3.5)


def draw_estimate(axes: Axes, row: int, statistic: Any, colour: str, tick_size: int) -> None:
    """Draw `(estimate, low, high)` as a tick in a bar."""
    estimate, low, high = statistic
    axes.barh(row, high - low, 0.5, low, color=colour, alpha=0.25)
    axes.plot(estimate, row, "|", color=colour, markersize=tick_size, mew=2.5)
    axes.use_sticky_edges = False
