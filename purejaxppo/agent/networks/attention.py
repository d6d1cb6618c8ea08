"""A transformer over an episode's recent steps, with cached keys and values (Dai et al., 2019)."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxppo.config import Transformer

# At a size of 1 each step of Adam moves the policy so far that a solved task is often unlearned.
_NORM_SIZE = 0.4


class Attention(nn.Module):
    """It is called as `Memory` is, and computes all steps of a sequence at once.

    For each layer and earlier step, oldest first, a carry has a key, a value, and a 1 if that step
    is of this episode. So a carry of zeros remembers nothing.
    """

    settings: Transformer

    @property
    def carry_shape(self) -> tuple[int, ...]:
        return self.settings.layers, self.settings.window - 1, 2 * self.settings.size + 1

    @nn.compact
    def __call__(self, x: Array, carry: Array, ended: Array | None) -> tuple[Array, Array]:
        size, earlier = self.settings.size, self.settings.window - 1
        ends = jnp.zeros((len(carry), 1), bool) if ended is None else ended.T
        # From here, arrays are `[episodes, steps, ...]`.
        x = self._dense("input", x.T.reshape(-1, len(carry), len(x)).swapaxes(0, 1), size)
        episode = jnp.cumsum(ends, axis=1) - ends
        # For each step in the carry and then the sequence: its episode, or -1 if it has none.
        episodes = jnp.concatenate([jnp.where(carry[:, 0, :, -1] > 0, 0, -1), episode], axis=1)
        goes_on = (episodes == ends.sum(1, keepdims=True))[:, -earlier:, None]
        caches = []
        for layer in range(self.settings.layers):
            name = f"layer_{layer}"
            projected = self._dense(f"{name}_attend", self._norm(f"{name}_attend", x), 3 * size)
            query, cache = projected[..., :size], projected[..., size:]
            cache = jnp.concatenate([carry[:, layer, :, :-1], cache], axis=1)
            x += self._dense(f"{name}_merge", self._attend(name, query, cache, episodes), size)
            hidden = self._dense(f"{name}_widen", self._norm(f"{name}_widen", x), 2 * size)
            x += self._dense(f"{name}_narrow", nn.relu(hidden), size)
            caches.append(
                jnp.where(goes_on, jnp.concatenate([cache[:, -earlier:], goes_on], -1), 0)
            )
        outputs = self._norm("output", x).swapaxes(0, 1)
        return jax.lax.collapse(outputs, 0, 2).T, jnp.stack(caches, axis=1)

    def _attend(self, name: str, query: Array, cache: Array, episodes: Array) -> Array:
        window, heads = self.settings.window, self.settings.heads
        query, key, value = (
            x.reshape(*x.shape[:2], heads, -1) for x in (query, *jnp.split(cache, 2, axis=-1))
        )
        # A learned bias for each head and age is all that tells it the order of the steps.
        bias = self.param(f"{name}_age_bias", nn.initializers.zeros, (heads, window), jnp.float32)
        age = window - 1 + np.arange(query.shape[1])[:, None] - np.arange(key.shape[1])
        scores = jnp.einsum("eqhd,ekhd->ehqk", query, key) * query.shape[-1] ** -0.5
        scores += bias[:, age.clip(0, window - 1)]
        same_episode = episodes[:, window - 1 :, None] == episodes[:, None]
        visible = (age >= 0) & (age < window) & same_episode
        weights = nn.softmax(jnp.where(visible[:, None], scores, -1e30))
        return jax.lax.collapse(jnp.einsum("ehqk,ekhd->eqhd", weights, value), 2)

    def _dense(self, name: str, x: Array, size: int) -> Array:
        zeros = nn.initializers.zeros
        kernel = self.param(f"{name}_kernel", zeros, (x.shape[-1], size), jnp.float32)
        return x @ kernel + self.param(f"{name}_bias", zeros, (size,), jnp.float32)

    def _norm(self, name: str, x: Array) -> Array:
        scale = self.param(f"{name}_scale", nn.initializers.ones, x.shape[-1:], jnp.float32)
        return (
            _NORM_SIZE
            * scale
            * jax.nn.standardize(x, variance=x.var(-1, keepdims=True), epsilon=1e-5)
        )
