"""What a figure was measured on, and the file that records it."""

import datetime
import json
import os
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import jax

from purejaxppo import Config, make_trainer

OUTPUT_FOLDER = Path(__file__).parent / "out"
_PACKAGES = ("purejaxppo", "jax", "jaxlib", "flax", "optax", "gymnax", "rejax", "stable-baselines3")


def describe() -> dict[str, Any]:
    installed = {package.name.replace("_", "-"): package for package in metadata.distributions()}
    return {
        "date": datetime.date.today().isoformat(),
        "device": jax.devices()[0].device_kind,
        "device_count": jax.device_count(),
        "cpu": _cpu_name(),
        "cpu_cores": os.cpu_count(),
        "path": str(make_trainer(Config(env="CartPole-v1")).backend.plan),
        "system": f"{platform.system()} {platform.machine()}",
        "xla_flags": os.environ.get("XLA_FLAGS", ""),
        "python": platform.python_version(),
        "versions": {name: installed[name].version for name in _PACKAGES if name in installed},
    }


def caption() -> str:
    machine = describe()
    return (
        f"device {machine['device']}; {machine['cpu_cores']} cores of {machine['cpu']}; "
        f"Python {machine['python']}, jax {machine['versions']['jax']}"
    )


def write_json(path: Path, results: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"machine": describe(), **results}, indent=2) + "\n")


def _cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
