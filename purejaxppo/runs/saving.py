"""Writing a result that was trained in Python as a run's folder."""

import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from purejaxppo.config import Config, as_config
from purejaxppo.config.records import record_values, to_record
from purejaxppo.core.types import TrainResult, TrainState
from purejaxppo.envs.model_params import named_in, naming
from purejaxppo.loop.hparams import check_same_meaning
from purejaxppo.runs.driver.versions import check_versions
from purejaxppo.runs.store.agents import add_checkpoint, with_canonical_name
from purejaxppo.runs.store.folder import RunFolder, check_is_free
from purejaxppo.runs.store.metrics_file import rows_of_update
from purejaxppo.runs.training import creating_run, task_record
from purejaxppo.scaling import hosts
from purejaxppo.scaling.devices import choose_devices
from purejaxppo.scaling.sharding import Programs, ShardedTrainer
from purejaxppo.train import Trainer
from purejaxppo.util.digests import digest
from purejaxppo.util.storage import PathLike

_log = logging.getLogger(__name__)


def save(
    config: Config | Mapping[str, Any], result: TrainResult | Sequence[TrainResult], out: PathLike
) -> Path:
    """Write a training result as a run's folder, which all the commands can then use.

    Args:
        config: The config that the result was trained with.
        result: The `TrainResult` of one agent or of a batch, whose leading axes become the run's
            seeds. Reports keep agents with different `hparams` or `env_params` apart. After
            training in chunks, give a list of all their results to keep the whole history.
        out: A new or empty folder.

    Returns:
        The path of the run's folder.

    Examples:
        >>> out = jax.jit(jax.vmap(make_train(config)))(keys)
        >>> runs.read_metrics(runs.save(config, out, "runs/mine"))["entropy"].shape
        (4, 2)
    """
    config, path = with_canonical_name(as_config(config)), Path(out)
    check_is_free(path)
    state, metrics = _by_seed(result if isinstance(result, list) else [result])
    programs = Programs(ShardedTrainer(config, choose_devices(1, 1)), 1)
    _check_matches(programs.trainer, state)
    seeds, done = len(state.update_index), int(state.update_index[0])
    metrics = _padded_history(metrics, done)
    if done > config.num_updates:
        _log.warning("The result has %d updates, and the config only %d.", done, config.num_updates)
    metadata = to_record(config) | task_record(programs.trainer)
    metadata |= {"seeds": seeds, "seed": 0, "checkpoint_seconds": 60, "tensorboard": False}
    metadata["versions"] = check_versions(programs, [config])
    metadata["by_seed"] = _values_by_seed(programs.trainer, state)
    run = RunFolder(path, metadata)
    with creating_run(run) as table:
        for update in range(done):
            of_update = {name: values[:, update] for name, values in metrics.items()}
            table.write(rows_of_update(update, config.batch_size, of_update, wall_time=np.nan))
        table.sync()
        add_checkpoint(run, config, state, done)
    return path


def _by_seed(results: Sequence[Any]) -> tuple[TrainState, dict[str, np.ndarray]]:
    """Return the last state and all the metrics, on the host and with one axis for the agents."""
    pairs = [(x.state, x.metrics) if hasattr(x, "metrics") else x for x in results]
    for pair in pairs or [None]:
        if not (isinstance(pair, tuple) and len(pair) == 2 and isinstance(pair[0], TrainState)):
            raise ValueError(
                "result must be what train or Trainer.run returns, with a state and metrics, not "
                f"{type(pair).__name__}. For a state alone, use save_checkpoint."
            )
    state, chunks = hosts.gathered((pairs[-1][0], [metrics for _, metrics in pairs]))
    axes = np.shape(state.update_index)

    def flattened(x: Any) -> Any:
        return x.reshape(math.prod(axes), *x.shape[len(axes) :])

    metrics = jax.tree.map(lambda *x: flattened(np.concatenate(x, axis=len(axes))), *chunks)
    return jax.tree.map(flattened, state), metrics


def _check_matches(trainer: Trainer, state: TrainState) -> None:
    """Refuse a state that doesn't fit the config, since the folder could never be opened."""
    fresh = jax.eval_shape(trainer.init, jax.random.key(0))
    fresh = fresh.replace(env_params=naming(fresh.env_params, named_in(state.env_params)))
    check_same_meaning(state.configured.policy_settings, fresh.configured.policy_settings)
    expected = {jax.tree_util.keystr(k): x.shape for k, x in jax.tree.leaves_with_path(fresh)}
    got = {jax.tree_util.keystr(k): x.shape[1:] for k, x in jax.tree.leaves_with_path(state)}
    for name in sorted(expected | got):
        if expected.get(name) != got.get(name):
            raise ValueError(
                f"This result is from another config: state{name} has the shape {got.get(name)}, "
                f"but this config gives it {expected.get(name)}."
            )
    if len(set(state.update_index.tolist())) > 1:
        raise ValueError("The agents have had different numbers of updates. Save them separately.")


def _values_by_seed(trainer: Trainer, state: TrainState) -> dict[str, list[Any]]:
    """Return each agent's value of every number that differs from the config's in any agent."""

    def by_name(numbers: Any) -> dict[str, Any]:
        leaves = jax.tree.leaves_with_path({"env_params": numbers.env_params} | numbers.hparams)
        return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in leaves}

    configured = trainer.setup.configured()
    env_params = naming(configured.env_params, named_in(state.env_params))
    found, of_config = {}, by_name(configured.replace(env_params=env_params))
    for name, values in by_name(state).items():
        if all(np.array_equal(x, of_config[name], equal_nan=True) for x in values):
            continue
        if values.ndim > 1:  # an array is too long to show
            found[name] = [f"#{digest(x)[:6]}" for x in values]
        else:  # through text, so that 0.007 doesn't become 0.0070000002
            is_float = values.dtype.kind == "f"
            found[name] = record_values(values.astype(str).astype(float) if is_float else values)
    return found


def _padded_history(metrics: Mapping[str, np.ndarray], done: int) -> dict[str, np.ndarray]:
    """Pad the metrics at the front with NaN, until they cover all `done` updates."""
    missing = done - metrics["episode_return"].shape[1]
    if missing < 0:
        raise ValueError(f"The metrics cover more updates than the {done} of the last state.")
    if not missing:
        return dict(metrics)
    _log.warning(
        "The metrics of the first %d of %d updates are left as NaN. For the whole history, pass "
        "a list of every chunk's result.",
        missing,
        done,
    )
    padding = (0, 0), (missing, 0)
    return {x: np.pad(y.astype("f"), padding, constant_values=np.nan) for x, y in metrics.items()}
