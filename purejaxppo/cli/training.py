"""Training from the terminal: chunks of updates under a progress bar, then a table."""

import time
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from rich import box, progress
from rich.console import Console
from rich.table import Table
from scipy.stats import trim_mean

from purejaxppo.config import Config
from purejaxppo.paths import choose_path
from purejaxppo.train import Trainer, make_trainer
from purejaxppo.types import TrainState

_EVALUATION_EPISODES = 128
_PROGRESS_REPORTS = 50
_MAX_CHUNK = 64  # Ctrl-C waits for the chunk under way


class _Outcome(NamedTuple):
    state: TrainState
    last_returns: np.ndarray
    skipped_steps: int
    compile_seconds: float
    train_seconds: float


def train_and_report(config: Config, seeds: int, seed: int) -> None:
    """Train as `jax.vmap(train)(jax.random.split(jax.random.key(seed), seeds))` does."""
    notices = Console(stderr=True)
    with notices.status("Preparing"):
        trainer = make_trainer(config)
    if (path := choose_path(config)).unavailable:
        notices.out(f"Training is slower than it could be: it runs on {path.description}.")
    keys = jax.random.split(jax.random.key(seed), seeds)
    outcome = _train(trainer, keys, notices)

    def greedy_return(state: TrainState, key: jax.Array) -> jax.Array:
        # Keys 0 to 2 of this split started the training.
        fresh_key = jax.random.split(key, 4)[3]
        return trainer.evaluate(state, fresh_key, _EVALUATION_EPISODES).returns.mean()

    with notices.status("Evaluating"):
        greedy_returns = np.asarray(jax.jit(jax.vmap(greedy_return))(outcome.state, keys))
    _report(config, outcome, greedy_returns)


def _train(trainer: Trainer, keys: jax.Array, notices: Console) -> _Outcome:
    config = trainer.config
    chunk = _chunk_size(config.num_updates)
    started = time.perf_counter()
    with notices.status("Compiling"):
        state = jax.block_until_ready(jax.jit(jax.vmap(trainer.init))(keys))
        run = jax.jit(jax.vmap(partial(trainer.run, num_updates=chunk))).lower(state).compile()
    compiled = time.perf_counter()

    columns = (
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.fields[figures]}"),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    skipped_steps = 0
    with progress.Progress(*columns, console=notices) as bar:
        task = bar.add_task(config.env, total=config.num_updates, figures="")
        for done in range(chunk, config.num_updates + 1, chunk):
            state, metrics = run(state)
            returns = np.asarray(metrics["episode_return"])[:, -1]
            skipped_steps += int(np.sum(np.asarray(metrics["skipped_steps"])))
            seconds = time.perf_counter() - compiled
            speed = len(keys) * done * config.batch_size / seconds
            figures = f"return {_number(_interquartile_mean(returns))}, {speed:,.0f} steps/s"
            bar.update(task, completed=done, figures=figures)
    return _Outcome(state, returns, skipped_steps, compiled - started, seconds)


def _chunk_size(num_updates: int) -> int:
    """It divides `num_updates`, so that one compiled program serves the whole run."""
    largest = min(max(num_updates // _PROGRESS_REPORTS, 1), _MAX_CHUNK)
    return next(size for size in range(largest, 0, -1) if num_updates % size == 0)


def _report(config: Config, outcome: _Outcome, greedy_returns: np.ndarray) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for heading in ("seed", "training return", f"greedy return ({_EVALUATION_EPISODES} episodes)"):
        table.add_column(heading, justify="right")
    columns = (outcome.last_returns, greedy_returns)
    for index, returns in enumerate(zip(*columns, strict=True)):
        table.add_row(str(index), *map(_number, returns))
    if len(greedy_returns) > 1:
        means = (_number(_interquartile_mean(column)) for column in columns)
        table.add_row("interquartile mean", *means, style="bold")
    Console().print(table)

    steps = len(greedy_returns) * config.num_updates * config.batch_size
    print(
        f"{steps:,} steps in {outcome.train_seconds:.1f} s on {jax.devices()[0].device_kind}: "
        f"{steps / outcome.train_seconds:,.0f} steps per second, "
        f"after {outcome.compile_seconds:.1f} s of compiling."
    )
    if outcome.skipped_steps:
        print(f"{outcome.skipped_steps:,} gradient steps were not finite, and were skipped.")


def _interquartile_mean(returns: np.ndarray) -> float:
    known = returns[~np.isnan(returns)]
    return float(trim_mean(known, 0.25)) if known.size else np.nan


def _number(value: float) -> str:
    """A return is unknown until an episode has ended."""
    return "-" if np.isnan(value) else f"{value:.{1 if abs(value) >= 10 else 3}f}"
