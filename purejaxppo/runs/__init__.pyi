from .analysis.diagnosis import Finding, diagnose
from .analysis.evaluation import evaluate
from .analysis.matches import Match, match
from .outputs.comparison import Comparison, compare
from .outputs.exporting import export, record
from .outputs.figures import plot
from .outputs.rendering import render
from .outputs.reporting import report
from .saving import save
from .store.agents import load
from .store.curves import dataframe
from .store.folder import read_metrics
from .sweeps.ranking import SweepResult, Trial
from .sweeps.sweeping import sweep
from .training import resume, train

__all__ = [
    "Comparison",
    "Finding",
    "Match",
    "SweepResult",
    "Trial",
    "compare",
    "dataframe",
    "diagnose",
    "evaluate",
    "export",
    "load",
    "match",
    "plot",
    "read_metrics",
    "record",
    "render",
    "report",
    "resume",
    "save",
    "sweep",
    "train",
]
