"""What is trained: a low-rank adapter, or all the weights.

Either is a dict that is laid over the frozen weights, as `weights | trained`.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.language.models.architectures import Architecture
from purejaxppo.language.models.decoder import FAMILIES
from purejaxppo.language.models.layers import Weights, scaled_lora_b
from purejaxppo.util.errors import unknown_name


def initial_params(
    architecture: Architecture,
    weights: Weights,
    rank: int | None,
    targets: Sequence[str] | None,
    key: Array,
) -> Weights:
    """Return trainable weights that start as the model does. With no `rank`, they are all of it."""
    if rank is None:
        return {name: x.astype(jnp.float32) for name, x in weights.items()}
    family = FAMILIES[architecture.model_type]
    linears = {
        name.removesuffix(".weight"): x.shape
        for name, x in sorted(weights.items())
        if x.ndim == 2 and name.startswith(f"{family.layers}.")
    }
    targets, known = targets or family.lora_targets, [x.rpartition(".")[2] for x in linears]
    for target in targets:
        if target not in known:
            raise unknown_name("name in lora_targets", target, known)
    names = [name for name in linears if name.rpartition(".")[2] in targets]
    params = {}
    for name, layer_key in zip(names, jax.random.split(key, len(names)), strict=True):
        inputs, outputs = linears[name]
        uniform = jax.random.uniform(layer_key, (inputs, rank), jnp.float32, -1, 1)
        params[f"{name}.lora_a"] = uniform * inputs**-0.5
        params[f"{name}.lora_b"] = jnp.zeros((rank, outputs), jnp.float32)
    return params


def is_whole(params: Weights) -> bool:
    """Say whether `params` are all of a model's weights, as opposed to an adapter."""
    return not any(name.endswith(".lora_a") for name in params)


def merged(weights: Weights, params: Weights) -> Weights:
    """Return plain weights that compute what `weights | params` do.

    A changed matrix is float32, as bfloat16 would round most of an adapter away.
    """
    if is_whole(params):
        return dict(params)
    result = dict(weights)
    for name in (x.removesuffix(".lora_a") for x in params if x.endswith(".lora_a")):
        factors = params[f"{name}.lora_a"], scaled_lora_b(params, name)
        result[f"{name}.weight"] += jnp.matmul(*factors, precision="highest")
    return result
