"""Subclasses of gymnax's `Environment` that were written for gymnax 0.x.

There, the inherited `step` returned five values and left the time limit to `step_env`. The user's
objects are never changed: they are copied, and the copies get the `step` that they expect.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.interpreters.partial_eval import dce_jaxpr

from purejaxppo.core.types import PyTree
from purejaxppo.envs.five_values import UNLIMITED, reported_termination
from purejaxppo.envs.params import (
    GYMNAX_LIMIT,
    has_placeholder_limit,
    limits_on,
    override_params,
    time_limits,
    with_one_more_step,
)
from purejaxppo.envs.suites.shared import inner_name, layers_of, package_of


def readings_of(env: Any, params: PyTree, action: PyTree) -> Iterator[Any]:
    """Yield the ways to run `env`, whose wrappers may expect six values or five."""
    *wrappers, core = layers_of(env)
    defined = _own_members(core)
    if defined.isdisjoint(("step_env", "is_terminal")) or "is_terminated" in defined:
        yield env
        return
    core = _copied(core)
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
            vars(reading)[UNLIMITED] = _wrapped(_copied(core, step=steps.unlimited), wrappers, five)
        yield reading


def _wrapped(env: Any, wrappers: list[Any], gives_five: bool) -> Any:
    """Put copies of `wrappers` around `env`. gymnax's own always take six values."""
    for wrapper in reversed(wrappers):
        if gives_five and package_of(type(wrapper)) != "gymnax":
            env, gives_five = _with_five_values(env), False
        env = _copied(wrapper, **{str(inner_name(wrapper)): env})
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
    read: list[str] = []
    state, on_self, is_told = None, {}, False
    with suppress(Exception):  # the check of the interface meets it again, and explains it
        state = jax.eval_shape(lambda params: env.reset_env(jax.random.key(0), params), params)[1]
        read, is_told = _limits_read(env, state, action, params)
        # One that decides a shape can't be traced, and is then left alone.
        on_self = {} if read else _own_limits_read(env, state, action, params)
    has_clock = hasattr(state, "time") and GYMNAX_LIMIT in time_limits(params)
    has_clock &= not (has_placeholder_limit(params) and (is_surely_old or bool(read or on_self)))
    if has_clock and not (read or on_self or is_told):
        return None
    # Half-ported code may count on gymnax's clock, but old code that reads the limit never did.
    is_timed = has_clock and not (is_surely_old and GYMNAX_LIMIT in read)
    longer = _copied(env, **{name: limit + 1 for name, limit in on_self.items()})

    def step(
        key: Array, state: PyTree, action: PyTree, params: PyTree = None, *, restart: bool = True
    ) -> PyTree:
        params = env.default_params if params is None else params
        step_key, reset_key = jax.random.split(key)
        obs, after, reward, done, info = env.step_env(step_key, state, action, params)
        terminated = ended = jnp.asarray(done, bool).reshape(())
        if read or on_self:  # an end that vanishes when one more step is allowed was the time limit
            later = longer.step_env(step_key, state, action, with_one_more_step(params))
            terminated &= jnp.asarray(later[3], bool).reshape(())
        if is_timed:
            is_late = env.is_truncated(after, params)
            terminated |= ended & ~is_late & (read == [GYMNAX_LIMIT])
            ended |= is_late
        if (told := reported_termination(done, info)) is not None:
            terminated &= told.reshape(())
        if not restart:
            return obs, after, reward, terminated, jnp.array(False), info or {}
        ends = {"terminated": terminated, "truncated": ended & ~terminated}
        start = optax.tree.where(ended, env.reset_env(reset_key, params), (obs, after))
        return *start, reward, *ends.values(), {**(info or {}), **ends, "final_observation": obs}

    limit = {"time_limit": min(on_self.values())} if on_self else {}
    return _Steps({"step": jax.jit(step), **limit}, jax.jit(partial(step, restart=False)))


def _limits_read(env: Any, state: PyTree, action: PyTree, params: PyTree) -> tuple[list[str], bool]:
    """Name the time limits in `params` that `done` depends on, and say if `info` explains ends."""
    reports = []

    def done(limits: Mapping[str, Array], state: PyTree, action: PyTree) -> Array:
        given = override_params(params, limits) if limits else params
        *_, done, info = env.step_env(jax.random.key(0), state, action, given)
        reports.append(reported_termination(done, info) is not None)
        return jnp.asarray(done)

    return _inputs_read(done, time_limits(params), state, action), any(reports)


def _own_limits_read(env: Any, state: PyTree, action: PyTree, params: PyTree) -> dict[str, int]:
    """Find the time limits among the attributes of `env` that `done` depends on."""

    def done(limits: Mapping[str, Array], state: PyTree, action: PyTree) -> Array:
        stepped = _copied(env, **limits).step_env(jax.random.key(0), state, action, params)
        return jnp.asarray(stepped[3])

    limits = limits_on(env)
    return {x: limits[x] for x in _inputs_read(done, limits, state, action)} if limits else {}


def _inputs_read(done: Callable[..., Array], limits: Mapping[str, Any], *rest: PyTree) -> list[str]:
    _, is_read = dce_jaxpr(jax.make_jaxpr(done)(limits, *rest).jaxpr, [True])
    return list(compress(sorted(limits), is_read))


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
    copy: Any = object.__new__(type(kind.__name__, (kind,), plain) if plain else kind)
    vars(copy).update(vars(env), **inner)
    return copy


def _with_five_values(env: Any) -> Any:
    def step(*arguments: Any, **keywords: Any) -> PyTree:
        obs, state, reward, terminated, truncated, info = env.step(*arguments, **keywords)
        return obs, state, reward, terminated | truncated, info

    return _copied(env, step=step)


def _copied(env: Any, /, **changes: Any) -> Any:
    """`copy.copy` never ends on a wrapper that forwards its attributes."""
    copy = object.__new__(type(env))
    vars(copy).update(vars(env), **changes)
    return copy
