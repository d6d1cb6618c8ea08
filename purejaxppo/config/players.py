"""The settings for who plays whom: `Config.opponents` and `Config.teams`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from purejaxppo.config import checks
from purejaxppo.config.parts import Settings, static


@dataclass(frozen=True, kw_only=True)
class PastSelves(Settings):
    """Settings for training against a pool of earlier policies: `opponents="past_selves"`.

    The pool starts as copies of the first policy. It is a part of the state, and so of checkpoints.

    Args:
        size: The number of policies in the pool. Each plays in an equal share of the environments.
        every: The updates between two snapshots, each of which replaces the oldest.

    Examples:
        >>> config = Config(env="pgx/kuhn_poker", opponents=PastSelves(size=8, every=10))
    """

    part = "opponents"

    size: int = static(8, checks.count, "policies in the pool")
    every: int = static(10, checks.count, "updates between snapshots")


OPPONENTS = {"past_selves": PastSelves()}
NO_RANKING = (
    "With teams, no one return can rank the agents, as a team does well where its rivals do badly. "
    "Train each setting as a run, and compare them with purejaxppo match."
)


def check_opponents(name: str, value: Any) -> Any:
    """Accept None, the pool's name or settings, or a `Policy`."""
    if isinstance(checks.instance(name, value), PastSelves):  # default settings become their name
        return "past_selves" if value == PastSelves() else value
    if isinstance(value, str):
        return checks.choice(*OPPONENTS)(name, value.lower())
    if value is not None and not hasattr(value, "act"):
        raise ValueError(
            f"{name} must be 'past_selves', PastSelves(...), or a Policy from Trainer.policy or "
            f"load_policy, not a {type(value).__name__}."
        )
    return value


def check_teams(name: str, value: Any) -> dict[str, tuple[str, ...]] | None:
    """Accept each team's agents as a name or a pattern, or as a list of them."""
    if value is None:
        return None
    example = "{'predators': 'adversary_*', 'prey': 'agent_*'}"
    if not isinstance(value, Mapping) or len(value) < 2:
        raise ValueError(f"{name}={value!r} must map two or more teams to agents: {example}.")
    teams = {}
    for team, given in value.items():
        if not isinstance(team, str) or not re.fullmatch(r"[^\W\d]\w*", team):
            raise ValueError(f"The team {team!r} must be named in letters, digits and _.")
        patterns = [given] if isinstance(given, str) else given
        if not isinstance(patterns, Sequence) or {type(x) for x in patterns} != {str}:
            raise ValueError(f"{name}[{team!r}]={given!r} must be agents' names, as in {example}.")
        teams[team] = tuple(patterns)
    return dict(sorted(teams.items()))


def members_of(teams: Mapping[str, Sequence[str]], agents: Sequence[str]) -> dict[str, list[int]]:
    """Return the indices of each team's agents. Raise `ValueError` unless each has one team."""
    members: dict[str, list[int]] = {}
    for team, patterns in teams.items():
        for pattern in patterns:
            if not (found := [i for i, x in enumerate(agents) if fnmatchcase(x, pattern)]):
                raise ValueError(f"In teams, {pattern!r} matches none of: {', '.join(agents)}.")
            members[team] = sorted({*members.get(team, ()), *found})
    for index, agent in enumerate(agents):
        if len(own := [team for team in members if index in members[team]]) != 1:
            where = " and ".join(own) or "none"
            raise ValueError(f"Each agent must be in one of the teams, but {agent} is in {where}.")
    return members
