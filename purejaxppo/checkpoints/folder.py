"""Writing a checkpoint through Orbax, and reading it back with every file's checksum verified."""

import hashlib
import json
import math
import re
import shutil
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.checkpoints.arrays import read_arrays, write_arrays
from purejaxppo.checkpoints.migrations import Arrays, migrated, with_masks
from purejaxppo.checkpoints.names import by_stored_name, from_stored_names
from purejaxppo.config import Config, as_config
from purejaxppo.config.fields import FIELDS
from purejaxppo.config.records import as_once_meant, from_record, is_custom, read_values, to_record
from purejaxppo.core.types import TrainState
from purejaxppo.envs import env_of
from purejaxppo.envs.model_params import naming
from purejaxppo.loop.hparams import (
    check_same_meaning,
    meaning_of_params,
    resolve_hparams,
    source_of_starts,
)
from purejaxppo.loop.validation import check_is_state
from purejaxppo.scaling import hosts
from purejaxppo.train import Trainer, make_trainer
from purejaxppo.util.errors import opening_stored, summarize, warn
from purejaxppo.util.storage import UNFINISHED, DamagedError, PathLike, parse_json, write_json

MANIFEST = "checkpoint.json"
_ARRAYS = "arrays-"
_ENV_STATE, _POOL, _FACTS = "envs/state", "envs/pool/", "configured/facts"


