"""Evaluation in an environment with several players: against an opponent, or for one team."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxppo.agent.networks import Network
from purejaxppo.agent.policy import Policy
from purejaxppo.core.types import EpisodeStats, PyTree
from purejaxppo.envs import EnvSpec
from purejaxppo.loop.evaluation import evaluate_policy, play_episodes
from purejaxppo.loop.opponents import Against, GameAgainst, TeamsAgainst, alone
from purejaxppo.loop.setup import Setup
from purejaxppo.util.errors import unknown_name


def evaluation_env(env: EnvSpec, network: Network, env_params: PyTree = None) -> EnvSpec:
    """Return the environment in which to evaluate. In a game, the opponent moves at random."""
    env = _without_opponents(env)
    if env.is_game and network.recurrent:  # its memory must not see the opponent's turns
        return GameAgainst.around(env)
    return env.for_evaluation(env_params)


def play_match(
    setup: Setup,
    env_params: PyTree,
    players: tuple[Policy, Policy | None],
    team: str | None,
    key: Array,
    num_episodes: int,
    greedy: bool,
) -> EpisodeStats:
    """Play the first of `players` against the second. `Trainer.evaluate` explains the results."""
    env, members, (policy, opponent) = _without_opponents(setup.env), setup.players.members, players
    if team is not None and not members:
        raise ValueError(f"team={team!r} needs a config with teams.")
    if team is not None and team not in members:
        raise unknown_name("team", team, members)
    if not env.is_game and not members:
        raise ValueError("An opponent needs a game for two, or a config with teams.")
    if env.is_game:
        assert opponent
        game = GameAgainst.around(env, greedy=greedy).facing(alone(opponent))
        return evaluate_policy(game, env_params, policy, key, num_episodes, greedy)

    def playing_as(team: str) -> tuple[dict[str, Array], Array]:
        """Return every team's returns and the lengths, when the policy plays only this team."""
        arena = env.for_evaluation()
        if opponent:
            own = np.isin(np.arange(env.agents), members[team])
            arena = TeamsAgainst.around(arena, greedy=greedy, own=own).facing(alone(opponent))
        stats = play_episodes(arena, env_params, policy, key, num_episodes, greedy)
        returns = {name: stats.returns[:, jnp.array(x)].mean(1) for name, x in members.items()}
        return returns, stats.lengths[:, 0]

    if team is not None:
        returns, lengths = playing_as(team)
        return EpisodeStats(returns[team], lengths)
    if len(members) > 2:
        raise ValueError(f"There are over two teams, so say which to play: team={min(members)!r}.")
    first, second = members
    (there, lengths), (back, more_lengths) = playing_as(first), playing_as(second)
    margin = (there[first] - back[first]) + (back[second] - there[second])
    return EpisodeStats(margin, lengths + more_lengths)


def _without_opponents(env: EnvSpec) -> EnvSpec:
    return env.inner if isinstance(env, Against) else env
