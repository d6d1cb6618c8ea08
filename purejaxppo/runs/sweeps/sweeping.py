"""Starting a sweep in a folder, and resuming it."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from purejaxppo.config import Config
from purejaxppo.config.records import to_record
from purejaxppo.runs.driver.loop import resumable
from purejaxppo.runs.driver.progress import Progress
from purejaxppo.runs.driver.versions import check_changes, check_versions
from purejaxppo.runs.store.agents import GivenConfig
from purejaxppo.runs.store.folder import SWEEP, check_is_free, new_folder, resume_command
from purejaxppo.runs.sweeps import ranking
from purejaxppo.runs.sweeps.batches import AgentBatch, Outcomes
from purejaxppo.runs.sweeps.execution import Executor, Group, Stopped, group_settings, read_outcomes
from purejaxppo.runs.sweeps.figure import write_figure
from purejaxppo.runs.sweeps.plan import (
    PACING,
    SweepPlan,
    check_is_same,
    make_plan,
    read_metadata,
    stored_plan,
)
from purejaxppo.runs.sweeps.ranking import SweepResult
from purejaxppo.scaling import hosts
from purejaxppo.scaling.devices import Devices, choose_devices
from purejaxppo.util.errors import opening_stored
from purejaxppo.util.signals import Stop
from purejaxppo.util.storage import LOCK, PathLike, open_locked, write_bytes, write_json

BATCHES = "batches"

_log = logging.getLogger(__name__)


def sweep(
    config: Config | Mapping[str, Any],
    space: Mapping[str, Any],
    out: PathLike | None = None,
    *,
    trials: int | None = None,
    seeds: int = 4,
    seed: int = 0,
    fresh_seeds: int = 16,
    num_episodes: int = 128,
    greedy: bool = True,
    devices: int | None = None,
    devices_per_agent: int = 1,
    max_parallel: int | None = None,
    checkpoint_seconds: float = 60,
    progress: bool = False,
) -> SweepResult:
    """Search over hyperparameters: train several seeds of each setting, and rank the settings.

    The best setting is then trained again on fresh seeds, for a score that selection hasn't biased.

    Args:
        config: The base config, which each setting changes.
        space: For each name to vary, a list of values or a `Range`. A name is a field of `Config`,
            or a dotted name such as `"algorithm.max_kl"` or `"env_params.gravity"`.
        out: The sweep's folder. By default it is `sweeps/ENV-DATE-TIME`. If it already holds this
            same sweep, the sweep is resumed.
        trials: The number of random settings to try. By default the whole grid is tried.
        seeds: The number of agents for each setting. They get the keys that `train` would give.
        seed: The integer that the keys and the random settings derive from.
        fresh_seeds: The number of further agents for the best setting, or 0 for none.
        num_episodes: The number of episodes whose mean return, after training, is an agent's score.
        greedy: Whether those episodes take the most likely actions, instead of sampling.
        devices: The number of devices to use, as for `train`.
        devices_per_agent: The number of devices that split each agent's environments.
        max_parallel: The most agents that train at once. By default, as many as fit in memory.
        checkpoint_seconds: The time between checkpoints, or 0 for one at every 5% of a batch.
        progress: Whether to show progress on standard error.

    Returns:
        A `SweepResult`, with the trials from best to worst and the best setting's `Config`.

    Examples:
        >>> result = runs.sweep(config, {"gamma": [0.9, 0.99]}, seeds=2, fresh_seeds=4)
        >>> len(result.trials), len(result.fresh.scores)
        (2, 4)
    """
    chosen = choose_devices(devices, devices_per_agent)
    plan = make_plan(
        config,
        space,
        trials,
        seeds=seeds,
        seed=seed,
        fresh_seeds=fresh_seeds,
        num_episodes=num_episodes,
        greedy=greedy,
        max_parallel=max_parallel,
        checkpoint_seconds=checkpoint_seconds,
    )
    return _run_sweep(plan, None if out is None else Path(out), chosen, progress)


@opening_stored()
def resume_sweep(
    folder: Path,
    config: GivenConfig,
    devices: int | None = None,
    devices_per_agent: int | None = None,
    progress: bool = False,
) -> SweepResult:
    """Continue the sweep in `folder`. The arguments are those of `runs.resume`."""
    metadata = read_metadata(folder)
    chosen = choose_devices(devices, devices_per_agent, metadata)
    return _run_sweep(stored_plan(folder, metadata, config), folder, chosen, progress)


def _run_sweep(
    plan: SweepPlan, out: Path | None, chosen: Devices, show_progress: bool
) -> SweepResult:
    metadata: dict[str, Any] = chosen.layout | plan.record()
    hosts.check_agreement(metadata)
    hosts.on_leader(lambda: _check_folder(plan, out) if out else None)
    groups = group_settings(plan.config, plan.settings, chosen)
    metadata["versions"] = check_versions(groups[0].single_agent, [x.config for x in groups])
    path = Path(hosts.on_leader(lambda: str(out or new_folder("sweeps", plan.config.env))))
    command = resume_command(path, metadata["config"]["env"])
    lock = partial(_locked_folder, path, plan, metadata, chosen)
    with hosts.entered_on_leader(lock), resumable(command) as stop:
        progress = Progress(show_progress)
        progress.say(
            f"Sweeping {len(plan.settings)} settings x {plan.seeds} seeds in {path}, as "
            f"{len(groups)} {'programs' if len(groups) > 1 else 'program'}."
        )
        try:
            result = _search(plan, groups, path, progress, stop)
        except Stopped:
            progress.say(f"Saved. To go on: {command}")  # `resumable` then raises for the signal
    return result


@contextmanager
def _locked_folder(
    path: Path, plan: SweepPlan, metadata: Mapping[str, Any], devices: Devices
) -> Iterator[None]:
    """Lock the sweep's folder, and write its `sweep.json` or check the one that is there."""
    path.mkdir(parents=True, exist_ok=True)
    with open_locked(path / LOCK):
        _check_folder(plan, path)  # again, now that no other process can take the folder
        if (path / SWEEP).exists():
            stored = read_metadata(path)
            check_changes(path / SWEEP, stored, devices, metadata["versions"])
            if changed := {x: metadata[x] for x in PACING if metadata[x] != stored.get(x)}:
                write_json(path / SWEEP, "sweep", stored | changed)  # for the next resume
        else:
            write_json(path / SWEEP, "sweep", metadata)
        yield


