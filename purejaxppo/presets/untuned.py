"""Settings for an environment that has no tuned ones, from its spaces alone."""

from typing import Any

import jax.numpy as jnp

from purejaxppo.agent.distributions import Actions, BoxActions
from purejaxppo.agent.observations import Field, Observations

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
# In the range of the tuned presets for discrete actions.
_DISCRETE = {"learning_rate": 3e-3, "gae_lambda": 0.9}
_BY_ALGORITHM: dict[str, dict[str, Any]] = {
    # With one step for each batch, or one for each worker, the batches must be small.
    "a2c": {"num_steps": 32},
    "a3c": {"num_steps": 32},
    "reinforce": {"num_envs": 4},
    # As in PQN (Gallici et al., 2024).
    "q_learning": {
        "num_steps": 32,
        "update_epochs": 2,
        "num_minibatches": 4,
        "learning_rate": 1e-3,
        "max_grad_norm": 10.0,
        "activation": "relu",
        "layer_norm": True,
    },
}


def settings_for_algorithm(name: str) -> dict[str, Any]:
    return _BY_ALGORITHM.get(name, {})


def settings_for_spaces(observations: Observations, actions: Actions) -> tuple[str, dict[str, Any]]:
    """Return the kind of spaces in words, and its settings."""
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
