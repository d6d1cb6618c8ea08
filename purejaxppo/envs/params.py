"""An environment's params: applying overrides, converting to arrays, and finding the time limit.

Params may be a dataclass, a named tuple, a mapping or `ModelParams`.
"""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.core.types import PyTree
from purejaxppo.envs.model_params import ModelParams
from purejaxppo.util.errors import unknown_name

GYMNAX_LIMIT = "max_steps_in_episode"
# gymnax's base class for params. Its time limit of one step is only a placeholder.
_PLACEHOLDER = "gymnax.environments.environment.EnvParams"


def step_limit(params: PyTree, field: str = GYMNAX_LIMIT) -> Any:
    """Return the time limit in this field of `params`, or None if they set none."""
    return None if has_placeholder_limit(params) else fields_of(params).get(field)


def with_one_more_step(params: PyTree, field: str = GYMNAX_LIMIT) -> PyTree:
    """Return `params` with their time limit, if they have one, raised by a step."""
    limit = step_limit(params, field)
    return params if limit is None else override_params(params, {field: limit + 1})


def has_placeholder_limit(params: PyTree) -> bool:
    """Say whether `params` merely inherit the one-step limit of gymnax's base class."""
    classes = [cls for cls in type(params).__mro__ if GYMNAX_LIMIT in inspect.get_annotations(cls)]
    if [_class_name(cls) for cls in classes] != [_PLACEHOLDER]:
        return False
    limit = getattr(params, GYMNAX_LIMIT)
    return not isinstance(limit, jax.core.Tracer) and np.asarray(limit).tolist() == 1


def override_params(base: PyTree, given: Any) -> PyTree:
    """Return the params `base` with a user's `env_params` applied.

    Args:
        base: The params to start from.
        given: None, a mapping from field names in any letter case to new values, or a whole object
            of the same type as `base`, which replaces it.
    """
    if given is None:
        return base
    if base is None or (_type_name(base) == _PLACEHOLDER and not isinstance(given, dict)):
        return given
    # A chex dataclass is a mapping too, but it is a whole object.
    if not isinstance(given, Mapping) or dataclasses.is_dataclass(given):
        if not isinstance(given, type(base)):
            raise ValueError(
                f"env_params must be a mapping of overrides or a {_type_name(base)}, "
                f"not a {_type_name(given)}."
            )
        return given
    fields, changes = fields_of(base), {}
    for spelling, value in given.items():
        if (name := field_named(spelling, fields)) in changes:
            raise ValueError(f"env_params sets {name!r} twice, in different letter cases.")
        is_of_model = isinstance(base, ModelParams) and name in base.model.arrays
        changes[name] = value if is_of_model else _like(fields[name], value, name)
    if isinstance(base, ModelParams):
        return base.replace(**changes)
    if isinstance(base, Mapping) and not dataclasses.is_dataclass(base):
        return {**base, **changes}
    if isinstance(base, tuple):
        return base._replace(**changes)  # type: ignore[attr-defined]
    return dataclasses.replace(base, **changes)


def is_whole(params: PyTree, spelling: str) -> bool:
    """Say whether a field is an integer. One that is declared as `scale: float = 1` is not."""
    if not (fields := fields_of(params)):
        return False
    name = field_named(spelling, fields)
    if any(inspect.get_annotations(x).get(name) in (float, "float") for x in type(params).__mro__):
        return False
    return _is_integer(fields[name])


def as_arrays(params: PyTree) -> PyTree:
    """Make every leaf a strongly typed array, so that `jit` doesn't compile a second time."""

    def as_array(path: Any, leaf: Any) -> Any:
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        if not isinstance(leaf, int | float) and not hasattr(leaf, "dtype"):
            raise ValueError(
                f"env_params{jax.tree_util.keystr(path)} is {leaf!r}, which JAX can't trace. "
                "Use a flax.struct.dataclass of numbers and arrays, and mark any other field "
                "with struct.field(pytree_node=False)."
            )
        try:
            array = jnp.asarray(leaf)
        except OverflowError as error:
            name = f"env_params{jax.tree_util.keystr(path)}"
            raise ValueError(f"{name} is {leaf}, too large for one of JAX's integers.") from error
        return array.astype(array.dtype) if array.weak_type else array

    return jax.tree.map_with_path(as_array, params)


def check_same_shapes(params: PyTree, expected: PyTree) -> None:
    """Raise `ValueError` for a batch of params that was passed without `vmap`."""
    shapes = {path: jnp.shape(leaf) for path, leaf in jax.tree.leaves_with_path(expected)}
    for path, leaf in jax.tree.leaves_with_path(params):
        if jnp.shape(leaf) != shapes.get(path, jnp.shape(leaf)):
            raise ValueError(
                f"env_params{jax.tree_util.keystr(path)} has shape {jnp.shape(leaf)}, but the "
                f"config's has {shapes[path]}. To sweep it, use jax.vmap."
            )


def fields_of(params: PyTree) -> dict[str, Any]:
    """Return the fields of `params` by name, or an empty dict if they have no named fields."""
    if isinstance(params, ModelParams):
        return params.fields
    if dataclasses.is_dataclass(params):
        return {field.name: getattr(params, field.name) for field in dataclasses.fields(params)}
    if isinstance(params, Mapping):
        return dict(params)
    return params._asdict() if hasattr(params, "_asdict") else {}


def given_fields(env_params: Any) -> list[str]:
    """Return the fields that a user's `env_params` give a value for."""
    return list(env_params.named if isinstance(env_params, ModelParams) else fields_of(env_params))


def field_named(spelling: Any, fields: Mapping[str, Any]) -> str:
    """Return the field that a user means: an exact match, or else the only one in another case."""
    alike = [name for name in fields if str(name).lower() == str(spelling).lower()]
    if spelling not in alike and len(alike) != 1:
        raise unknown_name("env_params field", spelling, fields)
    return spelling if spelling in alike else alike[0]


def _like(default: Any, value: Any, name: str) -> Any:
    """Return `value` in the form of `default`: 10 for a float means 10.0, a list means an array."""
    if isinstance(default, int | float) and isinstance(value, str | list | tuple | None):
        raise ValueError(f"env_params[{name!r}]={value!r} must be one number, like {default!r}.")
    if isinstance(default, float) and isinstance(value, int):
        return float(value)
    if type(default) is int and isinstance(value, float) and value.is_integer():
        return int(value)
    if hasattr(default, "dtype") and isinstance(value, list | tuple):
        return jnp.asarray(value, default.dtype)
    return value


def _is_integer(value: Any) -> bool:
    return isinstance(value, int) or jnp.issubdtype(getattr(value, "dtype", float), jnp.integer)


def _type_name(value: Any) -> str:
    return _class_name(type(value))


def _class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"
