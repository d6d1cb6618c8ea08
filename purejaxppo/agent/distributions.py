"""Action distributions, one for each kind of action space.

Sampling is split into `noise` and `sample`, so that a rollout draws all its noise at once.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from purejaxppo.core.types import ActorOutput

# Environments often write "no bound" as the largest float.
_UNBOUNDED = 1e30
# Finite, so that a state with no legal action gets a uniform distribution and no gradient.
_ILLEGAL_LOGIT = -1e30
_NEARLY_ONE = 0.999  # tanh reaches 1 only at infinity
_ROUNDING = 1e-5
# For a mean over a standard normal, by Gauss-Hermite quadrature.
_POINTS, _WEIGHTS = np.array(np.polynomial.hermite_e.hermegauss(16), np.float32)


class DiscreteActions(struct.PyTreeNode):
    """A categorical distribution over `size` actions, which the environment counts from `start`."""

    size: int = struct.field(pytree_node=False)
    dtype: Any = struct.field(pytree_node=False)
    start: int = struct.field(pytree_node=False, default=0)

    def noise(self, key: Array, batch_shape: tuple[int, ...]) -> Array:
        return jax.random.gumbel(key, (*batch_shape, self.size), jnp.float32)

    def sample(self, actor: ActorOutput, noise: Array | float) -> Array:
        """Return the action for this noise, which for a noise of 0 is the likeliest."""
        return jnp.argmax(actor.location + noise, axis=-1)

    def log_prob(self, actor: ActorOutput, action: Array) -> Array:
        chosen = jax.nn.one_hot(action, self.size, dtype=bool, axis=0)
        return jnp.where(chosen, _log_probs(actor), 0).sum(0)

    def entropy(self, actor: ActorOutput) -> Array:
        log_probs = _log_probs(actor)
        return -(jnp.exp(log_probs) * log_probs).sum(0)

    def kl(self, first: ActorOutput, second: ActorOutput) -> Array:
        log_probs = _log_probs(first)
        return (jnp.exp(log_probs) * (log_probs - _log_probs(second))).sum(0)

    def to_env(self, action: Array) -> Array:
        return (action + self.start if self.start else action).astype(self.dtype)

    def from_env(self, action: Array) -> Array:
        return action.astype(jnp.int32) - self.start

    def log_prob_in_env(self, actor: ActorOutput, action: Array) -> Array:
        """Return the log-probability of an action as `to_env` gives it."""
        return self.log_prob(actor, self.from_env(action))


class MultiDiscreteActions(struct.PyTreeNode):
    """Independent categorical distributions, whose logits lie end to end."""

    parts: tuple[DiscreteActions, ...]

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    def noise(self, key: Array, batch_shape: tuple[int, ...]) -> Array:
        return jax.random.gumbel(key, (*batch_shape, self.size), jnp.float32)

    def sample(self, actor: ActorOutput, noise: Array | float) -> Array:
        """Return the action for this noise, with its parts on the last axis."""
        noisy = self._split(actor.location + noise)
        return jnp.stack([part.sample(actor, 0.0) for part, actor in noisy], axis=-1)

    def log_prob(self, actor: ActorOutput, action: Array) -> Array:
        pairs = enumerate(self._split(actor.location))
        of_parts = [part.log_prob(actor, action[..., i]) for i, (part, actor) in pairs]
        return jnp.stack(of_parts).sum(0)

    def entropy(self, actor: ActorOutput) -> Array:
        of_parts = [part.entropy(actor) for part, actor in self._split(actor.location)]
        return jnp.stack(of_parts).sum(0)

    def kl(self, first: ActorOutput, second: ActorOutput) -> Array:
        pairs = zip(self._split(first.location), self._split(second.location), strict=True)
        return jnp.stack([part.kl(actor, other) for (part, actor), (_, other) in pairs]).sum(0)

    def to_env(self, action: Array) -> tuple[Array, ...]:
        return tuple(part.to_env(action[..., index]) for index, part in enumerate(self.parts))

    def log_prob_in_env(self, actor: ActorOutput, action: tuple[Array, ...]) -> Array:
        indices = [part.from_env(x) for part, x in zip(self.parts, action, strict=True)]
        return self.log_prob(actor, jnp.stack(indices, axis=-1))

    def _split(self, logits: Array) -> Iterator[tuple[DiscreteActions, ActorOutput]]:
        pieces = jax.lax.split(logits, [part.size for part in self.parts], axis=logits.ndim - 1)
        return zip(self.parts, (ActorOutput(piece, None) for piece in pieces), strict=True)


class BoxActions(struct.PyTreeNode):
    """A diagonal Gaussian, in units where each bounded dimension runs from -1 to 1.

    If it is `squashed`, those dimensions pass through tanh. An action is always the Gaussian's own
    sample, since tanh can't be inverted where it has rounded to 1.
    """

    low: Array
    high: Array
    shape: tuple[int, ...] = struct.field(pytree_node=False)
    dtype: Any = struct.field(pytree_node=False)
    squashed: bool = struct.field(pytree_node=False, default=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def noise(self, key: Array, batch_shape: tuple[int, ...]) -> Array:
        return jax.random.normal(key, (*batch_shape, self.size), jnp.float32)

    def sample(self, actor: ActorOutput, noise: Array | float) -> Array:
        """Return the action for this noise, which for a noise of 0 is the median."""
        return actor.location + _std(actor) * noise

    def log_prob(self, actor: ActorOutput, action: Array) -> Array:
        log_probs = _normal(actor).log_prob(action)
        return (log_probs - self._log_slope(action) if self.squashed else log_probs).sum(-1)

    def entropy(self, actor: ActorOutput) -> Array:
        entropies = _normal(actor).entropy()
        if self.squashed:
            # Squashing adds the mean log slope. That has no closed form, so it is integrated.
            points = _POINTS.reshape(-1, *[1] * actor.location.ndim)
            slopes = self._log_slope(actor.location + _std(actor) * points)
            entropies += (_WEIGHTS.reshape(points.shape) * slopes).sum(0) / _WEIGHTS.sum()
        return entropies.sum(-1)

    def kl(self, first: ActorOutput, second: ActorOutput) -> Array:
        """Squashing is a bijection, so it leaves this as it is."""
        old, new = (_normal(actor) for actor in (first, second))
        return old.kl_divergence(new).sum(-1)

    def to_env(self, action: Array) -> Array:
        """Rescale and clip to the bounds. A NaN becomes the centre, so it too is inside them."""
        bounded, (centre, half_range) = self.bounded, self._units
        action = jnp.where(jnp.isfinite(action), action, 0.0)
        action = action.reshape(action.shape[:-1] + self.shape)
        if self.squashed:
            action = jnp.where(bounded, jnp.tanh(action), action)
        action = centre + half_range * action
        if not jnp.issubdtype(self.dtype, jnp.floating):
            action = jnp.round(action)
        return jnp.clip(action, self.low, self.high).astype(self.dtype)

    def log_prob_in_env(self, actor: ActorOutput, action: Array) -> Array:
        """At a bound it is the chance of every sample that is clipped to it, not a density."""
        sample, low, high = map(self.from_env, (action, self.low, self.high))
        inside = _normal(actor).log_prob(sample)
        inside -= self._log_slope(sample) if self.squashed else 0
        is_low, is_high = sample <= low + _ROUNDING, sample >= high - _ROUNDING
        beyond = jnp.where(is_low, 1, -1) * (sample - actor.location) / _std(actor)
        at_a_bound = jax.scipy.special.log_ndtr(jnp.where(is_low | is_high, beyond, 0))
        return jnp.where(is_low | is_high, at_a_bound, inside).sum(-1)

    def from_env(self, action: Array) -> Array:
        """Invert `to_env`, taking the sample nearest the centre that gives this action."""
        centre, half_range = self._units
        action = (action - centre) / jnp.where(half_range > 0, half_range, 1)
        if self.squashed:
            unsquashed = jnp.arctanh(jnp.clip(action, -_NEARLY_ONE, _NEARLY_ONE))
            action = jnp.where(self.bounded, unsquashed, action)
        batch_shape = action.shape[: action.ndim - len(self.shape)]
        return action.reshape(*batch_shape, self.size).astype(jnp.float32)

    @property
    def _units(self) -> tuple[Array, Array]:
        """Return the environment's action for a sample of 0, and its change for each 1."""
        bounded = self.bounded
        half_range = jnp.where(bounded, (self.high - self.low) / 2, 1.0)
        centre = jnp.where(bounded, self.low + half_range, jnp.clip(0.0, self.low, self.high))
        return centre, half_range

    @property
    def bounded(self) -> Array:
        return (self.low > -_UNBOUNDED) & (self.high < _UNBOUNDED)

    def _log_slope(self, action: Array) -> Array:
        import distrax

        slope = distrax.Tanh().forward_log_det_jacobian(action)
        return jnp.where(self.bounded.ravel(), slope, 0)


