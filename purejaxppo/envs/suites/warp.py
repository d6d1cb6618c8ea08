"""MuJoCo Warp, made to look like any other simulator in JAX.

Warp differs in two ways. Its `Data` has buffers of contacts that all environments share, so a batch
of them can't be indexed, reset or stored by row. And it takes one batch axis: under a second
`vmap`, it would match a swept field of the model with the wrong environments.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap, sequential_vmap

from purejaxppo.core.types import PyTree

# Warp leaves out the force of each group if all its fields are 0 in the XML.
_OPTIONAL_FORCES = ({"opt.density", "opt.viscosity", "opt.wind"}, {"body_gravcomp"})
_OF_POSES = {"body_pos", "body_quat", "geom_pos", "geom_quat"}


class OnWarp:
    """A Playground task's `reset` and `step`, on states that leave out the shared buffers.

    Each step fills those buffers before it reads them, so it can start from empty ones.

    Args:
        reset: `reset(key_data, fields)`, where `fields` replace those of the model.
        step: `step(state, action, fields)`, which gives the next state.
    """

    def __init__(self, reset: Callable[..., Any], step: Callable[..., Any]) -> None:
        from mujoco.mjx.warp import types

        self._shared, self._buffers = types.DATA_NON_VMAP, types.DataWarp
        self._first = jax.eval_shape(reset, jax.random.PRNGKey(0), {})
        self.reset = _with_one_batch_axis(lambda *arguments: self._by_row(reset(*arguments)))
        self.step = _with_one_batch_axis(
            lambda state, *arguments: self._by_row(step(self._whole(state), *arguments))
        )

    def _by_row(self, state: PyTree) -> PyTree:
        """Replace Warp's own part of each `Data` with a dict of one environment's arrays."""

        def own_arrays(data: Any) -> Any:
            if not isinstance(data, self._buffers):
                return data
            names = (field.name for field in dataclasses.fields(data))
            return {name: getattr(data, name) for name in names if name not in self._shared}

        return jax.tree.map(own_arrays, state, is_leaf=lambda x: isinstance(x, self._buffers))

    def _whole(self, state: PyTree) -> PyTree:
        """Undo `_by_row`."""

        def with_buffers(like: Any, own: Any) -> Any:
            if not isinstance(like, self._buffers):
                return own
            return jax.tree.map(jnp.zeros_like, like).replace(**own)

        return jax.tree.map(
            with_buffers, self._first, state, is_leaf=lambda x: isinstance(x, self._buffers)
        )


def unread_fields(names: Collection[str], own: Mapping[str, np.ndarray]) -> set[str]:
    """Return those of `names` whose force the XML doesn't use. Tracing can't see inside Warp."""
    unused = (x for x in _OPTIONAL_FORCES if not any(np.any(own.get(name, 0)) for name in x))
    return {name for group in unused for name in group if name in names}


def following_poses(model: PyTree, changed: Collection[str]) -> PyTree:
    """Have Warp place the geoms that are fixed to the world, if a changed field may move them.

    Otherwise a floor or a table stays where the XML put it. Warp skips such a geom only if its
    tree's `body_mocapid` is exactly -1, and everywhere else it takes any negative id to mean none.
    """
    if _OF_POSES.isdisjoint(changed):
        return model
    ids = model.body_mocapid
    return model.replace(body_mocapid=np.where(ids < 0, -2, ids).astype(ids.dtype))


def _with_one_batch_axis(function: Callable[..., Any]) -> Callable[..., Any]:
    """Have the innermost `vmap` batch `function`, and any further one call that batch in a loop."""
    single = custom_vmap(function)

    @single.def_vmap
    def batched(size: int, is_batched: list[Any], *arguments: PyTree) -> tuple[PyTree, PyTree]:
        def with_axis(has_axis: bool, x: Any) -> Any:
            return x if has_axis else jnp.broadcast_to(x, (size, *jnp.shape(x)))

        # Only the model's fields, which come last, may be the same for all environments.
        *rows, fields = arguments
        rows = jax.tree.map(with_axis, list(is_batched[:-1]), rows)
        axes = *[0] * len(rows), jax.tree.map(lambda x: 0 if x else None, is_batched[-1])
        result = sequential_vmap(jax.vmap(function, axes))(*rows, fields)
        return result, jax.tree.map(lambda _: True, result)

    return single
