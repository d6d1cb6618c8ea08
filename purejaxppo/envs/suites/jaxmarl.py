"""JaxMARL. All agents share one network, so their spaces are padded to the largest."""

import copy
import math
import sys
from collections.abc import Mapping
from contextlib import redirect_stderr, redirect_stdout, suppress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from purejaxppo.agent.observations import MASK, PRIVILEGED
from purejaxppo.core.types import PyTree
from purejaxppo.envs.check import call
from purejaxppo.envs.spaces import Box, Discrete
from purejaxppo.envs.suites.shared import raw_key
from purejaxppo.envs.teams import Team

# Its import prints, and then resets both streams, which would cut a notebook off from them.
with redirect_stdout(None), redirect_stderr(sys.stderr):
    import jaxmarl


def names() -> list[str]:
    return list(jaxmarl.registered_envs)


def build(name: str, **kwargs: Any) -> Any:
    if name == "overcooked" and isinstance(layout := kwargs.get("layout"), str):
        kwargs["layout"] = jaxmarl.environments.overcooked.overcooked_layouts[layout]
    try:
        return jaxmarl.make(name, **kwargs)
    except ImportError as error:
        raise ValueError(str(error)) from error


class TeamState(NamedTuple):
    inner: PyTree
    time: Array
    out: Array  # for each agent, whether it is done while others play on


