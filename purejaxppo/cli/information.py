"""`purejaxppo info`."""

import platform
from collections import Counter
from importlib.metadata import version

import jax

from purejaxppo.backends.choice import choose_backends
from purejaxppo.config import Config
from purejaxppo.runs.driver.versions import PACKAGES


def print_information() -> None:
    kinds = Counter(device.device_kind for device in jax.devices())
    backends = choose_backends(Config(env="CartPole-v1"))
    reason = ", because it applies to the default network on a CPU" if backends.kernel else ""
    rows = {
        "devices": ", ".join(f"{count} x {kind}" for kind, count in kinds.items()),
        "path": backends.description + reason,
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        **{name: version(name) for name in PACKAGES},
    }
    for name, value in rows.items():
        print(f"{name:<12}{value}")
