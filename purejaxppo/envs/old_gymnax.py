"""The adapter for environments and wrappers that were written for gymnax 0.x.

In gymnax 0.x, `step` returned five values. One `done` stood for both termination and truncation,
and the final observation was lost in the automatic reset. Such code comes in two forms:

- An object whose `step` returns five values. `FiveValueAdapter` goes around it.
- A subclass of gymnax's `Environment` whose `step_env` includes the time limit in `done`. It now
  inherits gymnax 1.x's `step`, which would take that limit for a termination, and which returns six
  values to wrappers that expect five. A copy of it gets a `step` that does the right thing.

`make_env` asks `is_needed` once, and calls `adapt` if so. The user's objects are never changed.
"""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial, reduce
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.interpreters.partial_eval import dce_jaxpr

from purejaxppo.core.types import PyTree
from purejaxppo.envs import native
from purejaxppo.envs.check import (
    FINAL_OBS,
    Description,
    InterfaceError,
    any_action,
    count_step_values,
)
from purejaxppo.envs.params import (
    GYMNAX_LIMIT,
    fields_of,
    has_placeholder_limit,
    override_params,
    step_limit,
    with_one_more_step,
)
from purejaxppo.envs.wrappers import (
    copied,
    declared_limits,
    inner_name,
    innermost,
    layers_of,
    package_of,
    packages_of,
)


def is_needed(env: Any, description: Description) -> bool:
    """Say whether `env` is a subclass in the old style, or fails to return six values."""
    return _is_old_subclass(innermost(env)) or _count_or_none(env, description) != 6


def adapt(env: Any, description: Description) -> native.NativeAdapter:
    """Return `env` behind the gymnax 1.x interface, or raise `InterfaceError`."""
    with suppress(InterfaceError):
        return _adapt(env, description)
    try:
        return _adapt(_without_jit(env), description)
    except InterfaceError as error:
        problem = f"{error.problem}. {_advice(env, description)}".strip()
        raise InterfaceError(error.name, problem) from error.__cause__


def _adapt(env: Any, description: Description) -> native.NativeAdapter:
    *wrappers, core = layers_of(env)
    unlimited = None
    if _is_old_subclass(core):
        core, unlimited_core = _port_subclass(core, description)
        give_five = _wrappers_expect_five(core, wrappers, description)
        env = _rewrap(core, wrappers, give_five)
        if unlimited_core is not None:
            unlimited = _rewrap(unlimited_core, wrappers, give_five)
    if count_step_values(env, description) == 5:
        return FiveValueAdapter(env, unlimited)
    return native.adapt(env, unlimited)


class FiveValueAdapter(native.NativeAdapter):
    """Splits `done` into `terminated` and `truncated`, and recovers the final observation.

    An end is a termination unless `info` says otherwise, or a later time limit would prevent it.
    The adapter calls only the outermost `step`, so wrappers keep their effect.
    """

    hides_final_obs = True

    def __init__(self, env: Any, unlimited: Any = None) -> None:
        super().__init__(env, unlimited)
        self.declares_auto_reset = hasattr(env, "auto_reset")
        if not self.declares_auto_reset:
            self.auto_reset = self.traits.auto_reset

    def step(self, key: Array, state: PyTree, action: PyTree, params: PyTree) -> PyTree:
        obs, next_state, reward, done, info = self.wrapped.step(key, state, action, params)
        info = dict(info) if isinstance(info, Mapping) else {}
        done = jnp.asarray(done, bool)
        reported = _reported_termination(done, info)
        terminated = done if reported is None else reported
        final_obs = info.pop(FINAL_OBS, None)
        if not self.auto_reset:
            final_obs = obs
        elif not native.have_same_shapes(final_obs, obs):  # a wrapper has changed only `obs`
            final_obs = None

        later = self._step_with_later_limit(key, state, action, params)
        if later is not None:
            later_obs, _, _, still_done, _ = later
            still_done = jnp.asarray(still_done, bool)
            if final_obs is None or reported is None:
                terminated = done & still_done
            terminated &= still_done | jnp.asarray(info.get("terminated", True), bool)
            if_still_done = later_obs if final_obs is None else final_obs
            choose = partial(jnp.where, still_done.reshape(()))
            final_obs = jax.tree.map(choose, if_still_done, later_obs)
        elif reported is None:
            final_obs = obs  # every end is a termination, so nothing bootstraps from it
        if final_obs is not None:
            info[FINAL_OBS] = final_obs
        return obs, next_state, reward, terminated, done & ~terminated, info


def _reported_termination(done: Any, info: Any) -> Array | None:
    """Return whether the episode terminated according to `info`, or None if it doesn't say."""
    if not isinstance(info, Mapping):
        return None
    reports = []
    if "terminated" in info:
        reports.append(jnp.asarray(info["terminated"], bool))
    truncated = info.get("truncated", info.get("truncation"))
    if truncated is not None:  # a wrapper may add an end that the inner `info` doesn't know of
        reports.append(jnp.asarray(done, bool) & (truncated == 0))
    return reduce(jnp.logical_or, reports) if reports else None


