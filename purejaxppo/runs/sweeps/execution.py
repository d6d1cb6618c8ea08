"""Settings that share their programs, trained in batches that fit on the devices."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from purejaxppo.agent.distributions import BoxActions
from purejaxppo.checkpoints.folder import read_manifest, read_state
from purejaxppo.config import Config, check_has_effect, traced_checks, traced_values
from purejaxppo.core.divergence import have_run_away
from purejaxppo.core.types import PyTree, TrainState
from purejaxppo.envs.params import as_arrays, override_params
from purejaxppo.runs.driver import memory
from purejaxppo.runs.driver.loop import is_given_up, train_by_updates
from purejaxppo.runs.driver.memory import check_memory
from purejaxppo.runs.driver.progress import Progress
from purejaxppo.runs.store.agents import unused_key
from purejaxppo.runs.sweeps.batches import Batch, Outcomes, begun_spans
from purejaxppo.runs.sweeps.plan import ENV_PARAMS, Plan, Setting, config_with, entries
from purejaxppo.scaling import hosts
from purejaxppo.scaling.devices import Devices
from purejaxppo.scaling.sharding import Programs, ShardedTrainer, fetch
from purejaxppo.util.errors import blamed_on
from purejaxppo.util.signals import Stop, unsaved_work

Agent = tuple[int, int]  # the indices of its setting and its seed

_CPU_AGENTS = 128  # on a device at once. More outgrow the cache, and fewer share less work.
_MEMORY_SHARE = 0.7  # the rest is for evaluating and saving


class Group:
    def __init__(self, config: Config, setting: Setting, devices: Devices) -> None:
        self.trainer = ShardedTrainer(config, devices)
        self.of_one = Programs(self.trainer, 1)
        self.least_bytes = check_memory(self.of_one)
        self.steps = config.num_updates * config.batch_size  # of each agent
        self.configs: dict[int, Config] = {}  # by the setting's index
        self._env, self._static = self.trainer.unsharded.env, _static_part(config, setting)
        self._first_changes = entries(setting, ENV_PARAMS)
        self._env_params: dict[int, PyTree] = {}

    def admit(self, index: int, config: Config, setting: Setting) -> bool:
        """Add the setting, if the group's programs can train it."""
        if _static_part(config, setting) != self._static:
            return False
        changes, defaults = entries(setting, ENV_PARAMS), self._env.default_params
        if changes and self._env.traceable_actions:
            given = override_params(defaults, changes)
            params = jax.device_get(as_arrays(given))
            # They differ in a field that the environment marks as static, say.
            if _types(params) != _types(as_arrays(defaults)) or not self._env.keeps_layout(given):
                return False
            self.trainer.unsharded.algorithm.check(replace(self._env, default_params=given))
            self._env_params[index] = params
        elif changes != self._first_changes:
            return False
        self.configs[index] = config
        return True

    def overrides(self, indices: Sequence[int]) -> tuple[PyTree, PyTree]:
        """Return the `hparams` and `env_params` of an agent for each of these settings."""
        hparams, rows = {}, [traced_values(self.configs[index]) for index in indices]
        for name in rows[0]:
            values = (row[name] for row in rows)
            hparams[name] = np.array([math.inf if x is None else x for x in values], np.float32)
        params = [self._env_params.get(index) for index in indices]
        return hparams, jax.tree.map(lambda *leaves: np.stack(leaves), *params)


def group_settings(base: Config, settings: Sequence[Setting], devices: Devices) -> list[Group]:
    """A bad setting raises `ValueError` here, before anything trains."""
    groups: list[Group] = []
    for index, setting in enumerate(settings):
        with blamed_on("With " + ", ".join(f"{name}={x!r}" for name, x in setting.items())):
            config = config_with(base, setting)
            if not any(group.admit(index, config, setting) for group in groups):
                groups.append(Group(config, setting, devices))
                groups[-1].admit(index, config, setting)
    for name in settings[0]:
        check_has_effect(name, (group.trainer.config for group in groups))
    has_std = any(isinstance(group._env.default_actions, BoxActions) for group in groups)
    if "initial_std" in settings[0] and not has_std:
        raise ValueError("Varying initial_std has no effect, as these actions are discrete.")
    return groups


def _static_part(config: Config, setting: Setting) -> Setting:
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
    """A signal came, and the batch under way is saved."""


