"""Where each record goes besides `metrics.csv`: a user's callback, and TensorBoard."""

import math
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

import numpy as np

from purejaxppo.runs.store.folder import RunFolder
from purejaxppo.runs.store.metrics_file import INDEX_COLUMNS
from purejaxppo.util.extras import from_extra

Callback = Callable[[dict[str, Any]], object]
Rows = Mapping[str, np.ndarray]  # columns


def records(rows: Rows) -> Iterator[dict[str, Any]]:
    """Yield a dict of Python numbers for each row."""
    for row in zip(*(column.tolist() for column in rows.values()), strict=True):
        yield dict(zip(rows, row, strict=True))


def import_tensorboard() -> Any:
    return from_extra("tensorboardX", "tensorboard")


@contextmanager
def tensorboard_logger(run: RunFolder, updates: int) -> Iterator[Callable[[Rows], None]]:
    """It starts from the first `updates` of `metrics.csv`, since a kill loses buffered events."""
    library, folder = import_tensorboard(), run.path / "tensorboard"
    shutil.rmtree(folder, ignore_errors=True)
    with closing(library.FileWriter(str(folder), flush_secs=5)) as writer:

        def log(rows: Rows) -> None:
            # An event has a fixed cost, so all seeds and metrics of an update share one.
            summary = library.summary.Summary()
            for name in (name for name in rows if name not in INDEX_COLUMNS):
                for seed, value in enumerate(rows[name].tolist()):
                    if math.isfinite(value):
                        summary.value.add(tag=f"{name}/seed_{seed}", simple_value=value)
            writer.add_summary(summary, int(rows["step"][0]))

        earlier = run.metrics(updates)
        for update in range(updates):
            log({name: column[:, update] for name, column in earlier.items()})
        yield log
