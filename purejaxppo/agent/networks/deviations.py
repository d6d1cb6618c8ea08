"""A Gaussian actor's standard deviations: a parameter, or with `state_dependent_std` outputs."""

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.core.types import ActorOutput, PyTree

_LEAST_STD = 1e-3  # as in Brax. Without it, one odd state could have a density without bound.


def from_outputs(outputs: Array) -> ActorOutput:
    """Read a last axis that holds all the means, and then all the deviations before a softplus."""
    mean, spread = jnp.split(outputs, 2, axis=-1)
    return ActorOutput(mean, jnp.log(jax.nn.softplus(spread) + _LEAST_STD))


def start_at(network: object, actor: PyTree, std: Array) -> None:
    """Change an actor's fresh parameters in place, so that its deviations start at `std`."""
    if "log_std" in actor:
        actor["log_std"] += jnp.log(std)
    elif getattr(network, "state_dependent_std", False):
        bias, inverse_softplus = actor["output"]["bias"], std + jnp.log(-jnp.expm1(-std))
        actor["output"]["bias"] = bias.at[len(bias) // 2 :].set(inverse_softplus)
