"""pgx: its games for one player, and those for two, in which the policy plays both sides."""

import io
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pgx
from jax import Array

from purejaxppo.agent.observations import MASK
from purejaxppo.core.types import PyTree
from purejaxppo.envs.protocol import Environment
from purejaxppo.envs.spaces import Box, Discrete
from purejaxppo.envs.suites.shared import raw_key
from purejaxppo.envs.wrappers import package_of
from purejaxppo.util.extras import from_extra

_CARD_GAMES = ("kuhn_poker", "leduc_holdem")


def names() -> list[str]:
    return list(pgx.available_envs())


def build(name: str, **kwargs: Any) -> Any:
    # `pgx.make` takes no arguments, and the class alone would lose the board size in a name.
    named = {"go_9x9": {"size": 9}, "go_19x19": {"size": 19}}.get(name, {})
    return type(pgx.make(name))(**named | kwargs)


class GameState(NamedTuple):
    inner: PyTree
    first_player: Array  # pgx draws at random which of the two starts


class OnePlayer(Environment):
    """A game in which the agent is player 0, which is also how a game for two is evaluated.

    On an opponent's turn, a random legal move replaces the agent's action.
    """

    auto_reset = False

    def __init__(self, env: Any) -> None:
        self._env, self.name = env, type(env).__name__
        self._has_mask = not env.id.startswith("minatar")  # where every action is always legal

    def observation_space(self, params: None) -> PyTree:
        shapes = jax.eval_shape(self.reset, jax.random.key(0), None)[0]
        return jax.tree.map(lambda x: Box(-np.inf, np.inf, x.shape), shapes)

    def action_space(self, params: None) -> Discrete:
        state = jax.eval_shape(self._env.init, jax.random.PRNGKey(0))
        return Discrete(len(state.legal_action_mask))

    def reset(self, key: Array, params: None) -> tuple[PyTree, GameState]:
        inner = self._env.init(raw_key(key))
        return self._observe(inner), GameState(inner, inner.current_player)

    def step(self, key: Array, state: GameState, action: Array, params: None) -> PyTree:
        if self._env.num_players > 1:
            key, move_key = jax.random.split(key)
            logits = jnp.where(state.inner.legal_action_mask, 0, -jnp.inf)
            is_agents = state.inner.current_player == 0
            action = jnp.where(is_agents, action, jax.random.categorical(move_key, logits))
        return self._play(key, state, action, paid=0)

    def render(self, state: GameState, params: None) -> np.ndarray:
        from PIL import Image

        png = from_extra("resvg_py", "render").svg_to_bytes(svg_string=state.inner.to_svg())
        return np.asarray(Image.open(io.BytesIO(bytes(png))).convert("RGB"))

    def _play(self, key: Array, state: GameState, action: Array, paid: Array | int) -> PyTree:
        """Make a move, and return the reward of the player `paid`."""
        inner = self._env.step(state.inner, action, raw_key(key))
        outcome = inner.rewards[paid], inner.terminated, inner.truncated
        return self._observe(inner), state._replace(inner=inner), *outcome, {}

    def _observe(self, inner: PyTree) -> PyTree:
        board = inner.observation
        return {"obs": board, MASK: inner.legal_action_mask} if self._has_mask else board


class SelfPlay(OnePlayer):
    """A zero-sum game for two, in which the policy plays both sides.

    Each observation is that of the player to move, and each reward that of the player who moved.
    """

    is_game = True

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        # Nothing is known of a user's game, so assume that it may hide information.
        self.hides_information = package_of(type(env)) != "pgx" or env.id in _CARD_GAMES

    def step(self, key: Array, state: GameState, action: Array, params: None) -> PyTree:
        return self._play(key, state, action, paid=state.inner.current_player)

    def side_to_move(self, state: GameState) -> Array:
        is_first = state.inner.current_player == state.first_player
        return jnp.where(is_first, 1, -1).astype(jnp.float32)

    def for_evaluation(self, env_params: Any) -> OnePlayer:
        return OnePlayer(self._env)


def adapt(env: Any) -> OnePlayer:
    if env.num_players > 2:
        raise ValueError(f"{env.id} has {env.num_players} players, and self-play is for two.")
    return SelfPlay(env) if env.num_players == 2 else OnePlayer(env)
