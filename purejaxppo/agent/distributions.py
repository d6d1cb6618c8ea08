"""The default action distribution for each kind of action space.

A class here holds an action space's static facts, and computes with the actor's output. All of
them, and those in `mixed.py` and `families.py`, have the same members:

    size                            the number of outputs that the actor must have
    noise(key, batch_shape)         the random numbers that `sample` needs
    sample(actor, noise)            an action; with a noise of 0.0, the greedy action
    log_prob(actor, action)         the log-probability of an action from `sample`
    entropy(actor)                  the entropy, summed over the action's dimensions
    kl(first, second)               KL(first || second), for two outputs of the actor
    to_env(action)                  a sampled action as the environment takes it
    log_prob_in_env(actor, action)  the log-probability of an action from `to_env`

Sampling is split into `noise` and `sample` so that a rollout can draw all its noise at once.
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

_UNBOUNDED = 1e30  # a bound beyond this is no bound: environments often write the largest float
# Finite, so that a state with no legal action gets a uniform distribution and no gradient.
_ILLEGAL_LOGIT = -1e30
_NEARLY_ONE = 0.999  # the largest input of arctanh, which is infinite at 1
_BOUND_TOLERANCE = 1e-5  # an action this near to a bound counts as clipped to it
# Gauss-Hermite quadrature, for an expectation under a standard normal.
_POINTS, _WEIGHTS = np.array(np.polynomial.hermite_e.hermegauss(16), np.float32)


class DiscreteActions(struct.PyTreeNode):
    """A categorical distribution over `size` actions, which the environment counts from `start`."""

    size: int = struct.field(pytree_node=False)
    dtype: Any = struct.field(pytree_node=False)
    start: int = struct.field(pytree_node=False, default=0)

    def noise(self, key: Array, batch_shape: tuple[int, ...]) -> Array:
        return jax.random.gumbel(key, (*batch_shape, self.size), jnp.float32)

    def sample(self, actor: ActorOutput, noise: Array | float) -> Array:
        """Sample by the Gumbel-max trick. Without noise, that gives the likeliest action."""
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
        return self.log_prob(actor, self.from_env(action))


class MultiDiscreteActions(struct.PyTreeNode):
    """Independent categorical distributions. The actor outputs their logits, concatenated."""

    parts: tuple[DiscreteActions, ...]

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    def noise(self, key: Array, batch_shape: tuple[int, ...]) -> Array:
        return jax.random.gumbel(key, (*batch_shape, self.size), jnp.float32)

    def sample(self, actor: ActorOutput, noise: Array | float) -> Array:
        """Sample each part, and stack the choices on the last axis."""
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

    With `squashed`, the bounded dimensions pass through tanh on their way to the environment. The
    action that `sample` returns, and that the rollout stores, is the value before tanh, because
    tanh can't be inverted where it has rounded to 1.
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
        """Return `mean + std * noise`."""
        return actor.location + _std(actor) * noise

    def log_prob(self, actor: ActorOutput, action: Array) -> Array:
        log_probs = _normal(actor).log_prob(action)
        return (log_probs - self.log_jacobian(action) if self.squashed else log_probs).sum(-1)

    def entropy(self, actor: ActorOutput) -> Array:
        entropies = _normal(actor).entropy()
        if self.squashed:
            # Squashing adds the expected log-Jacobian of tanh, which has no closed form.
            points = _POINTS.reshape(-1, *[1] * actor.location.ndim)
            log_jacobians = self.log_jacobian(actor.location + _std(actor) * points)
            entropies += (_WEIGHTS.reshape(points.shape) * log_jacobians).sum(0) / _WEIGHTS.sum()
        return entropies.sum(-1)

    def kl(self, first: ActorOutput, second: ActorOutput) -> Array:
        """Return the Gaussians' KL divergence. Squashing is a bijection, so it changes nothing."""
        return _normal(first).kl_divergence(_normal(second)).sum(-1)

    def to_env(self, action: Array) -> Array:
        """Rescale to the environment's bounds and clip. A NaN becomes the centre of the range."""
        bounded, (centre, half_range) = self.bounded, self.units
        action = jnp.where(jnp.isfinite(action), action, 0.0)
        action = action.reshape(action.shape[:-1] + self.shape)
        if self.squashed:
            action = jnp.where(bounded, jnp.tanh(action), action)
        action = centre + half_range * action
        if not jnp.issubdtype(self.dtype, jnp.floating):
            action = jnp.round(action)
        return jnp.clip(action, self.low, self.high).astype(self.dtype)

    def log_prob_in_env(self, actor: ActorOutput, action: Array) -> Array:
        """Return a log-density inside the bounds, and at a bound the log of the clipped mass."""
        sample, low, high = map(self.from_env, (action, self.low, self.high))
        inside = _normal(actor).log_prob(sample)
        inside -= self.log_jacobian(sample) if self.squashed else 0
        is_low, is_high = sample <= low + _BOUND_TOLERANCE, sample >= high - _BOUND_TOLERANCE
        beyond = jnp.where(is_low, 1, -1) * (sample - actor.location) / _std(actor)
        at_a_bound = jax.scipy.special.log_ndtr(jnp.where(is_low | is_high, beyond, 0))
        return jnp.where(is_low | is_high, at_a_bound, inside).sum(-1)

    def from_env(self, action: Array) -> Array:
        """Invert `to_env`, taking the sample nearest the centre that gives this action."""
        centre, half_range = self.units
        action = (action - centre) / jnp.where(half_range > 0, half_range, 1)
        if self.squashed:
            unsquashed = jnp.arctanh(jnp.clip(action, -_NEARLY_ONE, _NEARLY_ONE))
            action = jnp.where(self.bounded, unsquashed, action)
        batch_shape = action.shape[: action.ndim - len(self.shape)]
        return action.reshape(*batch_shape, self.size).astype(jnp.float32)

    @property
    def units(self) -> tuple[Array, Array]:
        """Return `(centre, half_range)`: a sample `x` is the action `centre + half_range * x`."""
        bounded = self.bounded
        half_range = jnp.where(bounded, (self.high - self.low) / 2, 1.0)
        centre = jnp.where(bounded, self.low + half_range, jnp.clip(0.0, self.low, self.high))
        return centre, half_range

    @property
    def bounded(self) -> Array:
        """Whether each dimension has both a lower and an upper bound."""
        return (self.low > -_UNBOUNDED) & (self.high < _UNBOUNDED)

    def log_jacobian(self, action: Array) -> Array:
        """Return the log of tanh's derivative in each bounded dimension, and 0 in the others."""
        import distrax

        return jnp.where(self.bounded.ravel(), distrax.Tanh().forward_log_det_jacobian(action), 0)


