"""How raw observations, nested or not, become a network's input.

Inside the trainer an observation is `Flat`: a tuple with one vector for each of its arrays. Images
are flattened too, because XLA's loops over a short last axis don't vectorise. `Observations`
records the original nesting, shapes and dtypes, and converts in both directions.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.core.normalize import (
    Moments,
    finite_moments,
    for_observations,
    initial_moments,
    normalize_obs,
    update_moments,
)
from purejaxppo.core.spikes import without_spikes
from purejaxppo.core.types import Flat, ObsMoments, PyTree

# Keys of an observation that have a special meaning.
MASK = "action_mask"  # says which actions are legal; the built-in networks don't read it
PRIVILEGED = "privileged"  # only the critic reads it
_MANY_PIXELS = 32 * 32


@dataclass(frozen=True)
class Field:
    """One array of an observation.

    Attributes:
        path: The keys and indices that lead to the array.
        shape: The array's shape, without batch axes.
        dtype: The dtype that the environment gives.
        categories: For a `Discrete` space, its size. Such a field is one-hot encoded.
        divisor: What integers, such as pixels, are divided by to lie within -1 and 1.
        start: The value of the first category.
        history: How many steps' observations the array holds. See `history.py`.
        frame_shape: If that is more than one, the shape of each.
        shown_to_actor: Whether the actor reads the array although it is under `"privileged"`.
    """

    path: tuple[Any, ...]
    shape: tuple[int, ...]
    dtype: Any = jnp.float32
    categories: int | None = None
    divisor: float | tuple[float, ...] = 1.0
    start: int = 0
    history: int = 1
    frame_shape: tuple[int, ...] = ()
    shown_to_actor: bool = False

    @property
    def name(self) -> str:
        return "obs" + "".join(f"[{key!r}]" for key in self.path)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def one_frame(self) -> tuple[int, ...]:
        """The shape that the environment gives."""
        return self.frame_shape if self.history > 1 else self.shape

    @property
    def is_mask(self) -> bool:
        return MASK in self.path and PRIVILEGED not in self.path

    @property
    def is_privileged(self) -> bool:
        return PRIVILEGED in self.path and not self.shown_to_actor

    @property
    def is_quantity(self) -> bool:
        """Whether the field holds magnitudes, which can be normalised, and not categories."""
        return self.categories is None and not self.is_mask

    def features(self, rows: Array) -> Array:
        """Encode a batch for a built-in network: one-hot, rescaled, or as it is.

        Booleans and unscaled bytes keep their dtype, so that there is less memory to move.
        """
        if self.categories is not None:
            index = rows.ravel().astype(jnp.int32)
            index = index - self.start if self.start else index
            one_hot = jax.nn.one_hot(index, self.categories, dtype=jnp.float32)
            return one_hot.reshape(len(rows), self.size * self.categories)
        if self.divisor != 1:
            return rows.astype(jnp.float32) / jnp.array(self.divisor, jnp.float32)
        return rows if rows.dtype in (jnp.bool, jnp.uint8) else rows.astype(jnp.float32)

    def find(self, obs: PyTree) -> Any:
        """Return this field's part of `obs`, or None. Attributes count as keys."""
        for key in self.path:
            if isinstance(obs, Mapping):
                obs = obs.get(key)
            elif isinstance(key, str):
                obs = getattr(obs, key, None)
            else:
                obs = obs[key] if isinstance(obs, tuple | list) and key < len(obs) else None
        return obs


