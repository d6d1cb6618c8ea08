"""Reading a `TrainResult` that is still in memory, with its leading axes as a run's seeds."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from purejaxppo.config.records import record_values
from purejaxppo.core.types import Configured, TrainState
from purejaxppo.envs.model_params import named_in, naming
from purejaxppo.loop.facts import read_facts
from purejaxppo.scaling import hosts
from purejaxppo.util.digests import digest


def by_seed(results: Sequence[Any]) -> tuple[TrainState, dict[str, np.ndarray]]:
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


def values_by_seed(state: TrainState, configured: Configured) -> dict[str, list[Any]]:
    """Return each agent's value of every number that differs from `configured` in any agent."""

    def by_name(numbers: Any) -> dict[str, Any]:
        leaves = jax.tree.leaves_with_path({"env_params": numbers.env_params} | numbers.hparams)
        return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in leaves}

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


def as_table(result: Any) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return what a run's `config.json` and `metrics.csv` would say, as far as curves need it."""
    state, metrics = by_seed([result])
    facts = np.asarray(state.configured.facts)
    if len(set(state.update_index.tolist())) > 1 or (facts != facts[0]).any():
        raise ValueError("These agents differ in their configs or updates. Give them separately.")
    count, length = metrics["episode_return"].shape
    seeds, updates = np.indices((count, length), np.int64)
    updates += int(state.update_index[0]) - length  # it may be a later chunk
    run, configured = read_facts(facts[0]), jax.tree.map(lambda x: x[0], state.configured)
    columns = {"seed": seeds, "update": updates, "step": (updates + 1) * run["batch_size"]}
    numbers = {name: float(str(x)) for name, x in configured.hparams.items() if np.isfinite(x)}
    return {**numbers, **run, "by_seed": values_by_seed(state, configured)}, columns | metrics
