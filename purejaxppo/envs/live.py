"""The Python objects of Gymnasium's environments, which `host.py` steps by callback.

A training state can't hold Python objects. So `LiveEnvs` keeps them, and the state holds a *ticket*
of four integers: a handle that finds them, a counter, and two words of seed. Each callback takes a
ticket and returns the next one, with the counter advanced. That orders the callbacks, and shows
when a state is stale, as it is after a resume or when it is run twice.

Here an *agent* is one of the independent learners under `vmap`. Each has its own environments.
"""

import logging
import secrets
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from purejaxppo.agent.observations import Field
from purejaxppo.core.types import PyTree
from purejaxppo.util.signals import Interrupts

_HANDLE, _COUNTER, _SEED = 0, 1, slice(2, 4)  # the positions in a ticket

_log = logging.getLogger(__name__)


@dataclass
class _Live:
    """One agent's parallel environments."""

    envs: list[Any]
    obs: list[PyTree]  # each environment's latest observation
    counter: int  # of the one ticket that is valid for them
    finished: set[int]  # the rows whose episode ended and wasn't restarted

    def close(self) -> None:
        for env in self.envs:
            env.close()


class LiveEnvs:
    """The environments of all agents. `start`, `resume` and `step` work on one agent's arrays."""

    def __init__(self, adapter: Any, fields: Sequence[Field], logged: Sequence[str]) -> None:
        self._adapter, self._fields, self._logged = adapter, fields, logged
        self._live: OrderedDict[int, _Live] = OrderedDict()
        self._most_agents, self._has_warned = 1, False
        self._interrupts = Interrupts()
        self.error: BaseException | None = None
        weakref.finalize(self, _close_all, self._live)

    def for_each_agent(self, method: Callable[..., Any], *arguments: PyTree) -> PyTree:
        """Call `method` for each agent, and stack the results.

        The first argument is the ticket. Under `vmap`, its leading axes are those of the agents.
        """
        # XLA will reuse these buffers, and an environment may keep the action that it was given.
        arguments = jax.tree.map(lambda x: np.asarray(x).copy(), arguments)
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
        """Make and reset `count` environments. Return their ticket and their observations.

        The same seed and counter give the same episodes.
        """
        envs = [self._adapter.make() for _ in range(count)]
        seeds = np.random.SeedSequence(ticket[_COUNTER:].tolist()).generate_state(count).tolist()
        obs = [self._adapter.reset(env, seed)[0] for env, seed in zip(envs, seeds, strict=True)]
        handle = secrets.randbits(32)  # so that a ticket from another process matches none here
        self._live[handle] = _Live(envs, obs, int(ticket[_COUNTER]), set())
        # Nothing says when a state is dropped. So keep room for each agent's training and two
        # evaluations, and beyond that close the least recently used environments.
        while len(self._live) > 3 * self._most_agents + 8:
            self._live.popitem(last=False)[1].close()
        return np.array([handle, *ticket[_COUNTER:]], np.uint32), flat_rows(self._fields, obs)

    def resume(self, count: int, ticket: np.ndarray) -> PyTree:
        """Return the ticket, the observations, and whether the episodes under way are lost."""
        if is_lost := self._find(ticket) is None:
            if ticket[_COUNTER] and not self._has_warned:
                self._has_warned = True
                _log.warning("A state doesn't hold Gymnasium's environments, so episodes restart.")
            ticket = self.start(count, ticket)[0]
        live = self._live[int(ticket[_HANDLE])]
        return _next(ticket, live), flat_rows(self._fields, live.obs), np.bool_(is_lost)

    def step(self, count: int, ticket: np.ndarray, actions: PyTree, *, restart: bool) -> PyTree:
        """Step each environment.

        Returns:
            The next ticket, the observations after any reset, those from before it, and an array
            whose rows are the reward, `terminated`, `truncated` and each logged entry of `info`.
        """
        # Agents that were given one key share a first ticket, which only the first of them can use.
        if self._find(ticket) is None and not ticket[_COUNTER]:
            ticket = self.start(count, ticket)[0]
        if (live := self._find(ticket)) is None:
            # Under `vmap`, an agent whose while loop has ended is still stepped, and JAX discards
            # the result. Its ticket is stale by then.
            obs = [np.zeros((count, x.size), x.dtype) for x in self._fields]
            return ticket, obs, obs, np.full((3 + len(self._logged), count), np.nan, np.float32)
        numbers = np.zeros((count, 3 + len(self._logged)), np.float32)
        ended = []
        for row, action in enumerate(self._adapter.split_actions(actions)):
            if row in live.finished:
                continue
            live.obs[row], reward, *ends, info = self._adapter.step(live.envs[row], action)
            logged = [info_entry(info, name) for name in self._logged]
            numbers[row] = one_number(reward, "the reward"), *map(bool, ends), *logged
            if any(ends):
                ended.append(row)
        obs = final = flat_rows(self._fields, live.obs)  # before a reset can overwrite their arrays
        if not restart:
            live.finished.update(ended)
        elif ended:
            for row in ended:
                live.obs[row] = self._adapter.reset(live.envs[row])[0]
            obs = flat_rows(self._fields, live.obs)
        return _next(ticket, live), obs, final, numbers.T

    def _find(self, ticket: np.ndarray) -> _Live | None:
        """Return the ticket's environments, or None if the ticket is stale or unknown."""
        live = self._live.get(handle := int(ticket[_HANDLE]))
        if live is None or live.counter != ticket[_COUNTER]:
            return None
        self._live.move_to_end(handle)
        return live


def flat_rows(fields: Sequence[Field], observations: Sequence[PyTree]) -> list[np.ndarray]:
    """Return an array for each field, with a row for each observation."""
    arrays = []
    for field in fields:
        given = np.array([field.find(obs) for obs in observations])
        rows = given.astype(field.dtype, copy=False)
        if rows is not given and rows.dtype.kind != "f" and (rows != given).any():
            raise ValueError(
                f"{field.name} holds {given[rows != given][0]}, which is no {rows.dtype}. Give its "
                "space a float dtype."
            )
        arrays.append(rows.reshape(len(observations), field.size))
    return arrays


def _next(ticket: np.ndarray, live: _Live) -> np.ndarray:
    """Issue the next ticket. Each is valid once, so two copies of a state never interfere."""
    live.counter = live.counter % (2**32 - 1) + 1
    return np.array([ticket[_HANDLE], live.counter, *ticket[_SEED]], np.uint32)


def one_number(value: Any, what: str) -> float:
    try:
        return value if isinstance(value, float) else float(np.asarray(value).item())
    except (TypeError, ValueError):
        raise ValueError(f"Expected {what} to be one number, but it is {value!r}.") from None


def info_entry(info: Mapping[str, Any], name: str) -> Any:
    """Return the number at a path such as `a/b`, or NaN if this step's `info` has none."""
    value = dict(info_entries(info)).get(name) if name not in info else info[name]
    return np.nan if value is None else one_number(value, f"the log_info entry {name!r}")


def info_entries(info: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the path and the value of every entry of a nested `info`."""
    for key, value in info.items():
        if isinstance(value, Mapping):
            yield from info_entries(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


def _close_all(live: Mapping[int, _Live]) -> None:
    for one in live.values():
        one.close()
