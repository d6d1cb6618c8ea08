"""Writing and reading `metrics.csv`, which has a row for each update and seed."""

import csv
import io
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np

from purejaxppo.util.storage import LOCK, open_locked

INDEX_COLUMNS = ("seed", "update", "step")
WALL_TIME = "wall_time"  # the last column, unless an earlier release began the file


class MetricsWriter:
    """A writer for `metrics.csv`, which holds the run's lock until it is closed.

    A killed process may have written rows beyond its last checkpoint. A resumed run computes those
    updates again, and the writer leaves the old rows in place as long as the new ones match.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        # The lock is a separate file, because on SMB a locked file can't be read by others.
        self._lock = open_locked(path.with_name(LOCK))
        self._file = path.open("a+b", buffering=0)
        self._position = 0  # where the next rows belong
        self._columns: Sequence[str] = ()

    def close(self) -> None:
        self._file.close()
        self._lock.close()

    def go_on_after(self, updates: int, seeds: int) -> int:
        """Continue after the rows of the first `updates` updates, which must be in the file.

        Returns how many updates the file has complete rows for, which may be more than `updates`.
        """
        with self._path.open("rb") as file:
            header = file.readline() if updates else b""
            self._position = len(header)
            for update, seed in np.ndindex(updates, seeds):
                row = file.readline()
                if not (row.startswith(b"%d,%d," % (seed, update)) and row.endswith(b"\n")):
                    raise ValueError(
                        f"{self._path} lacks the row of seed {seed} at update {update}, from "
                        f"before checkpoint {updates}. Restore it, or move that checkpoint away."
                    )
                self._position += len(row)
            later_rows = file.read().count(b"\n")
        if not updates:
            later_rows -= 1  # the header
        self._columns = _names(header) if updates else ()
        return updates + max(later_rows, 0) // seeds

    def wall_times(self, seeds: int) -> list[float]:
        """Return the `wall_time` of each update in the file, up to the first damaged row."""
        times: list[float] = []
        with self._path.open("rb") as file, suppress(ValueError):
            if file.readline().strip().endswith(WALL_TIME.encode()):
                for row in islice(file, 0, None, seeds):
                    if row.endswith(b"\n"):
                        times.append(float(row.rpartition(b",")[2]))
        return times

    def write(self, rows: Mapping[str, np.ndarray]) -> None:
        """Write rows, given by column. Floats get the fewest digits that read back exactly."""
        header = io.StringIO()
        if not self._columns:
            self._columns = list(rows)
            csv.writer(header, lineterminator="\n").writerow(self._columns)
        cells = zip(*(rows[name].astype(str) for name in self._columns), strict=True)
        text = (header.getvalue() + "".join(f"{','.join(row)}\n" for row in cells)).encode()
        if os.pread(self._file.fileno(), len(text), self._position) == text:
            self._position += len(text)
            return
        self._file.truncate(self._position)  # the rest is half a row, or was rounded differently
        while text:
            written = self._file.write(text)
            self._position, text = self._position + written, text[written:]

    def sync(self) -> None:
        """Flush the rows to the disk."""
        os.fsync(self._file.fileno())
        if not os.path.samestat(os.fstat(self._file.fileno()), self._path.stat()):
            raise OSError(f"{self._path} was replaced while the run was writing to it")


def rows_of_update(
    update: int, batch_size: int, metrics: Mapping[str, np.ndarray], wall_time: float
) -> dict[str, np.ndarray]:
    """Return one update's rows, by column. Each metric has one value for each seed."""
    seeds = len(metrics["episode_return"])
    return {
        "seed": np.arange(seeds),
        "update": np.full(seeds, update),
        "step": np.full(seeds, (update + 1) * batch_size),
        **metrics,
        WALL_TIME: np.full(seeds, wall_time),
    }


def read_table(path: Path, seeds: int, updates: int | None = None) -> dict[str, np.ndarray]:
    """Read each column as `[seeds, updates]`. An update that is half written is left out."""
    header, _, body = (path.read_bytes() if path.exists() else b"").partition(b"\n")
    updates = body.count(b"\n") // seeds if updates is None else updates
    if not updates:
        return {name: np.empty((seeds, 0), np.int64) for name in INDEX_COLUMNS}
    try:
        names = _names(header)
        table = np.loadtxt(io.BytesIO(body), delimiter=",", max_rows=updates * seeds)
        columns = dict(zip(names, table.reshape(updates, seeds, -1).T, strict=True))
        if not np.array_equal([columns["seed"], columns["update"]], np.indices((seeds, updates))):
            raise ValueError("rows are missing, doubled or out of order")
        return columns | {name: columns[name].astype(np.int64) for name in INDEX_COLUMNS}
    except (ValueError, KeyError) as error:
        raise ValueError(
            f"{path} is damaged: {str(error).rstrip('.')}. If that is after the newest checkpoint, "
            "purejaxppo resume repairs it."
        ) from error


def _names(header: bytes) -> list[str]:
    return next(csv.reader([header.decode("utf-8-sig").strip()]))
