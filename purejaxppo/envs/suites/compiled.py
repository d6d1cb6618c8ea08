"""What MuJoCo works out when it compiles a model, and must follow a field that changes later."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxppo.core.types import PyTree

_SPHERE, _CAPSULE, _ELLIPSOID, _CYLINDER, _BOX = range(2, 7)  # of MuJoCo's `mjtGeom`


def with_derived_fields(model: PyTree, fields: Mapping[str, Array]) -> dict[str, Array]:
    """Add the fields that the simulator would otherwise read stale. A given field is kept."""
    derived = {}
    if "body_mass" in fields and getattr(model, "body_parentid", None) is not None:
        derived["body_subtreemass"] = _subtree_masses(model, fields["body_mass"])
    if "geom_size" in fields:
        derived |= _bounds(model, fields["geom_size"])
    return derived | dict(fields)


def _subtree_masses(model: PyTree, masses: Array) -> Array:
    """Return the sums by which MuJoCo divides a subtree's momentum."""
    contains = np.eye(len(model.body_parentid), dtype=bool)
    for body in reversed(range(1, len(contains))):  # a parent comes before its children
        contains[model.body_parentid[body]] |= contains[body]
    return jnp.where(contains, masses, 0).sum(1)


def _bounds(model: PyTree, sizes: Array) -> dict[str, Array]:
    """Return each geom's bounding sphere and box, outside which no contact is looked for.

    Planes, meshes and height fields keep theirs, as `geom_size` doesn't shape them.
    """
    x, y, z = sizes.T
    radius_and_half_sides = {
        _SPHERE: (x, (x, x, x)),
        _CAPSULE: (x + y, (x, x, x + y)),
        _ELLIPSOID: (sizes.max(1), (x, y, z)),
        _CYLINDER: (jnp.hypot(x, y), (x, x, y)),
        _BOX: (jnp.linalg.norm(sizes, axis=1), (x, y, z)),
    }
    radii = model.geom_rbound
    centres, half_sides = jnp.unstack(model.geom_aabb.reshape(-1, 2, 3), axis=1)
    for kind, (radius, sides) in radius_and_half_sides.items():
        is_kind = model.geom_type == kind
        radii = jnp.where(is_kind, radius, radii)
        half_sides = jnp.where(is_kind[:, None], jnp.stack(sides, axis=1), half_sides)
    boxes = jnp.stack([centres, half_sides], axis=1).reshape(model.geom_aabb.shape)
    return {"geom_rbound": radii, "geom_aabb": boxes}
