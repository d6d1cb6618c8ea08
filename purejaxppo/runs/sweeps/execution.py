"""Grouping a sweep's settings by compiled program, and training each group in batches that fit."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from purejaxppo.agent.mixed import boxes_in
from purejaxppo.checkpoints.folder import open_checkpoint
from purejaxppo.config import Config, check_has_effect, traced_checks, traced_values
from purejaxppo.config.players import NO_RANKING
from purejaxppo.core.divergence import have_run_away
from purejaxppo.core.types import PyTree, TrainState
from purejaxppo.envs.params import as_arrays, override_params
from purejaxppo.runs.driver import memory
from purejaxppo.runs.driver.loop import is_given_up, train_by_updates
from purejaxppo.runs.driver.memory import check_memory
from purejaxppo.runs.driver.progress import Progress
from purejaxppo.runs.store.agents import evaluation_key
from purejaxppo.runs.sweeps.batches import AgentBatch, Outcomes, begun_spans
from purejaxppo.runs.sweeps.plan import ENV_PARAMS, Setting, SweepPlan, config_with, entries
from purejaxppo.scaling import hosts
from purejaxppo.scaling.devices import Devices
from purejaxppo.scaling.sharding import Programs, ShardedTrainer, fetch
from purejaxppo.util.errors import blamed_on
from purejaxppo.util.signals import Stop, unsaved_work

Agent = tuple[int, int]  # the indices of its setting and its seed

_CPU_AGENTS = 128  # the most on one CPU device: more would outgrow the cache
_MEMORY_SHARE = 0.7  # the rest is for evaluating and saving


class Group:
    """The settings that differ only in traced numbers, and so share a compiled program."""

    def __init__(self, config: Config, setting: Setting, devices: Devices) -> None:
        self.sharded = ShardedTrainer(config, devices)
        self.trainer, self.config = self.sharded.unsharded, config
        self.single_agent = Programs(self.sharded, 1)
        self.least_bytes = check_memory(self.single_agent)
        self.steps = config.num_updates * config.batch_size  # of each agent
        self.configs: dict[int, Config] = {}  # by the setting's index
        self._static = _static_part(config, setting)
        self._first_changes = entries(setting, ENV_PARAMS)
        self._env_params: dict[int, PyTree] = {}

    def admit(self, index: int, config: Config, setting: Setting) -> bool:
        """Add the setting if the group's program can train it, and say whether it was added."""
        if _static_part(config, setting) != self._static:
            return False
        env, changes = self.trainer.env, entries(setting, ENV_PARAMS)
        defaults = env.default_params
        if changes and env.traceable_actions:
            given = override_params(defaults, changes)
            params = jax.device_get(as_arrays(given))
            # A static field, or one that changes the observation space, needs another program.
            if _types(params) != _types(as_arrays(defaults)) or not env.keeps_layout(given):
                return False
            self.trainer.algorithm.check(replace(env, default_params=given))
            self._env_params[index] = params
        elif changes != self._first_changes:
            return False
        self.configs[index] = config
        return True

    def overrides(self, indices: Sequence[int]) -> tuple[PyTree, PyTree]:
        """Return the stacked `hparams` and `env_params` of the settings with these indices."""
        hparams, rows = {}, [traced_values(self.configs[index]) for index in indices]
        for name in rows[0]:
            values = (row[name] for row in rows)
            hparams[name] = np.array([math.inf if x is None else x for x in values], np.float32)
        params = [self._env_params.get(index) for index in indices]
        return hparams, jax.tree.map(lambda *leaves: np.stack(leaves), *params)


def group_settings(base: Config, settings: Sequence[Setting], devices: Devices) -> list[Group]:
    """Sort the settings into groups. A bad setting raises `ValueError`, before anything trains."""
    groups: list[Group] = []
    for index, setting in enumerate(settings):
        with blamed_on("With " + ", ".join(f"{name}={x!r}" for name, x in setting.items())):
            config = config_with(base, setting)
            if config.teams:
                raise ValueError(NO_RANKING)
            if not any(group.admit(index, config, setting) for group in groups):
                groups.append(Group(config, setting, devices))
                groups[-1].admit(index, config, setting)
    for name in settings[0]:
        check_has_effect(name, (group.config for group in groups))
    has_std = any(boxes_in(group.trainer.env.default_actions) for group in groups)
    if "initial_std" in settings[0] and not has_std:
        raise ValueError("Varying initial_std has no effect, as these actions are discrete.")
    return groups


def _static_part(config: Config, setting: Setting) -> Setting:
    """Return the values of the setting that a compiled program depends on."""
    traced = {name.lower() for name in traced_checks(config)}
    return {
        name: value
        for name, value in setting.items()
        if name not in traced and not name.startswith(ENV_PARAMS)
    }


def _types(params: PyTree) -> Any:
    leaves, structure = jax.tree.flatten(params)
    return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]


class Stopped(Exception):
    """A signal asked the sweep to stop, and the current batch has been saved."""


