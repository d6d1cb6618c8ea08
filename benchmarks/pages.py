"""Rewrite the docs' tables from results.json: `python -m benchmarks.pages`.

A page asks for the table of `python -m benchmarks.speed rejax` with these two lines, and whatever
lies between them is replaced:

    <!-- results: speed rejax -->
    <!-- end -->
"""

import json
import re
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

# A row maps column headings to cells. Two keys are not columns: "raw" holds the measurements that
# the cells come from, and "source" says how and where they were taken.
Row = dict[str, Any]
Results = Mapping[str, Mapping[str, Row]]  # for each table, its rows by the name of their case

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks/results.json"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"<!-- results: (.*?) -->\n.*?<!-- end -->", re.DOTALL)

# These tables end with the ratios' geometric means.
_WITH_MEAN = ("speed rejax", "speed sizes", "speed release", "gpu")
_README_COLUMNS = {
    "single": "1 seed",
    "seeds": "32 seeds",
    "wide": "1,024 envs",
    "minatar": "MinAtar",
    "continuous": "Pendulum",
}
_README_ROWS = {"Fused": "Fused kernel, the default on a CPU", "Plain JAX": "Plain JAX"}


def table(name: str, rows: Mapping[str, Row]) -> str:
    """Return a table in Markdown, followed by the command, machine and software behind it."""
    if not rows:
        return f"No figures are recorded. `python -m benchmarks.{name}` measures them."
    lines = list(rows.values())
    if name in _WITH_MEAN:
        ratios = {key for row in lines for key, cell in row.items() if isinstance(cell, float)}
        means = {heading: _mean(rows, heading) for heading in ratios}
        lines.append({"Workload": "geometric mean", **means})
    return f"{_markdown(lines)}\n\n{_caption(name, rows)}"


def readme_speed(results: Results) -> str:
    """Return the README's summary of the tables "speed rejax" and "speed solve"."""
    rows, solved = results["speed rejax"], results["speed solve"]["The whole run"]
    lines = []
    for path, label in _README_ROWS.items():
        ratios = {heading: rows[case][path] for case, heading in _README_COLUMNS.items()}
        lines.append({"Path": label, **ratios, "Geometric mean": _mean(rows, path)})
    return (
        "Steps per second with our default loss, as a multiple of Rejax's, on "
        f"{rows['single']['source']['machine']}\n([method and more figures](docs/benchmarks.md)):"
        f"\n\n{_markdown(lines)}\n\nWith CartPole's preset, 16 seeds "
        f"[train to a return of 500](docs/presets.md#the-time-to-solve-cartpole) in "
        f"{solved['Ours, s']:.1f} s after compiling. Rejax's shipped settings take "
        f"{solved['Rejax, s']:.1f} s."
    )


def refreshed(text: str, results: Results) -> str:
    """Return a page's text with each of its blocks made anew from `results`."""

    def block(match: re.Match[str]) -> str:
        name = match[1]
        body = readme_speed(results) if name == "readme" else table(name, results.get(name, {}))
        return f"<!-- results: {name} -->\n\n{body}\n\n<!-- end -->"

    return BLOCK.sub(block, text)


def _mean(rows: Mapping[str, Row], heading: str) -> float:
    return statistics.geometric_mean(row[heading] for row in rows.values() if heading in row)


def _markdown(rows: list[Row]) -> str:
    keys = dict.fromkeys(key for row in rows for key in row)
    headings = [key for key in keys if key not in ("raw", "source")]
    lines = [headings, ["---"] + ["---:"] * (len(headings) - 1)]
    lines += [[_cell(row.get(heading, "")) for heading in headings] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(value: str | float) -> str:
    if isinstance(value, str):
        return value
    return f"{value:,}" if isinstance(value, int) else f"{value:,.2f}"


def _caption(name: str, rows: Mapping[str, Row]) -> str:
    """Say where the rows come from. Rows with a less common source are named."""
    cases_by_source: dict[str, list[str]] = {}
    for case, row in rows.items():
        words = "`python -m benchmarks.{name}{flags}`, on {machine}, with {software}."
        cases_by_source.setdefault(words.format(name=name, **row["source"]), []).append(case)
    usual = max(cases_by_source, key=lambda words: len(cases_by_source[words]))
    del cases_by_source[usual]
    others = [f"For {', '.join(cases)}: {words}" for words, cases in cases_by_source.items()]
    return "\n".join([f"From {usual}", *others])


def main() -> None:
    results = json.loads(RESULTS.read_text())
    for page in PAGES:
        text = refreshed(page.read_text(), results)
        if text != page.read_text():
            page.write_text(text)
            print(f"Rewrote {page.relative_to(ROOT)}")


if __name__ == "__main__":
    main()
