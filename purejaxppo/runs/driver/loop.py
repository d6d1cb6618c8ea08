"""The host's training loop: it launches one update at a time, writes metrics and checkpoints."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Protocol

import jax
import numpy as np

from purejaxppo.agent.policy import Policy
from purejaxppo.core.types import PyTree, TrainState
from purejaxppo.runs.driver.progress import Progress, announced
from purejaxppo.runs.driver.trackers import LOGGERS, Callback, Logger, records
from purejaxppo.runs.store.agents import add_checkpoint, seed_keys
from purejaxppo.runs.store.folder import RunFolder
from purejaxppo.runs.store.metrics_file import MetricsWriter, rows_of_update
from purejaxppo.scaling import hosts
from purejaxppo.scaling.sharding import Programs, fetch
from purejaxppo.util.signals import Stop, deferred, unsaved_work

_CHECKPOINTS = 20  # per run, when checkpoint_seconds is 0


class Recorder(Protocol):
    """Where the loop sends metrics and states. Its methods are called on the leader only."""

    count: int  # the number of agents, without the padding that fills the devices

    def record(self, done: int, metrics: dict[str, np.ndarray]) -> None: ...

    def save(self, state: TrainState) -> None: ...


@contextmanager
def resumable(command: str) -> Iterator[Stop]:
    """Defer signals during work that `command` can resume, and name it in any `OSError`."""
    # Several processes stop together, or the others would take it for a failure.
    together = unsaved_work() if jax.process_count() > 1 else nullcontext()
    try:
        with deferred() as stop, hosts.watching_contact(), together:
            yield stop
            # Any process may have had a signal since they last asked each other.
            if any(hosts.on_each(stop.requested)):
                stop.request()
    except OSError as error:
        error.add_note(f"The last checkpoint is whole. To go on: {command}")
        raise


def is_given_up(result: PyTree, stop: Stop) -> bool:
    """Wait for `result`, and return whether a request to stop ended the wait early.

    In a job of several processes this returns False at once, as all must finish the same update.
    """
    # JAX runs signal handlers while it waits.
    wait = jax.tree.leaves(result)[-1].block_until_ready
    return jax.process_count() == 1 and stop.cuts_short(wait)


def train_by_updates(
    programs: Programs,
    state: TrainState,
    recorder: Recorder,
    progress: Progress,
    checkpoint_seconds: float,
    stop: Stop,
) -> tuple[int, TrainState]:
    """Train to the last update, or save and return early if `stop` is requested.

    Returns:
        The number of updates done, and the state after them. The caller saves a finished state.
    """
    config, update, count = programs.config, programs.compiled_update(state), recorder.count
    total, saved_at = config.num_updates, time.monotonic()
    done = int(fetch(state.update_index, 1)[0])
    progress.skip(done * count * config.batch_size)

    def decide(metrics: dict[str, np.ndarray]) -> tuple[bool, bool]:
        """Record an update, and return whether to stop and whether a checkpoint is due."""
        if hosts.is_leader():
            recorder.record(done, {name: values[:, 0] for name, values in metrics.items()})
            progress.advance(count * config.batch_size, metrics["episode_return"][:, 0])
        if not checkpoint_seconds:
            return stop.requested(), done % max(total // _CHECKPOINTS, 1) == 0
        return stop.requested(), time.monotonic() - saved_at >= checkpoint_seconds

    stops = any(hosts.on_each(stop.requested))
    under_way = None if stops or done >= total else update(state)
    while under_way and not stops:
        # Queue the next update now, so that the device works while the host waits and writes.
        after = update(under_way.state) if done + 1 < total else None
        if is_given_up(under_way.metrics, stop):
            recorder.save(fetch(state, count))
            break
        state, metrics = under_way.state, under_way.metrics
        done, under_way = done + 1, after
        # Clocks and signals differ from process to process, so they decide together.
        decisions = hosts.on_each(partial(decide, fetch(metrics, count)))
        stops, is_due = np.any(decisions, axis=0).tolist()
        if done < total and (stops or is_due):
            hosts.on_leader(partial(recorder.save, fetch(state, count)))
            saved_at = time.monotonic()
    return done, state


class Loop:
    """Trains a run in its folder. Every process has a `Loop`, and only the leader's writes."""

    def __init__(
        self,
        run: RunFolder,
        programs: Programs,
        table: MetricsWriter | None,
        callback: Callback | None,
        show_progress: bool,
    ) -> None:
        self._run, self._programs, self._table, self._callback = run, programs, table, callback
        self._config, self.count = programs.config, run.seeds
        self._progress = Progress(show_progress)
        self._reported = 0
        self._loggers: list[Logger] = []
        self._wall_times: list[float] = []
        self._clock = 0.0

    def finish(self, state: TrainState | Policy | None) -> None:
        """Train to the end: from a checkpoint's state, from policies, or with None from scratch."""
        run, total, say = self._run, self._config.num_updates, self._progress.say
        done = int(state.update_index[0]) if isinstance(state, TrainState) else 0
        hosts.on_leader(partial(self._go_on_after, done))
        if done >= total:
            say(f"{run.path} has already finished. A larger total_timesteps takes it further.")
            return
        with (
            resumable(run.resume_command) as stop,
            self._programs.trainer.env.original_errors(),
        ):
            say(f"Training in {run.path}, from update {done} of {total}.")
            if not (plan := self._programs.trainer.backend.plan).is_unbuilt:
                say(f"It runs on {plan}.")  # or else a warning has said so
            done = self._train(state, done, stop)
            if done < total:
                say(f"Saved after update {done}. To go on: {run.resume_command}")

    def _train(self, stored: TrainState | Policy | None, done: int, stop: Stop) -> int:
        run, programs = self._run, self._programs
        with announced("Compiling", self._progress.say):  # before the clock starts
            if isinstance(stored, TrainState):
                state = programs.place(stored)
            else:
                state = programs.start(seed_keys(run), policy=stored)
                hosts.on_leader(partial(self.save, fetch(state, run.seeds)))
            programs.compiled_update(state)
        with unsaved_work(), ExitStack() as stack:

            def open_loggers() -> None:
                wanted = (logger for name, logger in LOGGERS.items() if run.metadata.get(name))
                self._loggers = [stack.enter_context(logger(run, done)) for logger in wanted]

            hosts.on_leader(open_loggers)
            self._clock = time.perf_counter()
            stack.enter_context(self._progress.training(run.seeds * run.planned_steps))
            seconds = run.metadata["checkpoint_seconds"]
            done, state = train_by_updates(programs, state, self, self._progress, seconds, stop)
            if done == self._config.num_updates:
                hosts.on_leader(partial(self.save, fetch(state, run.seeds)))
        return done

    def _go_on_after(self, done: int) -> None:
        assert self._table
        self._reported = self._table.go_on_after(done, self._run.seeds)
        self._wall_times = self._table.wall_times(self._run.seeds)

    def _wall_time(self, done: int) -> float:
        """Return the seconds trained. An update that is repeated after a kill keeps its time."""
        before, self._clock, times = self._clock, time.perf_counter(), self._wall_times
        if done > len(times):
            times.append((times[-1] if times else 0) + self._clock - before)
        return round(times[min(done, len(times)) - 1], 3)

    def record(self, done: int, metrics: dict[str, np.ndarray]) -> None:
        """Report an update. The callback goes first, so it has seen every row in the table."""
        assert self._table
        rows = rows_of_update(done - 1, self._config.batch_size, metrics, self._wall_time(done))
        if self._callback and done > self._reported:
            for record in records(rows):
                self._callback(record)
        self._table.write(rows)
        for log in self._loggers:
            log(rows)

    def save(self, state: TrainState) -> None:
        assert self._table
        self._table.sync()  # first, so that no checkpoint is ahead of the metrics
        add_checkpoint(self._run, self._config, state, int(state.update_index[0]))
