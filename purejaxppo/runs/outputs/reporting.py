"""A report on one or more runs: figures as PNG, PDF and SVG, and an HTML page that has them all."""

import base64
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np

from purejaxppo.config import checks
from purejaxppo.runs.analysis.diagnosis import verdict
from purejaxppo.runs.driver.progress import as_text
from purejaxppo.runs.outputs import figures
from purejaxppo.runs.outputs.figures import Curves
from purejaxppo.runs.store.folder import RunFolder, open_runs
from purejaxppo.runs.store.metrics_file import INDEX_COLUMNS, WALL_TIME
from purejaxppo.util.errors import blamed_on, unknown_name
from purejaxppo.util.intervals import bootstrap_interval, interquartile_mean
from purejaxppo.util.storage import PathLike, write_bytes

_NARROW = 4.5  # inches
_FIGURES = {
    "learning-curves": (
        figures.learning_curves,
        "Lines are the interquartile mean over seeds, and bands its 95% bootstrap interval.",
    ),
    "comparison": (
        figures.comparison,
        "The mean over the last twentieth of each run. Dots are seeds, the tick is "
        "their interquartile mean, and the bar is its 95% bootstrap interval.",
    ),
    "diagnostics": (figures.diagnostics, "Lines and bands are as in the learning curves."),
}
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #222; background: #fff;
       max-width: 70rem; margin: 2rem auto; padding: 0 1rem }
