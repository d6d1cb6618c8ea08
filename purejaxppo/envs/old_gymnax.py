"""Environments and wrappers that were written for gymnax 0.x, or that hide how an episode ended.

There, one `done` stands for both kinds of end, and the final observation is lost. And a wrapper
often changes `obs` but not `info["final_observation"]`. For both, the step is repeated with one
more step allowed: an end that then vanishes was the time limit, and the observation is the final
one, as every wrapper sees it. The compiler merges nearly all of the two.

A subclass of gymnax's `Environment` expects its inherited `step` to return five values. The user's
objects are never changed: they are copied, and the copies get the `step` that they expect.
"""

import inspect
import numbers
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.interpreters.partial_eval import dce_jaxpr

from purejaxppo.core.types import PyTree
from purejaxppo.envs.params import (
    GYMNAX_LIMIT,
    fields_of,
    has_placeholder_limit,
    override_params,
    step_limit,
    with_one_more_step,
)
from purejaxppo.envs.suites.shared import copied, inner_name, layers_of, package_of, traits_of

# An attribute that holds the same wrappers over a core that neither truncates nor restarts.
UNLIMITED = "_without_time_limit"
FINAL = "final_observation"


class _Adapter:
    """Only `step` differs. It never looks inside the environment, so wrappers keep their effect."""

    hides_final_obs = True  # at a termination, where the trainer itself doesn't need it

    def __init__(self, env: Any) -> None:
        self.wrapped, self._traits = env, traits_of(env)
        self.auto_reset = getattr(env, "auto_reset", self._traits.auto_reset)
        self.reset, self.action_space = env.reset, env.action_space
        self.observation_space = env.observation_space
        self.time_limit = getattr(env, "time_limit", None)
        self._longer = getattr(env, "__dict__", {}).get(UNLIMITED) or with_later_limits(env)

    def _one_step_longer(self, key: Array, state: PyTree, action: PyTree, params: PyTree) -> Any:
        """Repeat the step with a later time limit, or return None if there is no limit."""
        field = self._traits.limit_field
        if self._longer is self.wrapped and step_limit(params, field) is None:
            return None
        return self._longer.step(key, state, action, with_one_more_step(params, field))


class FiveValueAdapter(_Adapter):
    def step(self, key: Array, state: PyTree, action: PyTree, params: PyTree) -> PyTree:
        obs, next_state, reward, done, info = self.wrapped.step(key, state, action, params)
        info = dict(info) if isinstance(info, Mapping) else {}
        done, told = jnp.asarray(done, bool), reported_termination(done, info)
        terminated, given = done if told is None else told, info.pop(FINAL, None)
        final_obs = given if self.auto_reset else obs
        if _shapes(final_obs) != _shapes(obs):  # a wrapper has changed one, and not the other
            final_obs = None

        if longer := self._one_step_longer(key, state, action, params):
            later_obs, still_done = longer[0], jnp.asarray(longer[3], bool)
            if final_obs is None or told is None:
                terminated = done & still_done
            terminated &= still_done | jnp.asarray(info.get("terminated", True), bool)
            at_the_end = later_obs if final_obs is None else final_obs
            final_obs = jax.tree.map(
                partial(jnp.where, still_done.reshape(())), at_the_end, later_obs
            )
        elif told is None:
            final_obs = obs  # with no time limit, nothing reads it
        info |= {} if final_obs is None else {FINAL: final_obs}
        return obs, next_state, reward, terminated, done & ~terminated, info


class WrapperAdapter(_Adapter):
    """A user's wrappers with six values, over a gymnax environment."""

    hides_final_obs = False

    def step(self, key: Array, state: PyTree, action: PyTree, params: PyTree) -> PyTree:
        result = self.wrapped.step(key, state, action, params)
        *outcome, info = result
        if len(result) != 6 or not isinstance(info, Mapping) or FINAL not in info:
            return result  # for the check of the interface to name
        if not (longer := self._one_step_longer(key, state, action, params)):
            return result
        later_obs, _, _, terminated, truncated, later_info = longer
        final_obs = later_obs
        if _shapes(info[FINAL]) == _shapes(later_obs):
            # Where gymnax's episode goes on, the two are the same, unless a wrapper forgot one.
            are_same = jax.tree.map(jnp.array_equal, later_obs, later_info.get(FINAL, info[FINAL]))
            is_kept = jnp.array(jax.tree.leaves(are_same)).all()
            still_ends = jnp.logical_or(terminated, truncated).reshape(())
            final_obs = jax.tree.map(
                partial(jnp.where, is_kept | still_ends), info[FINAL], later_obs
            )
        return *outcome, {**info, FINAL: final_obs}


