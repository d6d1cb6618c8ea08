"""The built-in MLP's forward and backward pass in C++, for the CPU."""

from purejaxppo.kernels.build import KernelUnavailableError
from purejaxppo.kernels.library import instruction_sets
from purejaxppo.kernels.mlp import ACTIVATIONS, MLPKernel

__all__ = ["ACTIVATIONS", "KernelUnavailableError", "MLPKernel", "instruction_sets"]
