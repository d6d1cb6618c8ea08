"""JaxMARL. All agents share one network, so their spaces are padded to the largest."""

import copy
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import redirect_stderr, redirect_stdout, suppress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from purejaxppo.agent.distributions import ActionArray, BoxActions
from purejaxppo.agent.observations import MASK, PRIVILEGED
from purejaxppo.core.types import PyTree
from purejaxppo.envs.check import call
from purejaxppo.envs.protocol import Team
from purejaxppo.envs.spaces import Box, Discrete, read_actions
from purejaxppo.envs.suites.shared import raw_key
from purejaxppo.envs.wrappers import copied
from purejaxppo.util.errors import unknown_name

# Importing JaxMARL prints, and then resets stdout and stderr, which would silence a notebook.
with redirect_stdout(None), redirect_stderr(sys.stderr):
    import jaxmarl
    from jaxmarl import environments as games
    from jaxmarl.environments.smax.heuristic_enemy_smax_env import EnemySMAX
    from jaxmarl.environments.smax.smax_env import MAP_NAME_TO_SCENARIO

_MABRAX = games.mabrax.MABraxEnv if games.MABRAX_AVAILABLE else ()


def names() -> list[str]:
    return list(jaxmarl.registered_envs)


def build(name: str, **kwargs: Any) -> Any:
    if name == "overcooked":
        _look_up(kwargs, "layout", games.overcooked_layouts)
    if name.endswith("SMAX"):
        if "map_name" in kwargs:  # as JaxMARL's configs call it
            kwargs["scenario"] = kwargs.pop("map_name")
        _look_up(kwargs, "scenario", MAP_NAME_TO_SCENARIO)
    try:
        return jaxmarl.make(name, **kwargs)
    except ImportError as error:
        raise ValueError(str(error)) from error


def _look_up(kwargs: dict[str, Any], argument: str, by_name: Mapping[str, Any]) -> None:
    """If `kwargs[argument]` is a name, replace it by the object of that name."""
    if isinstance(name := kwargs.get(argument), str):
        if name not in by_name:
            raise unknown_name(argument, name, by_name)
        kwargs[argument] = by_name[name]


class TeamState(NamedTuple):
    inner: PyTree
    time: Array
    out: Array  # for each agent, whether it is done while others play on


