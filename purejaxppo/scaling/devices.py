"""Choosing the devices to train on, as a mesh with the axes `"seeds"` and `"envs"`."""

import math
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from purejaxppo.config import checks

SEEDS, ENVS = "seeds", "envs"
_MAX_CPU_DEVICES = 1024  # each one starts threads


@dataclass(frozen=True)
class Devices:
    """A mesh of devices. Each row trains some of the agents, and splits their environments."""

    mesh: Mesh

    @property
    def groups(self) -> int:
        """Return the number of rows."""
        return int(self.mesh.shape[SEEDS])

    @property
    def per_agent(self) -> int:
        return int(self.mesh.shape[ENVS])

    @property
    def layout(self) -> dict[str, int]:
        """Return the mesh's shape as a run or a sweep records it."""
        return {"devices": self.mesh.size, "devices_per_agent": self.per_agent}

    @property
    def platform(self) -> str:
        return str(self.mesh.local_devices[0].platform)

    def capacity(self) -> int:
        """Return one device's memory in bytes. The devices of a split CPU share its memory."""
        if limit := (self.mesh.local_devices[0].memory_stats() or {}).get("bytes_limit"):
            return int(limit)
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        with suppress(OSError, ValueError):  # a container may allow less
            total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
        return total // len(self.mesh.local_devices)

    def padded_size(self, agents: int) -> int:
        """Round a number of agents up to a multiple of the number of rows."""
        return agents + -agents % self.groups


def choose_devices(
    devices: int | None, devices_per_agent: int | None, before: Mapping[str, Any] | None = None
) -> Devices:
    """Choose the devices for a run or a sweep, filling in whichever argument is None.

    Several processes use all their devices. One process uses as many as `before` records, if it is
    resuming, or else as few as it can.
    """
    stored = {"devices": None, "devices_per_agent": 1, **(before or {})}
    devices = checks.optional(checks.devices)("devices", devices)
    if devices is None and jax.distributed.is_initialized():
        devices = jax.device_count()
    if devices_per_agent is None:
        devices_per_agent = checks.devices("devices_per_agent", stored["devices_per_agent"])
        devices_per_agent = math.gcd(devices_per_agent, devices or 0)
    elif devices is None and stored["devices"]:
        devices = math.lcm(
            stored["devices"], checks.devices("devices_per_agent", devices_per_agent)
        )
    return take_devices(devices or stored["devices"] or devices_per_agent, devices_per_agent)


def take_devices(devices: int | None, devices_per_agent: int) -> Devices:
    """Build a mesh of the first `devices` devices, or of all. A CPU is split if that is needed."""
    per_agent = checks.devices("devices_per_agent", devices_per_agent)
    count = checks.optional(checks.devices)("devices", devices)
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
    # Neighbouring devices share an agent, since they are the most likely to be on one host.
    return Devices(Mesh(np.array(available[:count]).reshape(-1, per_agent), (SEEDS, ENVS)))


def split_cpu(count: int) -> None:
    """Make the CPU appear as `count` devices. This has no effect once JAX has started."""
    if max(jax.config.jax_num_cpu_devices, 1) < count <= _MAX_CPU_DEVICES:
        with suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", count)


def _too_few(count: int) -> str:
    found = f"{count} devices are asked for, but JAX has {jax.device_count()}"
    if jax.default_backend() != "cpu":
        return f"{found} of kind {jax.devices()[0].device_kind}. Set devices to no more than that."
    if count > _MAX_CPU_DEVICES:
        return f"{found}, and the limit for splitting a CPU is {_MAX_CPU_DEVICES:,}."
    return (
        f"{found}, and it can split the CPU only before its first operation. Start the program "
        f"with jax.config.update('jax_num_cpu_devices', {count})."
    )
