"""Domain randomisation: parameters of its own for each episode."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import compress
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.interpreters.partial_eval import dce_jaxpr

from purejaxppo.agent.observations import PRIVILEGED
from purejaxppo.config import Range
from purejaxppo.config.ranges import value_at
from purejaxppo.core.types import PyTree
from purejaxppo.envs.check import resets_itself
from purejaxppo.envs.params import as_arrays, field_named, fields_of, is_whole, override_params
from purejaxppo.envs.spaces import Box, parts_of
from purejaxppo.envs.spec import EnvSpec
from purejaxppo.util.errors import name_of, refuse_if_new, summarize


class Randomizer(Protocol):
    replaces: tuple[str, ...]  # the fields that it draws anew, whatever their values were

    def draw(self, key: Array, params: PyTree) -> dict[str, PyTree]:
        """Return the values for an episode, by the name of their field."""

    def applied(self, params: PyTree, drawn: dict[str, PyTree]) -> PyTree: ...


class RandomizedState(NamedTuple):
    inner: PyTree
    drawn: dict[str, PyTree]


class Randomized:
    """The trainer resets it, since the environment's own reset would keep the old values."""

    auto_reset = False

    def __init__(self, spec: EnvSpec, randomizer: Randomizer, privileged: bool) -> None:
        env = self.wrapped = spec.env
        self.default_params, self._randomizer = spec.default_params, randomizer
        self._privileged, self._held = privileged, frozenset[str]()
        self.action_space = env.action_space
        self.time_limit = getattr(env, "time_limit", None)
        self.info_reduction = getattr(env, "info_reduction", "last")
        self._unset = {name: fields_of(spec.default_params)[name] for name in randomizer.replaces}

    def check_config(self, env_params: Any, own_params: PyTree) -> None:
        """Refuse a config that names a drawn field, or changes it from the environment's own."""
        if len(fields_of(env_params)) < len(fields_of(self.default_params)):  # not a whole object
            self.check_not_drawn(fields_of(env_params))
        own = fields_of(self.default_params if own_params is None else own_params)
        with jax.ensure_compile_time_eval():
            same = {x: own[x] is y or _are_equal(own[x], y) for x, y in self._unset.items()}
        self.check_not_drawn(x for x, y in same.items() if isinstance(y, jax.core.Tracer) or not y)

    def check_not_drawn(self, names: Iterable[str]) -> None:
        """A draw would take the place of a value that the user gave."""
        for name in names:
            if field_named(name, fields_of(self.default_params)) in self._unset.keys() - self._held:
                refuse_if_new(f"{name} is both in env_params and randomised. Keep one of them.")

    def for_evaluation(self, env_params: Any) -> "Randomized":
        holding, fields = copy.copy(self), fields_of(self.default_params)
        holding._held = frozenset(field_named(name, fields) for name in fields_of(env_params))
        return holding

    def observation_space(self, params: PyTree) -> PyTree:
        space = self.wrapped.observation_space(params)
        if not self._privileged:
            return space
        drawn = jax.eval_shape(self._randomizer.draw, jax.random.key(0), as_arrays(params))
        size = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(drawn))
        parts = parts_of(space)
        return _with_secret(
            parts if isinstance(parts, dict) else space, Box(-np.inf, np.inf, (size,))
        )

    def reset(self, key: Array, params: PyTree) -> tuple[PyTree, RandomizedState]:
        key, draw_key = jax.random.split(key)
        drawn = self._randomizer.draw(draw_key, params)
        for name, value in fields_of(params).items():
            if name in self._held and name in drawn:
                drawn[name] = value
            elif name in self._unset:  # a whole object of parameters may bring a value for it
                is_unset = _are_equal(value, self._unset[name])
                value = optax.tree.cast_like(as_arrays(value), as_arrays(drawn[name]))
                drawn[name] = optax.tree.where(is_unset, drawn[name], value)
        obs, inner = self.wrapped.reset(key, self._randomizer.applied(params, drawn))
        return self._observe(obs, drawn), RandomizedState(inner, drawn)

    def step(self, key: Array, state: RandomizedState, action: PyTree, params: PyTree) -> PyTree:
        own = self.params_of(state, params)
        obs, inner, reward, terminated, truncated, info = self.wrapped.step(
            key, state.inner, action, own
        )
        if resets_itself(self.wrapped):
            ended = jnp.logical_or(terminated, truncated).reshape(())
            obs = optax.tree.where(ended, info.get("final_observation", obs), obs)
        info = {name: value for name, value in info.items() if name != "final_observation"}
        state = state._replace(inner=inner)
        return self._observe(obs, state.drawn), state, reward, terminated, truncated, info

    def params_of(self, state: RandomizedState, params: PyTree) -> PyTree:
        return self._randomizer.applied(params, state.drawn)

    def _observe(self, obs: PyTree, drawn: dict[str, PyTree]) -> PyTree:
        if not self._privileged:
            return obs
        scaled = getattr(self._randomizer, "scaled", lambda drawn: drawn)(drawn)
        values = [jnp.ravel(leaf) for leaf in jax.tree.leaves(scaled)]
        return _with_secret(obs, jnp.concatenate(values, dtype=jnp.float32))


