"""A sweep's agents on the disk: the outcomes of finished batches, and the one under way."""

import logging
import math
import re
import shutil
import zipfile
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from purejaxppo.checkpoints.folder import read_manifest, save_checkpoint
from purejaxppo.config import Config
from purejaxppo.core.divergence import SKIPPING_STREAK
from purejaxppo.core.types import TrainState
from purejaxppo.util.storage import DamagedError, replacing

_POINTS = 100  # of each learning curve

_log = logging.getLogger(__name__)


class Outcomes(NamedTuple):
    """Each array has the agents on its first axis."""

    scores: np.ndarray  # NaN if the agent diverged
    steps: np.ndarray  # at each point of its curve
    returns: np.ndarray


class Batch:
    """The agents from `start` up to `stop`, of those that `folder` is for."""

    def __init__(self, folder: Path, start: int, stop: int, config: Config) -> None:
        self.start, self.stop, self.count, self._config = start, stop, stop - start, config
        stem = folder / f"{start}-{stop}"
        self._outcomes, self._curves = stem.with_suffix(".npz"), stem.with_suffix(".curves")
        self.checkpoint = stem.with_suffix(".checkpoint")
        # A short run has an update more than once.
        self._updates = -(-np.arange(1, _POINTS + 1) * config.num_updates // _POINTS)
        self.returns, self.skipped = np.full((2, self.count, _POINTS), np.nan, np.float32)

    def record(self, done: int, metrics: dict[str, np.ndarray]) -> None:
        points = self._updates == done
        self.returns[:, points] = metrics["episode_return"][:, None]
        self.skipped[:, points] = metrics["skipped_steps"][:, None]

    def keeps_skipping(self) -> np.ndarray:
        """Say whether each of the last few updates on the curve dropped a step as not finite."""
        last = np.unique(self._updates, return_index=True)[1][-SKIPPING_STREAK:]
        return np.asarray((self.skipped[:, last] > 0).all(axis=1))

    def save(self, state: TrainState) -> None:
        # The curves come first. If they are then ahead, their points are only written again.
        _write(self._curves, returns=self.returns, skipped=self.skipped)
        save_checkpoint(self.checkpoint, self._config, state)

    def reopen(self) -> bool:
        """Say whether there is a good checkpoint to go on from."""
        if not self.checkpoint.exists():
            return False
        try:
            read_manifest(self.checkpoint)
            self.returns, self.skipped = _read(self._curves, ("returns", "skipped"))
        except DamagedError as error:
            _log.warning("%s Those agents start again.", error)
            return False
        return True

    def split(self, state: TrainState, limit: int) -> None:
        """Write its state as the checkpoints of smaller batches."""
        size = math.ceil(self.count / math.ceil(self.count / limit))
        # The first comes last, since `begun_spans` then no longer finds this one.
        for start in reversed(range(self.start, self.stop, size)):
            part = Batch(self.checkpoint.parent, start, min(start + size, self.stop), self._config)
            share = itemgetter(slice(part.start - self.start, part.stop - self.start))
            part.returns, part.skipped = share(self.returns), share(self.skipped)
            part.save(jax.tree.map(share, state))

    def discard(self) -> None:
        self._outcomes.unlink(missing_ok=True)
        self.tidy()

    def finish(self, scores: np.ndarray) -> None:
        steps = np.tile(self._updates * self._config.batch_size, (self.count, 1))
        _write(self._outcomes, **Outcomes(scores, steps, self.returns)._asdict())
        self.tidy()

    def tidy(self) -> None:
        shutil.rmtree(self.checkpoint, ignore_errors=True)
        self._curves.unlink(missing_ok=True)

    def outcomes(self) -> Outcomes:
        return Outcomes(*_read(self._outcomes, Outcomes._fields))

    def is_finished(self) -> bool:
        if not self._outcomes.exists():
            return False
        try:
            self.outcomes()
        except DamagedError as error:
            _log.warning("%s Those agents train again.", error)
            return False
        return True


def begun_spans(folder: Path) -> list[tuple[int, int]]:
    """List the span of each batch that has left something. Of two, the shorter is newer."""
    pattern = r"(\d+)-(\d+)\.(npz|checkpoint/checkpoint\.json)"
    names = (x.relative_to(folder).as_posix() for x in (*folder.glob("*"), *folder.glob("*/*")))
    found = {(int(x[1]), int(x[2])) for name in names if (x := re.fullmatch(pattern, name))}
    return list(dict(sorted(found, reverse=True)).items())


def _write(path: Path, **arrays: Any) -> None:
    with replacing(path) as file:
        np.savez(file, **arrays)


def _read(path: Path, names: tuple[str, ...]) -> list[np.ndarray]:
    try:
        with np.load(path) as archive:
            return [archive[name] for name in names]
    except (FileNotFoundError, EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise DamagedError(f"{path} is damaged.") from error
