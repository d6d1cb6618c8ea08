"""A list of arrays as an Orbax folder, keyed by their positions."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax
import numpy as np

from purejaxppo.util.errors import summarize
from purejaxppo.util.storage import sync


def write_arrays(folder: Path, arrays: Sequence[np.ndarray]) -> None:
    # Orbax refuses empty arrays, and treats some characters in a name specially.
    by_index = {str(index): array for index, array in enumerate(arrays) if array.size}
    log = logging.getLogger("absl")  # Orbax logs the traceback of an error before raising it
    was_disabled, log.disabled = log.disabled, True
    try:
        _checkpointer().save(folder, by_index)
    except Exception as error:
        # Keep only the operating system's part of the message, such as "No space left on device".
        cause = re.sub(r" \[\w+='.*", "", summarize(error)).rpartition(": ")[2]
        raise OSError(f"A checkpoint can't be written in {folder.parent}: {cause}") from error
    finally:
        log.disabled = was_disabled
    for part in (*folder.rglob("*"), folder):
        sync(part)


def read_arrays(folder: Path) -> dict[str, np.ndarray]:
    """Return the arrays that aren't empty, each under its position as text."""
    if (folder / "manifest.ocdbt").exists():
        return dict(_checkpointer().restore(folder))
    # Orbax writes that index after finding the process's store with a pattern, which fails in
    # silence where the path has brackets, as in `runs/[ours]`. The store itself is whole.
    with TemporaryDirectory() as scratch:
        for entry in (*folder.glob("_*"), *folder.glob("ocdbt.process_*/*")):
            Path(scratch, entry.name).symlink_to(entry)
        return dict(_checkpointer().restore(scratch))


def _checkpointer() -> Any:
    """Return an Orbax checkpointer that doesn't wait for other processes."""
    import orbax.checkpoint as orbax  # imported here because it takes seconds

    process = jax.process_index()
    alone = orbax.options.MultiprocessingOptions(primary_host=process, active_processes={process})
    handler = orbax.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return orbax.Checkpointer(handler, multiprocessing_options=alone)
