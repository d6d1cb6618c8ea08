"""Setting JAX up for a command: its cache of compiled programs, and the other hosts of a job."""

import logging
import re

import jax

from purejaxppo.config import checks
from purejaxppo.scaling.devices import split_cpu
from purejaxppo.util.storage import cache_folder

_UNREADABLE = re.compile(r"Error reading persistent compilation cache entry for '(\w+)'")
_HEARTBEAT_SECONDS = 60  # a process that is silent for this long counts as dead
_JOIN_SECONDS = 300


def use_compile_cache() -> None:
    """Keep compiled programs in our cache folder, unless the user has chosen a folder for JAX."""
    if jax.config.jax_compilation_cache_dir:
        return
    jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "programs"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.02)
    logging.getLogger("py.warnings").addFilter(_delete_damaged_entry)


def _delete_damaged_entry(warning: logging.LogRecord) -> bool:
    """Delete a cache entry that JAX warns it can't read, and return whether to show the warning.

    JAX never replaces an entry that a kill or a full disk has cut short.
    """
    if unreadable := _UNREADABLE.search(warning.getMessage()):
        for entry in (cache_folder() / "programs").glob(f"{unreadable[1]}-*"):
            entry.unlink(missing_ok=True)
    return not unreadable


def join(
    devices: int | None,
    distributed: bool = False,
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
) -> None:
    """Join a job of several processes. With `distributed`, the scheduler fills in missing flags."""
    address, count, index = coordinator, num_processes, process_id
    if not distributed and None in (address, count, index):
        raise ValueError(
            "--coordinator, --num-processes and --process-id go together. Under SLURM or Open MPI, "
            "or on a TPU pod, --distributed finds them."
        )
    if address is not None and not re.fullmatch(r".+:\d+", address):
        raise ValueError(f"--coordinator {address} must be HOST:PORT, such as 127.0.0.1:7000.")
    if count is not None:
        checks.devices("--num-processes", count)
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
            shutdown_timeout_seconds=_HEARTBEAT_SECONDS,  # the wait for a failed process
            # By default the coordinator listens on every interface, with no authentication.
            coordinator_bind_address=address if _is_loopback(address) else None,
        )
    except ValueError as error:
        raise ValueError(
            f"--distributed found no cluster ({str(error).rstrip('.')}). Give --coordinator, "
            "--num-processes and --process-id."
        ) from error


def _is_loopback(address: str | None) -> bool:
    return bool(address and address.startswith(("127.", "localhost:", "[::1]")))
