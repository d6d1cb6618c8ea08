"""What `Config.kernel` comes to on this machine: a back end for each platform, and why."""

from typing import NamedTuple

from purejaxppo.agent.families import AnyActions
from purejaxppo.agent.networks import Network
from purejaxppo.agent.observations import Observations
from purejaxppo.backends.base import Backend
from purejaxppo.backends.cpu import library
from purejaxppo.backends.cpu.backend import CPUBackend, obstacle_to_cpu
from purejaxppo.backends.cpu.build import KernelUnavailableError
from purejaxppo.backends.gpu import launch
from purejaxppo.backends.gpu.backend import GPUBackend, obstacle_to_gpu
from purejaxppo.backends.gpu.primitive import say_why_not
from purejaxppo.backends.update import own_loss
from purejaxppo.backends.xla import XLABackend
from purejaxppo.config import Config
from purejaxppo.util.platforms import default_platform, on_accelerator


class Backends(NamedTuple):
    cpu: Backend
    accelerator: Backend
    description: str  # of what runs on the default device
    kernel: str | None = None  # which build of a kernel that is, as runs record it
    unavailable: bool = False  # whether a kernel would run, had it been built

    @property
    def current(self) -> Backend:
        """Return the one for the shape being traced. Lowering keeps only its platform's shape."""
        return self.accelerator if on_accelerator() else self.cpu


def choose_backends(
    config: Config, network: Network, observations: Observations, actions: AnyActions
) -> Backends:
    """Build a kernel if one applies, or raise `ValueError` if `kernel="fused"` can't be had."""
    plain = XLABackend(config.optimizer)
    if config.kernel == "xla":
        return Backends(plain, plain, "plain JAX, because kernel='xla'")
    obstacle = obstacle_to_gpu(config, observations, actions)
    accelerator = GPUBackend() if config.kernel == "fused" and not obstacle else plain
    if default_platform() != "gpu":
        return _beside_cpu_kernel(config, network, Backends(plain, accelerator, ""))
    if config.kernel == "auto":
        return Backends(plain, plain, "plain JAX, because the GPU kernel needs kernel='fused'")
    if obstacle:
        say_why_not(obstacle)
        return Backends(plain, plain, f"plain JAX, because {obstacle}")
    if obstacle := launch.obstacle():
        raise _refusal(obstacle)
    return Backends(plain, accelerator, "the GPU kernel, where there are enough agents", "triton")


def _beside_cpu_kernel(config: Config, network: Network, others: Backends) -> Backends:
    obstacle, unavailable = obstacle_to_cpu(config, network), False
    if obstacle is None:
        try:
            fused = CPUBackend(config.optimizer, library.instruction_sets()[0])
            description = f"the fused kernel, with {fused.instruction_set} instructions"
            if own := own_loss(config):
                description += f", for the network and Adam; the loss is plain JAX, because {own}"
            return Backends(fused, others.accelerator, description, fused.instruction_set)
        except KernelUnavailableError as error:
            obstacle, unavailable = f"the fused kernel is not built: {error}", True
    if config.kernel == "fused":
        raise _refusal(obstacle)
    return others._replace(description=f"plain JAX, because {obstacle}", unavailable=unavailable)


def _refusal(obstacle: str) -> ValueError:
    return ValueError(f"kernel='fused' can't be used, because {obstacle}. Set kernel='xla'.")
