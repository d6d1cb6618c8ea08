"""A run's checkpoints: adding one, and finding the newest good one."""

import logging
import shutil
import uuid
from pathlib import Path
from typing import Any

from purejaxppo.checkpoints.folder import read_manifest, save_checkpoint
from purejaxppo.config import Config
from purejaxppo.config.records import differences, for_acting
from purejaxppo.core.types import TrainState
from purejaxppo.runs.store.folder import CHECKPOINTS, RunFolder
from purejaxppo.util.storage import UNFINISHED, DamagedError, sync

_KEPT = 3

_log = logging.getLogger(__name__)


def add_checkpoint(run: RunFolder, config: Config, state: TrainState, update: int) -> None:
    """Only the holder of the run's lock may call this."""
    folder = run.path / CHECKPOINTS
    draft, target = folder / f"{UNFINISHED}-{uuid.uuid4().hex}", folder / str(update)
    try:
        save_checkpoint(draft, config, state)
        if target.exists():
            _discard(target)
        draft.rename(target)
        sync(folder)
        for old in [path for path in run.checkpoints() if int(path.name) <= update][_KEPT:]:
            _discard(old)
    finally:
        for leftover in folder.glob(f"{UNFINISHED}*"):
            shutil.rmtree(leftover, ignore_errors=True)


def newest_good(
    run: RunFolder, config: Config | None, *, set_aside: bool = False, only_to_act: bool = False
) -> tuple[Path, dict[str, Any]]:
    """Find it and its manifest. Damaged ones are named, and renamed if to be `set_aside`."""
    damaged = []
    for path in run.checkpoints():
        try:
            manifest = read_manifest(path)
        except DamagedError as error:
            if not path.exists():  # a live run has just discarded it
                raise FileNotFoundError(f"{path} has gone.") from error
            _log.warning("%s Trying the one before.", error)
            damaged.append(path)
            continue
        record = for_acting(manifest["config"]) if only_to_act else manifest["config"]
        if (
            config and record.get("total_timesteps") in run.budgets
        ):  # the run may have been lengthened since
            record = record | {"total_timesteps": config.total_timesteps}
        if config and (changed := differences(record, config)):
            raise ValueError(f"The config has changed since {path}: {'; '.join(changed)}.")
        for bad in damaged if set_aside else ():  # or they would count among those kept
            bad.rename(bad.with_name(f"damaged-{bad.name}-{uuid.uuid4().hex[:8]}"))
        return path, manifest
    names = ", ".join(map(str, damaged))
    raise ValueError(
        f"{run.path} has no good checkpoint" + (f": {names} damaged." if names else ".")
    )


def _discard(checkpoint: Path) -> None:
    """Rename it first, so that a kill can't leave half of it under its old name."""
    checkpoint.rename(checkpoint.with_name(f"{UNFINISHED}-{uuid.uuid4().hex}"))
