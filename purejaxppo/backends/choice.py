"""What `Config.kernel` comes to on this machine: a back end for each platform, and why."""

from typing import NamedTuple

from purejaxppo.backends.base import Backend
from purejaxppo.backends.cpu import library
from purejaxppo.backends.cpu.backend import CPUBackend, obstacle_to_cpu
from purejaxppo.backends.cpu.build import KernelUnavailableError
from purejaxppo.backends.xla import XLABackend
from purejaxppo.config import Config
from purejaxppo.util.platforms import on_accelerator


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


def choose_backends(config: Config, privileged: bool = False) -> Backends:
    """Build a kernel if one applies. With `kernel="fused"`, raise `ValueError` if none can run."""
    plain, unavailable = XLABackend(config.optimizer), False
    obstacle = "kernel='xla'" if config.kernel == "xla" else obstacle_to_cpu(config, privileged)
    if obstacle is None:
        try:
            fused = CPUBackend(config.optimizer, library.instruction_sets()[0])
            description = f"the fused kernel, with {fused.instruction_set} instructions"
            return Backends(fused, plain, description, fused.instruction_set)
        except KernelUnavailableError as error:
            obstacle, unavailable = f"the fused kernel is not built: {error}", True
    if config.kernel == "fused":
        raise ValueError(f"kernel='fused' can't be used, because {obstacle}. Set kernel='xla'.")
    return Backends(plain, plain, f"plain JAX, because {obstacle}", unavailable=unavailable)
