"""The host's side of training: one update at a time, with metrics and checkpoints in between."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import jax
import numpy as np

from purejaxppo.runs.agents import seed_keys
from purejaxppo.runs.folder import RunFolder
from purejaxppo.runs.history import add_checkpoint
from purejaxppo.runs.metrics_file import MetricsWriter
from purejaxppo.runs.progress import Progress
from purejaxppo.runs.signals import deferred_stop
from purejaxppo.runs.trackers import Callback, Rows, records, tensorboard_logger
from purejaxppo.train import Trainer
from purejaxppo.types import Metrics, TrainState

_FLUSHES = 20  # at least one for every 5% of a run


class Loop:
    """Trains from `state`, or from the run's seed. One compiled program serves every update."""

    def __init__(
        self,
        run: RunFolder,
        trainer: Trainer,
        state: TrainState | None,
        table: MetricsWriter,
        callback: Callback | None,
    ) -> None:
        self._run, self._trainer, self._table, self._callback = run, trainer, table, callback
        self._state = state
        self._done = self._saved = 0 if state is None else int(state.update_index[0])
        self._reported = table.go_on_after(self._done, run.seeds)
        self._saved_at = 0.0

    def finish(self, show_progress: bool) -> None:
        run, config = self._run, self._trainer.config
        progress = Progress(config.num_updates, run.seeds * config.batch_size, show_progress)
        if self._done >= config.num_updates:
            progress.say(f"{run.path} has already finished.")
            return
        with deferred_stop() as stop_requested:
            progress.say(
                f"Training in {run.path}, from update {self._done} of {config.num_updates}."
            )
            try:
                self._train(progress, stop_requested)
            except OSError as error:
                error.add_note(f"The last checkpoint is whole. To go on: {run.resume_command}")
                raise
            if self._done < config.num_updates:
                progress.say(f"Saved after update {self._done}. To go on: {run.resume_command}")

    def _train(self, progress: Progress, stop_requested: Callable[[], bool]) -> None:
        run, config = self._run, self._trainer.config
        if self._state is None:
            self._state = jax.jit(jax.vmap(self._trainer.init))(seed_keys(run))
            self._save()
        one_update = jax.jit(jax.vmap(partial(self._trainer.run, num_updates=1)))
        update = one_update.lower(self._state).compile()

        flush_every = max(config.num_updates // _FLUSHES, 1)
        patience, self._saved_at = run.facts["checkpoint_seconds"], time.monotonic()
        board = tensorboard_logger(run, self._done) if run.facts["tensorboard"] else nullcontext()
        with board as log_to_board, progress.training(self._done):
            under_way = update(self._state)
            while self._done < config.num_updates and not stop_requested():
                self._state, metrics = under_way
                if self._done + 1 < config.num_updates:
                    under_way = update(self._state)  # it runs while the host writes
                rows = _rows(metrics, self._done, config.batch_size)
                self._report(rows)
                if log_to_board:
                    log_to_board(rows)
                self._done += 1
                flush = self._done % flush_every == 0 or self._done == config.num_updates
                progress.show(self._done, rows["episode_return"], flush)
                is_due = time.monotonic() - self._saved_at >= patience if patience else flush
                if is_due:
                    self._save()
            if self._saved < self._done:
                self._save()

    def _report(self, rows: Rows) -> None:
        """The table comes last: a row there means that the callback has had it."""
        if self._callback and self._done >= self._reported:
            for record in records(rows):
                self._callback(record)
        self._table.write(rows)

    def _save(self) -> None:
        assert self._state is not None
        self._table.sync()  # first, so that no checkpoint is ahead of the metrics
        add_checkpoint(self._run, self._trainer.config, self._state, self._done)
        self._saved, self._saved_at = self._done, time.monotonic()


def _rows(metrics: Metrics, update: int, batch_size: int) -> Rows:
    columns = {name: np.asarray(values)[:, 0] for name, values in metrics.items()}
    seeds = np.arange(len(columns["episode_return"]))
    step = np.full(len(seeds), (update + 1) * batch_size)
    return {"seed": seeds, "update": np.full(len(seeds), update), "step": step, **columns}
