"""`obs_history`: the last few observations as one, for training and for a `Policy` alike.

One step's observation is a *frame*. Each array that the actor sees holds its frames side by side on
its last axis, oldest first, so an image's become channels. A number or a matrix gets a new last
axis for them. Action masks, and what only the critic sees, are always the latest frame's.
"""

from collections.abc import Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxppo.agent.observations import Field, Observations
from purejaxppo.core.types import Flat


def with_history(observations: Observations, length: int) -> Observations:
    """Return the layout of `length` frames, each of which has the layout `observations`."""

    def stacked(field: Field) -> Field:
        if length == 1 or field.is_mask or field.is_privileged:
            return field
        *rest, width = _with_last_axis(field.shape)
        divisor = field.divisor
        if isinstance(divisor, tuple):
            divisor = tuple(np.tile(np.reshape(divisor, (-1, width)), length).ravel().tolist())
        shape = (*rest, length * width)
        return replace(field, shape=shape, divisor=divisor, history=length, frame_shape=field.shape)

    return replace(observations, fields=tuple(map(stacked, observations.fields)))


def frame_layout(observations: Observations) -> Observations:
    """Return the shapes and dtypes of one frame, as the environment gives it."""
    fields = (replace(x, shape=x.one_frame, history=1) for x in observations.fields)
    return replace(observations, fields=tuple(fields))


def frame_at(observations: Observations, obs: Flat, index: int) -> Flat:
    """Return one frame of a history. The latest is at -1."""

    def of_field(field: Field, rows: Array) -> Array:
        if field.history == 1:
            return rows
        frame = _by_frame(field, rows, field.history)[..., index, :]
        return frame.reshape(*rows.shape[:-1], field.size // field.history)

    return tuple(map(of_field, observations.fields, obs))


def joined(observations: Observations, frames: Sequence[Flat]) -> Flat:
    """Return the history that consists of these frames."""

    def of_field(field: Field, *rows: Array) -> Array:
        if field.history == 1:
            return rows[-1]
        return _flat(field, [_by_frame(field, x, 1) for x in rows])

    return tuple(map(of_field, observations.fields, *frames))


def at_start(observations: Observations, frame: Flat) -> Flat:
    """Return the history at an episode's start, which repeats the first frame."""
    return joined(observations, [frame] * observations.history)


def pushed(observations: Observations, obs: Flat, frame: Flat) -> Flat:
    """Return the history one step later: with `frame`, and without its oldest."""

    def of_field(field: Field, rows: Array, new: Array) -> Array:
        if field.history == 1:
            return new
        kept = _by_frame(field, rows, field.history)[..., 1:, :]
        return _flat(field, [kept, _by_frame(field, new, 1)])

    return tuple(map(of_field, observations.fields, obs, frame))


def _with_last_axis(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape, 1) if len(shape) in (0, 2) else shape


def _by_frame(field: Field, rows: Array, frames: int) -> Array:
    """Reshape a field's rows so that their second to last axis counts the frames."""
    *rest, width = _with_last_axis(field.one_frame)
    return rows.reshape(*rows.shape[:-1], *rest, frames, width)


def _flat(field: Field, pieces: Sequence[Array]) -> Array:
    whole = jnp.concatenate(pieces, axis=-2)
    return whole.reshape(*whole.shape[: -len(field.shape) - 1], field.size)