def save_checkpoint(path: PathLike, config: Config | Mapping[str, Any], state: TrainState) -> None:
    """Write a state and its config to a folder.

    A checkpoint that is already there is replaced atomically, so a crash leaves the old one or
    the new one.

    Args:
        path: A folder that is new, is empty, or holds a checkpoint.
        config: The config that the state was trained with.
        state: One agent's state, or a batch with any leading axes. If it is spread over several
            processes, all of them must call this function, and process 0 writes the files.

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
    else:  # Orbax would silently write no arrays
        raise ValueError("Only process 0 can save a state that is not spread over the processes.")


def _write_checkpoint(path: PathLike, config: Config, state: TrainState) -> None:
    record, folder = to_record(config), Path(path).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    if not all(x.name.startswith((MANIFEST, _ARRAYS, UNFINISHED)) for x in folder.iterdir()):
        raise ValueError(f"{path} holds other files than a checkpoint. Choose another folder.")

    arrays = _named_arrays(state)
    del arrays[_FACTS]  # they follow from the config
    stored = folder / f"{_ARRAYS}{uuid.uuid4().hex[:8]}"
    write_arrays(stored, list(arrays.values()))
    # Replacing the manifest is the one atomic step that switches from the old arrays to the new.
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
    """Read a checkpoint that this release or an earlier one wrote.

    Args:
        path: The checkpoint's folder.
        config: Your custom objects and functions, such as a network or extensions, since a
            checkpoint records only their names. Give the whole `Config`, or a mapping with just
            those fields, such as `{"env": MyEnv()}`.

    Returns:
        `(config, state)`, as they were given to `save_checkpoint`. The state holds NumPy arrays if
        it would fill more than half of the device's memory.

    Examples:
        >>> save_checkpoint("saved", config, state)
        >>> load_checkpoint("saved")[0] == config
        True
    """
    checkpoint = open_checkpoint(Path(path))
    config = from_record(checkpoint.record, path, config)
    return config, checkpoint.read_state(make_trainer(config.replace(kernel="xla")))


def open_checkpoint(path: Path) -> "Checkpoint":
    """Read a checkpoint's manifest. Raise `DamagedError` if any file fails its checksum."""
    if not path.exists():
        raise FileNotFoundError(f"There is no checkpoint at {path}.")
    if (path / "checkpoints").is_dir():
        raise ValueError(f"{path} is a run. Its newest checkpoint is purejaxppo.runs.load(path).")
    try:
        manifest = parse_json((path / MANIFEST).read_bytes(), "checkpoint", path / MANIFEST)
        contents = {name: manifest[name] for name in ("config", "folder", "files", "arrays")}
        is_intact = (
            _digest_of(contents) == manifest["sha256"]
            and re.fullmatch(f"{_ARRAYS}[0-9a-f]+", manifest["folder"])
            and _digests(path / manifest["folder"]) == manifest["files"]
        )
    except PermissionError:
        raise
    except (OSError, KeyError) as error:
        raise DamagedError(f"The checkpoint {path} is damaged: {summarize(error)}.") from error
    if not is_intact:
        raise DamagedError(f"The checkpoint {path} is damaged: its files fail their checksums.")
    if manifest["format_version"] < 3:
        manifest["config"] = as_once_meant(manifest["config"])
    return Checkpoint(path, manifest)


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint on the disk whose checksums have been verified. `open_checkpoint` builds one."""

    path: Path
    manifest: Mapping[str, Any]  # the contents of `checkpoint.json`

    @property
    def record(self) -> dict[str, Any]:
        """Return the recorded config."""
        return dict(self.manifest["config"])

    def read_arrays(self) -> Arrays:
        """Read the arrays, under the names of the current format."""
        stored = read_arrays(self.path.resolve() / self.manifest["folder"])
        arrays = {
            name: np.asarray(stored.get(str(index), ()), jnp.dtype(dtype)).reshape(shape)
            for index, (name, dtype, shape) in enumerate(self.manifest["arrays"])
        }
        return migrated(arrays, self.manifest)

    def read_state(
        self, trainer: Trainer, *, only_to_act: bool = False, on_host: bool = False
    ) -> TrainState:
        """Read the arrays into a `TrainState`, from any version of the format.

        Args:
            trainer: The trainer whose states have the structure to read into.
            only_to_act: Leave out what only training needs, such as the optimiser's state. If the
                stored environment states no longer fit their library, reset them and don't fail.
            on_host: Return NumPy arrays. A state too large for half a device always gets them.
        """
        check_same_meaning(meaning_of_params(self.record), meaning_of_params(trainer.config))
        arrays = self.read_arrays()
        batch_shape = arrays["updates"].shape
        if self.manifest["format_version"] < 3:
            arrays |= _configured_arrays(self.record, trainer, batch_shape)
            arrays = with_masks(arrays, trainer.env.observations.fields)
        arrays = _added_hparams(self.record, batch_shape) | arrays
        arrays[_FACTS] = np.tile(trainer.setup.facts, (*batch_shape, 1))
        on_host = on_host or sum(x.nbytes for x in arrays.values()) > _device_bytes() / 2

        def as_stored(params: Any, prefix: str) -> Any:
            """Add the fields of a simulator's model that only the stored state has named."""
            return naming(params, (x.removeprefix(prefix) for x in arrays if x.startswith(prefix)))

        def fresh_state() -> TrainState:
            state = trainer.init(jax.random.key(0))
            state = state.replace(
                env_params=as_stored(state.env_params, "env_params/"),
                configured=state.configured.replace(
                    env_params=as_stored(state.configured.env_params, "configured/env_params/")
                ),
            )
            state = state.replace(opt_state=None, critic_opt_state=None) if only_to_act else state
            return jax.tree.map(lambda x: jax.lax.broadcast(x, batch_shape), state)

        template = jax.eval_shape(fresh_state)
        expected = jax.eval_shape(by_stored_name, template)
        # Kept starts are drawn again if they are missing, as in formats 1 and 2, or are outdated.
        drops_pool = (
            only_to_act
            or source_of_starts(self.record) != source_of_starts(trainer.config)
            or any(name.startswith(_POOL) for name in _mismatches(arrays, expected))
        )
        needs_starts = drops_pool and template.envs.pool is not None and not only_to_act
        if drops_pool:
            template = template.replace(envs=template.envs._replace(pool=None))
            arrays, expected = _without_pool(arrays), _without_pool(expected)
        if only_to_act:
            arrays = {x: arrays[x] for x in arrays if x in expected or x.startswith(_ENV_STATE)}
        mismatches = _mismatches(arrays, expected)
        if only_to_act and mismatches and all(name.startswith(_ENV_STATE) for name in mismatches):
            fresh = _named_arrays(jax.jit(fresh_state)())
            arrays |= {name: x for name, x in fresh.items() if name.startswith("envs/")}
        elif mismatches:
            first = next(iter(mismatches.values()))
            raise ValueError(f"The config doesn't fit {self.path}: {first}.")
        if jax.config.jax_enable_x64:
            arrays |= self._widened(arrays, expected)

        def restore(array: np.ndarray, like: Any) -> Any:
            if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
                raise ValueError(
                    f"{self.path} was saved in 64-bit mode. Set JAX_ENABLE_X64=1 to open it."
                )
            leaf: Any = array if on_host else jnp.asarray(array)
            return jax.random.wrap_key_data(leaf, dtype=like.dtype) if _is_key(like) else leaf

        state: TrainState = jax.tree.map(restore, from_stored_names(arrays, template), template)
        return _with_new_starts(state, trainer, on_host) if needs_starts else state

    def _widened(self, arrays: Arrays, expected: Mapping[str, Any]) -> Arrays:
        """If the checkpoint is from 32-bit mode, convert the arrays that now need 64 bits."""
        # `configured/` is left out because an older format's has just been computed, in 64 bits.
        if any(x.itemsize >= 8 for name, x in arrays.items() if not name.startswith("configured/")):
            return {}
        widened = {
            name: arrays[name].astype(like.dtype)
            for name, like in expected.items()
            if not _is_key(like) and like.dtype.itemsize == 8
        }
        if widened:
            warn(f"{self.path} was saved without JAX_ENABLE_X64, so later results may differ.")
        return widened


