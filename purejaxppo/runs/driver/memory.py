"""Estimates of memory, to refuse a run that can't fit before the system kills it."""

import math
from typing import Any

import jax

from purejaxppo.core.types import PyTree
from purejaxppo.scaling.sharding import Programs

_MOST_KEPT = 100_000_000
_NUMBERS_PER_STEP = 8  # key, noise, action, log-probability, reward, value, advantage, target


def check_memory(programs: Programs) -> int:
    """Refuse a run that can't fit on its devices, and return the `least_bytes` of one agent."""
    config, devices, seeds = programs.config, programs.devices, programs.capacity
    each = least_bytes(programs)
    needed = programs.size // devices.groups * each
    if needed > (available := devices.capacity()):
        which = "the" if devices.layout["devices"] == 1 else "each"
        raise ValueError(
            f"This run needs at least {needed / 1e9:,.1f} GB of memory, and "
            f"{which} device has {available / 1e9:,.1f} GB. Lower "
            f"seeds={seeds}, num_envs={config.num_envs}, num_steps={config.num_steps} or the "
            "network's size."
        )
    return each


def check_episodes(seeds: int, episodes: int, steps: int = 1) -> None:
    """Refuse too large an evaluation or recording, which holds all its episodes at once."""
    if seeds * episodes * steps > _MOST_KEPT:
        factors = f"{seeds:,} seeds" if steps == 1 else f"{steps:,} steps"
        raise ValueError(
            f"{episodes:,} episodes times {factors} is too many: the limit is {_MOST_KEPT:,}."
        )


def least_bytes(programs: Programs) -> int:
    """Return a lower bound on one agent's bytes per device: state, rollout and permutations."""
    config = programs.config
    state = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), programs.shapes())
    rollout = config.num_steps * _bytes(state.envs.obs) + 4 * _NUMBERS_PER_STEP * config.batch_size
    shuffles = (
        4 * config.update_epochs * (config.num_envs if state.carry != () else config.batch_size)
    )
    shared_out = _bytes(state.envs) + rollout + shuffles
    return _bytes(state) - _bytes(state.envs) + shared_out // programs.devices.per_agent


def program_bytes(update: Any) -> int:
    """Return the compiler's count of an update's bytes per device, with the previous state's."""
    sizes = update.memory_analysis()
    if sizes is None:
        return 0
    states = 2 * sizes.argument_size_in_bytes + sizes.output_size_in_bytes
    return int(sizes.temp_size_in_bytes + states)


def _bytes(tree: PyTree) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