img { max-width: 100% } figure { margin: 0 } figcaption { color: #555; font-size: 0.9rem }
.table { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: 0.25rem 1.5rem 0.25rem 0; border-bottom: 1px solid #ddd }
"""


# Labels are not parsed as TeX. PDFs get TrueType fonts, since many publishers refuse Type 3.
@matplotlib.rc_context({"text.parse_math": False, "pdf.fonttype": 42})
def report(
    runs: PathLike | Iterable[PathLike],
    out: PathLike | None = None,
    *,
    labels: Iterable[str] | None = None,
    metric: str = "episode_return",
    size: tuple[float, float] | None = None,
) -> Path:
    """Plot and compare runs, as PNG, PDF and SVG figures and one self-contained HTML page.

    Args:
        runs: One run's folder, or several.
        out: The folder to write to. By default it is `report`, inside the run's folder if there is
            one run, or else in the working folder.
        labels: A name for each run. By default it is the folder's name. Runs in different
            environments may share a label, and then share a colour.
        metric: The column of `metrics.csv` that the learning curves and the comparison show.
        size: The width and height of those two figures, in inches.

    Returns:
        The path of the HTML page.

    Examples:
        >>> print(runs.report(["runs/a"], labels=["base"], metric="entropy", size=(3.25, 2.2)))
        runs/a/report/report.html
    """
    named = open_runs(runs, labels)
    target = Path(out or (named[0][1].path / "report" if len(named) == 1 else "report"))
    parts = (part for label, run in named for part in _by_seed_group(label, run, metric))
    folders, curves = zip(*parts, strict=True)
    size = _checked_size(size)

    sections = [_results(folders, curves)]
    for name, (draw, caption) in _FIGURES.items():
        # A figure that is sized for one column of a paper gets text as small as a caption's.
        is_narrow = size and size[0] < _NARROW and draw is not figures.diagnostics
        with matplotlib.rc_context({"font.size": 8} if is_narrow else {}):
            figure = draw(curves, size)
            files = {format: figures.as_file(figure, format) for format in ("png", "pdf", "svg")}
        for format, contents in files.items():
            write_bytes(target / f"{name}.{format}", contents)
        title, source = name.replace("-", " ").capitalize(), base64.b64encode(files["png"])
        sections.append(
            f'<h2>{title}</h2><figure><img alt="{title}" width="{figure.get_figwidth() * 110:.0f}" '
            f'src="data:image/png;base64,{source.decode()}">'
            f"<figcaption>{caption}</figcaption></figure>"
        )
    sections += [_findings(named), _settings(folders, curves)]

    title = escape(", ".join(dict.fromkeys(curve.env for curve in curves)))
    page = (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>{''.join(sections)}</html>\n"
    )
    write_bytes(target / "report.html", page.encode())
    return target / "report.html"


def _by_seed_group(label: str, run: RunFolder, metric: str) -> Iterator[tuple[RunFolder, Curves]]:
    """Yield each group of seeds as if it were a run of its own, with its curves."""
    metrics = run.metrics()
    if not metrics["update"].size:
        raise ValueError(f"{run.path} has no metrics yet.")
    if metric not in metrics:
        with blamed_on(run.path):
            raise unknown_name("metric", metric, (x for x in metrics if x not in INDEX_COLUMNS))
    every = run.metadata["eval_every"] if metric == "eval_return" else 1
    env = run.metadata["env"].removeprefix("own object: ")
    for group in run.seed_groups(label):
        rows = {name: column[group.seeds] for name, column in metrics.items()}
        metadata = {**run.metadata, **group.values, "seeds": len(group.seeds)}
        yield RunFolder(run.path, metadata), Curves(group.label, env, rows, metric, every)


def _checked_size(size: Any) -> figures.Size:
    if size is None:
        return None
    if np.shape(size) != (2,):
        raise ValueError(f"size={size!r} must be a width and a height in inches, such as (5.5, 3).")
    width, height = (checks.number(1, 50)("size", side) for side in size)
    return width, height


def _results(runs: Sequence[RunFolder], curves: Sequence[Curves]) -> str:
    """Return the HTML table of each run's steps, time and final value."""
    rows = []
    for run, curve in zip(runs, curves, strict=True):
        finals, steps = curve.finals, curve.metrics["step"][0, -1]
        interval = " to ".join(map(as_text, bootstrap_interval(finals))) if run.seeds > 1 else ""
        done = f"{steps:,}" + ("" if steps >= run.planned_steps else f" of {run.planned_steps:,}")
        seconds = as_text(curve.metrics[WALL_TIME][0, -1] if WALL_TIME in curve.metrics else np.nan)
        mean = as_text(interquartile_mean(finals))
        rows.append([curve.label, curve.env, run.seeds, done, seconds, mean, interval])
    headings = ["run", "environment", "seeds", "steps", "wall time (s)"]
    return _table([*headings, f"final {curves[0].title}", "95% interval"], rows)


def _findings(runs: Sequence[tuple[str, RunFolder]]) -> str:
    parts = ["<h2>Findings</h2>"]
    for label, run in runs:
        items = "".join(f"<li>{escape(line)}</li>" for line in verdict(run, run.metrics()))
        parts.append(f"<h3>{escape(label)}</h3><ul>{items}</ul>")
    return "".join(parts)


def _settings(runs: Sequence[RunFolder], curves: Sequence[Curves]) -> str:
    """Return HTML tables of the settings that differ between the runs, and of all settings."""
    settings: list[Mapping[str, object]] = [
        run.record
        | {name: run.metadata[name] for name in (*run.metadata.get("by_seed", ()), "seed")}
        | run.metadata["versions"]
        for run in runs
    ]
    names = dict.fromkeys(name for of_run in settings for name in of_run)
    rows = [[name, *(of_run.get(name, "") for of_run in settings)] for name in names]
    differing = [row for row in rows if len(set(map(repr, row[1:]))) > 1]
    headings = ["", *(curve.label for curve in curves)]
    return (
        f"<h2>Settings</h2>{_table(headings, differing) if differing else ''}"
        f"<details><summary>All settings</summary>{_table(headings, rows)}</details>"
    )


def _table(headings: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    def line(tag: str, cells: Sequence[object]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(str(cell))}</{tag}>' for cell in cells)}</tr>"

    body = "".join(line("td", row) for row in rows)
    return f'<div class="table"><table>{line("th", headings)}{body}</table></div>'
