"""The built-in MLP's forward and backward pass, and Adam's step, in C++, for the CPU."""

from purejaxppo.backends.cpu.adam import AdamStep, fused_adam, plain_adam
from purejaxppo.backends.cpu.build import KernelUnavailableError
from purejaxppo.backends.cpu.library import instruction_sets
from purejaxppo.backends.cpu.mlp import ACTIVATIONS, MLPKernel

__all__ = [
    "ACTIVATIONS",
    "AdamStep",
    "KernelUnavailableError",
    "MLPKernel",
    "fused_adam",
    "instruction_sets",
    "plain_adam",
]
