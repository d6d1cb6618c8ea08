"""The params of a Brax or MuJoCo task: its time limit, and any float field of its model.

A model has about a hundred such fields, and the compiler does best when they are constants. So the
params hold only the fields that have been named, and read the others from the model.
"""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxppo.core.types import PyTree
from purejaxppo.util.digests import digest
from purejaxppo.util.errors import unknown_name

# MuJoCo ignores a row of each range unless that row's flag is on.
_FLAGS = {
    "actuator_actrange": "actuator_actlimited",
    "actuator_ctrlrange": "actuator_ctrllimited",
    "actuator_forcerange": "actuator_forcelimited",
    "jnt_actfrcrange": "jnt_actfrclimited",
    "jnt_range": "jnt_limited",
    "tendon_range": "tendon_limited",
}
_NEVER_NEGATIVE = ("body_inertia", "body_mass", "link.inertia.mass")


def name_at(path: Any) -> str:
    """Return the name of a model's leaf, such as `opt.gravity`."""
    return jax.tree_util.keystr(path, simple=True, separator=".")


class ModelFields:
    """The float fields of a model, by name. Two of these are equal if their values are."""

    def __init__(self, model: PyTree) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        for path, leaf in jax.tree.leaves_with_path(model):
            is_private = any(part.startswith("_") for part in name_at(path).split("."))
            if is_private or not isinstance(leaf, float | np.ndarray | np.floating | Array):
                continue
            dtype = jnp.result_type(leaf)
            is_known = not isinstance(leaf, jax.core.Tracer)
            if is_known and np.size(leaf) and jnp.issubdtype(dtype, jnp.floating):
                self.arrays[name_at(path)] = np.asarray(leaf, dtype)
        flags = {name: getattr(model, flag, None) for name, flag in _FLAGS.items()}
        self._flags = {name: x for name, x in flags.items() if isinstance(x, np.ndarray | Array)}

    def check(self, name: str, value: np.ndarray) -> None:
        """Refuse a value that the simulator would ignore, or that no body can have."""
        if np.isnan(value).any():
            raise ValueError(f"env_params[{name!r}] must be numbers, but it has a NaN.")
        if name in _NEVER_NEGATIVE and np.any(value < 0):
            raise ValueError(f"env_params[{name!r}] can't be negative, but it has {value.min():g}.")
        if name in self._flags and not isinstance(self._flags[name], jax.core.Tracer):
            is_ignored = (value != self.arrays[name]).any(-1) & (np.asarray(self._flags[name]) == 0)
            if is_ignored.any():
                raise ValueError(
                    f"Row {is_ignored.argmax()} of {name} would have no effect, as its "
                    f"{_FLAGS[name]} is off. Give it a range in the XML, which switches that on."
                )

    @cached_property
    def _digest(self) -> str:
        return digest(*self.arrays.items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ModelFields) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return f"<{len(self.arrays)} fields of a model>"


@jax.tree_util.register_pytree_with_keys_class
class ModelParams:
    """A pytree of the named fields. Read any field as `params["opt.gravity"]` or as an attribute.

    Attributes:
        named: The time limit, and the fields that replace the model's own.
        model: The model's own fields.
    """

    def __init__(self, named: Mapping[str, Any], model: ModelFields) -> None:
        self.named, self.model = dict(sorted(named.items())), model

    def tree_flatten_with_keys(self) -> tuple[list[Any], Any]:
        leaves = [(jax.tree_util.DictKey(name), value) for name, value in self.named.items()]
        return leaves, (tuple(self.named), self.model)

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Iterable[Any]) -> "ModelParams":
        names, model = static
        return cls(dict(zip(names, leaves, strict=True)), model)

    @property
    def fields(self) -> dict[str, Any]:
        """Every field's value, whether it has been named or not."""
        return self.model.arrays | self.named

    @property
    def model_changes(self) -> dict[str, Array]:
        """The named fields of the model, so without the time limit."""
        return {name: x for name, x in self.named.items() if name in self.model.arrays}

    def replace(self, **changes: Any) -> "ModelParams":
        """Return a copy with these fields set. Pass a dotted name as `**{"opt.gravity": ...}`."""
        checked = {name: self._like_field(name, value) for name, value in changes.items()}
        return ModelParams(self.named | checked, self.model)

    def __getitem__(self, name: str) -> Any:
        if name not in self.fields:
            raise unknown_name("env_params field", name, self.fields)
        return self.named[name] if name in self.named else jnp.asarray(self.model.arrays[name])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self.fields:
            raise AttributeError(f"There is no field {name!r}. Read a dotted one as params[name].")
        return self[name]

    def __repr__(self) -> str:
        return f"ModelParams({self.named})"

    def _like_field(self, name: str, value: Any) -> Any:
        if name not in self.fields:
            raise unknown_name("env_params field", name, self.fields)
        if (own := self.model.arrays.get(name)) is None:
            return value
        expected = f"env_params[{name!r}] must be numbers of the model's shape, {own.shape}"
        try:
            array = jnp.asarray(value).astype(own.dtype)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{expected}, not {value!r}.") from error
        if array.shape != own.shape and (array.ndim or own.size > 1):
            raise ValueError(f"{expected}, but its shape is {array.shape}.")
        if not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(value)):
            self.model.check(name, np.asarray(value, own.dtype).reshape(own.shape))
        return array.reshape(own.shape)


def naming(params: PyTree, names: Iterable[str]) -> PyTree:
    """Return `params` with the same values, and a leaf for each of these fields of their model."""
    if not isinstance(params, ModelParams):
        return params
    added = {name: params[name] for name in names if name in params.model.arrays}
    return ModelParams(added | params.named, params.model)


def named_in(*params: PyTree) -> list[str]:
    """Return the fields of the model that any of `params` have a leaf for."""
    return [name for x in params if isinstance(x, ModelParams) for name in x.model_changes]
