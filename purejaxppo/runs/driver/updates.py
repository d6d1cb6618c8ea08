"""The host's side of training: one update at a time, with records and checkpoints in between."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Protocol

import jax
import numpy as np

from purejaxppo.core.types import PyTree, TrainState
from purejaxppo.runs.driver.progress import MILESTONES, Progress
from purejaxppo.scaling import hosts
from purejaxppo.scaling.programs import Programs, fetch
from purejaxppo.util.signals import Stop, deferred, unsaved_work


class Recorder(Protocol):
    """Only the leading process's methods are called."""

    count: int  # of the agents, without those that pad them

    def record(self, done: int, metrics: dict[str, np.ndarray]) -> None: ...

    def save(self, state: TrainState) -> None: ...


@contextmanager
def resumable(command: str) -> Iterator[Stop]:
    """Guard work that `command` picks up again."""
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
    """Wait for the device, unless a stop is requested first. Several processes always wait."""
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
    """Go on to the end, or save and stop. Returns the updates done, and the state after them.

    Saving the end is left to the caller.
    """
    config, update, count = programs.trainer.config, programs.compiled_update(state), recorder.count
    total, saved_at = config.num_updates, time.monotonic()
    done = int(fetch(state.update_index, 1)[0])
    progress.skip(done * count * config.batch_size)

    def decide(metrics: dict[str, np.ndarray]) -> tuple[bool, bool]:
        if hosts.is_leader():
            recorder.record(done, {name: values[:, 0] for name, values in metrics.items()})
            progress.advance(count * config.batch_size, metrics["episode_return"][:, 0])
        if not checkpoint_seconds:
            return stop.requested(), done % max(total // MILESTONES, 1) == 0
        return stop.requested(), time.monotonic() - saved_at >= checkpoint_seconds

    stops = any(hosts.on_each(stop.requested))
    under_way = None if stops or done >= total else update(state)
    while under_way and not stops:
        # It is queued now, so that the device works while the host waits and writes.
        after = update(under_way.state) if done + 1 < total else None
        if is_given_up(under_way.metrics, stop):
            recorder.save(fetch(state, count))
            break
        (state, metrics), done, under_way = under_way, done + 1, after
        # Clocks and signals differ from process to process, but their steps must not.
        stops, is_due = np.any(hosts.on_each(partial(decide, fetch(metrics, count))), axis=0)
        if done < total and (stops or is_due):
            hosts.on_leader(partial(recorder.save, fetch(state, count)))
            saved_at = time.monotonic()
    return done, state
