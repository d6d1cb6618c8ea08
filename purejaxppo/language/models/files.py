"""A model's folder as transformers lays it out, here or on the hub. No code in it is ever run."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from purejaxppo.util.errors import summarize
from purejaxppo.util.extras import from_extra
from purejaxppo.util.storage import UNFINISHED, PathLike, local_path, sync

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
TOKENIZER_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
)
_FLOATS = ("F64", "F32", "F16", "BF16")


def find(source: PathLike, with_weights: bool = True) -> Path:
    """Return the folder `source`, or else download the hub's model of that name."""
    folder = Path(source).expanduser()
    if not folder.is_dir():
        if not isinstance(source, str) or folder.exists() or source.startswith((".", "/", "~")):
            raise ValueError(f"There is no folder {source}. A model is a folder, or a hub's name.")
        wanted = [*TOKENIZER_FILES, WEIGHTS, INDEX, "model-*.safetensors"] if with_weights else []
        hub = from_extra("huggingface_hub", "language")
        try:
            folder = Path(hub.snapshot_download(source, allow_patterns=[CONFIG, *wanted]))
        except Exception as error:
            raise ValueError(
                f"{source} is not a folder, and the hub didn't give it: {summarize(error)}"
            ) from error
    if not (folder / CONFIG).is_file():
        raise ValueError(f"{source} is not a model: it has no {CONFIG}.")
    return folder


def parse_object(contents: bytes, name: str) -> dict[str, Any]:
    try:
        parsed = json.loads(contents)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"its {name} is damaged: {summarize(error)}") from error
    if not isinstance(parsed, dict):
        raise ValueError(f"its {name} must hold a JSON object.")
    return parsed


def read_config(source: PathLike) -> dict[str, Any]:
    """Read `config.json` alone, so that a model can be refused before its weights are fetched."""
    return parse_object((find(source, with_weights=False) / CONFIG).read_bytes(), CONFIG)


def read_tensors(folder: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the folder's tensors by name, one at a time."""
    import ml_dtypes  # noqa: F401  # which teaches NumPy bfloat16

    safetensors = from_extra("safetensors", "language")
    for shard in _shards(folder):
        try:
            with safetensors.safe_open(folder / shard, "np") as file:
                for name in file.keys():  # noqa: SIM118  # it is no dict
                    dtype = file.get_slice(name).get_dtype()
                    if dtype not in _FLOATS and name.endswith("weight"):
                        raise ValueError(f"its {name} is {dtype}. Quantised weights don't load.")
                    yield name, file.get_tensor(name)
        except (safetensors.SafetensorError, FileNotFoundError) as error:
            raise ValueError(f"its {shard} is missing or damaged: {error}") from error


def _shards(folder: Path) -> list[str]:
    if (folder / WEIGHTS).exists():
        return [WEIGHTS]
    if not (folder / INDEX).exists():
        raise ValueError(
            f"it has no {WEIGHTS}. Other formats can run code as they load, so convert it with "
            "transformers' save_pretrained."
        )
    shards = parse_object((folder / INDEX).read_bytes(), INDEX).get("weight_map")
    if not isinstance(shards, dict) or any(Path(str(x)).name != x for x in shards.values()):
        raise ValueError(f"its {INDEX} must map each tensor to a file in the same folder.")
    return sorted(set(shards.values()))


def write_folder(
    path: PathLike, tensors: Mapping[str, np.ndarray], files: Mapping[str, bytes]
) -> Path:
    """Write a new model's folder, whole or not at all."""
    folder = local_path(path)
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise ValueError(f"{folder} already exists, and is never overwritten. Choose another.")
    target = folder.resolve()
    draft = target.with_name(f"{UNFINISHED}-{uuid.uuid4().hex}")
    draft.mkdir(parents=True)
    safetensors = from_extra("safetensors", "language")
    try:
        for name, contents in files.items():
            (draft / name).write_bytes(contents)
        contiguous = {name: np.ascontiguousarray(x) for name, x in tensors.items()}
        save_file = from_extra("safetensors.numpy", "language").save_file
        save_file(contiguous, draft / WEIGHTS, metadata={"format": "pt"})
        shutil.copymode(draft / CONFIG, draft / WEIGHTS)  # safetensors makes its file private
        for entry in (*draft.iterdir(), draft):
            sync(entry)
        os.replace(draft, target)
    except safetensors.SafetensorError as error:
        raise OSError(f"{folder} can't be written: {error}") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return folder
