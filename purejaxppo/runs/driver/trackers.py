"""Sending each update's metrics to a callback, to TensorBoard and to Weights & Biases."""

import math
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

import numpy as np

from purejaxppo.runs.store.folder import RunFolder
from purejaxppo.runs.store.metrics_file import INDEX_COLUMNS
from purejaxppo.util.extras import from_extra
from purejaxppo.util.intervals import interquartile_mean

Callback = Callable[[dict[str, Any]], object]
Rows = Mapping[str, np.ndarray]  # one update's rows of `metrics.csv`, by column
Logger = Callable[[Rows], None]


def records(rows: Rows) -> Iterator[dict[str, Any]]:
    """Yield a dict of Python numbers for each row."""
    for row in zip(*(column.tolist() for column in rows.values()), strict=True):
        yield dict(zip(rows, row, strict=True))


def import_tracker(name: str) -> Any:
    """Import the library for `"tensorboard"` or `"wandb"`, or say how to install it."""
    return from_extra({"tensorboard": "tensorboardX"}.get(name, name), name)


@contextmanager
def tensorboard_logger(run: RunFolder, updates: int) -> Iterator[Logger]:
    """Log to TensorBoard. Earlier `updates` are rewritten, since a kill loses buffered events."""
    library, folder = import_tracker("tensorboard"), run.path / "tensorboard"
    shutil.rmtree(folder, ignore_errors=True)
    with closing(library.FileWriter(str(folder), flush_secs=5)) as writer:

        def log(rows: Rows) -> None:
            # An event has a fixed cost, so all seeds and metrics of an update share one.
            summary = library.summary.Summary()
            for tag, value in _series(rows):
                summary.value.add(tag=tag, simple_value=value)
            writer.add_summary(summary, int(rows["step"][0]))

        earlier = run.metrics(updates)
        for update in range(updates):
            log({name: column[:, update] for name, column in earlier.items()})
        yield log


@contextmanager
def wandb_logger(run: RunFolder, updates: int) -> Iterator[Logger]:
    """Log to the W&B run that the caller has begun, or else to one that a resume finds again."""
    wandb = import_tracker("wandb")
    settings = {"id": run.metadata["wandb_id"], "name": run.path.name, "config": dict(run.metadata)}
    is_ours = wandb.run is None
    tracked = wandb.init(dir=run.path, resume="allow", **settings) if is_ours else wandb.run
    defined: set[str] = set()

    def log(rows: Rows) -> None:
        # Our step goes back after a kill, which W&B's own step can't. So ours is the axis.
        for name in sorted(rows.keys() - defined - set(INDEX_COLUMNS)):
            for series in ("seed_*", "iqm"):
                tracked.define_metric(f"{name}/{series}", step_metric="step")
        defined.update(rows)
        tracked.log({"step": int(rows["step"][0]), **dict(_series(rows))})

    try:
        yield log
    finally:
        if is_ours:
            tracked.finish()


LOGGERS = {"tensorboard": tensorboard_logger, "wandb": wandb_logger}


def _series(rows: Rows) -> Iterator[tuple[str, float]]:
    """Yield the name and value of each metric for each seed, and of their interquartile mean."""
    for name in rows:
        if name in INDEX_COLUMNS:
            continue
        values = {f"seed_{seed}": value for seed, value in enumerate(rows[name].tolist())}
        if len(values) > 1:
            values["iqm"] = float(interquartile_mean(rows[name]))
        yield from ((f"{name}/{tag}", x) for tag, x in values.items() if math.isfinite(x))
