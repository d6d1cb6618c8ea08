"""`purejaxppo info`."""

import platform
from collections import Counter
from importlib.metadata import version

import jax

from purejaxppo.backends.gpu import launch
from purejaxppo.config import Config
from purejaxppo.runs.driver.versions import PACKAGES
from purejaxppo.scaling.devices import choose_devices
from purejaxppo.scaling.programs import Programs
from purejaxppo.scaling.sharding import ShardedTrainer


def print_information(config: Config) -> None:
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
    if obstacle := launch.obstacle() if launch.card() else "JAX has no GPU":
        return f"not available, because {obstacle}"
    return f"Triton {version('triton')} for sm_{launch.compute_capability()}, with kernel='fused'"
