"""Evaluating every seed of a run over whole episodes."""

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
    evaluation_key,
    open_agents,
    pick_agents,
    seed_keys,
)
from purejaxppo.runs.store.folder import open_run
from purejaxppo.util.platforms import default_platform, tracing_for
from purejaxppo.util.storage import PathLike


def evaluate(
    run: PathLike,
    *,
    num_episodes: int = 128,
    greedy: bool = True,
    env_params: Any = None,
    best: bool = False,
    team: str | None = None,
    config: GivenConfig = None,
) -> EpisodeStats:
    """Play whole episodes with every seed of a run. Repeated calls play the same episodes.

    Args:
        run: The run's folder.
        num_episodes: The number of episodes for each seed.
        greedy: Whether to take the most likely actions, instead of sampling as in training.
        env_params: Overrides of the run's environment parameters, such as `{"gravity": 3.7}`.
        best: Whether to use the policy with the best `eval_return`, instead of the last one.
        team: With `teams`, the one whose return to give, instead of the mean of all agents.
        config: Your custom objects, as for `load`.

    Returns:
        `EpisodeStats`, whose `returns` and `lengths` have the shape `[seeds, num_episodes]`.

    Examples:
        >>> runs.evaluate("runs/a", num_episodes=8).returns.shape
        (2, 8)
    """
    folder = open_run(run)
    check_episodes(folder.seeds, checks.episodes("num_episodes", num_episodes))
    trainer, state = open_agents(folder, config, best)

    @tracing_for(default_platform())  # so that the other variant isn't traced
    def play(state: TrainState, key: Array) -> EpisodeStats:
        return trainer.evaluate(
            state, evaluation_key(key), num_episodes, greedy, env_params=env_params, team=team
        )

    # A run on several devices may not fit on one, so its agents play in the groups they trained in.
    groups = folder.metadata.get("devices", 1) // folder.metadata.get("devices_per_agent", 1)
    size, keys = math.ceil(folder.seeds / groups), seed_keys(folder)
    play_group, parts = jax.jit(jax.vmap(play)), []
    for start in range(0, folder.seeds, size):
        group = np.arange(start, start + size) % folder.seeds
        with trainer.env.original_errors():
            stats = play_group(pick_agents(state, group), keys[group])
            parts.append(jax.block_until_ready(stats))  # Ctrl-C can interrupt this wait
    stats = EpisodeStats(*(jnp.concatenate(x)[: folder.seeds] for x in zip(*parts, strict=True)))
    # Gymnasium's evaluation reports cut-off episodes itself, through a callback.
    if not trainer.env.time_limit and not trainer.env.on_host:
        report_cut_off(stats.lengths == MAX_EPISODE_STEPS, stats.lengths)
    return stats
