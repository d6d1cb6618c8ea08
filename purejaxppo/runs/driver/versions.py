"""The devices and versions that a run or a sweep trains on, and how they have changed."""

import logging
import math
import platform
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import jax
from jax.sharding import Mesh

from purejaxppo.config import checks
from purejaxppo.scaling import hosts
from purejaxppo.scaling.meshes import ENVS, make_mesh
from purejaxppo.scaling.sharding import ShardedTrainer
from purejaxppo.util.platforms import DETERMINISTIC, is_deterministic

PACKAGES = ("purejaxppo", "jax", "jaxlib", "flax", "optax", "gymnax", "distrax")

_log = logging.getLogger(__name__)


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


def check_surroundings(trainer: ShardedTrainer) -> dict[str, Any]:
    """The versions to record. Replicas that rounded differently would drift apart."""
    if (path := trainer._trainer._path).unavailable:
        _log.warning("Training is slower than it could be: it runs on %s.", path.description)
    versions = {
        **{name: version(name) for name in PACKAGES},
        "device": jax.local_devices()[0].device_kind,
        "kernel": path.instruction_set,
    }
    if trainer.mesh.shape[ENVS] > 1:
        hosts.check_agreement(versions)
    return {"python": platform.python_version(), **versions}


def warn_of_changes(facts: Mapping[str, Any], mesh: Mesh, versions: Mapping[str, Any]) -> None:
    now = {**versions, **layout_of(mesh)}
    then = facts["versions"] | {name: facts.get(name, 1) for name in layout_of(mesh)}
    changed = [f"{x} was {then[x]} and is {now.get(x)}" for x in then if now.get(x) != then[x]]
    if mesh.local_devices[0].platform == "gpu" and not is_deterministic():
        changed.append(f"a GPU repeats its bits only with XLA_FLAGS={DETERMINISTIC}")
    if changed and hosts.is_leader():
        _log.warning("The numbers may differ from an unbroken run's: %s.", "; ".join(changed))