Actions = DiscreteActions | MultiDiscreteActions | BoxActions


@dataclass(frozen=True)
class ActionArray:
    """The one array in which a suite takes an action, and so a `Policy` gives it.

    The suite's adapter takes a tuple of the entries, one index into all their combinations, or
    for a team whose bounds differ, numbers on one scale.
    """

    shape: tuple[int, ...]
    dtype: str
    joint_sizes: tuple[int, ...] = ()  # the choices of each entry, if the adapter takes an index
    start: tuple[int, ...] = (0,)  # what the adapter adds to the entries
    bounds: tuple[float, ...] = ()  # of such a team: `[low or high, agent, entry]`, flattened

    def pack(self, action: Any, obs: Any) -> Array:
        if self.bounds:
            lows, highs = jnp.array(self.bounds, jnp.float32).reshape(2, -1, *self.shape)
            agent = jnp.asarray(obs["agent"])[..., None]
            for index, (low, high) in enumerate(zip(lows, highs, strict=True)):
                own = BoxActions(low, high, self.shape, self.dtype).to_env(action)
                action = jnp.where(agent == index, own, action)
            return jnp.asarray(action)
        parts = jax.tree.leaves(action)
        for size in reversed(self.joint_sizes[1:]):  # jax2onnx can't convert `unravel_index`
            rest = jax.lax.div(parts[0], jnp.int32(size))
            parts = [rest, parts[0] - rest * size, *parts[1:]]
        entries = jnp.stack(parts, axis=-1) + np.array(self.start, np.int32)
        return entries.reshape(entries.shape[:-1] + self.shape).astype(self.dtype)


