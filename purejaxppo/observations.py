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

    def batch_shape(self, obs: Array) -> tuple[int, ...]:
        """The leading axes of `obs`: none for one observation."""
        batch_rank = obs.ndim - len(self.shape)
        if batch_rank < 0 or obs.shape[batch_rank:] != self.shape:
            raise ValueError(
                f"Expected an observation of shape {self.shape}, or a batch of them, "
                f"but got shape {obs.shape}."
            )
        return obs.shape[:batch_rank]

    def features(self, obs: Array) -> Array:
        """A float32 matrix with a row for each observation: flattened, or one-hot."""
        if self.categories is not None:
            return jax.nn.one_hot(obs.ravel(), self.categories, dtype=jnp.float32)
        return obs.reshape(-1, math.prod(self.shape)).astype(jnp.float32)
