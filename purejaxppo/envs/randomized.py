"""Domain randomisation: each episode is played under newly drawn params."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.interpreters.partial_eval import dce_jaxpr

from purejaxppo.agent.observations import PRIVILEGED
from purejaxppo.config import Range, Scale
from purejaxppo.config.ranges import value_at
from purejaxppo.core.types import PyTree
from purejaxppo.envs.check import FINAL_OBS
from purejaxppo.envs.drawing import drawer_for
from purejaxppo.envs.model_params import naming
from purejaxppo.envs.params import (
    as_arrays,
    field_named,
    fields_of,
    given_fields,
    is_whole,
    override_params,
)
from purejaxppo.envs.protocol import Wrapper
from purejaxppo.envs.spaces import Box, parts_of
from purejaxppo.envs.spec import EnvSpec
from purejaxppo.util.errors import name_of, refuse_if_new, summarize

Revise = Callable[[Array, dict[str, PyTree]], dict[str, PyTree]]


class Randomizer(ABC):
    """A way to draw an episode's params.

    Attributes:
        names: The fields of the params that `draw` gives.
        replaces: The fields of the params whose value `draw` ignores and replaces.
    """

    names: Sequence[str]
    replaces: tuple[str, ...] = ()

    @abstractmethod
    def draw(self, key: Array, params: PyTree) -> dict[str, PyTree]:
        """Return the values for one episode, by the name of their field."""

    def scaled(self, drawn: dict[str, PyTree], params: PyTree) -> dict[str, PyTree]:
        """Return the drawn values as a privileged critic sees them."""
        return drawn


class RandomizedState(NamedTuple):
    """The wrapped environment's state, and the values that were drawn for this episode."""

    inner: PyTree
    drawn: dict[str, PyTree]


