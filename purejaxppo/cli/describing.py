"""Commands that train nothing, but say what would run: `info` and `--dry-run`."""

import json
import platform
import sys
from collections import Counter
from contextlib import redirect_stdout
from importlib.metadata import version
from typing import Any

import jax

from purejaxppo.backends.gpu import launch
from purejaxppo.config import Config
from purejaxppo.config.records import to_record
from purejaxppo.runs.driver.memory import check_memory
from purejaxppo.runs.driver.versions import PACKAGES
from purejaxppo.runs.store.agents import first_policies, with_canonical_name
from purejaxppo.runs.sweeps.execution import group_settings
from purejaxppo.runs.sweeps.plan import make_plan
from purejaxppo.runs.sweeps.sweeping import sweep
from purejaxppo.scaling.devices import choose_devices
from purejaxppo.scaling.sharding import Programs, ShardedTrainer


def print_information(config: Config) -> None:
    """Print the devices, the versions, and which kernel would train `config` and why."""
    kinds = Counter(device.device_kind for device in jax.devices())
    rows = {
        "devices": ", ".join(f"{count} x {kind}" for kind, count in kinds.items()),
        "path": Programs(ShardedTrainer(config, choose_devices(1, 1)), 1).plan(),
        "gpu kernel": _gpu_kernel(),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        **{name: version(name) for name in PACKAGES},
    }
    for name, value in rows.items():
        print(f"{name:<12}{value}")


def _gpu_kernel() -> str:
    if reason := launch.why_unavailable() if launch.card() else "JAX has no GPU":
        return f"not available, because {reason}"
    return f"Triton {version('triton')} for sm_{launch.compute_capability()}, with kernel='fused'"


def print_config(config: Config, options: dict[str, Any]) -> None:
    """Make the checks that `train` would make, and print the config as flat JSON."""
    chosen = choose_devices(options.get("devices"), options.get("devices_per_agent"))
    with redirect_stdout(sys.stderr):  # a user's own code may print
        config = with_canonical_name(config)
        # The kernel is built only if the run would fail without it.
        trainer = ShardedTrainer(
            config.replace(kernel=config.kernel.replace("auto", "xla")), chosen
        )
        check_memory(Programs(trainer, options.get("seeds", 1)))
        if source := options.get("init_from"):
            first_policies(source, trainer.unsharded, 1)
    print(json.dumps(to_record(config), indent=2))


def print_plan(config: Config, options: dict[str, Any]) -> None:
    """Make the checks that `sweep` would make, and print its plan as JSON."""
    options = (sweep.__kwdefaults__ or {}) | options
    chosen = choose_devices(options["devices"], options["devices_per_agent"])
    with redirect_stdout(sys.stderr):
        plan = make_plan(config, **options)
        programs = len(group_settings(plan.config, plan.settings, chosen))
    print(json.dumps({**plan.record(), "programs": programs}, indent=2))
