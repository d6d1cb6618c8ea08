"""How raw observations become a network's input."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array


@dataclass(frozen=True)
class Observations:
    """The layout of one observation. `categories` is set for a `Discrete` space."""

    shape: tuple[int, ...]
    categories: int | None = None

    def flatten(self, obs: Array) -> Array:
        """Each observation as a vector: loops over a short last axis don't vectorise."""
        batch_rank = obs.ndim - len(self.shape)
        if batch_rank < 0 or obs.shape[batch_rank:] != self.shape:
            raise ValueError(
                f"Expected an observation of shape {self.shape}, or a batch of them, "
                f"but got shape {obs.shape}."
            )
        return obs.reshape(*obs.shape[:batch_rank], math.prod(self.shape))

    def features(self, obs: Array) -> Array:
        """A matrix with a row for each flattened observation, one-hot if it is a category.

        It is float32, except that bytes stay bytes, which are four times less to move.
        """
        if self.categories is not None:
            return jax.nn.one_hot(obs.ravel(), self.categories, dtype=jnp.float32)
        flat = obs.reshape(-1, obs.shape[-1])
        return flat if flat.dtype in (jnp.bool, jnp.uint8) else flat.astype(jnp.float32)
