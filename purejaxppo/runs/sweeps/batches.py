"""A sweep's batches on the disk: the outcomes of finished ones, and a checkpoint of the current."""

import logging
import math
import re
import shutil
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from purejaxppo.checkpoints.folder import open_checkpoint, save_checkpoint
from purejaxppo.config import Config
from purejaxppo.core.divergence import SKIPPING_STREAK
from purejaxppo.core.types import TrainState
from purejaxppo.util.storage import DamagedError, read_npz, write_npz

_POINTS = 100  # of each learning curve

_log = logging.getLogger(__name__)


class Outcomes(NamedTuple):
    """The score and learning curve of each agent. Agents are on the first axis."""

    scores: np.ndarray  # NaN if the agent diverged
    steps: np.ndarray  # at each point of its curve
    returns: np.ndarray


class AgentBatch:
    """The agents from `start` up to `stop` of one group, which train together under `vmap`.

    `train_by_updates` calls `record` after each update, and `save` when a checkpoint is due.
    """

    def __init__(self, folder: Path, start: int, stop: int, config: Config) -> None:
        self.start, self.stop, self.count, self._config = start, stop, stop - start, config
        stem = folder / f"{start}-{stop}"
        self._outcomes, self._curves = stem.with_suffix(".npz"), stem.with_suffix(".curves")
        self.checkpoint = stem.with_suffix(".checkpoint")
        # The update at each point of the curve. A run of under 100 updates repeats some.
        self._updates = -(-np.arange(1, _POINTS + 1) * config.num_updates // _POINTS)
        self.returns, self.skipped = np.full((2, self.count, _POINTS), np.nan, np.float32)

    def record(self, done: int, metrics: dict[str, np.ndarray]) -> None:
        points = self._updates == done
        self.returns[:, points] = metrics["episode_return"][:, None]
        self.skipped[:, points] = metrics["skipped_steps"][:, None]

    def keeps_skipping(self) -> np.ndarray:
        """Say for each agent whether its last few points all skipped a non-finite gradient step."""
        last = np.unique(self._updates, return_index=True)[1][-SKIPPING_STREAK:]
        return np.asarray((self.skipped[:, last] > 0).all(axis=1))

    def save(self, state: TrainState) -> None:
        # Curves go first: if a kill leaves them ahead of the state, those points are overwritten.
        write_npz(self._curves, {"returns": self.returns, "skipped": self.skipped})
        save_checkpoint(self.checkpoint, self._config, state)

    def reopen(self) -> bool:
        """Load the curves so far, and say whether there is an undamaged checkpoint to resume."""
        if not self.checkpoint.exists():
            return False
        try:
            open_checkpoint(self.checkpoint)
            self.returns, self.skipped = _read(self._curves, ("returns", "skipped"))
        except DamagedError as error:
            _log.warning("%s Those agents start again.", error)
            return False
        return True

    def split(self, state: TrainState, limit: int) -> None:
        """Write `state` as the checkpoints of smaller batches, of at most `limit` agents each."""
        size = math.ceil(self.count / math.ceil(self.count / limit))
        # The first part is written last, because it hides this batch from `begun_spans`.
        for start in reversed(range(self.start, self.stop, size)):
            part = AgentBatch(
                self.checkpoint.parent, start, min(start + size, self.stop), self._config
            )
            share = itemgetter(slice(part.start - self.start, part.stop - self.start))
            part.returns, part.skipped = share(self.returns), share(self.skipped)
            part.save(jax.tree.map(share, state))

    def discard(self) -> None:
        self._outcomes.unlink(missing_ok=True)
        self.remove_checkpoint()

    def finish(self, scores: np.ndarray) -> None:
        """Write the outcomes, which replace the checkpoint."""
        steps = np.tile(self._updates * self._config.batch_size, (self.count, 1))
        write_npz(self._outcomes, Outcomes(scores, steps, self.returns)._asdict())
        self.remove_checkpoint()

    def remove_checkpoint(self) -> None:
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
    """List `(start, stop)` for each batch with files in `folder`.

    If two batches share a start, the longer one has been split, so only the shorter is listed.
    """
    pattern = r"(\d+)-(\d+)\.(npz|checkpoint/checkpoint\.json)"
    names = (x.relative_to(folder).as_posix() for x in (*folder.glob("*"), *folder.glob("*/*")))
    found = {(int(x[1]), int(x[2])) for name in names if (x := re.fullmatch(pattern, name))}
    return list(dict(sorted(found, reverse=True)).items())


def _read(path: Path, names: tuple[str, ...]) -> list[np.ndarray]:
    try:
        arrays = read_npz(path)
        return [arrays[name] for name in names]
    except (FileNotFoundError, KeyError, DamagedError) as error:
        raise DamagedError(f"{path} is damaged.") from error
