"""Between a file's tensors and our weights: their names, their layout and their devices."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from purejaxppo.language.models import files
from purejaxppo.language.models.architectures import Architecture
from purejaxppo.language.models.decoder import FAMILIES
from purejaxppo.language.models.layers import Shapes, Weights
from purejaxppo.language.models.tokenizer import Tokenizer
from purejaxppo.util.storage import PathLike

DEVICES = "devices"  # the mesh's one axis
_HEADS = ("lm_head.weight", "score.weight")
_EMBEDDINGS = re.compile(r"(wte|wpe|embed_tokens|_embeddings|lm_head)\.weight$")
# Older files also hold constants, and RoBERTa's classifiers a pooler that they don't use.
_UNUSED = re.compile(r"(\.attn\.(masked_)?bias|inv_freq|position_ids)$|^pooler\.")


def read_weights(
    folder: Path, architecture: Architecture, shapes: Shapes, dtype: str, mesh: Mesh | None = None
) -> Weights:
    """Read exactly the weights in `shapes`. Matrices get `dtype`, and vectors float32."""
    family = FAMILIES.get(architecture.model_type)
    prefix = family.prefix if family else f"{architecture.model_type}."
    weights, tied_copy = {}, None
    for stored_name, tensor in files.read_tensors(folder):
        name = stored_name.removeprefix(prefix)
        name = name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
        if name in shapes:
            tensor = tensor.T if _is_transposed(architecture, name) else tensor
            if tensor.shape != shapes[name]:
                raise ValueError(
                    f"its {stored_name} has the shape {tensor.shape}, but config.json makes it "
                    f"{shapes[name]}."
                )
            weights[name] = _placed(tensor, dtype, mesh)
        elif family and name == "lm_head.weight":
            tied_copy = _placed(tensor, dtype, mesh)
        elif not _UNUSED.search(name):
            raise ValueError(f"it has the tensor {stored_name}, which this kind of model hasn't.")
    if missing := sorted(shapes.keys() - weights.keys()):
        raise ValueError(f"it lacks {len(missing)} of its tensors, such as {missing[0]}.")
    if (
        family
        and tied_copy is not None
        and not jnp.array_equal(tied_copy, weights[family.embeddings])
    ):
        raise ValueError("it has tie_word_embeddings, but its lm_head differs from its embeddings.")
    return weights


def write_decoder(
    path: PathLike,
    architecture: Architecture,
    weights: Weights,
    config: Mapping[str, Any],
    tokenizer: Tokenizer,
) -> Path:
    """Write a folder for transformers. No weight is rounded, so any in float32 makes all so."""
    dtype = jnp.result_type(*(x for x in weights.values() if x.ndim == 2))
    prefix, tensors = FAMILIES[architecture.model_type].prefix, {}
    for name, weight in weights.items():
        tensor = np.asarray(weight).astype(jnp.result_type(weight, dtype), copy=False)
        stored_name = name if name in _HEADS else prefix + name
        tensors[stored_name] = tensor.T if _is_transposed(architecture, name) else tensor
    config = {**config, "dtype": dtype.name, "torch_dtype": dtype.name}
    text = json.dumps(config, indent=2).encode()
    return files.write_folder(path, tensors, {**tokenizer.files, files.CONFIG: text})


def _is_transposed(architecture: Architecture, name: str) -> bool:
    """Say whether the file has `[outputs, inputs]`, as every linear layer but GPT-2's does."""
    return not (architecture.model_type == "gpt2" or name in _HEADS or _EMBEDDINGS.search(name))


def _placed(tensor: np.ndarray, dtype: str, mesh: Mesh | None) -> jax.Array:
    """Put a weight on the device. On a mesh, a matrix is split along an axis that divides."""
    tensor = tensor.astype(dtype if tensor.ndim == 2 else np.float32, order="C", copy=False)
    if mesh is None:
        return jnp.asarray(tensor)
    axes = [i for i, size in enumerate(tensor.shape) if tensor.ndim == 2 and size % mesh.size == 0]
    spec = [DEVICES if axis in axes[:1] else None for axis in range(tensor.ndim)]
    placed: jax.Array = jax.device_put(tensor, NamedSharding(mesh, PartitionSpec(*spec)))
    return placed