class JaxMARLAdapter(Team):
    """A JaxMARL environment as a `Team`.

    An agent that is done before the others sees zeros until all are done, and is still credited
    with any reward that it gets meanwhile.
    """

    def __init__(self, env: Any) -> None:
        if not all(isinstance(name, str) for name in env.agents):
            raise ValueError(
                f"{type(env).__name__} numbers its agents, and doesn't give each an entry in a "
                "dict, as JaxMARL's interface says."
            )
        if not _plays_by_step_env(env):
            raise ValueError(
                f"env is wrapped in {type(env).__name__}, or that class overrides step. The "
                "trainer calls step_env, and batches, logs and resets episodes itself. Pass the "
                "bare environment, from jaxmarl.make, with the whole task in step_env."
            )
        self._env, self.agent_names, self.size = env, list(env.agents), len(env.agents)
        self.name, self.time_limit = type(env).__name__, _longest_episode(env)
        self._spaces = [env.action_space(name) for name in self.agent_names]
        with jax.ensure_compile_time_eval():
            self._space, self._rescales = _shared_space(self._spaces)
        if isinstance(self._space, tuple):
            self.action_array = ActionArray((len(self._space),), "int32")
        elif self._rescales:
            self.action_array = ActionArray(self._space.shape, "float32", bounds=self._bounds())
        self._is_central, self._step_env = False, _without_resets(env).step_env
        state = call(self.name, "reset", jax.eval_shape, env.reset, jax.random.PRNGKey(0))[1]
        self._longer = _with_later_limit(env, state)

    def with_central_critic(self) -> "JaxMARLAdapter":
        central = copy.copy(self)
        central._is_central = True
        return central

    def observation_space(self, params: None) -> PyTree:
        # JaxMARL's declared spaces often have other shapes and bounds than its observations.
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
        by_name = {
            name: self._action_of(index, actions) for index, name in enumerate(self.agent_names)
        }
        arguments, time = (raw_key(key), state.inner, by_name), state.time + 1
        obs, inner, rewards, dones, info = self._step_env(*arguments)
        info = {name: self._by_agent(value) for name, value in info.items()}
        reward, over = self._stacked(rewards), jnp.any(dones["__all__"])

        # `finished` has the agents that are done for another reason than the time limit.
        if (flag := info.get("truncation", info.get("truncated"))) is not None:
            is_cut = jnp.ravel(flag) != 0
            truncated, finished = over & is_cut.any(), self._stacked(dones) & ~is_cut
        elif self._longer is not None:
            # An end is a termination if a later limit would end it too, or change the reward.
            _, _, later_rewards, later_dones, _ = self._longer.step_env(*arguments)
            pays_alike = jnp.allclose(reward, self._stacked(later_rewards))
            truncated = over & ~jnp.any(later_dones["__all__"]) & pays_alike
            finished = self._stacked(later_dones)
        else:
            truncated = over & (time >= (self.time_limit or np.inf))
            finished = self._stacked(dones) & ~truncated
        terminated = over & ~truncated

        state = TeamState(inner, time, state.out | (finished & ~terminated))
        ends = jnp.full(self.size, terminated), jnp.full(self.size, truncated)
        info["reward"] = {name: rewards[name] for name in self.agent_names}
        return self._observe(obs, state), state, reward, *ends, info

    def draw(self, states: Sequence[TeamState], params: None) -> Iterator[Any]:
        inner = [state.inner for state in states]
        if isinstance(self._env, games.SimpleMPE):
            from jaxmarl.environments.mpe.mpe_visualizer import MPEVisualizer

            with redirect_stdout(sys.stderr):
                visualizer = MPEVisualizer(self._env, inner)
            for frame in range(len(inner)):
                visualizer.update(frame)
                yield visualizer.fig
        elif isinstance(self._env, games.Overcooked):
            with redirect_stdout(sys.stderr):
                from jaxmarl.viz.overcooked_visualizer import OvercookedVisualizer

            pad = self._env.agent_view_size - 2
            for state in inner:
                yield OvercookedVisualizer._render_grid(
                    np.asarray(state.maze_map[pad:-pad, pad:-pad]),
                    agent_dir_idx=state.agent_dir_idx,
                    agent_inv=state.agent_inv,
                )
        else:
            raise ValueError(f"{self.name} can't be drawn. Of JaxMARL, MPE and overcooked can.")

    def _observe(self, obs: Mapping[str, PyTree], state: TeamState) -> PyTree:
        seen = _padded([obs[name] for name in self.agent_names])
        is_out = jnp.expand_dims(state.out, range(1, seen.ndim))
        found = {
            "obs": jnp.where(is_out, jnp.zeros_like(seen), seen),
            "agent": jnp.arange(self.size),
        }
        if not hasattr(self._space, "low") and (mask := self._mask(obs, state.inner)) is not None:
            found[MASK] = mask
        if self._is_central:
            found[PRIVILEGED] = jnp.tile(found["obs"].ravel(), (self.size, 1))
        return found

    def _mask(self, obs: Mapping[str, PyTree], inner: PyTree) -> PyTree:
        """Return the legal actions, or None if all agents can always take all of them."""
        legal = _listed_actions(self._env, inner) | {
            name: obs[name][MASK]
            for name in self.agent_names
            if isinstance(obs[name], Mapping) and MASK in obs[name]
        }
        size_of_all = read_actions(self._space).size
        sizes = [int(getattr(space, "n", size_of_all)) for space in self._spaces]
        if not legal and min(sizes) == size_of_all:
            return None
        masks = [
            legal.get(x, np.ones(size)) for x, size in zip(self.agent_names, sizes, strict=True)
        ]
        return jax.tree.map(lambda *of_agents: _padded([*of_agents]).astype(bool), *masks)

    def _bounds(self) -> tuple[float, ...]:
        """Return all agents' lower bounds and then their upper ones, for `ActionArray`."""
        with jax.ensure_compile_time_eval():
            boxes: list[Any] = [read_actions(space) for space in self._spaces]
            sides = [_padded([getattr(x, side).ravel() for x in boxes]) for side in ("low", "high")]
        return tuple(np.ravel(sides).tolist())

    def _action_of(self, index: int, actions: PyTree) -> Array:
        """Return one agent's action, without padding and within that agent's bounds."""
        if isinstance(actions, tuple):
            return jnp.stack([part[index] for part in actions])
        if not isinstance(box := read_actions(self._spaces[index]), BoxActions):
            return jnp.asarray(actions[index])
        action = jnp.ravel(actions[index])[: box.size]
        return box.to_env(action) if self._rescales else action.reshape(box.shape)

    def _stacked(self, by_name: Mapping[str, Any]) -> Array:
        return jnp.stack([jnp.squeeze(by_name[name]) for name in self.agent_names])

    def _by_agent(self, value: Any) -> Any:
        """Stack an entry of `info` if it is a dict with a value for each agent."""
        is_for_each = isinstance(value, Mapping) and all(name in value for name in self.agent_names)
        return _padded([value[name] for name in self.agent_names]) if is_for_each else value