def _without_pool(arrays: Mapping[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in arrays.items() if not name.startswith(_POOL)}


def _with_new_starts(state: TrainState, trainer: Trainer, on_host: bool) -> TrainState:
    """Give each agent a pool of starts, drawn with its own key."""
    batch_shape, draw = state.update_index.shape, jax.jit(trainer.setup.new_starts)
    each = [jax.device_get(draw(key)) for key in np.reshape(state.key_data, (-1, 2))]
    pool = jax.tree.map(lambda *x: np.stack(x).reshape(batch_shape + x[0].shape), *each)
    pool = pool if on_host else jax.tree.map(jnp.asarray, pool)
    return state.replace(envs=state.envs._replace(pool=pool))


def _added_hparams(record: Mapping[str, Any], batch_shape: tuple[int, ...]) -> Arrays:
    """Return the default of each traced field that `Config` gained after `record` was written."""
    arrays = {}
    for name, field in FIELDS.items():
        if field.metadata["traced"] and name not in record:
            default = math.inf if field.default is None else field.default
            for folder in ("hparams", "configured/hparams"):
                arrays[f"{folder}/{name}"] = np.full(batch_shape, default, np.float32)
    return arrays


def _configured_arrays(
    record: Mapping[str, Any], trainer: Trainer, batch_shape: tuple[int, ...]
) -> dict[str, np.ndarray]:
    """Rebuild `configured/`, which formats 1 and 2 lack, from the recorded config."""
    configured = trainer.setup.configured()
    numbers = {x: read_values([record[x]])[0] for x in configured.hparams if x in record}
    configured = configured.replace(hparams=resolve_hparams(trainer.config, numbers))
    (recorded,) = read_values([record["env_params"]])
    if not is_custom(recorded) and record["env_params"] != to_record(trainer.config)["env_params"]:
        env = env_of(trainer.config.replace(env_params=recorded))
        configured = configured.replace(env_params=env.params(None))
    return {
        f"configured/{name}": np.broadcast_to(array, batch_shape + array.shape)
        for name, array in _named_arrays(configured).items()
    }


def _device_bytes() -> float:
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", math.inf)


def _mismatches(arrays: Arrays, expected: Mapping[str, Any]) -> dict[str, str]:
    """Describe each array that is missing, unexpected, or of the wrong shape."""
    found = {x: f"only one of them has {x}" for x in sorted(arrays.keys() ^ expected.keys())}
    for name, like in expected.items():
        if name in arrays:
            shape = arrays[name].shape
            if (shape[:-1] if _is_key(like) else shape) != like.shape:
                found[name] = f"{name} has shape {shape}, but the config makes it {like.shape}"
    return found


def _is_key(array: Any) -> bool:
    return hasattr(array, "dtype") and bool(jnp.issubdtype(array.dtype, jax.dtypes.prng_key))


def _named_arrays(tree: Any) -> Arrays:
    """Return NumPy arrays under their stored names. Random keys become their integers."""

    def as_numpy(leaf: Any) -> np.ndarray:
        leaf = jax.random.key_data(leaf) if _is_key(leaf) else leaf
        return np.asarray(leaf, jnp.result_type(leaf))

    return by_stored_name(jax.tree.map(as_numpy, tree))


def _digest_of(contents: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()


def _digests(folder: Path) -> dict[str, str]:
    """Return the SHA-256 of each file in a folder."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {
        path.relative_to(folder).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in files
        if not path.name.startswith(".")  # file managers leave hidden files
    }
