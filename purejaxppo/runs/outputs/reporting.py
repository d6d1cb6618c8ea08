"""A report on one or more runs: figures as PNG and PDF, and one HTML page that holds them all."""

import base64
import io
import os
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path

import matplotlib

from purejaxppo.runs.analysis.diagnosis import verdict
from purejaxppo.runs.driver.progress import as_text
from purejaxppo.runs.outputs import figures
from purejaxppo.runs.outputs.figures import Curves
from purejaxppo.runs.store.folder import RunFolder, open_run
from purejaxppo.util.intervals import bootstrap_interval, interquartile_mean
from purejaxppo.util.storage import PathLike, replacing

_DPI = 200
_FIGURES = {
    "learning-curves": (
        figures.learning_curves,
        "Lines are the interquartile mean over seeds, and bands its 95% bootstrap interval.",
    ),
    "comparison": (
        figures.comparison,
        "The mean training return over the last twentieth of each run. Dots are seeds, the tick is "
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


# Names are never TeX. And many publishers refuse Matplotlib's default, Type 3 fonts.
@matplotlib.rc_context({"text.parse_math": False, "pdf.fonttype": 42})
def report(runs: PathLike | Iterable[PathLike], out: PathLike | None = None) -> Path:
    """Draw and compare runs, as PNG, PDF and one HTML page, and return the page's path.

    Args:
        runs: One run's folder, or several.
        out: The report's folder. By default it is `report`, inside a single run or else here.

    Examples:
        >>> print(runs.report(["runs/a"]))
        runs/a/report/report.html
    """
    paths = [runs] if isinstance(runs, str | os.PathLike) else list(runs)
    folders = [open_run(path) for path in dict.fromkeys(map(Path, paths))]
    if not folders:
        raise ValueError("A report needs at least one run.")
    target = Path(out or (folders[0].path / "report" if len(folders) == 1 else "report"))
    curves = [
        Curves(label, run.metadata["env"], run.metrics())
        for label, run in zip(_labels(folders), folders, strict=True)
    ]
    for run, curve in zip(folders, curves, strict=True):
        if not curve.metrics["update"].size:
            raise ValueError(f"{run.path} has no metrics yet.")

    sections = [_results(folders, curves)]
    for name, (draw, caption) in _FIGURES.items():
        figure, png = draw(curves), io.BytesIO()
        figure.savefig(png, format="png", dpi=_DPI)
        with replacing(target / f"{name}.png") as file:
            file.write(png.getvalue())
        with replacing(target / f"{name}.pdf") as file:
            figure.savefig(file, format="pdf")
        title, source = name.replace("-", " ").capitalize(), base64.b64encode(png.getvalue())
        sections.append(
            f'<h2>{title}</h2><figure><img alt="{title}" width="{figure.get_figwidth() * 110:.0f}" '
            f'src="data:image/png;base64,{source.decode()}">'
            f"<figcaption>{caption}</figcaption></figure>"
        )
    sections += [_findings(folders, curves), _settings(folders, curves)]

    title = escape(", ".join(dict.fromkeys(curve.env for curve in curves)))
    with replacing(target / "report.html") as file:
        file.write(
            '<!doctype html><html lang="en"><meta charset="utf-8">'
            '<meta name="viewport" content="width=device-width, initial-scale=1">'
            f"<title>{title}</title><style>{_STYLE}</style>"
            f"<h1>{title}</h1>{''.join(sections)}</html>\n".encode()
        )
    return target / "report.html"


def _labels(runs: Sequence[RunFolder]) -> list[str]:
    """Return the folders' names, with as many of their parents as tell them apart."""
    paths = [run.path.resolve() for run in runs]
    for depth in range(1, max(len(path.parts) for path in paths) + 1):
        labels = ["/".join(path.parts[-depth:]) for path in paths]
        if len(set(labels)) == len(labels):
            break
    return labels


def _results(runs: Sequence[RunFolder], curves: Sequence[Curves]) -> str:
    rows = []
    for run, curve in zip(runs, curves, strict=True):
        finals, steps = curve.final_returns, curve.metrics["step"][0, -1]
        interval = " to ".join(map(as_text, bootstrap_interval(finals)))
        done = f"{steps:,}" + ("" if steps >= run.planned_steps else f" of {run.planned_steps:,}")
        mean = as_text(interquartile_mean(finals))
        rows.append([curve.label, curve.env, run.seeds, done, mean, interval * (run.seeds > 1)])
    return _table(["run", "environment", "seeds", "steps", "final return", "95% interval"], rows)


def _findings(runs: Sequence[RunFolder], curves: Sequence[Curves]) -> str:
    parts = ["<h2>Findings</h2>"]
    for run, curve in zip(runs, curves, strict=True):
        lines = verdict(run, curve.metrics)
        items = "".join(f"<li>{escape(line)}</li>" for line in lines)
        parts.append(f"<h3>{escape(curve.label)}</h3><ul>{items}</ul>")
    return "".join(parts)


def _settings(runs: Sequence[RunFolder], curves: Sequence[Curves]) -> str:
    settings: list[Mapping[str, object]] = [
        {**run.record, "seed": run.metadata["seed"], **run.metadata["versions"]} for run in runs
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
