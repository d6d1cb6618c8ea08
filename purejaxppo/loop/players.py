"""`Players`: which rows of a batch learn, for which team, and against whom."""

import numpy as np

from purejaxppo.agent.fitting import playing_in
from purejaxppo.agent.networks import Network
from purejaxppo.agent.networks.teams import TeamNetwork
from purejaxppo.agent.observations import Field, Observations
from purejaxppo.agent.policy import Policy
from purejaxppo.config import Config, PastSelves, built_in_name, part_settings
from purejaxppo.config.extensions import having_hook
from purejaxppo.config.players import members_of
from purejaxppo.envs import EnvSpec
from purejaxppo.envs.protocol import Team
from purejaxppo.loop.opponents import GameAgainst, TeamsAgainst, alone


class Players:
    """A config's `teams` and `opponents`, checked against its environment.

    With both, the environments are dealt to the teams in turn. In each, one team learns, and the
    opponents play all the other agents.

    Attributes:
        members: The indices of each team's agents. It is empty without teams.
        learners: For each team, which rows it learns from, as a pattern that repeats.
        past_selves: The pool's settings, or None if there is no pool.
    """

    def __init__(self, config: Config, env: EnvSpec) -> None:
        self._config, self._env = config, env
        settings = part_settings("opponents", config.opponents)
        self.past_selves = settings if isinstance(settings, PastSelves) else None
        self.members: dict[str, list[int]] = {}
        if config.teams:
            if not isinstance(env.env, Team):
                raise ValueError("teams is for an environment with several agents, as JaxMARL's.")
            self.members = members_of(config.teams, env.env.agent_names)
            _check_suits_teams(config)
        self._turns = len(self.members) if config.teams and config.opponents else 1
        self.learners = {
            team: np.isin(
                np.arange(self._turns * env.agents),
                np.add(members, index % self._turns * env.agents),
            )
            for index, (team, members) in enumerate(self.members.items())
        }
        if config.opponents:
            self._check_suits_opponents()

    def network(self, member: Network) -> Network:
        """Return the network of all the agents, given that of one team."""
        teams = tuple((team, tuple(members)) for team, members in self.members.items())
        return TeamNetwork(member, teams) if teams else member

    def environment(self, network: Network) -> EnvSpec:
        """Return the environment to train in. `Extensions.environment` seats a pool in it."""
        config, env = self._config, self._env
        if not config.opponents:
            return env
        against: GameAgainst | TeamsAgainst
        if env.is_game:
            against = GameAgainst.around(env, network=network)
        else:
            self.check_shares(config.num_envs, network.recurrent)
            own = np.any(list(self.learners.values()), axis=0)
            against = TeamsAgainst.around(env, network=network, own=own)
        if self.past_selves:
            return against
        return against.facing(alone(self.as_opponent(config.opponents)))

    def as_opponent(self, policy: Policy) -> Policy:
        """Return a user's policy ready to play here, or raise `ValueError` if it can't."""
        if not isinstance(policy, Policy):
            raise ValueError(f"An opponent must be a Policy, not a {type(policy).__name__}.")
        theirs, ours = policy.observations, self._env.observations
        # Only a critic reads the privileged fields, so those may differ.
        if _shown(theirs) != _shown(ours):
            shapes = [{field.name: field.shape for field in _shown(x)} for x in (theirs, ours)]
            raise ValueError(
                f"The opponent sees {shapes[0]}, and a player here {shapes[1]}. Both need the same "
                "environment, obs_history and privileged_actor."
            )
        return playing_in(policy, theirs, self._env.default_actions)

    def check_shares(self, num_envs: int, recurrent: bool) -> None:
        """Refuse a number of environments on one device that the teams can't share evenly."""
        config, turns = self._config, self._turns
        samples = num_envs // turns * (1 if recurrent else config.num_steps)
        if turns > 1 and (num_envs % turns or samples % config.num_minibatches):
            raise ValueError(
                f"With opponents, each of {turns} teams learns from its own share of the "
                f"environments, so make num_envs a multiple of {turns * config.num_minibatches} "
                f"on each device, and not {num_envs}."
            )

    def _check_suits_opponents(self) -> None:
        config = self._config
        if not self._env.is_game and not self.members:
            raise ValueError(
                "opponents is for a game for two, such as pgx/connect_four, or for an environment "
                "with several agents whose teams you have named."
            )
        if config.stagger_resets or config.traits.resets_every_update:
            setting = "stagger_resets" if config.stagger_resets else "algorithm='reinforce'"
            raise ValueError(f"{setting} can't be used with opponents.")
        if self._env.is_game and config.log_info:
            raise ValueError("log_info can't be used in a game with opponents.")
        if self.past_selves and (needed := self.past_selves.size * self._turns) > config.num_envs:
            raise ValueError(
                f"Each of opponents.size={self.past_selves.size} policies needs an environment to "
                f"play in. Raise num_envs to {needed} or more."
            )


def _shown(observations: Observations) -> list[Field]:
    return [field for field in observations.fields if not field.is_privileged]


def _check_suits_teams(config: Config) -> None:
    unsupported = {
        "Another algorithm than 'ppo'": built_in_name("algorithm", config.algorithm) != "ppo",
        "extra_critic_steps": config.extra_critic_steps,
        "recompute_advantages": config.recompute_advantages,
        "An extension with a loss": having_hook(config.extensions, "loss"),
    }
    for setting, is_used in unsupported.items():
        if is_used:
            raise ValueError(f"{setting} can't be used with teams.")