# Subclasses of gymnax's Environment


def _custom_members(env: Any) -> set[str]:
    """Return the names that the user's code defines, on an object that derives from gymnax."""
    if "gymnax" not in packages_of(env):
        return set()
    classes = [cls for cls in type(env).__mro__ if package_of(cls) != "gymnax"]
    return {name for owner in (env, *classes) for name in vars(owner)}


def _is_old_subclass(env: Any) -> bool:
    """Say whether it may be for gymnax 0.x. Only code for 1.x defines `is_terminated`."""
    defined = _custom_members(env)
    return bool(defined & {"step_env", "is_terminal"}) and "is_terminated" not in defined


def _port_subclass(env: Any, description: Description) -> tuple[Any, Any | None]:
    """Return a copy that follows gymnax 1.x, and another that neither truncates nor resets.

    The second is None if the first keeps the `step` that it had.
    """
    defined = _custom_members(env)
    env = copied(env)
    if "is_terminal" in defined and "discount" not in defined:  # gymnax's calls `is_terminated`
        vars(env)["discount"] = partial(_discount, env)
    if defined & {"step", "is_truncated"}:
        return env, None
    step = _ported_step(env, description, is_surely_old="is_terminal" in defined)
    if step is None:
        return env, None
    vars(env)["step"] = jax.jit(step)
    if limits := declared_limits(env):
        vars(env)["time_limit"] = min(limits.values())
    return env, copied(env, step=jax.jit(partial(step, restart=False)))


def _discount(env: Any, state: PyTree, params: PyTree) -> Array:
    return jnp.where(env.is_terminal(state, params), 0.0, 1.0)


def _ported_step(
    env: Any, description: Description, is_surely_old: bool
) -> Callable[..., Any] | None:
    """Build a six-value `step` from `step_env` and `reset_env`. Return None if gymnax's is right.

    There are three places where the time limit may be: in `done`, which then depends on the params'
    limit or on an attribute; in `info`; or left to gymnax's clock, which reads `state.time`.
    """
    params = description.arrays
    limits = declared_limits(env)
    longer = copied(env, **{name: limit + 1 for name, limit in limits.items()})
    state, done_reads_limit, info_reports_ends = None, False, False
    with suppress(Exception):  # the next trace of `step` meets the same error, and reports it
        _, state = jax.eval_shape(lambda params: env.reset_env(jax.random.key(0), params), params)
        action = any_action(description.actions)
        done_reads_limit, info_reports_ends = _how_it_ends(env, state, action, params)
    has_clock = hasattr(state, "time") and fields_of(params).get(GYMNAX_LIMIT) is not None
    if has_placeholder_limit(params) and (is_surely_old or limits):
        has_clock = False
    if has_clock and not (done_reads_limit or limits or info_reports_ends):
        return None
    # Half-ported code may rely on gymnax's clock, but old code that reads the limit never did.
    uses_clock = has_clock and not (is_surely_old and done_reads_limit)

    def step(
        key: Array, state: PyTree, action: PyTree, params: PyTree = None, *, restart: bool = True
    ) -> PyTree:
        params = env.default_params if params is None else params
        step_key, reset_key = jax.random.split(key)
        obs, next_state, reward, done, info = env.step_env(step_key, state, action, params)
        terminated = ended = jnp.asarray(done, bool).reshape(())
        if done_reads_limit or limits:  # an end that a later limit would prevent is a truncation
            *_, still_done, _ = longer.step_env(step_key, state, action, with_one_more_step(params))
            terminated &= jnp.asarray(still_done, bool).reshape(())
        if uses_clock:
            is_late = env.is_truncated(next_state, params)
            terminated |= ended & ~is_late & done_reads_limit
            ended |= is_late
        if (reported := _reported_termination(done, info)) is not None:
            terminated &= reported.reshape(())
        info = info or {}
        if not restart:
            return obs, next_state, reward, terminated, jnp.array(False), info
        truncated = ended & ~terminated
        info = {**info, "terminated": terminated, "truncated": truncated, FINAL_OBS: obs}
        start = env.reset_env(reset_key, params)
        obs, next_state = optax.tree.where(ended, start, (obs, next_state))
        return obs, next_state, reward, terminated, truncated, info

    return step


def _how_it_ends(env: Any, state: PyTree, action: PyTree, params: PyTree) -> tuple[bool, bool]:
    """Say whether `done` depends on the params' time limit, and whether `info` explains ends."""
    reports = []

    def done(limit: Array | None, state: PyTree, action: PyTree) -> Array:
        given = params if limit is None else override_params(params, {GYMNAX_LIMIT: limit})
        *_, done, info = env.step_env(jax.random.key(0), state, action, given)
        reports.append(_reported_termination(done, info) is not None)
        return jnp.asarray(done)

    limit = step_limit(params)
    _, is_input_read = dce_jaxpr(jax.make_jaxpr(done)(limit, state, action).jaxpr, [True])
    return limit is not None and is_input_read[0], any(reports)


