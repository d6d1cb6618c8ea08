"""Runs and sweeps kept in folders. Each command of the `purejaxppo` program is a function here."""

from typing import TYPE_CHECKING

from purejaxppo.lazy import on_first_use

if TYPE_CHECKING:
    from purejaxppo.runs.agents import evaluate, load
    from purejaxppo.runs.diagnosis import Finding, diagnose
    from purejaxppo.runs.exporting import export
    from purejaxppo.runs.folder import read_metrics
    from purejaxppo.runs.recording import record
    from purejaxppo.runs.rendering import render
    from purejaxppo.runs.reporting import report
    from purejaxppo.runs.sweeps.ranking import SweepResult, Trial
    from purejaxppo.runs.sweeps.sweeping import sweep
    from purejaxppo.runs.training import resume, train

__all__ = [
    "Finding",
    "SweepResult",
    "Trial",
    "diagnose",
    "evaluate",
    "export",
    "load",
    "read_metrics",
    "record",
    "render",
    "report",
    "resume",
    "sweep",
    "train",
]

__getattr__ = on_first_use(
    __name__,
    {
        "agents": ("evaluate", "load"),
        "diagnosis": ("Finding", "diagnose"),
        "exporting": ("export",),
        "folder": ("read_metrics",),
        "recording": ("record",),
        "rendering": ("render",),
        "reporting": ("report",),
        "sweeps.ranking": ("SweepResult", "Trial"),
        "sweeps.sweeping": ("sweep",),
        "training": ("resume", "train"),
    },
)