class Randomized(Wrapper):
    """A wrapper that draws new params at every reset.

    Args:
        spec: The environment to wrap.
        randomizer: What draws the values.
        privileged: Whether to add the drawn values to the critic's privileged observation.
        reports_draws: Whether `episode_params` gives them, for the rollout to keep.

    Attributes:
        revise: If it is set, `revise(key, drawn)` gives the values to use in place of each draw.
    """

    auto_reset = False  # the wrapped environment's automatic reset would keep the old values
    revise: Revise | None = None

    def __init__(
        self, spec: EnvSpec, randomizer: Randomizer, privileged: bool, reports_draws: bool = False
    ) -> None:
        env = self.wrapped = spec.env
        self.name, self.default_params = env.name, spec.default_params
        self.time_limit, self.info_reduction = env.time_limit, env.info_reduction
        self.traits = env.traits._replace(has_binary_obs=False)
        self.frames_per_second = env.frames_per_second
        if env.draw or env.render:
            self.draw = self._draw
        self._randomizer, self._privileged = randomizer, privileged
        self._reports_draws = reports_draws
        self._fixed = frozenset[str]()  # the fields that an evaluation sets, which aren't drawn
        # The config's value for each replaced field. In a whole params object it means "draw this".
        self._unset = {name: fields_of(spec.default_params)[name] for name in randomizer.replaces}

    def check_config(self, env_params: Any, base_params: PyTree) -> None:
        """Refuse a config whose `env_params` name a drawn field, or change it from its default."""
        is_whole_object = len(fields_of(env_params)) >= len(fields_of(self.default_params))
        if not is_whole_object:
            self.check_overrides(given_fields(env_params))
        defaults = fields_of(self.default_params if base_params is None else base_params)
        for name, value in self._unset.items():
            with jax.ensure_compile_time_eval():
                is_default = value is defaults[name] or _are_equal(defaults[name], value)
            if isinstance(is_default, jax.core.Tracer) or not is_default:
                self.check_overrides([name])

    def check_overrides(self, names: Collection[str]) -> None:
        """Refuse a value for a drawn field, because the draw would silently replace it."""
        drawn = self._unset.keys() - self._fixed
        self.wrapped.check_overrides(names)
        for name in names:
            if field_named(name, fields_of(self.default_params)) in drawn:
                refuse_if_new(f"{name} is both in env_params and randomised. Keep one of them.")

    def for_evaluation(self, env_params: Any) -> "Randomized":
        """Return a copy that doesn't draw the fields that `env_params` set."""
        env, fields = copy.copy(self), fields_of(self.default_params)
        env._fixed = frozenset(field_named(name, fields) for name in given_fields(env_params))
        return env

    def observation_space(self, params: PyTree) -> PyTree:
        space = self.wrapped.observation_space(params)
        if not self._privileged:
            return space
        drawn = jax.eval_shape(self._randomizer.draw, jax.random.key(0), as_arrays(params))
        size = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(drawn))
        parts = parts_of(space)
        return _with_drawn(
            parts if isinstance(parts, dict) else space, Box(-np.inf, np.inf, (size,))
        )

    def reset(self, key: Array, params: PyTree) -> tuple[PyTree, RandomizedState]:
        key, draw_key = jax.random.split(key)
        drawn = self._randomizer.draw(draw_key, params)
        for name, value in fields_of(params).items():
            if name in self._fixed and name in drawn:
                drawn[name] = value
            elif name in self._unset:  # a whole params object may have another value, which holds
                is_unset = _are_equal(value, self._unset[name])
                value = optax.tree.cast_like(as_arrays(value), as_arrays(drawn[name]))
                drawn[name] = optax.tree.where(is_unset, drawn[name], value)
        if self.revise:
            drawn = self.revise(draw_key, drawn)
        obs, inner = self.wrapped.reset(key, override_params(params, drawn))
        return self._observe(obs, drawn, params), RandomizedState(inner, drawn)

    def step(self, key: Array, state: RandomizedState, action: PyTree, params: PyTree) -> PyTree:
        episode_params = override_params(params, state.drawn)
        obs, inner, reward, terminated, truncated, info = self.wrapped.step(
            key, state.inner, action, episode_params
        )
        if self.wrapped.auto_reset:  # undo its reset, since ours follows
            ended = jnp.logical_or(terminated, truncated).reshape(())
            obs = optax.tree.where(ended, info.get(FINAL_OBS, obs), obs)
        info = {name: value for name, value in info.items() if name != FINAL_OBS}
        state = state._replace(inner=inner)
        return self._observe(obs, state.drawn, params), state, reward, terminated, truncated, info

    def episode_params(self, state: RandomizedState) -> dict[str, PyTree] | None:
        return state.drawn if self._reports_draws else None

    def _draw(self, states: Sequence[RandomizedState], params: PyTree) -> Iterable[Any]:
        draw, _ = drawer_for(self.wrapped)
        episode_params = override_params(params, states[0].drawn)
        return draw([state.inner for state in states], episode_params)

    def _observe(self, obs: PyTree, drawn: dict[str, PyTree], params: PyTree) -> PyTree:
        if not self._privileged:
            return obs
        # A value that an evaluation sets is shown as a factor on the config's, not on itself.
        usual = fields_of(self.default_params)
        params = override_params(params, {x: usual[x] for x in self._fixed & drawn.keys()} or None)
        values = list(map(jnp.ravel, jax.tree.leaves(self._randomizer.scaled(drawn, params))))
        return _with_drawn(obs, jnp.concatenate(values, dtype=jnp.float32))


def with_revised_draws(spec: EnvSpec, revise: Revise) -> EnvSpec:
    """Return a randomised environment's spec, in which each draw passes through `revise`."""
    env = copy.copy(spec.env)
    assert isinstance(env, Randomized)
    env.revise = revise
    return spec.rewrapped(replace(spec.unwrapped, env=env))


def _are_equal(first: PyTree, second: PyTree) -> Array:
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    return jnp.array([jnp.array_equal(a, b, equal_nan=True) for a, b in pairs]).all()


def _with_drawn(obs: PyTree, drawn: Any) -> dict[str, Any]:
    """Add the drawn values to an observation's privileged part, or their space to its space."""
    parts = dict(obs) if isinstance(obs, Mapping) else {"obs": obs}
    existing = {"own": parts[PRIVILEGED]} if PRIVILEGED in parts else {}
    return parts | {PRIVILEGED: {**existing, "drawn": drawn}}