def masked(logits: Array, legal: Array | None) -> Array:
    """Return logits under which only the `legal` actions have any probability."""
    return logits if legal is None else jnp.where(legal, logits, _ILLEGAL_LOGIT)


def epsilon_greedy(q_values: Array, legal: Array | None, epsilon: Array) -> tuple[Array, Array]:
    """Return epsilon-greedy logits over the legal actions, and the best action's value."""
    legal = jnp.ones_like(q_values, bool) if legal is None else legal
    places = jnp.arange(q_values.shape[-1])
    legal |= (places == 0) & ~legal.any(-1, keepdims=True)  # as under any other policy
    q_values = masked(q_values, legal)
    odds = legal.sum(-1, keepdims=True, dtype=jnp.float32) * (1 - epsilon) / epsilon
    # Even at an epsilon of 1 the best leads a little, so that it is still the greedy action.
    lead = jnp.clip(jnp.log1p(odds), 1e-6, 1e4)
    is_best = places == jnp.argmax(q_values, -1)[..., None]
    return masked(jnp.where(is_best, lead, 0), legal), q_values.max(-1)


def _log_probs(actor: ActorOutput) -> Array:
    """Put the actions on the first axis, as sums over a short last axis don't vectorise."""
    return jax.nn.log_softmax(jnp.moveaxis(actor.location, -1, 0), axis=0)


def _normal(actor: ActorOutput) -> Any:
    import distrax  # it takes as long as JAX itself, and discrete actions don't need it

    return distrax.Normal(actor.location, _std(actor))


def _std(actor: ActorOutput) -> Array:
    assert actor.log_std is not None
    return jnp.exp(actor.log_std)
