"""The devices that a run or a sweep trains on: as asked for, or as it began."""

import math
from collections.abc import Mapping
from typing import Any

import jax
from jax.sharding import Mesh

from purejaxppo.config import checks
from purejaxppo.meshes import ENVS, make_mesh


def choose_mesh(
    devices: int | None, devices_per_agent: int | None, before: Mapping[str, Any] | None = None
) -> Mesh:
    """By default all the devices of several processes, or in one process as few as will do."""
    stored = {"devices": None, "devices_per_agent": 1, **(before or {})}
    devices = checks.optional(checks.count)("devices", devices)
    if devices is None and jax.distributed.is_initialized():
        devices = jax.device_count()
    if devices_per_agent is None:
        devices_per_agent = checks.count("devices_per_agent", stored["devices_per_agent"])
        devices_per_agent = math.gcd(devices_per_agent, devices or 0)
    elif devices is None and stored["devices"]:
        devices = math.lcm(stored["devices"], checks.count("devices_per_agent", devices_per_agent))
    return make_mesh(devices or stored["devices"] or devices_per_agent, devices_per_agent)


def layout_of(mesh: Mesh) -> dict[str, int]:
    return {"devices": mesh.size, "devices_per_agent": mesh.shape[ENVS]}
