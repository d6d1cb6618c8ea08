"""The host's side of training: one update at a time, with records and checkpoints in between."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import jax
import numpy as np

from purejaxppo.core.types import PyTree, TrainState
from purejaxppo.runs.driver.signals import is_given_up
from purejaxppo.scaling import hosts
from purejaxppo.scaling.sharding import (
    BY_AGENT,
    RESULT_SPECS,
    STATE_SPECS,
    ShardedTrainer,
    padded,
    padded_size,
)
from purejaxppo.util.platforms import compiler_options, shaped_for

_MILESTONES = 20


class Recorder(Protocol):
    """Only the leading process's is called."""

    def record(self, done: int, metrics: dict[str, np.ndarray]) -> None: ...

    def save(self, done: int, state: TrainState) -> None: ...


class Stepper:
    """Programs for up to `capacity` agents. Fewer are padded, so that each compiles once."""

    def __init__(self, trainer: ShardedTrainer, capacity: int) -> None:
        self.trainer, self.size = trainer, padded_size(capacity, trainer.mesh)
        self._init = jax.jit(trainer.init, out_shardings=self._shardings(STATE_SPECS))
        self._evaluate: Any = None
        self._update: Any = None

    def suits(self, count: int) -> bool:
        """Whether padding, or a second batch, would cost less than another compile."""
        return self.size / 2 <= padded_size(count, self.trainer.mesh) <= self.size * 2

    def start(self, keys: Any, hparams: PyTree = None, env_params: PyTree = None) -> TrainState:
        state: TrainState = self._init(*self._placed((keys, hparams, env_params), BY_AGENT))
        return state

    def preview(self, keys: Any, hparams: PyTree = None, env_params: PyTree = None) -> TrainState:
        """The shapes of what `start` returns. They take no memory, and serve for compiling."""
        return self._init.eval_shape(*self._placed((keys, hparams, env_params), BY_AGENT))

    def place(self, state: TrainState) -> TrainState:
        """A state from a checkpoint, on this mesh."""
        return self._placed(state, STATE_SPECS)

    def compiled_update(self, state: TrainState) -> Any:
        if self._update is None:
            run = partial(self.trainer.run, num_updates=1)
            jitted = jax.jit(run, out_shardings=self._shardings(RESULT_SPECS))
            platform = self.trainer.mesh.local_devices[0].platform
            with shaped_for(platform):  # which saves tracing the other shape
                self._update = jitted.lower(state).compile(compiler_options(platform))
        return self._update

    def train(
        self,
        state: TrainState,
        count: int,
        recorder: Recorder,
        checkpoint_seconds: float,
        stop_requested: Callable[[], bool],
    ) -> tuple[int, TrainState]:
        """Go on to the end, or save and stop. Returns the updates done, and the state after them.

        The recorder sees the first `count` agents. Saving the end is left to the caller.
        """
        total, update = self.trainer.config.num_updates, self.compiled_update(state)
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

    def evaluator(self, state: TrainState, keys: Any, episodes: int, greedy: bool) -> Any:
        """A compiled function from such a state to its `EpisodeStats`, on the device."""
        keys = self._placed(keys, BY_AGENT)
        if self._evaluate is None:
            jitted = jax.jit(self.trainer.evaluate, static_argnums=(2, 3))
            self._evaluate = jitted.lower(state, keys, episodes, greedy).compile()
        return lambda state: self._evaluate(state, keys)

    def _shardings(self, specs: PyTree) -> PyTree:
        mesh = self.trainer.mesh
        return jax.tree.map(partial(jax.NamedSharding, mesh), specs) if mesh.size > 1 else None

    def _placed(self, tree: PyTree, specs: PyTree) -> PyTree:
        """Every process has all of `tree`, and hands its own devices their parts."""
        tree = padded(jax.device_get(tree), self.size)
        if (shardings := self._shardings(specs)) is None:
            return tree
        return jax.tree.map(
            lambda x, sharding: jax.make_array_from_callback(x.shape, sharding, x.__getitem__),
            tree,
            jax.tree.broadcast(shardings, tree),
        )


def fetch(tree: PyTree, count: int) -> PyTree:
    """The first `count` agents, on the host."""
    return jax.tree.map(lambda x: x[:count], hosts.gathered(tree))


def is_milestone(done: int, total: int) -> bool:
    """There is at least one for every 5% of a run."""
    return done % max(total // _MILESTONES, 1) == 0 or done == total