class FromRanges(Randomizer):
    """Draws each field from its `Range`, or a factor on it from its `Scale`.

    The entries of an array are drawn independently. An integer's range includes both ends.
    """

    def __init__(self, ranges: Mapping[str, Range | Scale], params: PyTree) -> None:
        if not (fields := fields_of(params)):
            raise ValueError("randomize needs env_params to draw, and this environment has none.")
        self._ranges = {field_named(name, fields): span for name, span in ranges.items()}
        self.names = list(self._ranges)
        self.replaces = tuple(name for name, x in self._ranges.items() if isinstance(x, Range))
        self._integers = {name for name in self._ranges if is_whole(params, name)}
        traced = {
            _root(path) for path, _ in jax.tree.leaves_with_path(naming(params, self._ranges))
        }
        for name, span in self._ranges.items():
            value = fields[name]
            is_number = isinstance(value, int | float) or hasattr(value, "dtype")
            if name not in traced or not is_number or jnp.result_type(value) == jnp.bool:
                raise ValueError(f"randomize can't draw {name}, which is not a traced number.")
            if name in self._integers and isinstance(span, Scale):
                raise ValueError(f"{name} is a whole number, so give it a Range and not a Scale.")
            is_known = not isinstance(value, jax.core.Tracer)
            if isinstance(span, Scale) and is_known and not np.any(np.asarray(value)):
                raise ValueError(f"{name} is 0, so a Scale would have no effect. Give it a Range.")
            if name in self._integers and math.ceil(span.low) > span.high:
                raise ValueError(f"{name} is a whole number, and there is none in {span}.")

    def draw(self, key: Array, params: PyTree) -> dict[str, PyTree]:
        drawn = {}
        for index, (name, span) in enumerate(sorted(self._ranges.items())):
            like = jnp.asarray(fields_of(params)[name])
            quantile = jax.random.uniform(jax.random.fold_in(key, index), like.shape, jnp.float32)
            if isinstance(span, Scale):
                drawn[name] = like * value_at(span.factors, quantile)
                continue
            if name not in self._integers:
                drawn[name] = value_at(span, quantile)
                continue
            low, high = math.ceil(span.low), math.floor(span.high)
            value = jnp.floor(value_at(Range(low, high + 1, span.log), quantile))
            drawn[name] = jnp.clip(value, low, high).astype(like.dtype)
        return drawn

    def scaled(self, drawn: dict[str, PyTree], params: PyTree) -> dict[str, PyTree]:
        """Map each range to -1 to 1. A scaled entry whose own value is 0 is shown as 0."""
        shown = {}
        for name, span in self._ranges.items():
            own = fields_of(params)[name] if isinstance(span, Scale) else None
            value = drawn[name] if own is None else drawn[name] / jnp.where(own == 0, 1, own)
            shown[name] = 2 * (value - span.low) / (span.high - span.low) - 1
            if own is not None:
                shown[name] = jnp.where((own == 0) | jnp.isinf(own), 0, shown[name])
        return shown


class FromFunction(Randomizer):
    """Calls a user's `(key, params) -> params`. A state keeps only the fields that it changes."""

    def __init__(self, function: Callable[[Array, PyTree], PyTree], params: PyTree) -> None:
        self._function, self.names = function, []

        def find_changes(key: Array, before: PyTree) -> None:
            after = fields_of(override_params(before, function(key, copy.copy(before))))
            for name, old in fields_of(before).items():
                shapes = [jax.tree.map(jnp.shape, x) for x in (old, after[name])]
                if shapes[0] != shapes[1]:
                    raise ValueError(f"it gives {name} the shape {shapes[1]}, not {shapes[0]}.")
                pairs = zip(*map(jax.tree.leaves, (old, after[name])), strict=True)
                if any(a is not b for a, b in pairs):
                    self.names = [*self.names, name]
            if not self.names:
                raise ValueError("it changes nothing.")

        try:
            jax.eval_shape(find_changes, jax.random.key(0), as_arrays(params))
        except Exception as error:
            raise ValueError(
                f"randomize={name_of(function)} must map a key and env_params to new env_params, "
                f"but using it gave {summarize(error)}"
            ) from error
        # If the function reads a field, as when it scales it, a value for that field still counts.
        arrays = as_arrays(naming(params, self.names))
        jaxpr = jax.make_jaxpr(partial(self.draw, jax.random.key(0)))(arrays).jaxpr
        _, is_read = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
        read = {_root(path) for path, _ in compress(jax.tree.leaves_with_path(arrays), is_read)}
        self.replaces = tuple(name for name in self.names if name not in read)

    def draw(self, key: Array, params: PyTree) -> dict[str, PyTree]:
        after = fields_of(override_params(params, self._function(key, copy.copy(params))))
        return {name: after[name] for name in self.names}


def _root(path: Any) -> str:
    """Return the name of the top-level field that holds the leaf at `path`."""
    return jax.tree_util.keystr(path[:1], simple=True)
