"""Environments in which fixed policies take some of the turns, or play some of the agents.

To the trainer, the opponents are a part of the environment. Their memories and seats are in
`EnvBatch.rival`. Their parameters are not, as a pool changes between rollouts: see `facing`.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from purejaxppo.agent.distributions import masked
from purejaxppo.agent.networks import Network
from purejaxppo.agent.policy import Policy
from purejaxppo.core.carries import repeated, reset_where
from purejaxppo.core.types import ActorOutput, EnvBatch, Flat, PyTree
from purejaxppo.envs.spec import EnvSpec, Outcome
from purejaxppo.envs.spec_wrapper import SpecWrapper
from purejaxppo.loop.rollout import act_with
from purejaxppo.util.replicas import while_loop

# Large constants keep these keys apart from the environment's splits, and from its resets' keys.
_ACTION_KEY, _SEAT_KEY, _REPLY_KEY, _RESET_KEY = range(2**31 - 7, 2**31 - 3)
_where = jax.vmap(optax.tree.where)


class Rival(NamedTuple):
    """The state of the opponents, with a row for each of the batch's."""

    carry: PyTree
    seat: Any = None  # in a game, 1 where the agent is the first player, and otherwise -1
    owed: Any = None  # the agent's rewards from the moves before its first


@dataclass(frozen=True, eq=False, kw_only=True)
class Against(SpecWrapper):
    """The base of both kinds.

    Attributes:
        network: The opponents' network.
        policies: The opponents, stacked on a first axis. Without them, they act at random.
        greedy: Whether they take their likeliest actions.
    """

    network: Network | None = None
    policies: Policy | None = None
    greedy: bool = False

    def facing(self, policies: Policy) -> Self:
        return replace(self, network=policies.network, policies=policies)

    def for_evaluation(self, env_params: Any = None) -> EnvSpec:
        return self.inner.for_evaluation(env_params)

    def _initial_carry(self) -> PyTree:
        return self.network.initial_carry() if self.network else ()

    def _act(self, keys: Array, obs: Flat, carry: PyTree, block: int) -> tuple[PyTree, PyTree]:
        """Return the opponents' actions and carries. They take turns at `block` rows each."""
        rows, key = len(keys), jax.random.fold_in(keys[0], _ACTION_KEY)
        if self.policies is None:
            actions = self.default_actions
            zeros = jnp.zeros((rows, actions.size), jnp.float32)
            actor = ActorOutput(masked(zeros, self.observations.mask(obs)), zeros)
            return actions.to_env(actions.sample(actor, actions.noise(key, (rows,)))), carry

        def act(policy: Policy, key: Array, obs: Flat, carry: PyTree) -> tuple[PyTree, PyTree]:
            noise = 0.0 if self.greedy else policy.actions.noise(key, (len(obs[0]),))
            if policy.observations != self.observations:  # in what only a critic reads
                raw = self.observations.unflatten(obs)
                obs = policy.observations.flatten(raw, needs_privileged=False)
            decision = act_with(policy)(obs, carry, noise)
            return decision.env_action, decision.carry

        count = len(jax.tree.leaves(self.policies.params)[0])
        if rows <= (count - 1) * block:
            raise ValueError(f"Each device needs an environment for each of {count} opponents.")
        padded = np.arange(rows + -rows % (count * block))
        dealt = padded.reshape(-1, count, block).swapaxes(0, 1).reshape(count, -1)
        shares = jax.tree.map(lambda x: x[dealt % rows], (obs, carry))
        results = jax.vmap(act)(self.policies, jax.random.split(key, count), *shares)
        in_order = np.argsort(dealt, axis=None)[:rows]
        action, carry = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[in_order], results)
        return action, carry


class _Turn(NamedTuple):
    """A move of the agent's, with the opponent's replies so far."""

    board: EnvBatch
    rival: Rival
    reward: Array
    terminated: Array
    truncated: Array
    next_obs: Flat
    is_finished: Array  # whether the board still holds a game that is over


