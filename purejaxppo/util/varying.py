"""Types inside `shard_map`, which record the mesh axes along which a value varies.

A loop's carry and a foreign call's arguments must all vary alike. Elsewhere this does nothing.
"""

from typing import Any

import jax


def vary_alike(tree: Any, *others: Any) -> Any:
    """`tree`, with each leaf marked as varying wherever any leaf of it, or of `others`, does."""
    axes = frozenset().union(*map(_axes, jax.tree.leaves((tree, others))))
    if not axes:
        return tree
    return jax.tree.map(lambda x: jax.lax.pcast(x, tuple(axes - _axes(x)), to="varying"), tree)


def _axes(value: Any) -> frozenset[Any]:
    return jax.typeof(value).manual_axis_type.varying
