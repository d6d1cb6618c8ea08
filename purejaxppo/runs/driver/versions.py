"""The devices and versions that a run or a sweep trains on, and how they have changed."""

import logging
import platform
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import jax

from purejaxppo.scaling import hosts
from purejaxppo.scaling.devices import Devices
from purejaxppo.scaling.programs import Programs
from purejaxppo.util.platforms import DETERMINISTIC, is_deterministic

PACKAGES = ("purejaxppo", "jax", "jaxlib", "flax", "optax", "gymnax", "distrax")

_log = logging.getLogger(__name__)


def check_versions(programs: Programs) -> dict[str, Any]:
    """Return the versions to record. Replicas that rounded differently would drift apart."""
    if (plan := programs.plan()).is_unbuilt:
        _log.warning("Training is slower than it could be: it runs on %s.", plan)
    versions = {
        **{name: version(name) for name in PACKAGES},
        "device": jax.local_devices()[0].device_kind,
        "kernel": plan.kernel,
        "path": str(plan),
    }
    if programs.trainer._devices.per_agent > 1:
        hosts.check_agreement(versions)
    return {"python": platform.python_version(), **versions}


def warn_of_changes(
    metadata: Mapping[str, Any], devices: Devices, versions: Mapping[str, Any]
) -> None:
    now = {**versions, **devices.layout}
    then = metadata["versions"] | {name: metadata.get(name, 1) for name in devices.layout}
    changed = [f"{x} was {then[x]} and is {now.get(x)}" for x in then if now.get(x) != then[x]]
    if devices.platform == "gpu" and not is_deterministic():
        changed.append(f"a GPU repeats its bits only with XLA_FLAGS={DETERMINISTIC}")
    if changed and hosts.is_leader():
        _log.warning("The numbers may differ from an unbroken run's: %s.", "; ".join(changed))