@dataclass(frozen=True)
class ActionArray:
    """The array in which a suite's own API takes an action, where its adapter takes another form.

    An adapter may take a tuple of discrete choices, one index into all their combinations, or, for
    a team whose agents have different bounds, numbers on a common scale. A `Policy` converts its
    actions back with `pack`, so that users can give them to the original environment.

    Attributes:
        shape: The array's shape.
        dtype: The name of the array's dtype.
        joint_sizes: The number of choices for each entry, if the adapter takes one joint index.
        start: The value of the first choice, for each entry or for all.
        bounds: A team's bounds, as a flattened `[low or high, agent, entry]`.
    """

    shape: tuple[int, ...]
    dtype: str
    joint_sizes: tuple[int, ...] = ()
    start: tuple[int, ...] = (0,)
    bounds: tuple[float, ...] = ()

    def pack(self, action: Any, obs: Any) -> Array:
        """Convert an adapter's action to the suite's. In a team, `obs` says which agent acts."""
        if self.bounds:
            lows, highs = jnp.array(self.bounds, jnp.float32).reshape(2, -1, *self.shape)
            agent = jnp.asarray(obs["agent"])[..., None]
            for index, (low, high) in enumerate(zip(lows, highs, strict=True)):
                rescaled = BoxActions(low, high, self.shape, self.dtype).to_env(action)
                action = jnp.where(agent == index, rescaled, action)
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
    """Return the logits of the epsilon-greedy policy over legal actions, and the best Q-value."""
    legal = jnp.ones_like(q_values, bool) if legal is None else legal
    indices = jnp.arange(q_values.shape[-1])
    # With no legal action, the greedy action is 0, as it is under `masked` logits.
    legal |= (indices == 0) & ~legal.any(-1, keepdims=True)
    q_values = masked(q_values, legal)
    odds = legal.sum(-1, keepdims=True, dtype=jnp.float32) * (1 - epsilon) / epsilon
    # The best action's logit leads a little even when epsilon is 1, so that argmax still finds it.
    lead = jnp.clip(jnp.log1p(odds), 1e-6, 1e4)
    is_best = indices == jnp.argmax(q_values, -1)[..., None]
    return masked(jnp.where(is_best, lead, 0), legal), q_values.max(-1)


def _log_probs(actor: ActorOutput) -> Array:
    """Return log-softmax with actions on the first axis: a short last axis doesn't vectorise."""
    return jax.nn.log_softmax(jnp.moveaxis(actor.location, -1, 0), axis=0)


def _normal(actor: ActorOutput) -> Any:
    import distrax  # here, as it imports slowly and discrete actions don't need it

    return distrax.Normal(actor.location, _std(actor))


def _std(actor: ActorOutput) -> Array:
    assert actor.log_std is not None
    return jnp.exp(actor.log_std)
