"""Joining the other processes of a job, through `jax.distributed`."""

import re

import jax

from purejaxppo.config import checks
from purejaxppo.scaling.devices import split_cpu

_HEARTBEAT_SECONDS = 60  # a process that is silent for so long counts as dead
_JOIN_SECONDS = 300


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
