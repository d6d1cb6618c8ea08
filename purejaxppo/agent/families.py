"""The alternatives that `Config.distribution` can choose: a Beta, or a custom distribution.

Each wraps the action space's default distribution as its `space`, and has the members that
`distributions.py` lists.
"""

import inspect
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from purejaxppo.agent.distributions import BoxActions, DiscreteActions
from purejaxppo.agent.mixed import Actions
from purejaxppo.agent.observations import Observations
from purejaxppo.config import Config
from purejaxppo.core.types import ActorOutput
from purejaxppo.util.errors import name_of, summarize

_EDGE = 1e-6  # keeps a Beta's samples off the bounds, where its density is 0
# Tries of the gamma sampler. Each is accepted with a probability of 0.95 or more, so all four fail
# fewer than 6 times in a million.
_PROPOSALS = 4
_ENTROPY_DRAWS = 8  # samples for the estimate of an entropy that has no closed form
_CHECK_BATCH = 7  # an unusual size, so that the batch axis is recognisable in errors


class BetaActions(struct.PyTreeNode):
    """A Beta for each dimension, stretched to -1 to 1 (Chou et al., 2017).

    Alpha and beta are each 1 plus the softplus of an output, so the density has a single peak.
    """

    space: BoxActions

    @property
    def size(self) -> int:
        return 2 * self.space.size

    def noise(self, key: Array, batch_shape: tuple[int, ...]) -> Array:
        """Return a normal and an exponential number for each try of each gamma variate."""
        shape = (*batch_shape, _PROPOSALS, self.size)
        normal_key, other_key = jax.random.split(key)
        normal = jax.random.normal(normal_key, shape, jnp.float32)
        return jnp.stack([normal, jax.random.exponential(other_key, shape, jnp.float32)], axis=-3)

    def sample(self, actor: ActorOutput, noise: Array | float) -> Array:
        """Sample as a ratio of two gamma variates. Without noise, return the mode."""
        excess = jax.nn.softplus(actor.location)
        weights = excess + 1e-20 if isinstance(noise, float) else _gamma(1 + excess, noise)
        high, low = jnp.split(weights, 2, axis=-1)
        return (high - low) / (high + low)

    def log_prob(self, actor: ActorOutput, action: Array) -> Array:
        fraction = jnp.clip((action + 1) / 2, _EDGE, 1 - _EDGE)
        return (self._beta(actor).log_prob(fraction) - math.log(2)).sum(-1)

    def entropy(self, actor: ActorOutput) -> Array:
        return (self._beta(actor).entropy() + math.log(2)).sum(-1)

    def kl(self, first: ActorOutput, second: ActorOutput) -> Array:
        return self._beta(first).kl_divergence(self._beta(second)).sum(-1)

    def to_env(self, action: Array) -> Array:
        return self.space.to_env(action)

    def log_prob_in_env(self, actor: ActorOutput, action: Array) -> Array:
        return self.log_prob(actor, self.space.from_env(action))

    def _beta(self, actor: ActorOutput) -> Any:
        import distrax

        return distrax.Beta(*jnp.split(1 + jax.nn.softplus(actor.location), 2, axis=-1))


def _gamma(shape: Array, noise: Array) -> Array:
    """Draw from Gamma(shape) by Marsaglia and Tsang's method, with a fixed number of tries.

    `jax.random.gamma` loops until it accepts a try, which on a GPU makes the host wait.
    """
    normal, exponential = jnp.unstack(noise, axis=-3)
    d = shape[..., None, :] - 1 / 3
    cube = (1 + normal * jax.lax.rsqrt(9 * d)) ** 3
    bound = normal**2 / 2 + d * (1 - cube + jnp.log(jnp.maximum(cube, 1e-30)))
    accepted = (cube > 0) & (-exponential < bound)
    chosen = jnp.ones_like(shape)
    for index in range(_PROPOSALS):
        chosen = jnp.where(accepted[..., index, :], cube[..., index, :], chosen)
    return (shape - 1 / 3) * chosen


class CustomActions(struct.PyTreeNode):
    """A custom distribution, which a user's function builds for one action at a time.

    The actor's output is that function's required arguments, concatenated.
    """

    space: BoxActions | DiscreteActions
    build: Callable[..., Any] = struct.field(pytree_node=False)

    @property
    def size(self) -> int:
        return self._num_arguments * self.space.size

    def noise(self, key: Array, batch_shape: tuple[int, ...]) -> Array:
        """Return the data of one PRNG key for each action."""
        return jax.random.bits(key, (*batch_shape, 2), jnp.uint32)

    def sample(self, actor: ActorOutput, noise: Array | float) -> Array:
        """Sample from the distribution. Without noise, return its mode, median or mean."""

        def draw(distribution: Any, key_data: Array) -> Any:
            return distribution.sample(seed=_key(key_data))

        if isinstance(noise, float):
            action = self._map(_centre, actor.location)
        else:
            action = self._map(draw, actor.location, noise)
        return action.astype(jnp.float32 if isinstance(self.space, BoxActions) else jnp.int32)

    def log_prob(self, actor: ActorOutput, action: Array) -> Array:
        return self._map(lambda policy, x: policy.log_prob(x).sum(), actor.location, action)

    def entropy(self, actor: ActorOutput) -> Array:
        return self._map(_entropy, actor.location, actor.location)

    def kl(self, first: ActorOutput, second: ActorOutput) -> Array:
        def divergence(distribution: Any, other_outputs: Array) -> Any:
            return distribution.kl_divergence(self.distribution(other_outputs)).sum()

        return self._map(divergence, first.location, second.location)

    def to_env(self, action: Array) -> Array:
        return self.space.to_env(action)

    def log_prob_in_env(self, actor: ActorOutput, action: Array) -> Array:
        return self.log_prob(actor, self.space.from_env(action))

    @property
    def _num_arguments(self) -> int:
        positional = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = inspect.signature(self.build).parameters.values()
        return sum(x.kind in positional and x.default is x.empty for x in parameters)

    def distribution(self, outputs: Array) -> Any:
        """Build the distrax distribution for one observation's `outputs`."""
        return self.build(*jnp.split(outputs, self._num_arguments))

    def _map(self, function: Callable[..., Any], outputs: Array, *others: Array) -> Array:
        """Map `function(distribution, *others)` over the batch axes, which users never see."""

        def mapped(outputs: Array, *others: Array) -> Any:
            return function(self.distribution(outputs), *others)

        for _ in outputs.shape[:-1]:
            mapped = jax.vmap(mapped)
        return jnp.asarray(mapped(outputs, *others))