def _search(
    plan: SweepPlan, groups: Sequence[Group], path: Path, progress: Progress, stop: Stop
) -> SweepResult:
    """Train every group, rank the settings, retrain the best, and write the results."""
    executors = [Executor(plan, group, progress, stop) for group in groups]
    batches: list[AgentBatch] = []
    with progress.training(sum(len(x.configs) * plan.seeds * x.steps for x in groups)):
        for number, (group, executor) in enumerate(zip(groups, executors, strict=True)):
            agents = [(index, seed) for index in group.configs for seed in range(plan.seeds)]
            batches += executor.train(agents, path / BATCHES / f"group-{number}")

    @cache  # only the leader calls this
    def by_setting() -> Outcomes:
        """Return the outcomes with the shape `[settings, seeds, ...]`, in the plan's order."""
        by_index = np.argsort([index for group in groups for index in group.configs])
        arrays = (x.reshape(-1, plan.seeds, *x.shape[1:]) for x in read_outcomes(batches))
        return Outcomes(*(x[by_index] for x in arrays))

    order = hosts.on_leader(lambda: ranking.rank(by_setting()))
    scores = np.array(hosts.on_leader(lambda: by_setting().scores[order].tolist()))
    trials = ranking.trials_of([plan.settings[index] for index in order], scores)
    winner = order[0]
    number = next(number for number, group in enumerate(groups) if winner in group.configs)
    best = None if np.isnan(trials[0].score) else groups[number].configs[winner]
    fresh = None
    if best and plan.fresh_seeds:
        agents = [(winner, plan.seeds + seed) for seed in range(plan.fresh_seeds)]
        progress.say(f"Training the best setting again, on {plan.fresh_seeds} fresh seeds.")
        with progress.training(plan.fresh_seeds * groups[number].steps):
            again = executors[number].train(agents, path / BATCHES / f"fresh-{winner}")
        scores = np.array([hosts.on_leader(lambda: read_outcomes(again).scores.tolist())])
        (fresh,) = ranking.trials_of([plan.settings[winner]], scores)
    result = SweepResult(path, trials, best, fresh)
    hosts.on_leader(lambda: _write(plan, result, Outcomes(*(x[order] for x in by_setting()))))
    return result


def _write(plan: SweepPlan, result: SweepResult, outcomes: Outcomes) -> None:
    ranking.write_csv(result.path / "ranking.csv", ranking.ranking_rows(result))
    ranking.write_csv(result.path / "scores.csv", ranking.score_rows(result))
    if result.best:
        text = json.dumps(to_record(result.best), indent=2)
        write_bytes(result.path / "best.json", f"{text}\n".encode())
    write_figure(result.path / "sweep.png", plan, result, outcomes)
    if result.best and ranking.are_all_alike(outcomes):
        _log.warning(
            "Every setting has the same scores and curves, so the ranking means nothing. Check "
            "that the environment or the algorithm reads %s.",
            " and ".join(plan.space),
        )


def _check_folder(plan: SweepPlan, path: Path) -> None:
    """Raise `ValueError` unless `path` is free, or holds this same sweep."""
    if (path / SWEEP).exists():
        check_is_same(plan, path)
    else:
        check_is_free(path)
