"""Refusing a run that plainly can't fit, before the system kills it."""

import math
import os
from contextlib import suppress
from pathlib import Path

import jax

from purejaxppo.train import Trainer
from purejaxppo.types import PyTree

_NUMBERS_PER_STEP = 8  # key, noise, action, log-probability, reward, value, advantage, target


def check_memory(trainer: Trainer, seeds: int) -> None:
    """A lower bound: the state, one rollout and its shuffles, but none of the arithmetic."""
    config = trainer.config
    state = jax.eval_shape(lambda: trainer.init(jax.random.key(0)))
    rollout = config.num_steps * _bytes(state.envs.obs) + 4 * _NUMBERS_PER_STEP * config.batch_size
    shuffles = (
        4 * config.update_epochs * (config.num_envs if state.carry != () else config.batch_size)
    )
    needed, available = seeds * (_bytes(state) + rollout + shuffles), _capacity()
    if needed > available:
        raise ValueError(
            f"This run needs at least {needed / 1e9:,.1f} GB of memory, and the device has "
            f"{available / 1e9:,.1f} GB. Lower seeds={seeds}, num_envs={config.num_envs}, "
            f"num_steps={config.num_steps} or the network's size."
        )


def _bytes(tree: PyTree) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _capacity() -> int:
    if limit := (jax.devices()[0].memory_stats() or {}).get("bytes_limit"):
        return int(limit)
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # a container may allow less
        return min(physical, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return physical