def _are_equal(first: PyTree, second: PyTree) -> Array:
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    return jnp.array([jnp.array_equal(a, b, equal_nan=True) for a, b in pairs]).all()


def _with_secret(obs: PyTree, secret: Any) -> dict[str, Any]:
    parts = dict(obs) if isinstance(obs, Mapping) else {"obs": obs}
    own = {"own": parts[PRIVILEGED]} if PRIVILEGED in parts else {}
    return parts | {PRIVILEGED: {**own, "drawn": secret}}


class _OfFields:
    def applied(self, params: PyTree, drawn: dict[str, PyTree]) -> PyTree:
        return override_params(params, drawn)


class FromRanges(_OfFields):
    """Each entry of an array is drawn apart. A whole number may be either end of its range."""

    def __init__(self, ranges: Mapping[str, Range], params: PyTree) -> None:
        if not (fields := fields_of(params)):
            raise ValueError("randomize needs env_params to draw, and this environment has none.")
        self._ranges = {field_named(name, fields): span for name, span in ranges.items()}
        self.replaces = tuple(self._ranges)
        self._whole = {name for name in self._ranges if is_whole(params, name)}
        traced = {_root(path) for path, _ in jax.tree.leaves_with_path(params)}
        for name, span in self._ranges.items():
            value = fields[name]
            is_number = isinstance(value, int | float) or hasattr(value, "dtype")
            if name not in traced or not is_number or jnp.result_type(value) == jnp.bool:
                raise ValueError(f"randomize can't draw {name}, which is not a traced number.")
            if name in self._whole and math.ceil(span.low) > span.high:
                raise ValueError(f"{name} is a whole number, and there is none in {span}.")

    def draw(self, key: Array, params: PyTree) -> dict[str, PyTree]:
        drawn = {}
        for index, (name, span) in enumerate(sorted(self._ranges.items())):
            like = jnp.asarray(fields_of(params)[name])
            share = jax.random.uniform(jax.random.fold_in(key, index), like.shape, jnp.float32)
            if name not in self._whole:
                drawn[name] = value_at(span, share)
                continue
            low, high = math.ceil(span.low), math.floor(span.high)
            value = jnp.floor(value_at(Range(low, high + 1, span.log), share))
            drawn[name] = jnp.clip(value, low, high).astype(like.dtype)
        return drawn

    def scaled(self, drawn: dict[str, PyTree]) -> dict[str, PyTree]:
        """The critic sees each range as -1 to 1."""
        spans = self._ranges.items()
        return {name: 2 * (drawn[name] - x.low) / (x.high - x.low) - 1 for name, x in spans}


class FromFunction(_OfFields):
    """Only the fields that it changes are kept for each environment."""

    def __init__(self, function: Callable[[Array, PyTree], PyTree], params: PyTree) -> None:
        self._function, self._names = function, list[str]()

        def find_changes(key: Array, before: PyTree) -> None:
            after = fields_of(override_params(before, function(key, copy.copy(before))))
            for name, old in fields_of(before).items():
                shapes = [jax.tree.map(jnp.shape, x) for x in (old, after[name])]
                if shapes[0] != shapes[1]:
                    raise ValueError(f"it gives {name} the shape {shapes[1]}, not {shapes[0]}.")
                pairs = zip(*map(jax.tree.leaves, (old, after[name])), strict=True)
                self._names += [name] * any(a is not b for a, b in pairs)
            if not self._names:
                raise ValueError("it changes nothing.")

        try:
            jax.eval_shape(find_changes, jax.random.key(0), as_arrays(params))
        except Exception as error:
            raise ValueError(
                f"randomize={name_of(function)} must map a key and env_params to new env_params, "
                f"but using it gave {summarize(error)}"
            ) from error
        # A field that the function reads, as to scale it, is the user's to set.
        arrays = as_arrays(params)
        jaxpr = jax.make_jaxpr(partial(self.draw, jax.random.key(0)))(arrays).jaxpr
        _, is_read = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
        read = {_root(path) for path, _ in compress(jax.tree.leaves_with_path(arrays), is_read)}
        self.replaces = tuple(name for name in self._names if name not in read)

    def draw(self, key: Array, params: PyTree) -> dict[str, PyTree]:
        after = fields_of(override_params(params, self._function(key, copy.copy(params))))
        return {name: after[name] for name in self._names}


def _root(path: Any) -> str:
    return jax.tree_util.keystr(path[:1], simple=True)