def reported_termination(done: Any, info: Any) -> Array | None:
    """Return whether the task has ended, if `info` tells that apart from a time limit."""
    info = info if isinstance(info, Mapping) else {}
    flag = info.get("truncated", info.get("truncation"))
    told = [] if "terminated" not in info else [jnp.asarray(info["terminated"], bool)]
    # An end that is no truncation terminates, even if only a wrapper knows of it.
    told += [] if flag is None else [jnp.asarray(done, bool) & (flag == 0)]
    return reduce(jnp.logical_or, told) if told else None


def declared_limits(env: Any) -> dict[str, int]:
    """Return the time limits that are attributes of the environment itself."""
    found = {x: inspect.getattr_static(env, x, None) for x in ("time_limit", GYMNAX_LIMIT)}
    return {name: int(x) for name, x in found.items() if isinstance(x, numbers.Integral)}


def with_later_limits(env: Any) -> Any:
    """Copy `env` with each limit that it or a layer in it declares one step later, if any does."""
    changes: dict[str, Any] = {name: limit + 1 for name, limit in declared_limits(env).items()}
    if name := inner_name(env):
        inner = with_later_limits(vars(env)[name])
        changes |= {} if inner is vars(env)[name] else {name: inner}
    return copied(env, **changes) if changes and hasattr(env, "__dict__") else env


def _shapes(obs: PyTree) -> list[Any]:
    return [(path, jnp.shape(x)) for path, x in jax.tree.leaves_with_path(obs)]


def readings_of(env: Any, params: PyTree, action: PyTree) -> Iterator[Any]:
    """Yield the ways to run `env`, whose wrappers may expect six values or five."""
    *wrappers, core = layers_of(env)
    defined = _own_members(core)
    if defined.isdisjoint(("step_env", "is_terminal")) or "is_terminated" in defined:
        yield env
        return
    core = copied(core)
    if "is_terminal" in defined and "discount" not in defined:
        vars(core)["discount"] = partial(_discount, core)
    steps = None
    if defined.isdisjoint(("step", "is_truncated")):
        steps = _steps_of(core, params, action, "is_terminal" in defined)
    if steps:
        vars(core).update(steps.members)
    for five in (False, True)[: 1 + any(package_of(type(x)) != "gymnax" for x in wrappers)]:
        reading = _wrapped(core, wrappers, five)
        if steps:
            vars(reading)[UNLIMITED] = _wrapped(copied(core, step=steps.unlimited), wrappers, five)
        yield reading


def _wrapped(env: Any, wrappers: list[Any], gives_five: bool) -> Any:
    """Put copies of `wrappers` around `env`. gymnax's own always take six values."""
    for wrapper in reversed(wrappers):
        if gives_five and package_of(type(wrapper)) != "gymnax":
            env, gives_five = _with_five_values(env), False
        env = copied(wrapper, **{str(inner_name(wrapper)): env})
    return env


def _discount(env: Any, state: PyTree, params: PyTree) -> Array:
    return jnp.where(env.is_terminal(state, params), 0.0, 1.0)


def _own_members(env: Any) -> set[str]:
    """Return what the user's classes and object define, if they derive from gymnax's."""
    kinds = type(env).__mro__
    if "gymnax" not in map(package_of, kinds):
        return set()
    defined = (kind for kind in kinds if package_of(kind) != "gymnax")
    return {name for owner in (env, *defined) for name in vars(owner)}


class _Steps(NamedTuple):
    members: dict[str, Any]  # to replace on the environment
    unlimited: Callable[..., Any]  # a `step` that neither truncates nor restarts