class Executor:
    """Trains and scores one group's agents, in batches that fit in the devices' memory.

    Every process runs one. Only the leader reads or writes the outcomes.
    """

    def __init__(self, plan: SweepPlan, group: Group, progress: Progress, stop: Stop) -> None:
        self._plan, self._group, self._progress, self._stop = plan, group, progress, stop
        self._config, self._mesh_rows = group.config, group.sharded.devices.groups
        keys = jax.random.split(jax.random.key(plan.seed), plan.seeds + plan.fresh_seeds)
        self._keys, self._scoring_keys = (
            np.asarray(jax.random.key_data(x)) for x in (keys, jax.vmap(evaluation_key)(keys))
        )
        self._budget = _MEMORY_SHARE * min(hosts.on_each(group.sharded.devices.capacity))
        self._limit = self._first_limit()  # the most agents in a batch
        self._programs: Programs | None = None

    def train(self, agents: Sequence[Agent], folder: Path) -> list[AgentBatch]:
        """Train the agents, keeping any batches that `folder` already has, finished or not."""
        if hosts.on_leader(lambda: any(folder.glob("*.checkpoint"))):
            self._fitting_count(agents)  # lowers the limit before saved batches are split to it
        spans = dict(hosts.on_leader(partial(self._spans_that_fit, folder)))
        batches, start = [], 0
        while start < len(agents):
            end_of_gap = min([len(agents), *(x for x in spans if x > start)])
            stop = spans.get(start) or start + self._fitting_count(agents[start:end_of_gap])
            batch = AgentBatch(folder, start, stop, self._config)
            if hosts.on_leader(batch.is_finished):
                hosts.on_leader(batch.remove_checkpoint)
                self._progress.skip(batch.count * self._group.steps)
            else:
                with self._group.trainer.env.original_errors():
                    self._train_batch(batch, agents[start:stop])
            batches.append(batch)
            start = stop
        return batches

    def _spans_that_fit(self, folder: Path) -> list[tuple[int, int]]:
        """Split any saved batch that is over the limit, as after a move to fewer devices."""
        for start, stop in begun_spans(folder):
            batch = AgentBatch(folder, start, stop, self._config)
            if batch.count <= self._limit or batch.is_finished():
                continue
            if batch.reopen():
                batch.split(self._stored_state(batch), self._limit)
            batch.discard()
        return begun_spans(folder)

    def _stored_state(self, batch: AgentBatch) -> TrainState:
        return open_checkpoint(batch.checkpoint).read_state(self._group.trainer, on_host=True)

    def _train_batch(self, batch: AgentBatch, agents: Sequence[Agent]) -> None:
        plan, programs = self._plan, self._programs
        if not programs or batch.count > programs.size:  # an earlier process chose its size
            programs = self._programs = Programs(self._group.sharded, batch.count)
        if hosts.on_leader(batch.reopen):
            state = programs.place(self._stored_state(batch))
        else:
            state = programs.start(*self._arguments(agents))
        keys = self._scoring_keys[[seed for _, seed in agents]]
        with self._progress.compiling():
            programs.compiled_update(state)
            evaluate = programs.evaluator(state, keys, plan.num_episodes, plan.greedy)
        with unsaved_work():
            done, state = train_by_updates(
                programs, state, batch, self._progress, plan.checkpoint_seconds, self._stop
            )
            if done < self._config.num_updates:
                raise Stopped
            if is_given_up(returns := evaluate(state).returns, self._stop):
                batch.save(fetch(state, batch.count))
                raise Stopped
            scores = fetch(returns, batch.count).mean(axis=1)
            run_away = np.asarray(have_run_away(fetch(state.params, batch.count)))
            is_healthy = np.isfinite(scores) & ~run_away & ~batch.keeps_skipping()
            hosts.on_leader(lambda: batch.finish(np.where(is_healthy, scores, np.nan)))

    def _arguments(self, agents: Sequence[Agent]) -> tuple[PyTree, PyTree, PyTree]:
        """Return the agents' keys, `hparams` and `env_params`."""
        settings, seeds = zip(*agents, strict=True)
        return self._keys[list(seeds)], *self._group.overrides(settings)

    def _first_limit(self) -> int:
        """Return an upper bound on a batch's agents, which `_fitting_count` may then lower."""
        each = max(int(self._budget // self._group.least_bytes), 1)
        if self._plan.max_parallel:
            return min(self._plan.max_parallel, each * self._mesh_rows)
        return (
            min(each, _CPU_AGENTS) if jax.default_backend() == "cpu" else each
        ) * self._mesh_rows

    def _fitting_count(self, agents: Sequence[Agent]) -> int:
        """Return how many of the agents go into the next batch, so that the batches are equal.

        Unless the current programs suit that number, this compiles new ones, and lowers the limit
        if the compiler says that they need too much memory.
        """
        count = math.ceil(len(agents) / math.ceil(len(agents) / self._limit))
        if self._programs and self._programs.suits(count):
            return min(count, self._programs.size)
        programs = Programs(self._group.sharded, count)
        needed = max(hosts.on_each(partial(self._bytes_needed, programs, agents[:count])))
        fitting = (
            max(int(programs.size // self._mesh_rows * self._budget / needed), 1) * self._mesh_rows
        )
        self._limit = min(self._limit, fitting)
        if count > fitting:
            return self._fitting_count(agents)
        self._programs = programs
        return count

    def _bytes_needed(self, programs: Programs, agents: Sequence[Agent]) -> float:
        """Return the memory that one device needs, by compiling the update without running it."""
        try:
            with self._progress.compiling():
                update = programs.compiled_update(programs.preview(*self._arguments(agents)))
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error) or len(agents) <= self._mesh_rows:
                raise
            return 2 * self._budget  # A TPU refuses such a program, so try half as many.
        return max(memory.program_bytes(update), 1)


def read_outcomes(batches: Sequence[AgentBatch]) -> Outcomes:
    """Read and concatenate the outcomes of finished batches."""
    parts = zip(*(batch.outcomes() for batch in batches), strict=True)
    return Outcomes(*map(np.concatenate, parts))
