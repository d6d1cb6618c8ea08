"""Changing the model of a Brax or Playground environment: by name, or with a randomiser."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxppo.core.types import PyTree
from purejaxppo.envs.model_params import ModelParams, name_at
from purejaxppo.envs.suites.shared import raw_key
from purejaxppo.envs.wrappers import copied, inner_name

# A Brax model has some quantities twice. MJX reads the first name, and other back ends the second.
_TWINS = {
    "actuator_gear": "actuator.gear",
    "body_inertia": "link.inertia.i",
    "body_ipos": "link.inertia.transform.pos",
    "body_mass": "link.inertia.mass",
    "dof_armature": "dof.armature",
    "dof_damping": "dof.damping",
    "jnt_stiffness": "dof.stiffness",
    "opt.density": "density",
    "opt.gravity": "gravity",
    "opt.viscosity": "viscosity",
    "qpos0": "init_q",
}
# In a model where nothing touches, these rightly have no effect.
_OF_CONTACTS = ("geom_", "pair_", "elasticity")


def model_of(env: Any) -> PyTree:
    """Return Playground's `mjx_model`, Brax's `sys`, or None if the environment has neither."""
    return env.mjx_model if hasattr(env, "mjx_model") else getattr(env, "sys", None)


def changed_model(model: PyTree, fields: Mapping[str, Array]) -> PyTree:
    return jax.tree.map_with_path(lambda path, leaf: fields.get(name_at(path), leaf), model)


def with_model(env: Any, old: PyTree, new: PyTree) -> Any:
    """Copy an environment and its wrappers, with `new` in each attribute that holds `old`."""
    changes = {name: new for name, value in vars(env).items() if value is old}
    if inner := inner_name(env):
        changes[inner] = with_model(vars(env)[inner], old, new)
    return copied(env, **changes)


def refuse_unread(unread: Iterable[str], env_name: str, known: Collection[str]) -> None:
    """Refuse the fields that the simulator doesn't read, as their values would be ignored."""
    twins = _TWINS | {second: first for first, second in _TWINS.items()}
    for name in unread:
        if name.startswith(_OF_CONTACTS):
            continue
        remedy = (
            "MuJoCo leaves out what the XML doesn't use, such as joint limits, friction loss, "
            "gravity compensation or fluid forces, so switch it on there."
        )
        if twins.get(name) in known:
            remedy = f"Its Brax back end may read {twins[name]!r} instead."
        raise ValueError(f"{name} would have no effect, as {env_name} never reads it. {remedy}")


def from_model_randomizer(
    randomizer: Callable[[PyTree, Array], Any], model: PyTree
) -> Callable[[Array, ModelParams], dict[str, Array]]:
    """Turn Playground's `(model, keys) -> (model, in_axes)` into our `(key, params) -> fields`."""

    @jax.jit  # a randomiser may build a whole environment, so trace it only once
    def draw(key_data: Array, params: ModelParams) -> dict[str, Array]:
        before = changed_model(model, params.model_changes)
        after, axes = randomizer(before, key_data[None])
        old, new, axis_of = map(_by_name, (before, after, axes))
        if others := axis_of.keys() - params.model.arrays.keys():
            raise ValueError(f"it draws {min(others)}, which is not a float field of the model.")
        changed = {x: new[x] for x in params.model.arrays if new[x] is not old[x]}
        return changed | {x: jnp.take(new[x], 0, axis) for x, axis in axis_of.items()}

    return lambda key, params: draw(raw_key(key), params)


def check_draws_with_keys(randomizer: Callable[[PyTree, Array], Any], model: PyTree) -> None:
    """Refuse a randomiser that deals out fixed values, as every episode would get its first."""

    @jax.jit
    def rows(keys: Array) -> dict[str, Array]:
        after, axes = map(_by_name, randomizer(model, keys))
        return {name: jnp.moveaxis(after[name], axis, 0) for name, axis in axes.items()}

    with jax.ensure_compile_time_eval():
        keys = jax.random.split(jax.random.PRNGKey(0), (2, 32))
        first, second = rows(keys[0]), rows(keys[1])
        for name, values in first.items():
            if np.array_equal(values, second[name]) and np.any(values != values[0]):
                raise ValueError(
                    f"randomize gives {name} values that depend on an environment's position, and "
                    "not on its key. It is called for one episode at a time, so draw them."
                )


def _by_name(model: PyTree) -> dict[str, Any]:
    return {name_at(path): leaf for path, leaf in jax.tree.leaves_with_path(model)}
