"""Starting a sweep in a folder, and picking it up again."""

import json
import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cache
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
from purejaxppo.runs.sweeps.batches import Batch, Outcomes
from purejaxppo.runs.sweeps.execution import Executor, Group, Stopped, group_settings, joined
from purejaxppo.runs.sweeps.figure import write_figure
from purejaxppo.runs.sweeps.plan import (
    PACING,
    Plan,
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
from purejaxppo.util.storage import LOCK, PathLike, open_locked, replacing, write_json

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
    """Train several seeds of each setting, rank the settings, and score the best again.

    Args:
        config: The base that the settings change.
        space: For each name to vary, a list of values or a `Range`.
        out: The folder, by default `sweeps/ENV-DATE-TIME`. If it holds this sweep, that goes on.
        trials: How many random settings to try. Without it, the whole grid is tried.
        seeds: The agents of each setting. They get the keys that `train` would give them.
        seed: The number that the keys and the random settings derive from.
        fresh_seeds: The further agents of the best setting, or 0 for none.
        num_episodes: An agent's score is its mean return over so many, after training.
        greedy: Whether those take the likeliest actions.
        devices: As for `train`.
        devices_per_agent: As for `train`.
        max_parallel: The most agents that train at once. By default it is what fits.
        checkpoint_seconds: As for `train`.
        progress: As for `train`.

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
    return _carry_out(plan, None if out is None else Path(out), chosen, progress)


@opening_stored()
def resume_sweep(
    folder: Path,
    config: GivenConfig,
    devices: int | None = None,
    devices_per_agent: int | None = None,
    progress: bool = False,
) -> SweepResult:
    metadata = read_metadata(folder)
    chosen = choose_devices(devices, devices_per_agent, metadata)
    return _carry_out(stored_plan(folder, metadata, config), folder, chosen, progress)


def _carry_out(plan: Plan, out: Path | None, chosen: Devices, show_progress: bool) -> SweepResult:
    metadata: dict[str, Any] = chosen.layout | plan.record()
    hosts.check_agreement(metadata)
    hosts.on_leader(lambda: _check_folder(plan, out) if out else None)
    groups = group_settings(plan.config, plan.settings, chosen)
    versions = check_versions(groups[0].of_one, [x.trainer.config for x in groups])
    with ExitStack() as stack:

        def lock_folder() -> str:
            path = out or new_folder("sweeps", plan.config.env)
            path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(open_locked(path / LOCK))
            _check_folder(plan, path)  # again, now that no other process can take it
            if (path / SWEEP).exists():
                check_changes(path / SWEEP, stored := read_metadata(path), chosen, versions)
                if changed := {x: metadata[x] for x in PACING if metadata[x] != stored.get(x)}:
                    write_json(path / SWEEP, "sweep", stored | changed)  # for the next resume
            else:
                write_json(path / SWEEP, "sweep", {"versions": versions, **metadata})
            return str(path)

        path = Path(hosts.on_leader(lock_folder))
        command = resume_command(path, metadata["config"]["env"])
        progress = Progress(show_progress)
        with resumable(command) as stop:
            progress.say(
                f"Sweeping {len(plan.settings)} settings x {plan.seeds} seeds in {path}, as "
                f"{len(groups)} program{'s' * (len(groups) > 1)}."
            )
            try:
                result = _search(plan, groups, path, progress, stop)
            except Stopped:
                progress.say(f"Saved. To go on: {command}")  # and leaving the block raises
    return result


def _search(
    plan: Plan, groups: Sequence[Group], path: Path, progress: Progress, stop: Stop
) -> SweepResult:
    executors = [Executor(plan, group, progress, stop) for group in groups]
    batches: list[Batch] = []
    with progress.training(sum(len(x.configs) * plan.seeds * x.steps for x in groups)):
        for number, (group, executor) in enumerate(zip(groups, executors, strict=True)):
            agents = [(index, seed) for index in group.configs for seed in range(plan.seeds)]
            batches += executor.train(agents, path / BATCHES / f"group-{number}")

    @cache
    def read_outcomes() -> Outcomes:
        by_index = np.argsort([index for group in groups for index in group.configs])
        return Outcomes(
            *(x.reshape(-1, plan.seeds, *x.shape[1:])[by_index] for x in joined(batches))
        )

    order = hosts.on_leader(lambda: ranking.rank(read_outcomes()))
    scores = np.array(hosts.on_leader(lambda: read_outcomes().scores[order].tolist()))
    trials = ranking.trials_of([plan.settings[index] for index in order], scores)
    result, winner = SweepResult(path, trials, None, None), order[0]
    number = next(number for number, group in enumerate(groups) if winner in group.configs)
    if not np.isnan(trials[0].score):
        result = result._replace(best=groups[number].configs[winner])
    if result.best and plan.fresh_seeds:
        agents = [(winner, plan.seeds + seed) for seed in range(plan.fresh_seeds)]
        progress.say(f"Training the best setting again, on {plan.fresh_seeds} fresh seeds.")
        with progress.training(plan.fresh_seeds * groups[number].steps):
            again = executors[number].train(agents, path / BATCHES / f"fresh-{winner}")
        scores = np.array([hosts.on_leader(lambda: joined(again).scores.tolist())])
        (fresh,) = ranking.trials_of([plan.settings[winner]], scores)
        result = result._replace(fresh=fresh)
    hosts.on_leader(lambda: _write(plan, result, Outcomes(*(x[order] for x in read_outcomes()))))
    return result


def _write(plan: Plan, result: SweepResult, outcomes: Outcomes) -> None:
    ranking.write_csv(result.path / "ranking.csv", ranking.ranking_rows(result))
    ranking.write_csv(result.path / "scores.csv", ranking.score_rows(result))
    if result.best:
        with replacing(result.path / "best.json") as file:
            file.write(f"{json.dumps(to_record(result.best), indent=2)}\n".encode())
    write_figure(result.path / "sweep.png", plan, result, outcomes)
    if result.best and ranking.are_all_alike(outcomes):
        _log.warning(
            "Every setting has the same scores and curves, so the ranking means nothing. Check "
            "that the environment or the algorithm reads %s.",
            " and ".join(plan.space),
        )


def _check_folder(plan: Plan, path: Path) -> None:
    if (path / SWEEP).exists():
        check_is_same(plan, path)
    else:
        check_is_free(path)
