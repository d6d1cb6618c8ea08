"""`Config.distribution`: the Beta and a user's own, in the place of an action space's usual one."""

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

from purejaxppo.agent.distributions import Actions, BoxActions, DiscreteActions
from purejaxppo.agent.observations import Observations
from purejaxppo.config import Config
from purejaxppo.core.types import ActorOutput, PyTree
from purejaxppo.util.errors import name_of, summarize

_EDGE = 1e-6  # at the bounds themselves the density is 0
_PROPOSALS = 4  # each is accepted 95 times in 100 or more, so all fail under 6 times in a million
_ENTROPY_DRAWS = 8
_CHECK_BATCH = 7


class BetaActions(struct.PyTreeNode):
    """A Beta for each dimension, stretched to -1 to 1 (Chou et al., 2017).

    Both of its parameters are 1 plus the softplus of an output, so it has one peak.
    """

    space: BoxActions

    @property
    def size(self) -> int:
        return 2 * self.space.size

    def noise(self, key: Array, batch_shape: tuple[int, ...]) -> Array:
        return jax.random.normal(key, (*batch_shape, 2, _PROPOSALS, self.size), jnp.float32)

    def sample(self, actor: ActorOutput, noise: Array | float) -> Array:
        """Return the action for this noise, which for a noise of 0 is the likeliest."""
        excess = jax.nn.softplus(actor.location)
        weights = excess + 1e-20 if isinstance(noise, float) else _gamma(1 + excess, noise)
        high, low = jnp.split(weights, 2, axis=-1)
        return (high - low) / (high + low)

    def log_prob(self, actor: ActorOutput, action: Array) -> Array:
        share = jnp.clip((action + 1) / 2, _EDGE, 1 - _EDGE)
        return (self._beta(actor).log_prob(share) - math.log(2)).sum(-1)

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
    """Draw by Marsaglia and Tsang's method. JAX's own loops, which would make the host wait."""
    normal, uniform = noise[..., 0, :, :], jax.scipy.special.ndtr(noise[..., 1, :, :])
    d = shape[..., None, :] - 1 / 3
    cube = (1 + normal * jax.lax.rsqrt(9 * d)) ** 3
    bound = normal**2 / 2 + d * (1 - cube + jnp.log(jnp.maximum(cube, 1e-30)))
    accepted = (cube > 0) & (jnp.log(uniform) < bound)
    chosen = jnp.ones_like(shape)
    for index in range(_PROPOSALS):
        chosen = jnp.where(accepted[..., index, :], cube[..., index, :], chosen)
    return (shape - 1 / 3) * chosen


class OwnActions(struct.PyTreeNode):
    """What a user's function builds. The actor's outputs are its arguments, end to end."""

    space: BoxActions | DiscreteActions
    build: Callable[..., Any] = struct.field(pytree_node=False)

    @property
    def size(self) -> int:
        return self._arguments * self.space.size

    def noise(self, key: Array, batch_shape: tuple[int, ...]) -> Array:
        """It is a key for each action."""
        return jax.random.bits(key, (*batch_shape, 2), jnp.uint32)

    def sample(self, actor: ActorOutput, noise: Array | float) -> Array:
        """Return the action for this noise, which for a noise of 0 is the likeliest."""
        dtype = jnp.float32 if isinstance(self.space, BoxActions) else jnp.int32
        if isinstance(noise, float):
            return self._each(lambda x: _centre(self._built(x)), actor.location).astype(dtype)
        drawn = self._each(lambda x, y: self._built(x).sample(seed=_key(y)), actor.location, noise)
        return drawn.astype(dtype)

    def log_prob(self, actor: ActorOutput, action: Array) -> Array:
        return self._each(lambda x, y: self._built(x).log_prob(y).sum(), actor.location, action)

    def entropy(self, actor: ActorOutput) -> Array:
        return self._each(self._entropy, actor.location)

    def kl(self, first: ActorOutput, second: ActorOutput) -> Array:
        def of_one(old: Array, new: Array) -> Any:
            return self._built(old).kl_divergence(self._built(new)).sum()

        return self._each(of_one, first.location, second.location)

    def to_env(self, action: Array) -> Array:
        return self.space.to_env(action)

    def log_prob_in_env(self, actor: ActorOutput, action: Array) -> Array:
        return self.log_prob(actor, self.space.from_env(action))

    @property
    def _arguments(self) -> int:
        positional = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = inspect.signature(self.build).parameters.values()
        return sum(x.kind in positional and x.default is x.empty for x in parameters)

    def _built(self, outputs: Array) -> Any:
        return self.build(*jnp.split(outputs, self._arguments))

    def _each(self, function: Callable[..., Any], outputs: Array, *others: Array) -> Array:
        """The function is for one action, so a user's needn't think of batch axes."""
        for _ in outputs.shape[:-1]:
            function = jax.vmap(function)
        return jnp.asarray(function(outputs, *others))

    def _entropy(self, outputs: Array) -> Any:
        distribution = self._built(outputs)
        with suppress(NotImplementedError):
            return distribution.entropy().sum()
        # With no closed form it is estimated, from draws that the outputs' own bits seed.
        bits = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(outputs), jnp.uint32)
        seed = _key(jnp.stack([bits[0], bits.sum(dtype=jnp.uint32)]))
        draws = jax.lax.stop_gradient(distribution.sample(seed=seed, sample_shape=_ENTROPY_DRAWS))
        log_probs = jax.vmap(lambda x: distribution.log_prob(x).sum())(draws)
        fixed = jax.lax.stop_gradient(log_probs)
        # The second term is 0, and has the score function's gradient.
        return -fixed.mean() - ((log_probs - fixed) * (fixed - fixed.mean())).sum() / (
            _ENTROPY_DRAWS - 1
        )