def _steps_of(env: Any, params: PyTree, action: PyTree, is_surely_old: bool) -> _Steps | None:
    """Return None if gymnax's own `step` does right."""
    own_limits = declared_limits(env)
    longer = copied(env, **{name: limit + 1 for name, limit in own_limits.items()})
    state, reads_limit, is_told = None, False, False
    with suppress(Exception):  # the check of the interface meets it again, and explains it
        state = jax.eval_shape(lambda params: env.reset_env(jax.random.key(0), params), params)[1]
        reads_limit, is_told = _how_it_ends(env, state, action, params)
    has_clock = hasattr(state, "time") and fields_of(params).get(GYMNAX_LIMIT) is not None
    has_clock &= not (has_placeholder_limit(params) and (is_surely_old or bool(own_limits)))
    if has_clock and not (reads_limit or own_limits or is_told):
        return None
    # Half-ported code may count on gymnax's clock, but old code that reads the limit never did.
    is_timed = has_clock and not (is_surely_old and reads_limit)

    def step(
        key: Array, state: PyTree, action: PyTree, params: PyTree = None, *, restart: bool = True
    ) -> PyTree:
        params = env.default_params if params is None else params
        step_key, reset_key = jax.random.split(key)
        obs, after, reward, done, info = env.step_env(step_key, state, action, params)
        terminated = ended = jnp.asarray(done, bool).reshape(())
        if reads_limit or own_limits:  # an end that one more step would prevent was the limit
            later = longer.step_env(step_key, state, action, with_one_more_step(params))
            terminated &= jnp.asarray(later[3], bool).reshape(())
        if is_timed:
            is_late = env.is_truncated(after, params)
            terminated |= ended & ~is_late & reads_limit
            ended |= is_late
        if (told := reported_termination(done, info)) is not None:
            terminated &= told.reshape(())
        if not restart:
            return obs, after, reward, terminated, jnp.array(False), info or {}
        ends = {"terminated": terminated, "truncated": ended & ~terminated}
        start = optax.tree.where(ended, env.reset_env(reset_key, params), (obs, after))
        return *start, reward, *ends.values(), {**(info or {}), **ends, "final_observation": obs}

    limit = {"time_limit": min(own_limits.values())} if own_limits else {}
    return _Steps({"step": jax.jit(step), **limit}, jax.jit(partial(step, restart=False)))


def _how_it_ends(env: Any, state: PyTree, action: PyTree, params: PyTree) -> tuple[bool, bool]:
    """Say whether `done` depends on the limit in `params`, and whether `info` explains ends."""
    reports = []

    def done(limit: Array | None, state: PyTree, action: PyTree) -> Array:
        given = params if limit is None else override_params(params, {GYMNAX_LIMIT: limit})
        *_, done, info = env.step_env(jax.random.key(0), state, action, given)
        reports.append(reported_termination(done, info) is not None)
        return jnp.asarray(done)

    limit = step_limit(params)
    _, is_read = dce_jaxpr(jax.make_jaxpr(done)(limit, state, action).jaxpr, [True])
    return limit is not None and is_read[0], any(reports)


def without_jit(env: Any) -> Any:
    """Copy `env` and what it wraps, with the user's methods no longer under `jax.jit`.

    Old code often marks `params` as static there, and the trainer traces them.
    """
    kind = type(env)
    members = {name: inspect.getattr_static(kind, name, None) for name in dir(kind)}
    plain = {
        name: member.__wrapped__  # type: ignore[attr-defined]
        for name, member in members.items()
        if isinstance(member, jax.stages.Wrapped) and not member.__module__.startswith("gymnax")
    }
    inner = {name: without_jit(vars(env)[name])} if (name := inner_name(env) or "") else {}
    if not (plain or inner):
        return env
    copy: Any = object.__new__(type(kind.__name__, (kind,), plain) if plain else kind)
    vars(copy).update(vars(env), **inner)
    return copy


def _with_five_values(env: Any) -> Any:
    def step(*arguments: Any, **keywords: Any) -> PyTree:
        obs, state, reward, terminated, truncated, info = env.step(*arguments, **keywords)
        return obs, state, reward, terminated | truncated, info

    return copied(env, step=step)
