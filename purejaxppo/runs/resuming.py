"""Going on with whatever a folder holds: a run or a sweep."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from purejaxppo.config import Config
from purejaxppo.runs.driver.trackers import Callback
from purejaxppo.runs.driver.training import resume_run
from purejaxppo.runs.store.lock import SWEEP
from purejaxppo.util.storage import PathLike


def resume(
    run: PathLike,
    *,
    config: Config | Mapping[str, Any] | None = None,
    total_timesteps: int | None = None,
    devices: int | None = None,
    devices_per_agent: int | None = None,
    callback: Callback | None = None,
    progress: bool = False,
) -> Path:
    """Go on with a run or a sweep, to the bits of an unbroken one, and return its path.

    Args:
        run: Its folder.
        config: Your own objects, as for `load`.
        total_timesteps: A larger budget for the whole run. From here on, its schedules are those of
            a run that had that budget from the start.
        devices: How many devices to use. By default, as many as it began on.
        devices_per_agent: As for `train`, and by default as before.
        callback: As for `train`. It gets the rows that it hasn't had.
        progress: As for `train`.

    Examples:
        >>> print(runs.resume("runs/a"))
        runs/a
    """
    if Path(run, SWEEP).exists():
        from purejaxppo.runs.sweeps.sweeping import resume_sweep  # it imports Matplotlib

        if total_timesteps is not None:
            raise ValueError(f"{run} is a sweep, which keeps no agents to train further.")
        if callback:
            raise ValueError(f"{run} is a sweep, which has no metrics for a callback.")
        return resume_sweep(Path(run), config, devices, devices_per_agent, progress).path
    return resume_run(run, config, total_timesteps, devices, devices_per_agent, callback, progress)
