"""A report on tuning runs: their curves, and responses from the start and the end."""

import base64
from collections.abc import Sequence
from html import escape
from pathlib import Path

import matplotlib

from purejaxppo.language.data import as_plain_text
from purejaxppo.language.runs.folder import Arrays, read_metrics, read_record, read_samples
from purejaxppo.runs.outputs.canvas import SETTINGS, Page, style, tidy
from purejaxppo.runs.outputs.reporting import html_page
from purejaxppo.util.storage import write_bytes
from purejaxppo.util.tables import as_html

_PANELS = {
    "score": "Score",
    "kl": "KL, nats for each response",
    "entropy": "Entropy, nats for each token",
    "response_length": "Tokens in a response",
    "ended": "Share that ended with EOS",
    "clip_fraction": "Clip fraction",
}


def report(
    runs: Sequence[Path], out: Path | None = None, labels: Sequence[str] | None = None
) -> Path:
    """Write `report.html` and its figure as PNG, PDF and SVG, and return the page's path."""
    labels = labels or [str(run) for run in runs]
    if len(labels) != len(runs):
        raise ValueError(f"There are {len(labels)} labels for {len(runs)} runs.")
    records = [read_record(run) for run in runs]
    target = out or (runs[0] / "report" if len(runs) == 1 else Path("report"))
    figures = _curves([read_metrics(run) for run in runs], labels).as_files(("png", "pdf", "svg"))
    for format, contents in figures.items():
        write_bytes(target / f"learning-curves.{format}", contents)

    source = f"data:image/png;base64,{base64.b64encode(figures['png']).decode()}"
    sections = [f'<h2>Learning curves</h2><img alt="Learning curves" src="{source}">']
    for run, label in zip(runs, labels, strict=True):
        samples = read_samples(run)
        ends = {x["update"] for x in samples[:1] + samples[-1:]}
        rows = [
            [x["update"], as_plain_text(x["prompt"]), x["response"], f"{x['score']:.3g}"]
            for x in samples
            if x["update"] in ends
        ]
        table = as_html([["update", "prompt", "response", "score"], *rows])
        sections.append(f"<h2>The first and last responses of {escape(label)}</h2>{table}")
    settings = [x["sources"] | x["settings"] | {"seed": x["seed"]} for x in records]
    names = dict.fromkeys(name for of_run in settings for name in of_run)
    rows = [[name, *(of_run.get(name, "") for of_run in settings)] for name in names]
    sections.append(f"<h2>Settings</h2>{as_html([['', *labels], *rows])}")
    write_bytes(target / "report.html", html_page(", ".join(labels), sections))
    return target / "report.html"


@matplotlib.rc_context(SETTINGS)
def _curves(runs: Sequence[Arrays], labels: Sequence[str]) -> Page:
    page = Page((9, 5))
    for axes, (name, title) in zip(page.subplots(2, 3).flat, _PANELS.items(), strict=True):
        for index, metrics in enumerate(runs):
            axes.plot(metrics["episodes"], metrics[name], marker=".", markersize=2, **style(index))
        axes.set(xlabel="Episodes", title=title)
        tidy(axes)
    page.add_legend((label, style(index)) for index, label in enumerate(labels))
    return page
