"""Environment parameters: overrides applied, and every leaf an array."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from purejaxppo.errors import unknown_name
from purejaxppo.types import PyTree

_LIMIT_NAMES = ("max_steps_in_episode", "max_timesteps")  # gymnax's and Craftax's


def limit_name(params: PyTree) -> str | None:
    return next((name for name in _LIMIT_NAMES if name in fields_of(params)), None)


def override_params(base: PyTree, given: Any) -> PyTree:
    """`base` with a mapping of overrides applied, or replaced by an object of its own type."""
    if given is None:
        return base
    if base is None:
        return given
    if not isinstance(given, Mapping):
        if not isinstance(given, type(base)):
            raise ValueError(
                f"env_params must be a mapping of overrides or a {_type_name(base)}, "
                f"not a {_type_name(given)}."
            )
        return given
    fields, changes = fields_of(base), {}
    for spelling, value in given.items():
        if (name := _field_named(spelling, fields)) in changes:
            raise ValueError(f"env_params sets {name!r} twice, in different letter cases.")
        changes[name] = _like(fields[name], value, name)
    if isinstance(base, Mapping):
        return {**base, **changes}
    if isinstance(base, tuple):
        return base._replace(**changes)  # type: ignore[attr-defined]
    return dataclasses.replace(base, **changes)


def is_whole(params: PyTree, spelling: str) -> bool:
    """Whether this field counts something. One declared as `scale: float = 1` doesn't."""
    if not (fields := fields_of(params)):
        return False
    name = _field_named(spelling, fields)
    if any(inspect.get_annotations(x).get(name) in (float, "float") for x in type(params).__mro__):
        return False
    dtype = getattr(fields[name], "dtype", float)
    return isinstance(fields[name], int) or bool(jnp.issubdtype(dtype, jnp.integer))


def as_arrays(params: PyTree) -> PyTree:
    """Strongly typed leaves, so that a function fed its own output compiles once."""

    def as_array(path: Any, leaf: Any) -> jax.Array:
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
    """Catch a batch of parameters that was passed without `vmap`."""
    shapes = {path: jnp.shape(leaf) for path, leaf in jax.tree.leaves_with_path(expected)}
    for path, leaf in jax.tree.leaves_with_path(params):
        if jnp.shape(leaf) != shapes.get(path, jnp.shape(leaf)):
            raise ValueError(
                f"env_params{jax.tree_util.keystr(path)} has shape {jnp.shape(leaf)}, but the "
                f"config's has {shapes[path]}. To sweep it, use jax.vmap."
            )


def fields_of(params: PyTree) -> dict[str, Any]:
    if dataclasses.is_dataclass(params):
        return {field.name: getattr(params, field.name) for field in dataclasses.fields(params)}
    if isinstance(params, Mapping):
        return dict(params)
    return params._asdict() if hasattr(params, "_asdict") else {}


def _field_named(spelling: Any, fields: Mapping[str, Any]) -> str:
    """The exact name, or else the only one that differs from it just in letter case."""
    alike = [name for name in fields if str(name).lower() == str(spelling).lower()]
    if spelling not in alike and len(alike) != 1:
        raise unknown_name("env_params field", spelling, fields)
    return spelling if spelling in alike else alike[0]


def _like(default: Any, value: Any, name: str) -> Any:
    """`value` in the form of `default`: 10 for a float means 10.0, a list means an array."""
    if isinstance(default, int | float) and isinstance(value, str | list | tuple | None):
        raise ValueError(f"env_params[{name!r}]={value!r} must be one number, like {default!r}.")
    if isinstance(default, float) and isinstance(value, int):
        return float(value)
    if type(default) is int and isinstance(value, float) and value.is_integer():
        return int(value)
    if hasattr(default, "dtype") and isinstance(value, list | tuple):
        return jnp.asarray(value, default.dtype)
    return value


def _type_name(value: Any) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"
