"""The loss that policy-gradient algorithms share. They differ in its objective."""

from collections.abc import Callable
from functools import cached_property

import jax.numpy as jnp
from jax import Array

from purejaxppo.agent.distributions import Actions
from purejaxppo.agent.policy import Policy
from purejaxppo.algorithms.descent import Loss
from purejaxppo.algorithms.facts import Facts
from purejaxppo.algorithms.samples import Samples, replay
from purejaxppo.config import Config
from purejaxppo.core import losses
from purejaxppo.core.types import ActorOutput, Hparams, Metrics, Params


class Steps:
    """The steps of a minibatch, as an objective sees them. All its arrays have one shape."""

    def __init__(self, actions: Actions, actor: ActorOutput, old: Facts) -> None:
        self._actions, self._actor, self._old = actions, actor, old

    @property
    def advantage(self) -> Array:
        return self._old.advantage

    @cached_property
    def log_prob(self) -> Array:
        """Of the action that was taken, under the policy being trained."""
        return self._actions.log_prob(self._actor, self._old.action)

    @cached_property
    def log_ratio(self) -> Array:
        """`log_prob`, less that of the policy that took the action."""
        return self.log_prob - self._old.log_prob

    @cached_property
    def ratio(self) -> Array:
        return jnp.exp(self.log_ratio)

    @cached_property
    def kl(self) -> Array:
        """The exact KL(old, new) of the two action distributions."""
        return self._actions.kl(self._old.actor, self._actor)

    @cached_property
    def entropy(self) -> Array:
        return self._actions.entropy(self._actor)


# What to maximise at each step, and any metrics of its own.
Objective = Callable[[Steps], tuple[Array, Metrics]]


def surrogate_loss(objective: Objective, config: Config, policy: Policy, hparams: Hparams) -> Loss:
    """`-objective + vf_coef * (V - target)^2 - ent_coef * entropy`."""

    def loss(params: Params, minibatch: Samples) -> tuple[Array, Metrics]:
        (actor, value, _), old = replay(policy.replace(params=params), minibatch)
        steps = Steps(policy.actions, actor, old)
        gain, own_terms = objective(steps)
        terms = {"policy_loss": -gain}
        total = terms["policy_loss"]
        if old.value is not None:
            terms["value_loss"] = _value_error(config, value, old, hparams)
            total += hparams["vf_coef"] * terms["value_loss"]
        terms |= {"entropy": steps.entropy, **own_terms}
        total -= hparams["ent_coef"] * steps.entropy
        if old.weight is None:
            return total, terms
        return total * old.weight, {name: term * old.weight for name, term in terms.items()}

    return loss


def _value_error(config: Config, value: Array, old: Facts, hparams: Hparams) -> Array:
    if config.clip_value and "clip_value" not in config._ignored:
        assert old.value is not None
        return losses.clipped_value_error(value, old.value, old.target, hparams["clip_eps"])
    return jnp.square(value - old.target)
