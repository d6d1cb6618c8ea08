"""The tables of a run's returns and of a sweep's ranking."""

from pathlib import Path
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from purejaxppo import runs
from purejaxppo.config import checks
from purejaxppo.runs.driver.progress import announced, as_text
from purejaxppo.runs.store.folder import open_run, train_best_command
from purejaxppo.runs.sweeps.ranking import SweepResult, Trial, value_as_text
from purejaxppo.util.intervals import interquartile_mean

_SHOWN = 20  # rows of a ranking


def print_returns(
    run: Path, given: dict[str, str], episodes: int, greedy: bool, **options: Any
) -> None:
    """Evaluate each seed's agent, and print its return beside its last return in training."""
    for team in open_run(run).metadata.get("teams") or [None]:
        _print_returns_of(team, run, given, episodes, greedy, **options)


def _print_returns_of(
    team: str | None, run: Path, given: dict[str, str], episodes: int, greedy: bool, **options: Any
) -> None:
    episodes = checks.episodes("--episodes", episodes)
    metric = f"episode_return/{team}" if team else "episode_return"
    training = runs.read_metrics(run).get(metric, np.empty((0, 0)))
    say = Console(stderr=True, highlight=False).out
    with announced(f"Evaluating {episodes:,} episodes for each seed", say):
        stats = runs.evaluate(
            run, num_episodes=episodes, greedy=greedy, team=team, config=given, **options
        )
    way = ("best policy's " if options.get("best") else "") + ("greedy" if greedy else "sampled")
    in_training = training[:, -1] if training.size else np.full(len(stats.returns), np.nan)
    columns = {
        "training return": in_training,
        f"{way} return ({episodes} episodes)": np.asarray(stats.returns).mean(1),
        "length": np.asarray(stats.lengths).mean(1),
    }
    values = np.array(list(columns.values())).T
    table = Table(title=team, box=box.SIMPLE_HEAD)
    for heading in ("seed", *columns):
        table.add_column(heading, justify="right")
    for index, row in enumerate(values):
        table.add_row(str(index), *map(as_text, row))
    for group in open_run(run).seed_groups("interquartile mean"):
        if len(group.seeds) > 1:
            means = interquartile_mean(values[group.seeds])
            table.add_row(group.label, *map(as_text, means), style="bold")
    Console().print(table)


def print_matches(matches: list["runs.Match"]) -> None:
    """Print each pair's shares of wins and losses, and both players' returns in each seat."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    seats = [f"return as {seat} (the opponent's)" for seat in matches[0].by_seat]
    for heading in ("player", "opponent", "games", "wins", "losses", "draws", *seats):
        table.add_column(heading, justify="right")
    for found in matches:
        shares = ["{:.1%} ({:.1%} to {:.1%})".format(*x) for x in (found.wins, found.losses)]
        returns = [f"{as_text(own)} ({as_text(other)})" for own, other in found.by_seat.values()]
        games, draws = f"{found.returns.size:,}", f"{(found.returns == 0).mean():.1%}"
        table.add_row(Text(found.player), Text(found.opponent), games, *shares, draws, *returns)
    Console(width=10_000).print(table)  # a cell is never cut short
    print("The intervals are 95%. With one seed in a run, they cover only the luck of the games.")


def print_ranking(result: SweepResult) -> None:
    """Print the best settings of a sweep, and the command that trains the winner."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in ("rank", *result.trials[0].setting, "score", "95% interval", "worst seed"):
        table.add_column(heading, justify="right")
    for place, trial in enumerate(result.trials[:_SHOWN], 1):
        values = (
            f"{x:.8g}" if type(x) is float else value_as_text(x) for x in trial.setting.values()
        )
        table.add_row(str(place), *map(Text, values), *_summary(trial))
    console = Console(width=10_000)  # a cell is never cut short
    console.print(table)
    if hidden := result.trials[_SHOWN:]:
        diverged = sum(np.isnan(trial.scores).any() for trial in hidden)
        print(f"{len(hidden)} more settings rank lower, and {diverged} of them diverged.")
    if result.fresh:
        score, interval, worst = _summary(result.fresh)
        print(
            f"On {len(result.fresh.scores)} fresh seeds, the best scores {score} (95% interval: "
            f"{interval}; worst seed: {worst})."
        )
    if result.best is None:
        print("Every agent diverged, so there is no best setting.")
    else:
        again = " --extensions, as before" if result.best.extensions else ""
        print(f"To train it: {train_best_command(result.path, result.best.env)}{again}")
    print(f"ranking.csv, scores.csv and sweep.png are in {result.path}")


def _summary(trial: Trial) -> tuple[str, str, str]:
    interval = "-" if np.isnan(trial.low) else f"{as_text(trial.low)} to {as_text(trial.high)}"
    diverged = np.isnan(trial.scores).sum()
    worst = f"{diverged} diverged" if diverged else as_text(min(trial.scores))
    return as_text(trial.score), interval, worst