@dataclass(frozen=True, eq=False, kw_only=True)
class GameAgainst(Against):
    """A zero-sum game for two, as an environment for one.

    A step is the agent's move and all the replies to it, so each player sees only its own turns.
    `reset` seats the agent first and second by turns, and each later game draws its seat. A game
    that the opponent ends with its opening is one step, in which the agent's move has no effect.
    """

    @property
    def is_game(self) -> bool:
        return False

    @property
    def hides_information(self) -> bool:
        return False

    def started(self, first: EnvBatch, keys: Array, params: PyTree) -> EnvBatch:
        """Seat the agent first, as a run starts before it has any opponent."""
        return first._replace(rival=self._seated(self._to_move(first)))

    def reset(self, keys: Array, params: PyTree) -> EnvBatch:
        board, rows = self.inner.reset(keys, params), len(keys)
        rival = self._seated(jnp.resize(jnp.array([1, -1], jnp.float32), (rows,)))
        # The opponent's opening is like what follows the end of a game.
        is_over = jnp.ones(rows, bool)
        turn = _Turn(board, rival, rival.owed, is_over, ~is_over, board.obs, ~is_over)
        turn = self._with_replies(keys, turn, params, restart=False)
        return turn.board._replace(rival=turn.rival)

    def step(
        self, keys: Array, envs: EnvBatch, actions: PyTree, params: PyTree, *, restart: bool = True
    ) -> tuple[EnvBatch, Outcome]:
        board, owed, no = envs._replace(rival=None), envs.rival.owed, jnp.zeros(len(keys), bool)
        rival = envs.rival._replace(owed=jnp.zeros_like(owed))
        turn = _Turn(board, rival, owed, no, no, board.obs, no)
        turn = self._moved(keys, turn, actions, params, restart)
        turn = self._with_replies(keys, turn, params, restart)
        outcome = Outcome(turn.reward, turn.terminated, turn.truncated, turn.next_obs, {})
        return turn.board._replace(rival=turn.rival), outcome

    def _with_replies(self, keys: Array, turn: _Turn, params: PyTree, restart: bool) -> _Turn:
        """Let the opponent move until it is the agent's turn, if need be in the next game."""

        def is_waiting(turn: _Turn) -> Array:
            return jnp.not_equal(self._to_move(turn.board), turn.rival.seat) & ~turn.is_finished

        def reply(progress: tuple[Array, _Turn]) -> tuple[Array, _Turn]:
            keys, turn = _folded(progress[0], _REPLY_KEY), progress[1]
            actions, carry = self._act(keys, turn.board.obs, turn.rival.carry, block=1)
            after = turn._replace(rival=turn.rival._replace(carry=carry))
            after = self._moved(keys, after, actions, params, restart)
            return keys, _where(is_waiting(turn), after, turn)

        start, reads = (keys, turn), (self.policies, params)
        replied: _Turn = while_loop(lambda x: is_waiting(x[1]).any(), reply, start, reads)[1]
        return replied

    def _moved(
        self, keys: Array, turn: _Turn, actions: PyTree, params: PyTree, restart: bool
    ) -> _Turn:
        """Make one move, by either player."""
        board, outcome = self.inner.step(keys, turn.board, actions, params, restart=False)
        rival, was_over = turn.rival, turn.terminated | turn.truncated
        assert outcome.side is not None
        gain = outcome.reward * outcome.side * rival.seat
        rival = rival._replace(owed=rival.owed + jnp.where(was_over, gain, 0))
        # The agent's critic can't value a position in which the opponent is to move.
        is_final = outcome.terminated | (outcome.truncated & (outcome.next_side != rival.seat))
        after = _Turn(
            board,
            rival,
            turn.reward + gain,
            is_final,
            outcome.truncated,
            outcome.next_obs,
            outcome.ended,
        )
        opening = turn._replace(board=board, rival=rival, is_finished=outcome.ended)
        if restart:
            after = self._with_next_game(keys, after, outcome.ended & ~was_over, params)
        moved: _Turn = _where(was_over, opening, after)
        return moved

    def _with_next_game(self, keys: Array, turn: _Turn, ended: Array, params: PyTree) -> _Turn:
        draw_seat = jax.vmap(lambda key: jax.random.rademacher(key, (), jnp.float32))
        board = self.inner.reset(_folded(keys, _RESET_KEY), params)
        rival = self._seated(draw_seat(_folded(keys, _SEAT_KEY)))
        board, rival = _where(ended, (board, rival), (turn.board, turn.rival))
        return turn._replace(board=board, rival=rival, is_finished=turn.is_finished & ~ended)

    def _seated(self, seats: Array) -> Rival:
        return Rival(repeated(self._initial_carry(), len(seats)), seats, jnp.zeros_like(seats))

    def _to_move(self, board: EnvBatch) -> Array:
        return jnp.asarray(jax.vmap(self.env.side_to_move)(board.state))


@dataclass(frozen=True, eq=False, kw_only=True)
class TeamsAgainst(Against):
    """An environment with several agents, in which the opponents' actions replace some of ours.

    Attributes:
        own: Which rows keep their actions. The pattern covers some environments, and repeats.
    """

    own: np.ndarray

    def started(self, first: EnvBatch, keys: Array, params: PyTree) -> EnvBatch:
        rival = Rival(repeated(self._initial_carry(), len(keys)))
        return self.inner.started(first, keys, params)._replace(rival=rival)

    def reset(self, keys: Array, params: PyTree) -> EnvBatch:
        return self.started(self.unwrapped.reset(keys, params), keys, params)

    def step(
        self, keys: Array, envs: EnvBatch, actions: PyTree, params: PyTree, *, restart: bool = True
    ) -> tuple[EnvBatch, Outcome]:
        theirs, carry = self._act(keys, envs.obs, envs.rival.carry, block=len(self.own))
        actions = _where(np.resize(self.own, len(keys)), actions, theirs)
        after, outcome = self.inner.step(
            keys, envs._replace(rival=None), actions, params, restart=restart
        )
        carry = reset_where(outcome.ended, carry, self._initial_carry())
        return after._replace(rival=Rival(carry)), outcome


def alone(policy: Policy) -> Policy:
    """Return a stack of one opponent."""
    stacked: Policy = jax.tree.map(lambda x: jnp.asarray(x)[None], policy)
    return stacked


def _folded(keys: Array, number: int) -> Array:
    return jax.vmap(jax.random.fold_in, (0, None))(keys, number)
