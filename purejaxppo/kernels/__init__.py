"""The built-in MLP's forward and backward pass, and Adam's step, in C++, for the CPU."""

from purejaxppo.kernels.adam import AdamStep, fused_adam, plain_adam
from purejaxppo.kernels.build import KernelUnavailableError
from purejaxppo.kernels.library import instruction_sets
from purejaxppo.kernels.mlp import ACTIVATIONS, MLPKernel

__all__ = [
    "ACTIVATIONS",
    "AdamStep",
    "KernelUnavailableError",
    "MLPKernel",
    "fused_adam",
    "instruction_sets",
    "plain_adam",
]
