"""Setting JAX up for a command: its cache of compiled programs, and the other hosts of a job."""

import re
import warnings
from pathlib import Path
from typing import Any

import jax

from purejaxppo.config import checks
from purejaxppo.scaling.devices import split_cpu
from purejaxppo.util.storage import cache_folder

_UNREADABLE = re.compile(r"Error reading persistent compilation cache entry for '(\w+)'")
_HEARTBEAT_SECONDS = 60  # a process that is silent for so long counts as dead
_JOIN_SECONDS = 300


def use_compile_cache() -> None:
    if jax.config.jax_compilation_cache_dir:  # the user's own choice
        return
    folder = cache_folder() / "programs"
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.02)
    _mend_on_warning(folder)


def _mend_on_warning(folder: Path) -> None:
    """JAX never replaces an entry that a kill or a full disk cut short. It only warns of it."""
    show = warnings.showwarning

    def mend_or_show(message: Any, *details: Any, **options: Any) -> None:
        if unreadable := _UNREADABLE.match(str(message)):
            for entry in folder.glob(f"{unreadable[1]}-*"):
                entry.unlink(missing_ok=True)
        else:
            show(message, *details, **options)

    warnings.showwarning = mend_or_show


def join(
    devices: int | None,
    distributed: bool = False,
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
) -> None:
    """With `--distributed`, JAX asks the cluster's scheduler for whatever is not given."""
    address, count, index = coordinator, num_processes, process_id
    if not distributed and None in (address, count, index):
        raise ValueError(
            "--coordinator, --num-processes and --process-id go together. Under SLURM or Open MPI, "
            "or on a TPU pod, --distributed finds them."
        )
    if address is not None and not re.fullmatch(r".+:\d+", address):
        raise ValueError(f"--coordinator {address} must be HOST:PORT, such as 127.0.0.1:7000.")
    if count is not None:
        checks.count("--num-processes", count)
        if index is not None and index not in range(count):
            raise ValueError(f"--process-id {index} must be from 0 to {count - 1}.")
        if devices and devices % count:
            raise ValueError(f"--num-processes {count} does not divide --devices {devices}.")
        split_cpu((devices or count) // count)
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    try:
        jax.distributed.initialize(
            address,
            count,
            index,
            cluster_detection_method=None if distributed else "deactivate",
            initialization_timeout=_JOIN_SECONDS,
            heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
            shutdown_timeout_seconds=_HEARTBEAT_SECONDS,  # how long one that has failed lingers
            # By default it listens on every interface, and it asks no one for a password.
            coordinator_bind_address=address if _is_loopback(address) else None,
        )
    except ValueError as error:
        raise ValueError(
            f"--distributed found no cluster ({str(error).rstrip('.')}). Give --coordinator, "
            "--num-processes and --process-id."
        ) from error


def _is_loopback(address: str | None) -> bool:
    return bool(address and address.startswith(("127.", "localhost:", "[::1]")))
