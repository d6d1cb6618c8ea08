"""When an agent counts as diverged. Steps that aren't finite are dropped, so NaN seldom shows."""

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.core.types import Params

SKIPPING_STREAK = 3  # updates in a row that dropped a step; one alone is an accident
_RUNAWAY = 1e4  # no weight of a healthy network is near it


def have_run_away(params: Params) -> Array:
    """Say for each agent on the first axis whether a weight is huge or not finite."""
    sane = [(abs(x) < _RUNAWAY).reshape(len(x), -1).all(axis=1) for x in jax.tree.leaves(params)]
    return ~jnp.stack(sane).all(axis=0)
