"""Gymnasium environments, which live in Python. The compiled program steps them by callback.

A training state can't hold Python objects. So a `_Pool` keeps the environments, and the state holds
a *ticket* of four integers: a handle that finds them in the pool, a counter, and two words of seed.
Each callback takes a ticket and returns the next one, with the counter advanced. That orders the
callbacks, and shows when a state is stale, as it is after a resume or when it is run twice.

Here an *agent* is one of the independent learners under `vmap`. Each has its own environments.
"""

import logging
import secrets
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.buffer_callback import buffer_callback

from purejaxppo.agent.distributions import masked
from purejaxppo.agent.mixed import legal_outputs
from purejaxppo.agent.observations import Field
from purejaxppo.core.types import ActorOutput, EnvBatch, PyTree
from purejaxppo.envs.spaces import check_mask, read_actions, read_observations, with_dtypes
from purejaxppo.envs.spec import EnvSpec, Outcome
from purejaxppo.util.digests import digest
from purejaxppo.util.errors import refuse_if_new, unknown_name
from purejaxppo.util.signals import Interrupts

_HANDLE, _COUNTER, _SEED = 0, 1, slice(2, 4)  # the positions in a ticket
_STEPS_TO_COMPARE = 64  # of random play, to tell whether two environments behave alike
_STEPS_TO_FIND_INFO = 2000  # of random play beyond one whole episode, to meet `log_info` entries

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


class _Pool:
    """The environments of all agents. `start`, `resume` and `step` work on one agent's arrays."""

    def __init__(self, spec: "HostSpec") -> None:
        self._adapter, self._fields, self._logged = spec.env, spec.observations.fields, spec.logged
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
        # Nothing tells the pool when a state is dropped. So it keeps room for each agent's training
        # and two evaluations, and beyond that closes the least recently used environments.
        while len(self._live) > 3 * self._most_agents + 8:
            self._live.popitem(last=False)[1].close()
        return np.array([handle, *ticket[_COUNTER:]], np.uint32), _flat(self._fields, obs)

    def resume(self, count: int, ticket: np.ndarray) -> PyTree:
        """Return the ticket, the observations, and whether the episodes under way are lost."""
        if is_lost := self._find(ticket) is None:
            if ticket[_COUNTER] and not self._has_warned:
                self._has_warned = True
                _log.warning("A state doesn't hold Gymnasium's environments, so episodes restart.")
            ticket = self.start(count, ticket)[0]
        live = self._live[int(ticket[_HANDLE])]
        return _next(ticket, live), _flat(self._fields, live.obs), np.bool_(is_lost)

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
            logged = [_entry(info, name) for name in self._logged]
            numbers[row] = _number(reward, "the reward"), *map(bool, ends), *logged
            if any(ends):
                ended.append(row)
        obs = final = _flat(self._fields, live.obs)  # before a reset can overwrite their arrays
        if not restart:
            live.finished.update(ended)
        elif ended:
            for row in ended:
                live.obs[row] = self._adapter.reset(live.envs[row])[0]
            obs = _flat(self._fields, live.obs)
        return _next(ticket, live), obs, final, numbers.T

    def _find(self, ticket: np.ndarray) -> _Live | None:
        """Return the ticket's environments, or None if the ticket is stale or unknown."""
        live = self._live.get(handle := int(ticket[_HANDLE]))
        if live is None or live.counter != ticket[_COUNTER]:
            return None
        self._live.move_to_end(handle)
        return live


def _flat(fields: Sequence[Field], observations: Sequence[PyTree]) -> list[np.ndarray]:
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


def _number(value: Any, what: str) -> float:
    try:
        return value if isinstance(value, float) else float(np.asarray(value).item())
    except (TypeError, ValueError):
        raise ValueError(f"Expected {what} to be one number, but it is {value!r}.") from None


def _entry(info: Mapping[str, Any], name: str) -> Any:
    """Return the number at a path such as `a/b`, or NaN if this step's `info` has none."""
    value = dict(_entries(info)).get(name) if name not in info else info[name]
    return np.nan if value is None else _number(value, f"the log_info entry {name!r}")


