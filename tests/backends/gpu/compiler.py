"""Compiles the kernel for a card that isn't there, and says what it needs of one."""

import re
import subprocess
from types import SimpleNamespace

import jax

from purejaxppo.backends.gpu.launch import compiler_options, constants, kernel_arrays, result_shapes

POINTERS = {"float32": "*fp32", "int32": "*i32", "int8": "*i8"}


def compiled(update, like, capability, folder):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.compiler import get_ptxas

    from purejaxppo.backends.gpu.kernel import ppo_update

    one = jax.tree.map(lambda x: x.update(shape=(1, *x.shape)), like)
    arrays = jax.eval_shape(jax.vmap(kernel_arrays), one)
    types = jax.tree.map(lambda x: POINTERS[x.dtype.name], (*arrays, *result_shapes(arrays)))
    fixed = constants(update.plan, arrays)
    signature = dict(zip(ppo_update.arg_names, (*types, *["constexpr"] * len(fixed)), strict=True))
    # XLA aligns every array, and jax-triton says so.
    aligned = {
        tuple(key.idx for key in path): [["tt.divisibility", 16]]
        for path, _ in jax.tree.leaves_with_path(types)
    }
    with triton.knobs.cache.scope():
        triton.knobs.cache.dir = str(folder)
        kernel = triton.compile(
            triton.compiler.ASTSource(ppo_update, signature, fixed, aligned),
            GPUTarget("cuda", capability, 32),
            compiler_options(capability),
        )
    ptx = kernel.asm["ptx"]
    (folder / "kernel.ptx").write_text(ptx)
    target = re.search(r"\.target (\w+)", ptx)[1]
    command = [get_ptxas(capability).path, "-v", f"--gpu-name={target}", "kernel.ptx"]
    report = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    spilled = int(re.search(r"(\d+) bytes spill stores", report)[1])
    return SimpleNamespace(ptx=ptx, shared=kernel.metadata.shared, spilled=spilled, report=report)
