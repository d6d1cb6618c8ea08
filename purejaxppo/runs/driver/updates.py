"""The host's side of training: one update at a time, with records and checkpoints in between."""

import time
from collections.abc import Callable
from functools import partial
from typing import Protocol

import numpy as np

from purejaxppo.core.types import TrainState
from purejaxppo.runs.driver.signals import is_given_up
from purejaxppo.scaling import hosts
from purejaxppo.scaling.programs import Programs, fetch

_MILESTONES = 20


class Recorder(Protocol):
    """Only the leading process's is called."""

    def record(self, done: int, metrics: dict[str, np.ndarray]) -> None: ...

    def save(self, done: int, state: TrainState) -> None: ...


def train_by_updates(
    programs: Programs,
    state: TrainState,
    count: int,
    recorder: Recorder,
    checkpoint_seconds: float,
    stop_requested: Callable[[], bool],
) -> tuple[int, TrainState]:
    """Go on to the end, or save and stop. Returns the updates done, and the state after them.

    The recorder sees the first `count` agents. Saving the end is left to the caller.
    """
    total, update = programs.trainer.config.num_updates, programs.compiled_update(state)
    done, saved_at = int(fetch(state.update_index, 1)[0]), time.monotonic()

    def decide(metrics: dict[str, np.ndarray]) -> tuple[bool, bool]:
        if hosts.is_leader():
            recorder.record(done, {name: values[:, 0] for name, values in metrics.items()})
        is_due = time.monotonic() - saved_at >= checkpoint_seconds
        return stop_requested(), is_due if checkpoint_seconds else is_milestone(done, total)

    stop = any(hosts.on_each(stop_requested))
    under_way = None if stop or done >= total else update(state)
    while under_way and not stop:
        # It is queued now, so that the device works while the host waits and writes.
        after = update(under_way.state) if done + 1 < total else None
        if is_given_up(under_way.metrics, stop_requested):
            recorder.save(done, fetch(state, count))
            break
        (state, metrics), done, under_way = under_way, done + 1, after
        # Clocks and signals differ from process to process, but their steps must not.
        stop, is_due = np.any(hosts.on_each(partial(decide, fetch(metrics, count))), axis=0)
        if done < total and (stop or is_due):
            hosts.on_leader(partial(recorder.save, done, fetch(state, count)))
            saved_at = time.monotonic()
    return done, state


def is_milestone(done: int, total: int) -> bool:
    """There is at least one for every 5% of a run."""
    return done % max(total // _MILESTONES, 1) == 0 or done == total
