"""What `Config.kernel` comes to on this machine: the fused kernel or plain JAX, and why."""

from typing import NamedTuple

from purejaxppo.backends import cpu
from purejaxppo.config import Config
from purejaxppo.util.platforms import default_platform

# Wider layers outgrow the cache, and XLA's blocked products catch up.
MAX_AUTO_WIDTH = 256


class Path(NamedTuple):
    instruction_set: str | None  # the kernel's, or None for plain JAX
    description: str
    unavailable: bool = False  # the kernel would run, had it been built


def choose_path(config: Config, privileged: bool = False) -> Path:
    """Builds the kernel if it is needed. `kernel="fused"` raises `ValueError` if it can't run."""
    obstacle, unavailable = _obstacle(config, privileged), False
    if obstacle is None:
        try:
            widest = cpu.instruction_sets()[0]
            return Path(widest, f"the fused kernel, with {widest} instructions")
        except cpu.KernelUnavailableError as error:
            obstacle, unavailable = f"the fused kernel is not built: {error}", True
    if config.kernel == "fused":
        raise ValueError(f"kernel='fused' can't be used, because {obstacle}. Set kernel='xla'.")
    return Path(None, f"plain JAX, because {obstacle}", unavailable)


def _obstacle(config: Config, privileged: bool) -> str | None:
    if config.kernel == "xla":
        return "kernel='xla'"
    if (platform := default_platform()) != "cpu":
        return f"the fused kernel is for the CPU, and the device is a {platform.upper()}"
    if not isinstance(config.network, str) or config.network != "mlp" or config.layer_norm:
        return "the fused kernel is for network='mlp' without layer_norm"
    if config.precision != "float32":
        return "the fused kernel multiplies in float32"
    if privileged:
        return "the fused kernel gives actor and critic one input, and some of it is privileged"
    if config.activation not in cpu.ACTIVATIONS:
        return f"the fused kernel has {' and '.join(cpu.ACTIVATIONS)}, not {config.activation}"
    if config._traits.needs_higher_derivatives:
        return f"algorithm={config.algorithm!r} needs second or forward-mode derivatives"
    if config.kernel == "auto" and max(config.hidden_sizes, default=0) > MAX_AUTO_WIDTH:
        return f"the fused kernel falls behind for layers wider than {MAX_AUTO_WIDTH}"
    return None
