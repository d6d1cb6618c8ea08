"""`Steps`: what a user's own objective sees of a minibatch."""

from functools import cached_property

import jax.numpy as jnp
from jax import Array

from purejaxppo.agent.families import AnyActions
from purejaxppo.core.types import ActorOutput
from purejaxppo.loop.batch import Batch


class Steps:
    """These are the steps of a minibatch, as your own objective sees them.

    Every attribute is `[minibatch]`, or `[num_steps, sequences]` with a recurrent network. The
    objective returns that shape too, and is maximised.

    Examples:
        >>> class Unclipped:
        ...     def objective(self, steps):
        ...         return steps.ratio * steps.advantage - 3 * steps.kl
        >>> train = make_train(config.replace(algorithm=Unclipped()))
    """

    def __init__(self, actions: AnyActions, actor: ActorOutput, old: Batch) -> None:
        self._actions, self._new, self._old = actions, actor, old

    @property
    def _actor(self) -> ActorOutput:
        return self._new

    @property
    def advantage(self) -> Array:
        """It is each action's advantage, normalised if `normalize_advantages` is on."""
        return self._old.advantage

    @cached_property
    def log_prob(self) -> Array:
        """It is each action's log-probability, under the policy being trained."""
        return self._actions.log_prob(self._actor, self._old.action)

    @cached_property
    def log_ratio(self) -> Array:
        """It is `log_prob`, less that under the policy that took the action."""
        return self.log_prob - self._old.log_prob

    @cached_property
    def ratio(self) -> Array:
        """It is each action's probability now, over that when it was taken."""
        return jnp.exp(self.log_ratio)

    @cached_property
    def kl(self) -> Array:
        """It is the exact KL(old, new) of the two action distributions."""
        return self._actions.kl(self._old.actor, self._actor)

    @cached_property
    def entropy(self) -> Array:
        """It is the new policy's entropy, which `ent_coef` already adds to the objective."""
        return self._actions.entropy(self._actor)
