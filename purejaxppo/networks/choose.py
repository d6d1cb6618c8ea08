"""What `Config.kernel` comes to on this machine: the fused kernel or plain JAX, and why."""

from typing import NamedTuple

import jax

from purejaxppo import kernels
from purejaxppo.networks import Network
from purejaxppo.networks.fused import FusedMLP
from purejaxppo.networks.mlp import MLP

# Wider layers outgrow the cache, and XLA's blocked products catch up.
MAX_AUTO_WIDTH = 512


class Path(NamedTuple):
    network: Network
    description: str
    unavailable: bool = False  # the kernel would have been used, had it been built


def choose_path(network: MLP, kernel: str, higher_derivatives: bool = False) -> Path:
    """The network to train with. `kernel="fused"` raises `ValueError` where it can't be had."""
    obstacle = _obstacle(network, kernel, higher_derivatives)
    unavailable = False
    if obstacle is None:
        try:
            widest = kernels.instruction_sets()[0]
            return Path(FusedMLP(network, widest), f"the fused kernel, with {widest} instructions")
        except kernels.KernelUnavailableError as error:
            obstacle, unavailable = f"the fused kernel is not built: {error}", True
    if kernel == "fused":
        raise ValueError(f"kernel='fused' can't be used, because {obstacle}. Set kernel='xla'.")
    return Path(network, f"plain JAX, because {obstacle}", unavailable)


def _obstacle(network: MLP, kernel: str, higher_derivatives: bool) -> str | None:
    device = jax.config.jax_default_device or jax.default_backend()
    platform = getattr(device, "platform", device)
    if kernel == "xla":
        return "kernel='xla'"
    if platform != "cpu":
        return f"the fused kernel is for the CPU, and the device is a {platform}"
    if network.activation not in kernels.ACTIVATIONS:
        return f"the fused kernel has {' and '.join(kernels.ACTIVATIONS)}, not {network.activation}"
    if higher_derivatives:
        return "the algorithm needs second or forward-mode derivatives"
    if kernel == "auto" and max(network.hidden_sizes, default=0) > MAX_AUTO_WIDTH:
        return f"the fused kernel is no faster for layers wider than {MAX_AUTO_WIDTH}"
    return None
