"""Recording the versions, devices and custom code of a run, and comparing them at a resume."""

import logging
import platform
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax

from purejaxppo.config import Config
from purejaxppo.config.records import is_custom, is_factory, to_record
from purejaxppo.scaling import hosts
from purejaxppo.scaling.devices import Devices
from purejaxppo.scaling.sharding import Programs
from purejaxppo.train import Trainer
from purejaxppo.util.digests import digest
from purejaxppo.util.platforms import DETERMINISTIC, is_deterministic, tracing_for

PACKAGES = ("purejaxppo", "jax", "jaxlib", "flax", "optax", "gymnax", "distrax")
_CUSTOM_CODE = "own_code"

_log = logging.getLogger(__name__)


def check_versions(programs: Programs, configs: Sequence[Config]) -> dict[str, Any]:
    """Return the versions to record, with a digest of any custom code in `configs`.

    Hosts that share an agent must have equal versions, or their replicas would drift apart.
    """
    if (plan := programs.plan()).is_unbuilt:
        _log.warning("Training is slower than it could be: it runs on %s.", plan)
    versions: dict[str, Any] = {
        **{name: version(name) for name in PACKAGES},
        "device": jax.local_devices()[0].device_kind,
        "kernel": plan.kernel,
        "path": str(plan),
    }
    if programs.devices.per_agent > 1:
        hosts.check_agreement(versions)
    if custom := [config for config in configs if _custom_fields(config)]:
        names = sorted({name for config in custom for name in _custom_fields(config)})
        digests = [_digest_of_training(config) for config in custom]
        versions[_CUSTOM_CODE] = {"of": names, "digest": digest(digests)}
    return {"python": platform.python_version(), **versions}


def check_changes(
    file: Path, metadata: Mapping[str, Any], devices: Devices, versions: Mapping[str, Any]
) -> None:
    """Refuse to resume with changed custom code, and warn of changes that affect only rounding."""
    now = {**versions, **devices.layout}
    then = metadata["versions"] | {name: metadata.get(name, 1) for name in devices.layout}
    custom = then.pop(_CUSTOM_CODE, None)
    # Digests are comparable only under equal versions, as other versions give another jaxpr.
    if custom and custom != now.get(_CUSTOM_CODE) and all(then.get(x) == now[x] for x in PACKAGES):
        raise ValueError(
            f"{file.parent} began with another {' or '.join(custom['of'])}: training now computes "
            f"something else. Start in a new folder, or to go on even so, delete {_CUSTOM_CODE!r} "
            f"from {file}."
        )
    changed = [f"{x} was {then[x]} and is {now.get(x)}" for x in then if now.get(x) != then[x]]
    if devices.platform == "gpu" and not is_deterministic():
        changed.append(f"a GPU repeats its bits only with XLA_FLAGS={DETERMINISTIC}")
    if changed and hosts.is_leader():
        _log.warning("The numbers may differ from an unbroken run's: %s.", "; ".join(changed))


def _custom_fields(config: Config) -> list[str]:
    """List the settings that hold custom code, which files record by name only."""
    record = to_record(config)
    return [x for x in record if is_custom(record[x]) or (x == "env" and is_factory(record[x]))]


def _digest_of_training(config: Config) -> str:
    """Digest the jaxpr of `init` and one update, in a variant that every machine traces alike."""
    trainer, key = Trainer(config.replace(kernel="xla")), jax.random.key(0)
    with tracing_for("cpu"), jax.default_matmul_precision("highest"):
        program = jax.make_jaxpr(lambda key: trainer.run(trainer.init(key), 1))(key)
    return digest(program, trainer.env.fingerprint())
