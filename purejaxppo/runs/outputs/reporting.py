"""A report on one or more runs: figures as PNG, PDF and SVG, and an HTML page that has them all."""

import base64
import logging
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path

import numpy as np

from purejaxppo.runs.analysis.diagnosis import verdict
from purejaxppo.runs.driver.progress import as_text
from purejaxppo.runs.outputs import figures
from purejaxppo.runs.outputs.canvas import Page
from purejaxppo.runs.outputs.comparison import (
    Bounds,
    checked_baseline,
    checked_bounds,
    compare_curves,
)
from purejaxppo.runs.store.curves import Curves, Labelled, curves_of, labelled_folders, pooled
from purejaxppo.runs.store.folder import RunFolder
from purejaxppo.runs.store.metrics_file import WALL_TIME
from purejaxppo.util.intervals import bootstrap_interval, interquartile_mean
from purejaxppo.util.storage import PathLike, write_bytes
from purejaxppo.util.tables import as_html

_FORMATS, _TABLES = ("png", "pdf", "svg"), ("tex", "md", "csv")
_CAPTIONS = {
    "aggregates": "Ticks and lines are estimates, and bars and bands their 95% intervals.",
    "learning-curves": (
        "Lines are the interquartile mean over seeds, and bands its 95% bootstrap interval."
    ),
    "comparison": (
        "The mean over the last twentieth of each run. Dots are seeds, the tick is "
        "their interquartile mean, and the bar is its 95% bootstrap interval."
    ),
    "diagnostics": "Lines and bands are as in the learning curves.",
}
_MOST_IN_TITLE = 3  # environments
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #222; background: #fff;
       max-width: 70rem; margin: 2rem auto; padding: 0 1rem }
