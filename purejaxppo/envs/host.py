"""Environments that live in Python, and that the compiled program steps through a callback.

A state holds only a *ticket*: which vector environment is its own, and how far that has got.
"""

import copy
import logging
import secrets
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.buffer_callback import buffer_callback

from purejaxppo.core.types import EnvBatch, PyTree
from purejaxppo.envs.spaces import check_mask, read_actions, read_observations, with_dtypes
from purejaxppo.envs.spec import EnvSpec, Outcome
from purejaxppo.util.signals import Interrupts

_HANDLE, _TURNS, _SEED = 0, 1, slice(2, 4)  # the places in a ticket

_log = logging.getLogger(__name__)


@dataclass
class _Live:
    envs: Any
    obs: list[np.ndarray]
    turns: int


class _Pool:
    """The vector environments of all agents. Its methods take and give one agent's arrays."""

    def __init__(self, spec: "HostSpec") -> None:
        self._adapter, self._fields, self._logged = spec.env, spec.observations.fields, spec.logged
        self._live: OrderedDict[int, _Live] = OrderedDict()
        self._most_agents, self._has_warned = 1, False
        self._interrupts = Interrupts()
        self.error: BaseException | None = None
        weakref.finalize(self, _close_all, self._live)

    def for_each_agent(self, method: Callable[..., Any], *arguments: PyTree) -> PyTree:
        """Under `vmap` the ticket, which comes first, has the agents' axes in front."""
        arguments = jax.tree.map(lambda x: np.asarray(x).copy(), arguments)  # it may keep them
        try:
            with self._interrupts.heeded():
                return self._mapped(method, arguments)
        except BaseException as error:
            self.error = error
            raise

    def _mapped(self, method: Callable[..., Any], arguments: PyTree) -> PyTree:
        if not (axes := arguments[0].shape[:-1]):
            return method(*arguments)
        self._most_agents = max(self._most_agents, arguments[0][..., 0].size)
        each = [method(*jax.tree.map(itemgetter(index), arguments)) for index in np.ndindex(axes)]
        return jax.tree.map(lambda *x: np.stack(x).reshape(axes + x[0].shape), *each)

    def start(self, count: int, ticket: np.ndarray) -> PyTree:
        """The same seed and number of turns give the same episodes."""
        envs = self._adapter.vectorized(count)
        seeds = np.random.SeedSequence(ticket[_TURNS:].tolist()).generate_state(count)
        obs = self._flat(envs.reset(seed=seeds.tolist())[0])
        handle = secrets.randbits(32)  # so that a ticket from another process matches none here
        self._live[handle] = _Live(envs, obs, int(ticket[_TURNS]))
        # No one says when a state is dropped, so room is kept for training and two evaluations.
        while len(self._live) > 3 * self._most_agents + 8:
            self._live.popitem(last=False)[1].envs.close()
        return np.array([handle, *ticket[_TURNS:]], np.uint32), obs

    def resume(self, count: int, ticket: np.ndarray) -> PyTree:
        """Return the ticket, the observations, and whether the episodes under way are lost."""
        if is_lost := self._find(ticket) is None:
            if ticket[_TURNS] and not self._has_warned:
                self._has_warned = True
                _log.warning("A state doesn't hold Gymnasium's environments, so episodes restart.")
            ticket = self.start(count, ticket)[0]
        live = self._live[int(ticket[_HANDLE])]
        return _next(ticket, live), live.obs, np.bool_(is_lost)

    def step(self, count: int, ticket: np.ndarray, actions: PyTree) -> PyTree:
        if self._find(ticket) is None and not ticket[_TURNS]:  # agents with one key share a start
            ticket = self.start(count, ticket)[0]
        if (live := self._find(ticket)) is None:
            # Under `vmap`, an agent whose loop has ended is still asked, and the answer dropped.
            obs = [np.zeros((count, x.size), x.dtype) for x in self._fields]
            return ticket, obs, obs, np.full((3 + len(self._logged), count), np.nan, np.float32)
        obs, reward, terminated, truncated, info = live.envs.step(
            self._adapter.own_actions(actions)
        )
        live.obs = final = self._flat(obs)
        logged = (_entry(info, name, count) for name in self._logged)
        numbers = np.array([reward, terminated, truncated, *logged], np.float32)
        if (ended := terminated | truncated).any():
            live.obs = self._flat(live.envs.reset(options={"reset_mask": ended})[0])
        return _next(ticket, live), live.obs, final, numbers

    def _find(self, ticket: np.ndarray) -> _Live | None:
        live = self._live.get(handle := int(ticket[_HANDLE]))
        if live is None or live.turns != ticket[_TURNS]:
            return None
        self._live.move_to_end(handle)
        return live

    def _flat(self, obs: PyTree) -> list[np.ndarray]:
        return [np.array(x.find(obs), x.dtype).reshape(-1, x.size) for x in self._fields]