class JaxMARLAdapter(Team):
    """An agent that is done early sees zeros until all are, and keeps what it is paid meanwhile."""

    def __init__(self, env: Any) -> None:
        if not hasattr(type(env), "step_env"):
            raise ValueError(
                f"env is wrapped in {type(env).__name__}, but the trainer batches, logs and resets "
                "episodes itself. Pass the bare environment, from jaxmarl.make."
            )
        if not all(isinstance(name, str) for name in env.agents):
            raise ValueError(
                f"{type(env).__name__} numbers its agents, and doesn't give each an entry in a "
                "dict, as JaxMARL's interface says."
            )
        self._env, self._names, self.size = env, list(env.agents), len(env.agents)
        self.name, self.time_limit = type(env).__name__, getattr(env, "max_steps", None)
        self._spaces = [env.action_space(name) for name in self._names]
        self._space, self._is_central, self._has_mask = _shared_space(self._spaces), False, False
        state = call(env, "reset", jax.eval_shape, env.reset, jax.random.PRNGKey(0))[1]
        with suppress(NotImplementedError):
            jax.eval_shape(env.get_avail_actions, state)
            self._has_mask = isinstance(self._space, Discrete)

    def with_central_critic(self) -> "JaxMARLAdapter":
        central = copy.copy(self)
        central._is_central = True
        return central

    def observation_space(self, params: None) -> PyTree:
        """The declared spaces often have other shapes and bounds than the observations."""
        shapes = jax.eval_shape(self.reset, jax.random.key(0), None)[0]
        spaces = jax.tree.map(lambda x: Box(-np.inf, np.inf, x.shape[1:]), shapes)
        return spaces | {"agent": Discrete(self.size)}

    def action_space(self, params: None) -> Any:
        return self._space

    def reset(self, key: Array, params: None) -> tuple[PyTree, TeamState]:
        obs, inner = self._env.reset(raw_key(key))
        state = TeamState(inner, jnp.int32(0), jnp.zeros(self.size, bool))
        return self._observe(obs, state), state

    def step(self, key: Array, state: TeamState, actions: PyTree, params: None) -> PyTree:
        own = {name: self._own_action(index, actions) for index, name in enumerate(self._names)}
        obs, inner, rewards, dones, info = self._env.step_env(raw_key(key), state.inner, own)
        over, done, time = jnp.ravel(dones["__all__"])[0], self._stacked(dones), state.time + 1
        at_limit = time >= (self.time_limit or np.inf)
        state = TeamState(inner, time, state.out | (done & ~over))
        ends = (jnp.full(self.size, over & flag) for flag in (~at_limit, at_limit))
        paid = {name: rewards[name] for name in self._names}
        info = {name: self._by_agent(value) for name, value in info.items()} | {"reward": paid}
        return self._observe(obs, state), state, self._stacked(rewards), *ends, info

    def draw(self, states: list[TeamState]) -> Any:
        inner = [state.inner for state in states]
        if isinstance(self._env, jaxmarl.environments.SimpleMPE):
            from jaxmarl.environments.mpe.mpe_visualizer import MPEVisualizer

            visualizer = MPEVisualizer(self._env, inner)
            return (visualizer.update(frame) or visualizer.fig for frame in range(len(inner)))
        if isinstance(self._env, jaxmarl.environments.Overcooked):
            from jaxmarl.viz.overcooked_visualizer import OvercookedVisualizer

            pad, picture = self._env.agent_view_size - 2, OvercookedVisualizer._render_grid
            return (
                picture(
                    np.asarray(x.maze_map[pad:-pad, pad:-pad]),
                    agent_dir_idx=x.agent_dir_idx,
                    agent_inv=x.agent_inv,
                )
                for x in inner
            )
        raise ValueError(f"{self.name} can't be drawn. Of JaxMARL, MPE and overcooked can.")

    def _observe(self, obs: Mapping[str, PyTree], state: TeamState) -> PyTree:
        seen = _padded([obs[name] for name in self._names])
        is_out = jnp.expand_dims(state.out, range(1, seen.ndim))
        found = {
            "obs": jnp.where(is_out, jnp.zeros_like(seen), seen),
            "agent": jnp.arange(self.size),
        }
        sizes = [getattr(space, "n", 0) for space in self._spaces]
        if self._has_mask:
            legal = self._env.get_avail_actions(state.inner)
            found[MASK] = _padded([legal[name] for name in self._names]).astype(bool)
        elif len(set(sizes)) > 1:
            found[MASK] = jnp.arange(max(sizes)) < jnp.array(sizes)[:, None]
        if self._is_central:
            found[PRIVILEGED] = jnp.tile(found["obs"].ravel(), (self.size, 1))
        return found

    def _own_action(self, index: int, actions: PyTree) -> Array:
        space = self._spaces[index]
        if isinstance(actions, tuple):
            return jnp.stack([part[index] for part in actions])
        if not hasattr(space, "low") or self._space is self._spaces[0]:
            return jnp.asarray(actions[index])
        share = (actions[index, : math.prod(space.shape)].reshape(space.shape) + 1) / 2
        return jnp.asarray(space.low + share * (space.high - space.low))

    def _stacked(self, by_name: Mapping[str, Any]) -> Array:
        return jnp.stack([jnp.squeeze(by_name[name]) for name in self._names])

    def _by_agent(self, value: Any) -> Any:
        is_for_each = isinstance(value, Mapping) and all(name in value for name in self._names)
        return _padded([value[name] for name in self._names]) if is_for_each else value


def _padded(values: list[PyTree]) -> Array:
    """Stack them. Unless they are arrays of one shape, each becomes a vector that ends in zeros."""
    if not any(isinstance(x, Mapping) for x in values) and len(set(map(jnp.shape, values))) == 1:
        return jnp.stack(values)
    vectors = [ravel_pytree(value)[0] for value in values]
    return jnp.stack([jnp.pad(x, (0, max(map(len, vectors)) - len(x))) for x in vectors])


def _shared_space(spaces: list[Any]) -> Any:
    are_alike = len({repr(vars(space)) for space in spaces}) == 1
    if all(hasattr(space, "n") for space in spaces):
        return Discrete(max(int(space.n) for space in spaces))
    if all(hasattr(space, "low") for space in spaces):
        return spaces[0] if are_alike else Box(-1, 1, (max(math.prod(x.shape) for x in spaces),))
    if are_alike and hasattr(spaces[0], "num_categories"):
        return tuple(Discrete(int(size)) for size in spaces[0].num_categories)
    raise ValueError(
        "The agents share one network, so their actions must be all Discrete, all Box, or the same "
        f"MultiDiscrete, not {', '.join(type(space).__name__ for space in spaces)}."
    )


adapt = JaxMARLAdapter
