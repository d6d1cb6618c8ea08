"""What `Config.advantage` can name in place of GAE."""

from typing import Any

from jax import Array

from purejaxppo.config import NStep, part_settings
from purejaxppo.core.advantages import gae, n_step

_LAMBDAS = {"td": 0.0, "monte_carlo": 1.0}


def other_advantages(
    choice: Any, steps: tuple[Array, Array, Array, Array, Array], gamma: Array
) -> Array:
    """`steps` holds the first five arguments of `gae`."""
    if isinstance(settings := part_settings("advantage", choice), NStep):
        return n_step(*steps, gamma, settings.steps)
    return gae(*steps, gamma, _LAMBDAS[choice])
