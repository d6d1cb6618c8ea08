"""The CPU's back end: XLA's loop of steps, with the network and Adam in C++."""

from dataclasses import dataclass
from functools import partial

from purejaxppo.agent.networks import Network
from purejaxppo.backends.cpu.adam import fused_adam
from purejaxppo.backends.cpu.mlp import ACTIVATIONS
from purejaxppo.backends.cpu.network import FusedMLP
from purejaxppo.backends.optimizer import Optimizer
from purejaxppo.backends.xla import XLABackend
from purejaxppo.config import Config
from purejaxppo.core.types import Params
from purejaxppo.util.platforms import default_platform

# Wider layers outgrow the cache, and XLA's blocked products catch up.
MAX_AUTO_WIDTH = 256


@dataclass(frozen=True)
class CPUBackend(XLABackend):
    instruction_set: str = "baseline"

    def network(self, network: Network) -> Network:
        return FusedMLP(**vars(network), instruction_set=self.instruction_set)

    def _optimizer(self, params: Params) -> Optimizer:
        return Optimizer(self.optimizer, params, partial(fused_adam, self.instruction_set))


def obstacle_to_cpu(config: Config, privileged: bool) -> str | None:
    """Say why this back end can't train `config`, as a clause that can follow "because"."""
    if (platform := default_platform()) != "cpu":
        return f"the fused kernels are for a CPU or a GPU, and the device is a {platform.upper()}"
    if not isinstance(config.network, str) or config.network != "mlp" or config.layer_norm:
        return "the fused kernel is for network='mlp' without layer_norm"
    if config.precision != "float32":
        return "the fused kernel multiplies in float32"
    if privileged:
        return "the fused kernel gives actor and critic one input, and some of it is privileged"
    if config.activation not in ACTIVATIONS:
        return f"the fused kernel has {' and '.join(ACTIVATIONS)}, not {config.activation}"
    if config._traits.needs_higher_derivatives:
        return f"algorithm={config.algorithm!r} needs second or forward-mode derivatives"
    if config.kernel == "auto" and max(config.hidden_sizes, default=0) > MAX_AUTO_WIDTH:
        return f"the fused kernel falls behind for layers wider than {MAX_AUTO_WIDTH}"
    return None