@dataclass(frozen=True)
class Observations:
    """The layout of one observation.

    Some environments, such as Gymnasium's, give an action mask apart from the observation. The two
    are then nested as `{"obs": ..., "action_mask": ...}`. The mask's fields come last, so that the
    other fields have the same indices as without it.

    Attributes:
        fields: Every array, in the order of a `Flat` observation.
        structure: The `PyTreeDef` that nests the fields, without any added mask.
        added_mask: The separate mask's `Field`, dicts and tuples of them, or None.
    """

    fields: tuple[Field, ...]
    structure: Any
    added_mask: PyTree = dataclasses.field(default=None, hash=False)  # it may be a dict

    def with_mask(self, mask: PyTree) -> "Observations":
        """Return the layout with a separate mask added, or unchanged if `mask` is None."""
        if mask is None:
            return self
        moved = (replace(field, path=("obs", *field.path)) for field in self.fields)
        return Observations((*moved, *jax.tree.leaves(mask)), self.structure, mask)

    def nested(self, leaves: Sequence[Any], *, with_added_mask: bool = True) -> PyTree:
        """Arrange one value for each field in the observation's nesting."""
        count = self.structure.num_leaves
        obs = jax.tree.unflatten(self.structure, leaves[:count])
        if self.added_mask is None or not with_added_mask:
            return obs
        mask = jax.tree.unflatten(jax.tree.structure(self.added_mask), leaves[count:])
        return {"obs": obs, MASK: mask}

    def batch_shapes(self, batch_size: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        """Return the shapes and dtypes of a `Flat` batch, to trace a network with."""
        return tuple(jax.ShapeDtypeStruct((batch_size, x.size), x.dtype) for x in self.fields)

    @property
    def history(self) -> int:
        """How many steps' observations the actor sees at once."""
        return max(field.history for field in self.fields)

    @property
    def has_privileged(self) -> bool:
        return any(field.is_privileged for field in self.fields)

    @property
    def has_pixels(self) -> bool:
        """Whether an image of bytes is so large that a rollout of it should never be floats."""
        return any(
            field.dtype == jnp.uint8 and field.divisor != 1 and field.size >= _MANY_PIXELS
            for field in self.fields
        )

    def flatten(self, obs: PyTree, *, needs_privileged: bool = True) -> Flat:
        """Flatten one raw observation, or a batch with any leading axes.

        Args:
            obs: Arrays nested as the environment nests them.
            needs_privileged: If False, privileged fields may be missing, and are filled with zeros.

        Raises:
            ValueError: If a field is missing or has the wrong shape.
        """
        wanted = [field for field in self.fields if needs_privileged or not field.is_privileged]
        if not isinstance(obs, Mapping) and [field.path for field in wanted] == [("obs",)]:
            obs = {"obs": obs}  # `privileged_critic` nests it so, but users pass it bare
        if self.added_mask is not None and not (isinstance(obs, Mapping) and MASK in obs):
            raise ValueError(
                "This environment masks its actions, so pass {'obs': obs, 'action_mask': mask}, "
                "with the mask from info['action_mask'] or env.action_masks()."
            )
        flat = {field: _flatten(field, field.find(obs)) for field in wanted}
        batch_axes = {field.name: rows.shape[:-1] for field, rows in flat.items()}
        batch_shape, *others = set(batch_axes.values())
        if others:
            raise ValueError(f"The observation's parts have different batch axes: {batch_axes}.")
        return tuple(
            flat[field] if field in flat else jnp.zeros((*batch_shape, field.size), field.dtype)
            for field in self.fields
        )

    def unflatten(self, obs: Flat, *, with_added_mask: bool = True) -> PyTree:
        """Return a batch with the environment's nesting, shapes and dtypes."""
        arrays = [
            rows.reshape(*rows.shape[:-1], *field.shape).astype(field.dtype)
            for field, rows in zip(self.fields, obs, strict=True)
        ]
        return self.nested(arrays, with_added_mask=with_added_mask)

    def mask(self, obs: Flat) -> Array | None:
        """Return which actions are legal, or None if the environment has no action mask."""
        parts = [rows for field, rows in zip(self.fields, obs, strict=True) if field.is_mask]
        return jnp.concatenate(parts, axis=-1).astype(bool) if parts else None

    def moments(self, first_obs: Flat) -> ObsMoments:
        """Start the running moments of each normalised field, from the first observations."""
        guesses = (initial_moments(finite_moments(rows).mean) for rows in first_obs)
        return tuple(
            for_observations(guess) if field.is_quantity else None
            for field, guess in zip(self.fields, guesses, strict=True)
        )

    def normalized(self) -> "Observations":
        """Return the layout after normalisation, in which every quantity is unscaled float32."""
        fields = (
            replace(field, dtype=jnp.dtype("float32"), divisor=1.0) if field.is_quantity else field
            for field in self.fields
        )
        return replace(self, fields=tuple(fields))


def network_inputs(obs: Flat, moments: ObsMoments | None) -> Flat:
    """Merge the batch axes into one, and normalise each field that has moments."""
    of_field: tuple[Moments | None, ...] = moments or (None,) * len(obs)
    return tuple(
        normalize_obs(rows.reshape(-1, rows.shape[-1]), known)
        for rows, known in zip(obs, of_field, strict=True)
    )


def updated_obs_moments(
    moments: ObsMoments | None, obs: Flat
) -> tuple[ObsMoments | None, Array | int]:
    """Add a rollout to the running moments. Return them, and the number of outliers left out."""
    if moments is None:
        return None, 0
    updated, spikes = list(moments), jnp.int32(0)
    for index, old in enumerate(moments):
        if old is not None:
            rows, count = without_spikes(obs[index], old)
            updated[index], spikes = update_moments(old, rows), spikes + count
    return tuple(updated), spikes


def _flatten(field: Field, given: Any) -> Array:
    if given is None:
        raise ValueError(f"The observation has no {field.name}.")
    if isinstance(given, Mapping):
        raise ValueError(f"Expected {field.name} to be an array, but got a dict.")
    array = jnp.asarray(given)
    batch_rank = array.ndim - len(field.shape)
    if batch_rank < 0 or array.shape[batch_rank:] != field.shape:
        raise ValueError(
            f"Expected {field.name} of shape {field.shape}, or a batch of them, "
            f"but got shape {array.shape}."
        )
    return array.reshape(*array.shape[:batch_rank], field.size)
