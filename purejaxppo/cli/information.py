"""`purejaxppo info`."""

import platform
from collections import Counter
from importlib.metadata import version

import jax

from purejaxppo.backends.choice import choose_path
from purejaxppo.config import Config
from purejaxppo.runs.driver.versions import PACKAGES


def print_information() -> None:
    kinds = Counter(device.device_kind for device in jax.devices())
    path = choose_path(Config(env="CartPole-v1"))
    reason = ", because it applies to the default network on a CPU" if path.instruction_set else ""
    rows = {
        "devices": ", ".join(f"{count} x {kind}" for kind, count in kinds.items()),
        "path": path.description + reason,
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        **{name: version(name) for name in PACKAGES},
    }
    for name, value in rows.items():
        print(f"{name:<12}{value}")
