"""The mesh that agents train on: a row of devices for each group of agents."""

from contextlib import suppress

import jax
import numpy as np
from jax.sharding import Mesh

from purejaxppo.config import checks

SEEDS, ENVS = "seeds", "envs"
_MOST_CPU_DEVICES = 1024  # each has threads of its own


def make_mesh(devices: int | None, devices_per_agent: int) -> Mesh:
    """The first `devices` devices, or all. A CPU is split into so many, if JAX has not started."""
    per_agent = checks.count("devices_per_agent", devices_per_agent)
    count = checks.optional(checks.count)("devices", devices)
    if count and count % per_agent:
        raise ValueError(f"devices_per_agent={per_agent} does not divide devices={count}.")
    if not jax.distributed.is_initialized():
        split_cpu(count or per_agent)
    available = jax.devices()
    count = count or len(available)
    if jax.process_count() > 1 and count != len(available):
        raise ValueError(
            f"devices={count} must count all the devices of the {jax.process_count()} processes, "
            f"which have {len(available)}. Leave it out to use them all."
        )
    if max(count, per_agent) > len(available):
        raise ValueError(_too_few(max(count, per_agent)))
    if count % per_agent:
        raise ValueError(f"devices_per_agent={per_agent} does not divide the {count} devices.")
    # Neighbours share an agent, as they are the likeliest to share a host.
    return Mesh(np.array(available[:count]).reshape(-1, per_agent), (SEEDS, ENVS))


def split_cpu(count: int) -> None:
    """It changes nothing once JAX has started, or where the devices are accelerators."""
    if max(jax.config.jax_num_cpu_devices, 1) < count <= _MOST_CPU_DEVICES:
        with suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", count)


def _too_few(count: int) -> str:
    found = f"{count} devices are asked for, but JAX has {jax.device_count()}"
    if jax.default_backend() != "cpu":
        return f"{found} of kind {jax.devices()[0].device_kind}. Set devices to no more than that."
    if count > _MOST_CPU_DEVICES:
        return f"{found}, and the limit for splitting a CPU is {_MOST_CPU_DEVICES:,}."
    return (
        f"{found}, and it can split the CPU only before its first operation. Start the program "
        f"with jax.config.update('jax_num_cpu_devices', {count})."
    )