def _entropy(distribution: Any, outputs: Array) -> Any:
    """Return the entropy, or with no closed form, a Monte Carlo estimate of it."""
    with suppress(NotImplementedError):
        return distribution.entropy().sum()
    # The loss has no PRNG key, so the bits of the actor's outputs seed the draws.
    bits = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(outputs), jnp.uint32)
    seed = _key(jnp.stack([bits[0], bits.sum(dtype=jnp.uint32)]))
    draws = jax.lax.stop_gradient(distribution.sample(seed=seed, sample_shape=_ENTROPY_DRAWS))
    log_probs = jax.vmap(lambda x: distribution.log_prob(x).sum())(draws)
    fixed = jax.lax.stop_gradient(log_probs)
    estimate = -fixed.mean()
    # This term is 0, and its gradient is the score-function estimate of the entropy's gradient.
    surrogate = ((log_probs - fixed) * (fixed - fixed.mean())).sum() / (_ENTROPY_DRAWS - 1)
    return estimate - surrogate


def _key(data: Array) -> Array:
    return jax.random.wrap_key_data(data, impl="threefry2x32")


def _centre(distribution: Any) -> Any:
    """Return the greedy action. `check_distribution` puts the error into a longer message."""
    for name in ("mode", "median", "mean"):
        with suppress(NotImplementedError):
            return getattr(distribution, name)()
    raise ValueError(
        "it has no mode, median or mean, to act greedily with. Subclass it to add one, or for "
        "tanh, use squash_actions=True."
    )


AnyActions = Actions | BetaActions | CustomActions


def with_distribution(space: Actions, distribution: Any) -> AnyActions:
    """Return the distribution that `Config.distribution` chooses for an action space.

    Raises:
        ValueError: If that distribution doesn't suit the space.
    """
    if isinstance(distribution, str) and distribution == "gaussian":
        return space
    if isinstance(distribution, str) and isinstance(space, BoxActions):
        return BetaActions(space)
    if callable(distribution) and isinstance(space, BoxActions | DiscreteActions):
        return CustomActions(space, distribution)
    suited = "Box or Discrete" if callable(distribution) else "Box"
    raise ValueError(f"distribution={distribution!r} is for {suited} actions, and these are not.")


def space_of(actions: AnyActions) -> Actions:
    """Return the `space` that `with_distribution` was given."""
    return actions.space if isinstance(actions, BetaActions | CustomActions) else actions


def distribution_of(actions: AnyActions) -> Any:
    """Return the `distribution` that `with_distribution` was given."""
    if isinstance(actions, CustomActions):
        return actions.build
    return "beta" if isinstance(actions, BetaActions) else "gaussian"


def check_distribution(actions: AnyActions, observations: Observations, config: Config) -> None:
    """Raise `ValueError` if the distribution can't be used with these spaces or this algorithm."""
    if isinstance(actions, BetaActions):
        with jax.ensure_compile_time_eval():
            bounded = actions.space.bounded
        if not isinstance(bounded, jax.core.Tracer) and not np.all(bounded):
            raise ValueError("distribution='beta' needs both bounds of every action to be finite.")
    if not isinstance(actions, CustomActions):
        return
    if config.traits.has_q_values or any(field.is_mask for field in observations.fields):
        raise ValueError("A custom distribution can't be used with Q-learning or an action mask.")
    shape = (actions.space.size,) if isinstance(actions.space, BoxActions) else ()

    def try_each_method(actor: ActorOutput) -> None:
        drawn = actions.sample(actor, actions.noise(jax.random.key(0), (_CHECK_BATCH,)))
        for action in (drawn, actions.sample(actor, 0.0)):
            if action.shape[1:] != shape:
                raise ValueError(f"its actions have the shape {action.shape[1:]}.")
        first = actions.distribution(actor.location[0]).sample(seed=jax.random.key(0))
        if not shape and jnp.issubdtype(first.dtype, jnp.floating):
            raise ValueError("its actions are floats, and the space is Discrete.")
        actions.log_prob(actor, drawn)
        actions.entropy(actor)
        if config.traits.needs_exact_kl:
            actions.kl(actor, actor)

    try:
        outputs = jax.ShapeDtypeStruct((_CHECK_BATCH, actions.size), jnp.float32)
        jax.eval_shape(try_each_method, ActorOutput(outputs, None))  # type: ignore[arg-type]
    except Exception as error:
        raise ValueError(
            f"distribution={name_of(actions.build)} must take one or more arrays of shape "
            f"({actions.space.size},), and return a distrax distribution over actions of shape "
            f"{shape}. Using it gave {summarize(error)}"
        ) from error