def _entries(info: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the path and the value of every entry of a nested `info`."""
    for key, value in info.items():
        if isinstance(value, Mapping):
            yield from _entries(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


def _close_all(live: Mapping[int, _Live]) -> None:
    for one in live.values():
        one.close()


@dataclass(frozen=True, eq=False)
class HostSpec(EnvSpec):
    """The spec of a Gymnasium environment. The `state` of its `EnvBatch` is a ticket."""

    env: Any  # a `GymnasiumAdapter`, whose `reset` and `step` work on Python objects

    on_host = True

    def __post_init__(self) -> None:
        if self.logged:
            _check_logged(self)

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
        # Each array that a callback returns costs time, so the small ones are packed into one.
        numbers = jax.ShapeDtypeStruct((3 + len(self.logged), len(keys)), jnp.float32)
        step = partial(self._pool.step, restart=restart)
        ticket, obs, final, (reward, terminated, truncated, *logged) = self._call(
            step, len(keys), lambda x: [x, x, numbers], envs.state, actions
        )
        info = dict(zip(self.logged, logged, strict=True))
        outcome = Outcome(reward, terminated != 0, truncated != 0, tuple(final), info)
        return EnvBatch(tuple(obs), ticket), outcome

    def for_evaluation(self, env_params: Any = None) -> "HostSpec":
        return self

    def info_numbers(self) -> list[str]:
        with closing(self.env.make()) as env:
            steps = _random_play(self, env, _STEPS_TO_FIND_INFO + (self.time_limit or 0))
            seen = {name: value for _, info in steps for name, value in _entries(info)}
        is_number = (bool, int, float, np.number, np.bool_, np.ndarray)
        return [name for name, x in seen.items() if isinstance(x, is_number) and np.size(x) == 1]

    def fingerprint(self) -> list[Any]:
        """Return the time limit, the wrappers, and a digest of random play if that repeats."""
        digests, callers_state = [], np.random.get_state()
        for _ in range(2):
            np.random.seed(0)  # many environments draw from NumPy's global generator
            digests.append(digest(_random_trace(self, self.env.make())))
        np.random.set_state(callers_state)
        first, second = digests
        return [self.time_limit, self.env.wrappers, first if first == second else False]

    @contextmanager
    def original_errors(self) -> Iterator[None]:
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
        """Call a method of the pool from the compiled program.

        Args:
            method: Takes `count` and `arguments`. It returns a ticket, and then its other results.
            count: The number of parallel environments.
            results: Maps the observations' shapes and dtypes to those of the other results.
            *arguments: The ticket, and any further arrays.
        """
        obs = [jax.ShapeDtypeStruct((count, x.size), x.dtype) for x in self.observations.fields]
        types = (jax.ShapeDtypeStruct((4,), jnp.uint32), *results(obs))
        function = partial(self._pool.for_each_agent, partial(method, count))

        def in_place(_: Any, outputs: PyTree, *arguments: PyTree) -> None:
            jax.tree.map(np.copyto, jax.tree.map(np.asarray, outputs), function(*arguments))

        # JAX can't `vmap` an `io_callback` inside a while loop, and a pure callback is enough as
        # the tickets order the calls. On a CPU, `buffer_callback` is much faster still.
        return jax.lax.platform_dependent(
            *arguments,
            cpu=buffer_callback(in_place, types, vmap_method="broadcast_all"),
            default=partial(jax.pure_callback, function, types, vmap_method="broadcast_all"),
        )


def make_host_spec(
    env: Any, make: Callable[[], Any] | None, env_params: Any, squash_actions: bool
) -> HostSpec:
    """Return a Gymnasium environment's spec. Without `make` to build more, `env` is copied."""
    from purejaxppo.envs.suites.gymnasium import USE_A_FACTORY, GymnasiumAdapter

    adapter = GymnasiumAdapter(env, make)
    observations = read_observations(space := adapter.observation_space(None))
    dtypes = tuple(jax.dtypes.canonicalize_dtype(x.find(space).dtype) for x in observations.fields)
    observations = with_dtypes(observations, dtypes).with_mask(adapter.mask)
    with jax.ensure_compile_time_eval():
        actions = read_actions(adapter.action_space(None), squash_actions)
    check_mask(observations, actions)
    spec = HostSpec(
        env=adapter,
        default_params=None,
        base_params=None,
        observations=observations,
        default_actions=actions,
        traceable_actions=False,
        dtypes=lambda _: EnvBatch(tuple(x.dtype for x in observations.fields), None),
        key_impl=None,
    )
    spec.params(env_params)  # which refuses any
    if adapter.copies_may_differ:
        copy, original = _random_trace(spec, adapter.make()), _random_trace(spec, env)
        if not np.allclose(copy, original, equal_nan=True):
            raise ValueError(f"A copy of this {adapter.name} behaves differently. {USE_A_FACTORY}")
    return spec


def _random_trace(spec: HostSpec, env: Any) -> np.ndarray:
    """Return the observations, rewards and ends of a little random play, as one vector."""
    return np.hstack([numbers for numbers, _ in _random_play(spec, env, _STEPS_TO_COMPARE)])


def _check_logged(spec: HostSpec) -> None:
    """Refuse a `log_info` entry that random play doesn't meet, as it is probably misspelt."""
    seen: dict[str, Any] = {}
    with closing(spec.env.make()) as env:
        for _, info in _random_play(spec, env, _STEPS_TO_FIND_INFO + (spec.time_limit or 0)):
            seen.update(_entries(info))
            if seen.keys() >= set(spec.logged):
                break
    for name in spec.logged:
        if name not in seen:
            error = unknown_name("entry of the environment's info", name, seen)
            refuse_if_new(f"{error} If it is only rare, put it in reset's info too.")
        _entry(seen, name)


def _random_play(spec: HostSpec, env: Any, steps: int) -> Iterator[tuple[np.ndarray, Any]]:
    """Play random legal actions from a fixed seed. Yield each step's numbers, and its `info`."""
    adapter, actions, rng = spec.env, spec.default_actions, np.random.default_rng(0)
    zeros: Any = np.zeros((1, actions.size), np.float32)
    reward, ends = 0, [False]
    obs, info = adapter.reset(env, 0)
    for _ in range(steps):
        flat: Any = _flat(spec.observations.fields, [obs])
        yield np.hstack([*flat, [[_number(reward, "the reward"), any(ends)]]])[0], info
        if any(ends):
            (obs, info), ends = adapter.reset(env), [False]
            continue
        with jax.ensure_compile_time_eval():
            legal = legal_outputs(actions, spec.observations, flat)
            actor = ActorOutput(masked(zeros, legal), zeros)
            action = actions.to_env(actions.sample(actor, zeros + rng.normal(size=zeros.shape)))
        (env_action,) = adapter.split_actions(jax.tree.map(np.asarray, action))
        obs, reward, *ends, info = adapter.step(env, env_action)