class Executor:
    """Every process runs one, and only the leader's reads or writes the outcomes."""

    def __init__(self, plan: Plan, group: Group, progress: Progress, stop: Stop) -> None:
        self._plan, self._group, self._progress, self._stop = plan, group, progress, stop
        self._config, self._rows = group.trainer.config, group.trainer.devices.groups
        keys = jax.random.split(jax.random.key(plan.seed), plan.seeds + plan.fresh_seeds)
        self._keys, self._scoring_keys = (
            np.asarray(jax.random.key_data(x)) for x in (keys, jax.vmap(unused_key)(keys))
        )
        self._budget = _MEMORY_SHARE * min(hosts.on_each(group.trainer.devices.capacity))
        self._limit = self._first_limit()
        self._programs: Programs | None = None

    def train(self, agents: Sequence[Agent], folder: Path) -> list[Batch]:
        """Whatever `folder` already holds of them is kept."""
        if hosts.on_leader(lambda: any(folder.glob("*.checkpoint"))):
            self._fitting_count(agents)  # which settles the limit
        spans = dict(hosts.on_leader(partial(self._spans_that_fit, folder)))
        batches, start = [], 0
        while start < len(agents):
            end_of_gap = min([len(agents), *(x for x in spans if x > start)])
            stop = spans.get(start) or start + self._fitting_count(agents[start:end_of_gap])
            batch = Batch(folder, start, stop, self._config)
            if hosts.on_leader(batch.is_finished):
                hosts.on_leader(batch.tidy)
                self._progress.skip(batch.count * self._group.steps)
            else:
                with self._group._env.original_errors():
                    self._train_batch(batch, agents[start:stop])
            batches.append(batch)
            start = stop
        return batches

    def _spans_that_fit(self, folder: Path) -> list[tuple[int, int]]:
        """The batch under way may be from more devices, or a higher `max_parallel`."""
        for start, stop in begun_spans(folder):
            batch = Batch(folder, start, stop, self._config)
            if batch.count <= self._limit or batch.is_finished():
                continue
            if batch.reopen():
                batch.split(self._stored_state(batch), self._limit)
            batch.discard()
        return begun_spans(folder)

    def _stored_state(self, batch: Batch) -> TrainState:
        manifest = read_manifest(batch.checkpoint)
        return read_state(batch.checkpoint, manifest, self._group.trainer.unsharded, on_host=True)

    def _train_batch(self, batch: Batch, agents: Sequence[Agent]) -> None:
        plan, programs = self._plan, self._programs
        if not programs or batch.count > programs.size:  # an earlier process chose its size
            programs = self._programs = Programs(self._group.trainer, batch.count)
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
            sane = np.isfinite(scores) & ~run_away & ~batch.keeps_skipping()
            hosts.on_leader(lambda: batch.finish(np.where(sane, scores, np.nan)))

    def _arguments(self, agents: Sequence[Agent]) -> tuple[PyTree, PyTree, PyTree]:
        """Return their keys, `hparams` and `env_params`."""
        settings, seeds = zip(*agents, strict=True)
        return self._keys[list(seeds)], *self._group.overrides(settings)

    def _first_limit(self) -> int:
        """More agents than this can't fit in a batch. The compiler's count then lowers it."""
        each = max(int(self._budget // self._group.least_bytes), 1)
        if self._plan.max_parallel:
            return min(self._plan.max_parallel, each * self._rows)
        return (min(each, _CPU_AGENTS) if jax.default_backend() == "cpu" else each) * self._rows

    def _fitting_count(self, agents: Sequence[Agent]) -> int:
        """Say how many of them go into the next batch, so that the batches come out even."""
        count = math.ceil(len(agents) / math.ceil(len(agents) / self._limit))
        if self._programs and self._programs.suits(count):
            return min(count, self._programs.size)
        programs = Programs(self._group.trainer, count)
        needed = max(hosts.on_each(partial(self._bytes_needed, programs, agents[:count])))
        fitting = max(int(programs.size // self._rows * self._budget / needed), 1) * self._rows
        self._limit = min(self._limit, fitting)
        if count > fitting:
            return self._fitting_count(agents)
        self._programs = programs
        return count

    def _bytes_needed(self, programs: Programs, agents: Sequence[Agent]) -> float:
        """Count them for each device. Nothing is allocated, as these agents may not fit."""
        try:
            with self._progress.compiling():
                update = programs.compiled_update(programs.preview(*self._arguments(agents)))
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error) or len(agents) <= self._rows:
                raise
            return 2 * self._budget  # A TPU refuses such a program, so try half as many.
        return max(memory.program_bytes(update), 1)


def joined(batches: Sequence[Batch]) -> Outcomes:
    parts = zip(*(batch.outcomes() for batch in batches), strict=True)
    return Outcomes(*map(np.concatenate, parts))