img { max-width: 100% } figure { margin: 0 } figcaption { color: #555; font-size: 0.9rem }
.table { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: 0.25rem 1.5rem 0.25rem 0; border-bottom: 1px solid #ddd }
"""


_log = logging.getLogger(__name__)


def report(
    runs: PathLike | Iterable[PathLike],
    out: PathLike | None = None,
    *,
    labels: Iterable[str] | None = None,
    tasks: Iterable[str] | None = None,
    metric: str = "episode_return",
    size: tuple[float, float] | None = None,
    baseline: str | None = None,
    bounds: Bounds | None = None,
) -> Path:
    """Plot and compare runs, as PNG, PDF and SVG figures and one self-contained HTML page.

    With several methods or tasks it also does `compare`, and writes that table for LaTeX, Markdown
    and CSV. If the runs can't be aggregated, it says why and writes the rest.

    Args:
        runs: A run's folder, a folder of runs, or a list of them.
        out: The folder to write to. By default it is `report`, inside the run's folder if there is
            one run, or else in the working folder.
        labels: The method of each. By default it is the folder's name. A method has one colour.
        tasks: The task of each, in place of its environment's name.
        metric: The column of `metrics.csv` that the learning curves and the comparisons show.
        size: The width and height of the learning curves and the comparison, in inches.
        baseline: As for `compare`.
        bounds: As for `compare`.

    Returns:
        The path of the HTML page.

    Examples:
        >>> print(runs.report(["runs/a"], labels=["base"], metric="entropy", size=(3.25, 2.2)))
        runs/a/report/report.html
    """
    named = labelled_folders(runs, labels, tasks)
    target = Path(out or (named[0].run.path / "report" if len(named) == 1 else "report"))
    each, size = curves_of(named, metric), figures.checked_size(size)
    curves, envs = pooled(each), list(dict.fromkeys(curve.env for curve in each))
    checked_baseline(baseline, each)
    bounds = None if bounds is None else checked_bounds(bounds, envs)

    for suffix in (*_FORMATS, *_TABLES):  # those of an earlier report would pass for this one's
        (target / f"aggregates.{suffix}").unlink(missing_ok=True)
    sections = [
        _aggregates(target, each, baseline, bounds) if len(curves) > 1 or bounds else "",
        _figure(target, "learning-curves", figures.learning_curves(curves, size)),
        _figure(target, "comparison", figures.comparison(curves, size)),
        f"<h2>Runs</h2>{_results(each)}",
        _figure(target, "diagnostics", figures.diagnostics(curves)),
        _findings(named),
        _settings(each),
    ]
    title = ", ".join(envs) if len(envs) <= _MOST_IN_TITLE else f"{len(envs)} environments"
    write_bytes(target / "report.html", html_page(title, sections))
    return target / "report.html"


def html_page(title: str, sections: Iterable[str]) -> bytes:
    title = escape(title)
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>{''.join(sections)}</html>\n"
    ).encode()


def _aggregates(
    target: Path, curves: Sequence[Curves], baseline: str | None, bounds: Bounds | None
) -> str:
    try:
        found = compare_curves(curves, baseline, bounds)
    except ValueError as error:
        _log.warning("The report has everything but its table of aggregates. %s", error)
        return f"<h2>Aggregates</h2><p>{escape(str(error))}</p>"
    for suffix in _TABLES:
        found.save(target / f"aggregates.{suffix}")
    table = f"{as_html(found.rows())}<p>{escape(found.caption)}</p>"
    return _figure(target, "aggregates", found.plot()) + table


def _figure(target: Path, name: str, figure: Page) -> str:
    """Write a figure's files, and return its section of the page."""
    files = figure.as_files(_FORMATS)
    for format, contents in files.items():
        write_bytes(target / f"{name}.{format}", contents)
    title, source = name.replace("-", " ").capitalize(), base64.b64encode(files["png"])
    return (
        f'<h2>{title}</h2><figure><img alt="{title}" width="{figure.get_figwidth() * 130:.0f}" '
        f'src="data:image/png;base64,{source.decode()}">'
        f"<figcaption>{_CAPTIONS[name]}</figcaption></figure>"
    )


def _results(curves: Sequence[Curves]) -> str:
    """Return the HTML table of each run's steps, time and final value."""
    rows = []
    for curve in curves:
        run = _folder(curve)
        finals, steps = curve.finals, curve.metrics["step"][0, -1]
        interval = " to ".join(map(as_text, bootstrap_interval(finals))) if run.seeds > 1 else ""
        done = f"{steps:,}" + ("" if steps >= run.planned_steps else f" of {run.planned_steps:,}")
        seconds = as_text(curve.metrics[WALL_TIME][0, -1] if WALL_TIME in curve.metrics else np.nan)
        mean = as_text(interquartile_mean(finals))
        rows.append([curve.label, curve.env, run.seeds, done, seconds, mean, interval])
    headings = ["run", "environment", "seeds", "steps", "wall time (s)"]
    return as_html([[*headings, f"final {curves[0].title}", "95% interval"], *rows])


def _findings(runs: Sequence[Labelled]) -> str:
    parts, is_repeated = ["<h2>Findings</h2>"], len({x.label for x in runs}) < len(runs)
    for label, run, _ in runs:
        items = "".join(f"<li>{escape(line)}</li>" for line in verdict(run, run.metrics()))
        name = f"{label}, {run.path.name}" if is_repeated else label
        parts.append(f"<h3>{escape(name)}</h3><ul>{items}</ul>")
    return "".join(parts)


def _settings(curves: Sequence[Curves]) -> str:
    """Return HTML tables of the settings that differ between the runs, and of all settings."""
    settings: list[Mapping[str, object]] = [
        run.record
        | {name: run.metadata[name] for name in (*run.metadata.get("by_seed", ()), "seed")}
        | run.metadata["versions"]
        for run in map(_folder, curves)
    ]
    names = dict.fromkeys(name for of_run in settings for name in of_run)
    rows = [[name, *(of_run.get(name, "") for of_run in settings)] for name in names]
    differing = [row for row in rows if len(set(map(repr, row[1:]))) > 1]
    headings = ["", *(curve.label for curve in curves)]
    return (
        f"<h2>Settings</h2>{as_html([headings, *differing]) if differing else ''}"
        f"<details><summary>All settings</summary>{as_html([headings, *rows])}</details>"
    )


def _folder(curves: Curves) -> RunFolder:
    assert curves.folder
    return curves.folder
