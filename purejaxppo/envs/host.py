"""The spec of a Gymnasium environment, which the compiled program steps by callback.

The environments themselves are in `live.py`, which also explains the *ticket* that finds them.
"""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.buffer_callback import buffer_callback

from purejaxppo.agent.distributions import masked
from purejaxppo.agent.mixed import legal_outputs
from purejaxppo.core.types import ActorOutput, EnvBatch, PyTree
from purejaxppo.envs.live import LiveEnvs, flat_rows, info_entries, info_entry, one_number
from purejaxppo.envs.spaces import check_mask, read_actions, read_observations, with_dtypes
from purejaxppo.envs.spec import EnvSpec, Outcome
from purejaxppo.util.digests import digest
from purejaxppo.util.errors import refuse_if_new, unknown_name

_STEPS_TO_COMPARE = 64  # of random play, to tell whether two environments behave alike
_STEPS_TO_FIND_INFO = 2000  # of random play beyond one whole episode, to meet `log_info` entries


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
        ticket, obs = self._call(self._live.start, len(keys), lambda x: [x], ticket)
        return EnvBatch(tuple(obs), ticket)

    def resumed(self, envs: EnvBatch) -> tuple[EnvBatch, Array]:
        flag, count = jax.ShapeDtypeStruct((), bool), len(envs.obs[0])
        ticket, obs, is_lost = self._call(self._live.resume, count, lambda x: [x, flag], envs.state)
        return EnvBatch(tuple(obs), ticket), is_lost

    def step(
        self, keys: Array, envs: EnvBatch, actions: PyTree, params: PyTree, *, restart: bool = True
    ) -> tuple[EnvBatch, Outcome]:
        # Each array that a callback returns costs time, so the small ones are packed into one.
        numbers = jax.ShapeDtypeStruct((3 + len(self.logged), len(keys)), jnp.float32)
        step = partial(self._live.step, restart=restart)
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
            seen = {name: value for _, info in steps for name, value in info_entries(info)}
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
            error, self._live.error = self._live.error, None
            if error is None:
                raise
            raise error from None

    @cached_property
    def _live(self) -> LiveEnvs:
        return LiveEnvs(self.env, self.observations.fields, self.logged)

    def _call(
        self, method: Callable[..., Any], count: int, results: Callable[..., Any], *arguments: Any
    ) -> Any:
        """Call a method of `LiveEnvs` from the compiled program.

        Args:
            method: Takes `count` and `arguments`. It returns a ticket, and then its other results.
            count: The number of parallel environments.
            results: Maps the observations' shapes and dtypes to those of the other results.
            *arguments: The ticket, and any further arrays.
        """
        obs = [jax.ShapeDtypeStruct((count, x.size), x.dtype) for x in self.observations.fields]
        types = (jax.ShapeDtypeStruct((4,), jnp.uint32), *results(obs))
        function = partial(self._live.for_each_agent, partial(method, count))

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
            seen.update(info_entries(info))
            if seen.keys() >= set(spec.logged):
                break
    for name in spec.logged:
        if name not in seen:
            error = unknown_name("entry of the environment's info", name, seen)
            refuse_if_new(f"{error} If it is only rare, put it in reset's info too.")
        info_entry(seen, name)


def _random_play(spec: HostSpec, env: Any, steps: int) -> Iterator[tuple[np.ndarray, Any]]:
    """Play random legal actions from a fixed seed. Yield each step's numbers, and its `info`."""
    adapter, actions, rng = spec.env, spec.default_actions, np.random.default_rng(0)
    zeros: Any = np.zeros((1, actions.size), np.float32)
    reward, ends = 0, [False]
    obs, info = adapter.reset(env, 0)
    for _ in range(steps):
        flat: Any = flat_rows(spec.observations.fields, [obs])
        yield np.hstack([*flat, [[one_number(reward, "the reward"), any(ends)]]])[0], info
        if any(ends):
            (obs, info), ends = adapter.reset(env), [False]
            continue
        with jax.ensure_compile_time_eval():
            legal = legal_outputs(actions, spec.observations, flat)
            actor = ActorOutput(masked(zeros, legal), zeros)
            action = actions.to_env(actions.sample(actor, zeros + rng.normal(size=zeros.shape)))
        (env_action,) = adapter.split_actions(jax.tree.map(np.asarray, action))
        obs, reward, *ends, info = adapter.step(env, env_action)
