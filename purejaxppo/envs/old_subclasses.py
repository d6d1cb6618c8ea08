"""Subclasses of gymnax's `Environment` that were written for gymnax 0.x.

There, the inherited `step` returned five values and left the time limit to `step_env`. The user's
objects are never changed: they are copied, and the copies get the `step` that they expect.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.interpreters.partial_eval import dce_jaxpr

from purejaxppo.core.types import PyTree
from purejaxppo.envs.five_values import NEVER_TRUNCATES
from purejaxppo.envs.params import (
    GYMNAX_LIMIT,
    has_placeholder_limit,
    override_params,
    time_limits,
    with_one_more_step,
)
from purejaxppo.envs.suites.shared import inner_name, layers_of, package_of


def readings_of(env: Any, params: PyTree, action: PyTree) -> Iterator[Any]:
    """The ways to run `env`: its wrappers may expect six values from what they wrap, or five."""
    *wrappers, core = layers_of(env)
    own = _own_members(core)
    if own.isdisjoint(("step_env", "is_terminal")) or "is_terminated" in own:
        yield env
        return
    core = _copied(core)
    if "is_terminal" in own and "discount" not in own:
        vars(core)["discount"] = partial(_discount, core)
    if own.isdisjoint(("step", "is_truncated")):
        vars(core).update(_step_of(core, params, action, "is_terminal" in own))
    while wrappers and package_of(type(wrappers[-1])) == "gymnax":
        core = _around(core, wrappers.pop())
    for inner in (core, _with_five_values(core))[: 2 if wrappers else 1]:
        for wrapper in reversed(wrappers):
            inner = _around(inner, wrapper)
        yield inner


def _discount(env: Any, state: PyTree, params: PyTree) -> Array:
    return jnp.where(env.is_terminal(state, params), 0.0, 1.0)


def _own_members(env: Any) -> set[str]:
    """What the user's classes and object define, if they derive from gymnax's."""
    kinds = type(env).__mro__
    if "gymnax" not in map(package_of, kinds):
        return set()
    own = (kind for kind in kinds if package_of(kind) != "gymnax")
    return {name for owner in (env, *own) for name in vars(owner)}


def _step_of(env: Any, params: PyTree, action: PyTree, is_surely_old: bool) -> dict[str, Any]:
    """The members to replace: none, if gymnax's own `step` does right."""
    state, read = None, []
    with suppress(Exception):  # the check of the interface meets it again, and explains it
        state = jax.eval_shape(lambda params: env.reset_env(jax.random.key(0), params), params)[1]
        read = _limits_read(env, state, action, params)
    has_clock = hasattr(state, "time") and GYMNAX_LIMIT in time_limits(params)
    has_clock &= not (has_placeholder_limit(params) and (is_surely_old or bool(read)))
    if has_clock and not read:
        return {}
    # Half-ported code may count on gymnax's clock, but old code that reads the limit never did.
    is_timed = has_clock and not (is_surely_old and GYMNAX_LIMIT in read)

    def step(key: Array, state: PyTree, action: PyTree, params: PyTree = None) -> PyTree:
        params = env.default_params if params is None else params
        step_key, reset_key = jax.random.split(key)
        obs, after, reward, done, info = env.step_env(step_key, state, action, params)
        terminated = ended = jnp.asarray(done, bool).reshape(())
        if read:  # an end that vanishes when one more step is allowed was the time limit
            later = env.step_env(step_key, state, action, with_one_more_step(params))
            terminated &= jnp.asarray(later[3], bool).reshape(())
        if is_timed:
            is_late = env.is_truncated(after, params)
            terminated |= ended & ~is_late & (read == [GYMNAX_LIMIT])
            ended |= is_late
        ends = {"terminated": terminated, "truncated": ended & ~terminated}
        start = optax.tree.where(ended, env.reset_env(reset_key, params), (obs, after))
        return *start, reward, *ends.values(), {**(info or {}), **ends, "final_observation": obs}

    return {"step": jax.jit(step), NEVER_TRUNCATES: not (read or is_timed)}


def _limits_read(env: Any, state: PyTree, action: PyTree, params: PyTree) -> list[str]:
    """The time limits among the parameters on which the `done` of `step_env` depends."""

    def done(limits: Mapping[str, Array], state: PyTree, action: PyTree) -> Array:
        given = override_params(params, limits) if limits else params
        return jnp.asarray(env.step_env(jax.random.key(0), state, action, given)[3])

    limits = time_limits(params)
    _, is_read = dce_jaxpr(jax.make_jaxpr(done)(limits, state, action).jaxpr, [True])
    return list(compress(sorted(limits), is_read))


def _with_five_values(env: Any) -> Any:
    def step(*arguments: Any, **keywords: Any) -> PyTree:
        obs, state, reward, terminated, truncated, info = env.step(*arguments, **keywords)
        return obs, state, reward, terminated | truncated, info

    return _copied(env, step=step)


def _around(inner: Any, wrapper: Any) -> Any:
    return _copied(wrapper, **{str(inner_name(wrapper)): inner})


def _copied(env: Any, /, **changes: Any) -> Any:
    """`copy.copy` never ends on a wrapper that forwards its attributes."""
    copy = object.__new__(type(env))
    vars(copy).update(vars(env), **changes)
    return copy