def _next(ticket: np.ndarray, live: _Live) -> np.ndarray:
    """Each ticket serves once, so that two copies of a state can't share environments."""
    live.turns = live.turns % (2**32 - 1) + 1
    return np.array([ticket[_HANDLE], live.turns, *ticket[_SEED]], np.uint32)


def _entry(info: Mapping[str, Any], name: str, count: int) -> np.ndarray:
    """It is NaN for an environment whose `info` lacks it at this step."""
    outer, _, inner = name.partition("/")
    if name not in info and isinstance(info.get(outer), Mapping):
        return _entry(info[outer], inner, count)
    return np.where(info.get(f"_{name}", np.zeros(count, bool)), info.get(name, 0), np.nan)


def _close_all(live: Mapping[int, _Live]) -> None:
    for one in live.values():
        one.envs.close()


class HostSpec(EnvSpec):
    def params(self, given: Any, over: PyTree = None) -> None:
        if given is not None:
            raise ValueError("A Gymnasium environment has no env_params. Give it env_kwargs.")

    def reset(self, keys: Array, params: PyTree) -> EnvBatch:
        ticket = jnp.append(jnp.zeros(2, jnp.uint32), jax.random.key_data(keys[0]))
        ticket, obs = self._call(self._pool.start, len(keys), lambda x: [x], ticket)
        return EnvBatch(tuple(obs), ticket)

    def resumed(self, envs: EnvBatch) -> tuple[EnvBatch, Array]:
        flag, count = jax.ShapeDtypeStruct((), bool), len(envs.obs[0])
        ticket, obs, is_lost = self._call(self._pool.resume, count, lambda x: [x, flag], envs.state)
        return EnvBatch(tuple(obs), ticket), is_lost

    def step(
        self, keys: Array, envs: EnvBatch, actions: PyTree, params: PyTree, *, restart: bool = True
    ) -> tuple[EnvBatch, Outcome]:
        # Each array that crosses costs time, so the small ones share one.
        numbers = jax.ShapeDtypeStruct((3 + len(self.logged), len(keys)), jnp.float32)
        ticket, obs, final, (reward, terminated, truncated, *logged) = self._call(
            self._pool.step, len(keys), lambda x: [x, x, numbers], envs.state, actions
        )
        info = dict(zip(self.logged, logged, strict=True))
        outcome = Outcome(reward, terminated != 0, truncated != 0, tuple(final), info)
        return EnvBatch(tuple(obs), ticket), outcome

    @contextmanager
    def own_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception:  # JAX passes on only the text of what a callback raised
            error, self._pool.error = self._pool.error, None
            if error is None:
                raise
            raise error from None

    @cached_property
    def _pool(self) -> _Pool:
        return _Pool(self)

    def _call(
        self, method: Callable[..., Any], count: int, results: Callable[..., Any], *arguments: Any
    ) -> Any:
        """It gives a ticket, and then the `results`, a function of the observations' types."""
        obs = [jax.ShapeDtypeStruct((count, x.size), x.dtype) for x in self.observations.fields]
        types = (jax.ShapeDtypeStruct((4,), jnp.uint32), *results(obs))
        function = partial(self._pool.for_each_agent, partial(method, count))

        def in_place(_: Any, outputs: PyTree, *arguments: PyTree) -> None:
            jax.tree.map(np.copyto, jax.tree.map(np.asarray, outputs), function(*arguments))

        # The tickets order the calls, and JAX can't map an `io_callback` inside a while loop. A
        # CPU shares its buffers, which is much quicker than copying them.
        return jax.lax.platform_dependent(
            *arguments,
            cpu=buffer_callback(in_place, types, vmap_method="broadcast_all"),
            default=partial(jax.pure_callback, function, types, vmap_method="broadcast_all"),
        )


def on_host(
    env: Any, make: Callable[[], Any] | None, env_params: Any, squash_actions: bool
) -> HostSpec:
    """Return a Gymnasium environment's spec. Without `make` to build more, `env` is copied."""
    from purejaxppo.envs.suites.gymnasium import GymnasiumAdapter

    adapter = GymnasiumAdapter(env, make or partial(copy.deepcopy, env))
    observations = read_observations(adapter.observation_space(None))
    dtypes = tuple(field.find(adapter.observation_dtypes()) for field in observations.fields)
    with jax.ensure_compile_time_eval():
        actions = read_actions(adapter.action_space(None), squash_actions)
    check_mask(observations, actions)
    spec = HostSpec(
        env=adapter,
        default_params=None,
        observations=with_dtypes(observations, dtypes),
        default_actions=actions,
        traceable_actions=False,
        dtypes=lambda _: EnvBatch(dtypes, None),
        key_impl=None,
        builds_worlds=False,
    )
    spec.params(env_params)
    return spec
