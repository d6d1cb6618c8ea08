"""Settings for an environment that has no tuned ones, from its spaces alone."""

from typing import Any

import jax.numpy as jnp

from purejaxppo.distributions import Actions, BoxActions
from purejaxppo.observations import Field, Observations

_PIXELS_SIDE = 36  # the least that the CNN's layers for pixels take

_BY_OBSERVATIONS: dict[str, dict[str, Any]] = {
    "pixels": {
        "network": "cnn",
        "hidden_sizes": (256,),
        "activation": "relu",
        "shared_trunk": True,
        "learning_rate": 3e-4,
    },
    "grids": {"activation": "relu"},
    "vectors": {},
}
# Categorical policies take a higher rate than Gaussian ones.
_DISCRETE = {"learning_rate": 3e-3, "gae_lambda": 0.9}


def settings_for_spaces(observations: Observations, actions: Actions) -> tuple[str, dict[str, Any]]:
    """The kind of spaces in words, and its settings."""
    fields = [field for field in observations.fields if field.is_quantity]
    of_actor = [field for field in fields if not field.is_privileged]
    has_grids = any(len(field.shape) > 1 for field in of_actor)
    seen = "pixels" if any(map(_is_picture, of_actor)) else "grids" if has_grids else "vectors"
    settings = _BY_OBSERVATIONS[seen] | {
        "normalize_obs": seen != "pixels" and any(map(_has_any_scale, fields))
    }
    if isinstance(actions, BoxActions):
        return f"{seen} and continuous actions", settings
    return f"{seen} and discrete actions", _DISCRETE | settings


def _is_picture(field: Field) -> bool:
    return len(field.shape) in (2, 3) and min(field.shape[:2]) >= _PIXELS_SIDE


def _has_any_scale(field: Field) -> bool:
    """Grids of floats or booleans are mostly ones and zeros, which are quicker left alone."""
    return len(field.shape) < 2 or bool(jnp.issubdtype(field.dtype, jnp.integer))
