"""Writing a result that was trained in Python as a run's folder."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from purejaxppo.config import Config, as_config
from purejaxppo.config.records import to_record
from purejaxppo.core.types import TrainResult, TrainState
from purejaxppo.envs.model_params import named_in, naming
from purejaxppo.loop.hparams import check_same_meaning
from purejaxppo.runs.driver.versions import check_versions
from purejaxppo.runs.store.agents import add_checkpoint, with_canonical_name
from purejaxppo.runs.store.folder import RunFolder, check_is_free
from purejaxppo.runs.store.metrics_file import rows_of_update
from purejaxppo.runs.store.results import by_seed, values_by_seed
from purejaxppo.runs.training import creating_run, task_record
from purejaxppo.scaling.devices import choose_devices
from purejaxppo.scaling.sharding import Programs, ShardedTrainer
from purejaxppo.train import Trainer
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
    state, metrics = by_seed(result if isinstance(result, list) else [result])
    programs = Programs(ShardedTrainer(config, choose_devices(1, 1)), 1)
    _check_matches(programs.trainer, state)
    seeds, done = len(state.update_index), int(state.update_index[0])
    metrics = _padded_history(metrics, done)
    if done > config.num_updates:
        _log.warning("The result has %d updates, and the config only %d.", done, config.num_updates)
    metadata = to_record(config) | task_record(programs.trainer)
    metadata |= {"seeds": seeds, "seed": 0, "checkpoint_seconds": 60, "tensorboard": False}
    metadata["versions"] = check_versions(programs, [config])
    metadata["by_seed"] = values_by_seed(state, programs.trainer.setup.configured())
    run = RunFolder(path, metadata)
    with creating_run(run) as table:
        for update in range(done):
            of_update = {name: values[:, update] for name, values in metrics.items()}
            table.write(rows_of_update(update, config.batch_size, of_update, wall_time=np.nan))
        table.sync()
        add_checkpoint(run, config, state, done)
    return path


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