# Wrappers


def _wrappers_expect_five(core: Any, wrappers: list[Any], description: Description) -> bool:
    """Say whether the user's wrappers over a ported subclass should get five values from it.

    Wrappers that turn six values into six get six. Any others get five if they can take five, as
    one that picks values by index would mistake `terminated` for `done` without any error.
    """
    if all(package_of(type(wrapper)) == "gymnax" for wrapper in wrappers):
        return False
    over_six, over_five = _rewrap(core, wrappers, False), _rewrap(core, wrappers, True)
    try:
        if count_step_values(over_six, description) == 6:
            return False
    except InterfaceError as given_six:
        try:
            count_step_values(over_five, description)
        except InterfaceError as given_five:
            if given_five.problem == given_six.problem:
                raise
            raise InterfaceError(
                given_six.name,
                f"given five values by the step inside it, as in gymnax 0.x, {given_five.problem}. "
                f"Given six, {given_six.problem}",
            ) from given_five.__cause__
        return True
    return _count_or_none(over_five, description) == 5


def _rewrap(env: Any, wrappers: list[Any], give_five: bool) -> Any:
    """Put copies of `wrappers` around `env`.

    With `give_five`, the innermost of the user's wrappers gets five values. gymnax's take six.
    """
    for wrapper in reversed(wrappers):
        if give_five and package_of(type(wrapper)) != "gymnax":
            env, give_five = _with_five_values(env), False
        env = copied(wrapper, **{str(inner_name(wrapper)): env})
    return env


def _with_five_values(env: Any) -> Any:
    def step(*args: Any, **kwargs: Any) -> PyTree:
        obs, state, reward, terminated, truncated, info = env.step(*args, **kwargs)
        return obs, state, reward, terminated | truncated, info

    return copied(env, step=step)


def _without_jit(env: Any) -> Any:
    """Copy `env` and what it wraps, with `jax.jit` taken off the user's methods.

    Old code often marks `params` as a static argument there, but the trainer traces them.
    """
    cls = type(env)
    members = {name: inspect.getattr_static(cls, name, None) for name in dir(cls)}
    plain = {
        name: member.__wrapped__  # type: ignore[attr-defined]
        for name, member in members.items()
        if isinstance(member, jax.stages.Wrapped) and not member.__module__.startswith("gymnax")
    }
    name = inner_name(env)
    if not (plain or name):
        return env
    copy: Any = object.__new__(type(cls.__name__, (cls,), plain) if plain else cls)
    vars(copy).update(vars(env))
    if name:
        vars(copy)[name] = _without_jit(vars(env)[name])
    return copy


# When it can't be adapted


def _advice(env: Any, description: Description) -> str:
    """Return the remedy for an environment that can't be traced, or "" if none is known."""
    *wrappers, core = layers_of(env)
    if wrappers and _keeps_step_of(env, core):
        return (
            "It keeps the step of the environment that it wraps, as jax.jit(env.step) does, so "
            f"code for gymnax 0.x can't be adapted. Call self.{inner_name(env)}.step at each step "
            "instead."
        )
    can_rewrap = wrappers and hasattr(core, "__dict__")
    if can_rewrap and _count_or_none(_rewrap(core, wrappers, True), description):
        return (
            "It expects five values from the step inside it, as in gymnax 0.x, and gets six. Put "
            "gymnax.wrappers.LegacyStepAPIWrapper between it and the environment."
        )
    with_constant_params = SimpleNamespace(
        reset=lambda key, _: env.reset(key, description.params),
        step=lambda key, state, action, _: env.step(key, state, action, description.params),
    )
    if _count_or_none(with_constant_params, description):
        return (
            "It works only with concrete params, but the trainer traces them. Take params out of "
            "the static_argnums of any jitted function, and branch on them with jnp.where."
        )
    if "step" in _custom_members(core):
        return (
            "If it calls gymnax's own step, that now gives six values: obs, state, reward, "
            "terminated, truncated and info. Unpack and return those."
        )
    return ""


def _keeps_step_of(wrapper: Any, core: Any) -> bool:
    """Say whether an attribute of `wrapper` is the bound `step` of a gymnax 0.x environment."""
    functions = filter(callable, vars(wrapper).values())
    kept = [inspect.unwrap(function, stop=inspect.ismethod) for function in functions]
    return hasattr(core, "is_terminal") and any(
        inspect.ismethod(function) and function == core.step for function in kept
    )


def _count_or_none(env: Any, description: Description) -> int | None:
    """Return the number of values that `step` returns, or None if it can't be traced."""
    try:
        return count_step_values(env, description)
    except InterfaceError:
        return None
