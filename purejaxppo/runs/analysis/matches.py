"""Playing runs against each other."""

from collections.abc import Iterable
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import jax
import numpy as np

from purejaxppo.config import checks
from purejaxppo.config.records import completed
from purejaxppo.core.types import TrainState
from purejaxppo.runs.driver.memory import check_episodes
from purejaxppo.runs.store.agents import (
    GivenConfig,
    evaluation_key,
    open_agents,
    pick_agents,
    seed_keys,
)
from purejaxppo.runs.store.curves import labelled_folders
from purejaxppo.runs.store.folder import RunFolder
from purejaxppo.train import Trainer
from purejaxppo.util.intervals import Estimate, share_of
from purejaxppo.util.platforms import default_platform, tracing_for
from purejaxppo.util.storage import PathLike

_OF_THE_GAME = (
    "env",
    "env_kwargs",
    "env_params",
    "teams",
    "action_delay",
    "obs_history",
    "privileged_actor",
)


class Match(NamedTuple):
    """How one run did against another.

    Attributes:
        player: The label of the run that the figures are of.
        opponent: The label of the other.
        wins: The share of the games that the player won, as `(estimate, low, high)`.
        losses: Likewise, of those that it lost. The rest were draws.
        by_seat: The player's and the opponent's mean returns in each seat: as the first and the
            second player, or as each team.
        returns: `[pairs of seeds, num_episodes]`, as `Trainer.evaluate` gives them.

    Examples:
        >>> [found] = runs.match(["runs/poker", "runs/poker"], labels=["a", "b"], num_episodes=8)
        >>> list(found.by_seat)
        ['first', 'second']
    """

    player: str
    opponent: str
    wins: Estimate
    losses: Estimate
    by_seat: dict[str, tuple[float, float]]
    returns: np.ndarray


def match(
    runs: Iterable[PathLike],
    *,
    labels: Iterable[str] | None = None,
    num_episodes: int = 512,
    greedy: bool = False,
    best: bool = False,
    config: GivenConfig = None,
) -> list[Match]:
    """Play every run against every other, from both seats.

    The first seed of one run meets the first of the other, and so on while both have more. The 95%
    intervals cover the luck of the games and, with several pairs, the spread over seeds.

    Args:
        runs: The folders of two or more runs, of one game or of one environment with two teams.
        labels: A name for each run. By default it is the folder's name.
        num_episodes: The number of games for each pair of seeds. It must be even.
        greedy: Whether to take the most likely actions. A game without chance then has only one
            course from each seat, and the intervals mean nothing.
        best: Whether to use the policies with the best `eval_return`, instead of the last ones.
        config: Your custom objects, as for `load`. They serve all the runs.

    Returns:
        A `Match` for each pair of runs, in which the earlier one is the player.

    Examples:
        >>> [found] = runs.match(["runs/poker", "runs/poker"], labels=["a", "b"], num_episodes=8)
        >>> found.returns.shape
        (1, 8)
    """
    named = labelled_folders(runs, labels)
    if len(named) < 2:
        raise ValueError("A match needs two or more runs.")
    if (num_episodes := checks.episodes("num_episodes", num_episodes)) % 2:
        raise ValueError(f"num_episodes={num_episodes} must be even, for as many from each seat.")
    for _, run, _ in named:
        _check_can_meet(named[0].run, run)
        check_episodes(run.seeds, num_episodes)
    players = [_Player(label, run, *open_agents(run, config, best)) for label, run, _ in named]
    return [_play(*pair, num_episodes, greedy) for pair in combinations(players, 2)]


class _Player(NamedTuple):
    label: str
    run: RunFolder
    trainer: Trainer
    states: TrainState


def _check_can_meet(first: RunFolder, other: RunFolder) -> None:
    if len(other.seed_groups("")) > 1:
        raise ValueError(f"The seeds of {other.path} have different settings. Save each apart.")
    for name in _OF_THE_GAME:
        theirs, own = (completed(run.record).get(name) or None for run in (first, other))
        if theirs != own:
            raise ValueError(f"{first.path} has {name}={theirs!r}, but {other.path} has {own!r}.")


def _play(player: _Player, opponent: _Player, num_episodes: int, greedy: bool) -> Match:
    seeds = np.arange(min(player.run.seeds, opponent.run.seeds))
    keys = jax.vmap(evaluation_key)(seed_keys(player.run)[seeds])

    def returns(first: _Player, second: _Player, team: str | None = None) -> np.ndarray:
        @tracing_for(default_platform())  # so that the other variant isn't traced
        def play(state: TrainState, other: TrainState, key: jax.Array) -> Any:
            evaluate = partial(first.trainer.evaluate, opponent=second.trainer.policy(other))
            return evaluate(state, key, num_episodes, greedy, team=team).returns

        states = (pick_agents(x.states, seeds) for x in (first, second))
        return np.asarray(jax.jit(jax.vmap(play))(*states, keys))

    if len(teams := player.trainer.config.teams or ()) > 2:
        raise ValueError(f"A match is between two teams, and {player.run.path} has {len(teams)}.")
    if teams:
        seats = {x: (returns(player, opponent, x), returns(opponent, player, x)) for x in teams}
        outcomes = np.sum([own - theirs for own, theirs in seats.values()], axis=0)
    else:
        outcomes = returns(player, opponent)
        first, second = outcomes[:, ::2], outcomes[:, 1::2]
        seats = {"first": (first, -second), "second": (second, -first)}
    by_seat = {seat: (float(x.mean()), float(y.mean())) for seat, (x, y) in seats.items()}
    wins, losses = _share(outcomes > 0), _share(outcomes < 0)
    return Match(player.label, opponent.label, wins, losses, by_seat, outcomes)


def _share(outcomes: np.ndarray) -> Estimate:
    """Take the wider of Wilson's interval over all games, and Student's over the pairs of seeds."""
    from scipy import stats

    share, low, high = share_of(outcomes)
    if (pairs := len(outcomes)) > 1:
        radius = float(stats.t.ppf(0.975, pairs - 1) * stats.sem(outcomes.mean(1)))
        low, high = max(min(low, share - radius), 0.0), min(max(high, share + radius), 1.0)
    return Estimate(share, low, high)
