"""Writing a checkpoint through Orbax, and reading it back with every file checked."""

import hashlib
import json
import logging
import math
import re
import shutil
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.checkpoints.migrations import migrated, with_masks
from purejaxppo.checkpoints.names import by_stored_name, from_stored_names
from purejaxppo.config import Config, as_config
from purejaxppo.config.records import as_once_meant, from_record, is_custom, read_values, to_record
from purejaxppo.core.types import TrainState
from purejaxppo.envs import env_of
from purejaxppo.loop.hparams import check_same_meaning, meaning_of_params, resolve_hparams
from purejaxppo.loop.validation import check_is_state
from purejaxppo.scaling import hosts
from purejaxppo.train import Trainer, make_trainer
from purejaxppo.util.errors import opening_stored, summarize, warn
from purejaxppo.util.storage import UNFINISHED, DamagedError, PathLike, parse_json, sync, write_json

MANIFEST = "checkpoint.json"
_ARRAYS = "arrays-"
_ENV_STATE = "envs/state"


def save_checkpoint(path: PathLike, config: Config | Mapping[str, Any], state: TrainState) -> None:
    """Write a state and its config to a folder. One that is there goes once the new one is whole.

    Args:
        path: A folder that is new, empty or a checkpoint.
        config: The config that the state belongs to.
        state: One agent, or a batch with any leading axes. If it is spread over several processes,
            all must call this, and the first writes it.

    Examples:
        >>> save_checkpoint("saved", config, state)
    """
    check_is_state(state)
    config = as_config(config)
    check_same_meaning(state.configured.policy_settings, meaning_of_params(config))
    if hosts.is_spread(state):
        whole = hosts.gathered(state)
        hosts.on_leader(lambda: _write_checkpoint(path, config, whole))
    elif hosts.is_leader():
        _write_checkpoint(path, config, state)
    else:  # Orbax would write no arrays, in silence
        raise ValueError("Only process 0 can save a state that is not spread over the processes.")


def _write_checkpoint(path: PathLike, config: Config, state: TrainState) -> None:
    record, folder = to_record(config), Path(path).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    if any(not x.name.startswith((MANIFEST, _ARRAYS, UNFINISHED)) for x in folder.iterdir()):
        raise ValueError(f"{path} holds other files than a checkpoint. Choose another folder.")

    arrays = by_stored_name(jax.tree.map(_as_numbers, state))
    stored = folder / f"{_ARRAYS}{uuid.uuid4().hex[:8]}"
    _write_arrays(stored, list(arrays.values()))
    # Until this file names them, the new arrays are not part of the checkpoint.
    contents = {
        "config": record,
        "folder": stored.name,
        "files": _digests(stored),
        "arrays": [[name, x.dtype.name, x.shape] for name, x in arrays.items()],
    }
    write_json(folder / MANIFEST, "checkpoint", {**contents, "sha256": _digest_of(contents)})
    for outdated in set(folder.glob(f"{_ARRAYS}*")) - {stored}:
        shutil.rmtree(outdated)


@opening_stored()
def load_checkpoint(
    path: PathLike, config: Config | Mapping[str, Any] | None = None
) -> tuple[Config, TrainState]:
    """Return the config and the state that `save_checkpoint` wrote, in this or an earlier release.

    Args:
        path: The checkpoint's folder.
        config: Your own objects and functions, such as a network or extensions, of which only
            names are saved. It is the whole `Config`, or a mapping such as `{"env": MyEnv()}`.

    Examples:
        >>> save_checkpoint("saved", config, state)
        >>> load_checkpoint("saved")[0] == config
        True
    """
    manifest = read_manifest(Path(path))
    config = from_record(manifest["config"], path, config)
    return config, read_state(Path(path), manifest, make_trainer(config.replace(kernel="xla")))


def read_manifest(path: Path) -> dict[str, Any]:
    """Raise `DamagedError` unless every file of the checkpoint is as it was written."""
    if not path.exists():
        raise FileNotFoundError(f"There is no checkpoint at {path}.")
    if (path / "checkpoints").is_dir():
        raise ValueError(f"{path} is a run. Its newest checkpoint is purejaxppo.runs.load(path).")
    try:
        manifest = parse_json((path / MANIFEST).read_bytes(), "checkpoint", path / MANIFEST)
        contents = {name: manifest[name] for name in ("config", "folder", "files", "arrays")}
        whole = (
            _digest_of(contents) == manifest["sha256"]
            and re.fullmatch(f"{_ARRAYS}[0-9a-f]+", manifest["folder"])
            and _digests(path / manifest["folder"]) == manifest["files"]
        )
    except PermissionError:
        raise
    except (OSError, KeyError) as error:
        raise DamagedError(f"The checkpoint {path} is damaged: {summarize(error)}.") from error
    if not whole:
        raise DamagedError(f"The checkpoint {path} is damaged: its files fail their checksums.")
    if manifest["format_version"] < 3:
        manifest["config"] = as_once_meant(manifest["config"])
    return manifest


