"""Whole episodes with each of a run's agents."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxppo.config import checks
from purejaxppo.core.types import EpisodeStats, TrainState
from purejaxppo.loop.evaluation import MAX_EPISODE_STEPS, report_cut_off
from purejaxppo.runs.driver.memory import check_episodes
from purejaxppo.runs.store.agents import (
    GivenConfig,
    open_agents,
    pick_agents,
    seed_keys,
    unused_key,
)
from purejaxppo.runs.store.folder import open_run
from purejaxppo.util.storage import PathLike


def evaluate(
    run: PathLike,
    *,
    num_episodes: int = 128,
    greedy: bool = True,
    env_params: Any = None,
    best: bool = False,
    config: GivenConfig = None,
) -> EpisodeStats:
    """Play whole episodes with each of a run's agents. Every call gives the same ones.

    Args:
        run: Its folder.
        num_episodes: How many for each agent. Both arrays are `[seeds, num_episodes]`.
        greedy: Whether to take the likeliest actions, or sample as in training.
        env_params: Overrides of the run's, such as `{"gravity": 3.7}`.
        best: Whether to take the policy with the best `eval_return`, and not the last.
        config: Your own objects, as for `load`.

    Examples:
        >>> runs.evaluate("runs/a", num_episodes=8).returns.shape
        (2, 8)
    """
    folder = open_run(run)
    check_episodes(folder.seeds, checks.count("num_episodes", num_episodes))
    trainer, state = open_agents(folder, config, best)

    def play(state: TrainState, key: Array) -> EpisodeStats:
        return trainer.evaluate(state, unused_key(key), num_episodes, greedy, env_params=env_params)

    # A run on several devices may not fit on one, so its agents play in the groups they trained in.
    groups = folder.metadata.get("devices", 1) // folder.metadata.get("devices_per_agent", 1)
    size, keys = math.ceil(folder.seeds / groups), seed_keys(folder)
    play_group, parts = jax.jit(jax.vmap(play)), []
    for start in range(0, folder.seeds, size):
        group = np.arange(start, start + size) % folder.seeds
        with trainer.env.original_errors():
            stats = play_group(pick_agents(state, group), keys[group])
            parts.append(jax.block_until_ready(stats))  # which Ctrl-C can interrupt
    stats = EpisodeStats(*(jnp.concatenate(x)[: folder.seeds] for x in zip(*parts, strict=True)))
    if not trainer.env.time_limit and not trainer.env.on_host:  # which has said so
        report_cut_off(stats.lengths == MAX_EPISODE_STEPS, stats.lengths)
    return stats
