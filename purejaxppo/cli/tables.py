"""The table of a run's returns."""

from pathlib import Path

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from purejaxppo import runs
from purejaxppo.config import checks
from purejaxppo.intervals import interquartile_mean
from purejaxppo.runs.progress import as_text


def print_returns(run: Path, own: dict[str, str], episodes: int, greedy: bool) -> None:
    episodes = checks.count("--episodes", episodes)
    training = runs.read_metrics(run).get("episode_return", np.empty((0, 0)))
    stats = runs.evaluate(run, num_episodes=episodes, greedy=greedy, config=own)
    columns = {
        "training return": training[:, -1]
        if training.size
        else np.full(len(stats.returns), np.nan),
        f"{'greedy' if greedy else 'sampled'} return ({episodes} episodes)": stats.returns.mean(1),
        "length": stats.lengths.mean(1),
    }
    values = np.array(list(columns.values())).T
    table = Table(box=box.SIMPLE_HEAD)
    for heading in ("seed", *columns):
        table.add_column(heading, justify="right")
    for index, row in enumerate(values):
        table.add_row(str(index), *map(as_text, row))
    if len(values) > 1:
        table.add_row("interquartile mean", *map(as_text, interquartile_mean(values)), style="bold")
    Console().print(table)