def _key(data: Array) -> Array:
    return jax.random.wrap_key_data(data, impl="threefry2x32")


def _centre(distribution: Any) -> Any:
    for name in ("mode", "median", "mean"):
        with suppress(NotImplementedError):
            return getattr(distribution, name)()
    raise ValueError(
        "it has no mode, median or mean, to act greedily with. Subclass it to add one, or for "
        "tanh, use squash_actions=True."
    )


AnyActions = Actions | BetaActions | OwnActions


def with_distribution(space: Actions, distribution: Any) -> AnyActions:
    """Return how actions are drawn in this space. `distribution` is as in `Config`."""
    if isinstance(distribution, str) and distribution == "gaussian":
        return space
    if isinstance(distribution, str) and isinstance(space, BoxActions):
        return BetaActions(space)
    if callable(distribution) and isinstance(space, BoxActions | DiscreteActions):
        return OwnActions(space, distribution)
    suited = "Box or Discrete" if callable(distribution) else "Box"
    raise ValueError(f"distribution={distribution!r} is for {suited} actions, and these are not.")


def space_of(actions: AnyActions) -> Actions:
    return actions.space if isinstance(actions, BetaActions | OwnActions) else actions


def distribution_of(actions: AnyActions) -> Any:
    """Undo `with_distribution`."""
    return getattr(actions, "build", "beta" if isinstance(actions, BetaActions) else "gaussian")


def check_distribution(actions: AnyActions, observations: Observations, config: Config) -> None:
    if isinstance(actions, BetaActions):
        with jax.ensure_compile_time_eval():
            bounded = actions.space.bounded
        if not isinstance(bounded, jax.core.Tracer) and not np.all(bounded):
            raise ValueError("distribution='beta' needs both bounds of every action to be finite.")
    if not isinstance(actions, OwnActions):
        return
    if config.traits.has_q_values or any(field.is_mask for field in observations.fields):
        raise ValueError("Your own distribution can't be used with Q-learning or an action mask.")
    shape = (actions.space.size,) if isinstance(actions.space, BoxActions) else ()

    def use(actor: ActorOutput) -> PyTree:
        drawn = actions.sample(actor, actions.noise(jax.random.key(0), (_CHECK_BATCH,)))
        for action in (drawn, actions.sample(actor, 0.0)):
            if action.shape[1:] != shape:
                raise ValueError(f"its actions have the shape {action.shape[1:]}.")
        first = actions._built(actor.location[0]).sample(seed=jax.random.key(0))
        if not shape and jnp.issubdtype(first.dtype, jnp.floating):
            raise ValueError("its actions are floats, and the space is Discrete.")
        needs_kl = config.traits.needs_exact_kl
        return (
            actions.log_prob(actor, drawn),
            actions.entropy(actor),
            needs_kl and actions.kl(actor, actor),
        )

    try:
        outputs = jax.ShapeDtypeStruct((_CHECK_BATCH, actions.size), jnp.float32)
        jax.eval_shape(use, ActorOutput(outputs, None))  # type: ignore[arg-type]
    except Exception as error:
        raise ValueError(
            f"distribution={name_of(actions.build)} must take one or more arrays of shape "
            f"({actions.space.size},), and return a distrax distribution over actions of shape "
            f"{shape}. Using it gave {summarize(error)}"
        ) from error