def _padded(values: list[PyTree]) -> Array:
    """Stack the agents' values. Unless all are arrays of one shape, flatten and zero-pad each."""
    if not any(isinstance(x, Mapping) for x in values) and len(set(map(jnp.shape, values))) == 1:
        return jnp.stack(values)
    vectors = [ravel_pytree(value)[0] for value in values]
    return jnp.stack([jnp.pad(x, (0, max(map(len, vectors)) - len(x))) for x in vectors])


def _shared_space(spaces: list[Any]) -> tuple[Any, bool]:
    """Return the space that the policy acts in, and whether each agent must rescale its action."""
    if all(hasattr(space, "n") for space in spaces):
        return Discrete(max(int(space.n) for space in spaces)), False
    if all(hasattr(space, "low") for space in spaces):
        return _shared_box(spaces)
    sizes = {tuple(map(int, getattr(space, "num_categories", ()))) for space in spaces}
    if len(sizes) == 1 and () not in sizes:
        return tuple(map(Discrete, sizes.pop())), False
    raise ValueError(
        "The agents share one network, so their actions must be all Discrete, all Box, or the same "
        f"MultiDiscrete, not {', '.join(type(space).__name__ for space in spaces)}."
    )


def _shared_box(spaces: list[Any]) -> tuple[Any, bool]:
    """Return the widest `Box` if the agents' bounds agree, or else one that each rescales."""
    boxes: list[Any] = [read_actions(space) for space in spaces]
    bounds = [np.array([box.low, box.high]).reshape(2, -1) for box in boxes]
    longest = max(bounds, key=np.size)
    shape = longest.shape[1:]
    if not all(np.array_equal(x, longest[:, : x.shape[1]]) for x in bounds):
        bound = 1 if all(box.bounded.all() for box in boxes) else np.inf
        return Box(-bound, bound, shape), True
    is_one_shape = len({box.shape for box in boxes}) == 1
    return spaces[0] if is_one_shape else Box(longest[0], longest[1], shape), False


def _plays_by_step_env(env: Any) -> bool:
    """Say whether `step_env` is the whole task: no wrapper or subclass overrides only `step`."""
    methods = (vars(kind).keys() & {"step", "step_env"} for kind in type(env).__mro__)
    return "step_env" in next(filter(None, methods), ())


def _listed_actions(env: Any, state: PyTree) -> dict[str, PyTree]:
    """Return each agent's legal actions, if one of JaxMARL's two methods gives them."""
    if not isinstance(env, games.JaxNav):  # whose method is a stub
        for method in ("get_avail_actions", "get_legal_moves"):
            with suppress(NotImplementedError):
                if hasattr(env, method):
                    return dict(getattr(env, method)(state))
    return {}


def _longest_episode(env: Any) -> int | None:
    """Return the most steps in an episode, or None if that is not known."""
    if isinstance(env, _MABRAX):
        return math.ceil(env.episode_length / env.action_repeat)
    if isinstance(env, games.CoinGame):
        return int(env.num_inner_steps * env.num_outer_steps)
    if isinstance(env, games.SimpleMPE | games.SMAX | EnemySMAX):
        return int(env.max_steps + 1)  # they look at the clock before they advance it
    return getattr(env, "max_steps", None)


def _without_resets(env: Any) -> Any:
    """Take off MABrax's reset inside `step_env`, which loses the final observation."""
    return copied(env, env=env.env.env) if isinstance(env, _MABRAX) and env.auto_reset else env


def _with_later_limit(env: Any, state: PyTree) -> Any:
    """Return a copy whose `max_steps` is one higher, or None if `step_env` doesn't depend on it."""
    with suppress(AttributeError, TypeError, ValueError):  # no `max_steps`, or it sets a shape
        later = {"max_steps": env.max_steps + 1}
        later = {"_env": copied(env._env, **later)} if isinstance(env, EnemySMAX) else later
        longer, key = copied(env, **later), jax.random.PRNGKey(0)
        spaces = {name: env.action_space(name) for name in env.agents}
        actions = {name: jnp.zeros(space.shape, space.dtype) for name, space in spaces.items()}
        steps = {str(jax.make_jaxpr(x.step_env)(key, state, actions)) for x in (env, longer)}
        if len(steps) == 2:
            return longer
    return None


adapt = JaxMARLAdapter
