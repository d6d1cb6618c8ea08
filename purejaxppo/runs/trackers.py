"""Where each record goes besides `metrics.csv`: a user's callback, and TensorBoard."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from purejaxppo.lazy import from_extra
from purejaxppo.runs.folder import RunFolder
from purejaxppo.runs.metrics_file import INDEX_COLUMNS

Callback = Callable[[dict[str, Any]], object]
Rows = Mapping[str, np.ndarray]  # columns


def records(rows: Rows) -> Iterator[dict[str, Any]]:
    """A dict of Python numbers for each row."""
    for row in zip(*(column.tolist() for column in rows.values()), strict=True):
        yield dict(zip(rows, row, strict=True))


def import_tensorboard() -> Any:
    return from_extra("tensorboardX", "tensorboard")


@contextmanager
def tensorboard_logger(run: RunFolder, updates: int) -> Iterator[Callable[[Rows], None]]:
    """It starts from the first `updates` of `metrics.csv`, since a kill loses buffered events."""
    library, folder = import_tensorboard(), run.path / "tensorboard"
    shutil.rmtree(folder, ignore_errors=True)
    with library.SummaryWriter(str(folder), flush_secs=5) as writer:

        def log(rows: Rows) -> None:
            for record in records(rows):
                for name, value in record.items():
                    if name not in INDEX_COLUMNS and np.isfinite(value):
                        writer.add_scalar(f"{name}/seed_{record['seed']}", value, record["step"])

        log({name: column.T.ravel() for name, column in run.metrics(updates).items()})
        yield log
