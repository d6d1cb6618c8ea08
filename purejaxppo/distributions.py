"""Action distributions, one for each kind of action space.

Sampling is split into `noise` and `sample`, so that a rollout draws all its noise at once.
"""

import math
from typing import Any

import distrax
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from purejaxppo.types import ActorOutput

# Environments often write "no bound" as the largest float.
_UNBOUNDED = 1e30


class DiscreteActions(struct.PyTreeNode):
    """A categorical distribution over `size` actions."""

    size: int = struct.field(pytree_node=False)
    dtype: Any = struct.field(pytree_node=False)

    def noise(self, key: Array, batch_shape: tuple[int, ...]) -> Array:
        return jax.random.gumbel(key, (*batch_shape, self.size), jnp.float32)

    def sample(self, actor: ActorOutput, noise: Array | float) -> Array:
        """The action for this noise; the most likely one for a noise of 0."""
        return jnp.argmax(actor.location + noise, axis=-1)

    def log_prob(self, actor: ActorOutput, action: Array) -> Array:
        chosen = jax.nn.one_hot(action, self.size, dtype=bool, axis=0)
        return jnp.where(chosen, _log_probs(actor), 0).sum(0)

    def entropy(self, actor: ActorOutput) -> Array:
        log_probs = _log_probs(actor)
        return -(jnp.exp(log_probs) * log_probs).sum(0)

    def to_env(self, action: Array) -> Array:
        return action.astype(self.dtype)


class BoxActions(struct.PyTreeNode):
    """A diagonal Gaussian, in units where each bounded dimension runs from -1 to 1."""

    low: Array
    high: Array
    shape: tuple[int, ...] = struct.field(pytree_node=False)
    dtype: Any = struct.field(pytree_node=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def noise(self, key: Array, batch_shape: tuple[int, ...]) -> Array:
        return jax.random.normal(key, (*batch_shape, self.size), jnp.float32)

    def sample(self, actor: ActorOutput, noise: Array | float) -> Array:
        """The action for this noise; the most likely one for a noise of 0."""
        return actor.location + _std(actor) * noise

    def log_prob(self, actor: ActorOutput, action: Array) -> Array:
        return distrax.Normal(actor.location, _std(actor)).log_prob(action).sum(-1)

    def entropy(self, actor: ActorOutput) -> Array:
        return distrax.Normal(actor.location, _std(actor)).entropy().sum(-1)

    def to_env(self, action: Array) -> Array:
        """Rescale and clip to the bounds. A NaN becomes the centre, so it too is inside them."""
        bounded = (self.low > -_UNBOUNDED) & (self.high < _UNBOUNDED)
        half_range = jnp.where(bounded, (self.high - self.low) / 2, 1.0)
        centre = jnp.where(bounded, self.low + half_range, jnp.clip(0.0, self.low, self.high))
        action = jnp.where(jnp.isfinite(action), action, 0.0)
        action = centre + half_range * action.reshape(action.shape[:-1] + self.shape)
        if not jnp.issubdtype(self.dtype, jnp.floating):
            action = jnp.round(action)
        return jnp.clip(action, self.low, self.high).astype(self.dtype)


Actions = DiscreteActions | BoxActions


def _log_probs(actor: ActorOutput) -> Array:
    """Actions on the first axis: sums over a short last axis, as in distrax, don't vectorise."""
    return jax.nn.log_softmax(jnp.moveaxis(actor.location, -1, 0), axis=0)


def _std(actor: ActorOutput) -> Array:
    assert actor.log_std is not None
    return jnp.exp(actor.log_std)