def read_arrays(path: Path, manifest: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Return them under today's names."""
    stored = _checkpointer().restore(path.resolve() / manifest["folder"])
    arrays = {
        name: np.asarray(stored.get(str(index), ()), jnp.dtype(dtype)).reshape(shape)
        for index, (name, dtype, shape) in enumerate(manifest["arrays"])
    }
    return migrated(arrays, manifest)


def read_state(
    path: Path,
    manifest: Mapping[str, Any],
    trainer: Trainer,
    *,
    only_to_act: bool = False,
    on_host: bool = False,
) -> TrainState:
    """Read the arrays into a state of `trainer`, in any version of the format.

    If it is `only_to_act`, environments that no longer fit their library are started afresh, and
    what only training needs is left out. The arrays are NumPy's if `on_host`, or if they would
    crowd a device.
    """
    check_same_meaning(meaning_of_params(manifest["config"]), meaning_of_params(trainer.config))
    arrays = read_arrays(path, manifest)
    if manifest["format_version"] < 3:
        arrays |= _configured_arrays(manifest["config"], trainer, arrays["updates"].shape)
        arrays = with_masks(arrays, trainer.env.observations.fields)
    on_host = on_host or sum(x.nbytes for x in arrays.values()) > _device_bytes() / 2
    batch_shape = arrays["updates"].shape

    def fresh_state() -> TrainState:
        state = trainer.init(jax.random.key(0))
        state = state.replace(opt_state=None, critic_opt_state=None) if only_to_act else state
        return jax.tree.map(lambda x: jax.lax.broadcast(x, batch_shape), state)

    template = jax.eval_shape(fresh_state)
    leaves = jax.eval_shape(by_stored_name, template)
    if only_to_act:
        arrays = {x: y for x, y in arrays.items() if x in leaves or x.startswith(_ENV_STATE)}
    misfits = _misfits(arrays, leaves)
    if only_to_act and misfits and all(name.startswith(_ENV_STATE) for name in misfits):
        fresh = by_stored_name(jax.tree.map(_as_numbers, jax.jit(fresh_state)()))
        arrays |= {name: x for name, x in fresh.items() if name.startswith("envs/")}
    elif misfits:
        raise ValueError(f"The config doesn't fit {path}: {next(iter(misfits.values()))}.")

    stored = (x for name, x in arrays.items() if not name.startswith("configured/"))
    if jax.config.jax_enable_x64 and all(x.dtype.itemsize < 8 for x in stored):
        wide = {x: like.dtype for x, like in leaves.items() if not _is_key(like)}
        wide = {x: dtype for x, dtype in wide.items() if dtype.itemsize == 8}
        arrays |= {name: arrays[name].astype(dtype) for name, dtype in wide.items()}
        if wide:
            warn(f"{path} was saved without JAX_ENABLE_X64, so the numbers from here may differ.")

    def restore(array: np.ndarray, like: Any) -> Any:
        if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
            raise ValueError(f"{path} was saved in 64-bit mode. Set JAX_ENABLE_X64=1 to open it.")
        restored: Any = array if on_host else jnp.asarray(array)
        return jax.random.wrap_key_data(restored, dtype=like.dtype) if _is_key(like) else restored

    state: TrainState = jax.tree.map(restore, from_stored_names(arrays, template), template)
    return state


def _configured_arrays(
    record: Mapping[str, Any], trainer: Trainer, batch_shape: tuple[int, ...]
) -> dict[str, np.ndarray]:
    """Work out what the recorded config said, which older checkpoints don't store."""
    configured = trainer.setup.configured()
    numbers = {x: read_values([record[x]])[0] for x in configured.hparams if x in record}
    configured = configured.replace(hparams=resolve_hparams(trainer.config, numbers))
    (recorded,) = read_values([record["env_params"]])
    if not is_custom(recorded) and record["env_params"] != to_record(trainer.config)["env_params"]:
        env = env_of(trainer.config.replace(env_params=recorded))
        configured = configured.replace(env_params=env.params(None))
    return {
        f"configured/{name}": np.broadcast_to(array, batch_shape + array.shape)
        for name, array in by_stored_name(jax.tree.map(_as_numbers, configured)).items()
    }


def _device_bytes() -> float:
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", math.inf)


def _checkpointer() -> Any:
    """Return one that waits for no other process."""
    import orbax.checkpoint as orbax  # takes seconds

    process = jax.process_index()
    alone = orbax.options.MultiprocessingOptions(primary_host=process, active_processes={process})
    handler = orbax.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return orbax.Checkpointer(handler, multiprocessing_options=alone)


def _write_arrays(folder: Path, arrays: Sequence[np.ndarray]) -> None:
    # Orbax refuses empty arrays, and gives some characters in a name a meaning.
    by_index = {str(index): array for index, array in enumerate(arrays) if array.size}
    log = logging.getLogger("absl")  # where it prints the traceback of what it then raises
    was_disabled, log.disabled = log.disabled, True
    try:
        _checkpointer().save(folder, by_index)
    except Exception as error:
        cause = re.sub(r" \[\w+='.*", "", summarize(error)).rpartition(": ")[2]  # the system's
        raise OSError(f"A checkpoint can't be written in {folder.parent}: {cause}") from error
    finally:
        log.disabled = was_disabled
    for part in (*folder.rglob("*"), folder):
        sync(part)


def _misfits(arrays: Mapping[str, np.ndarray], expected: Mapping[str, Any]) -> dict[str, str]:
    misfits = {x: f"only one of them has {x}" for x in sorted(arrays.keys() ^ expected.keys())}
    for name in filter(arrays.__contains__, expected):
        shape, like = arrays[name].shape, expected[name]
        if shape[: -1 if _is_key(like) else None] != like.shape:
            misfits[name] = f"{name} has shape {shape}, but the config makes it {like.shape}"
    return misfits


def _is_key(array: Any) -> bool:
    return hasattr(array, "dtype") and bool(jnp.issubdtype(array.dtype, jax.dtypes.prng_key))


def _as_numbers(leaf: Any) -> np.ndarray:
    leaf = jax.random.key_data(leaf) if _is_key(leaf) else leaf
    return np.asarray(leaf, jnp.result_type(leaf))


def _digest_of(contents: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()


def _digests(folder: Path) -> dict[str, str]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {
        path.relative_to(folder).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in files
        if not path.name.startswith(".")  # file managers leave hidden files
    }
