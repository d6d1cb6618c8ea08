"""PPO's loss with another objective in the place of the clipped one."""

from abc import abstractmethod
from functools import cached_property

import jax.numpy as jnp
from jax import Array

from purejaxppo.agent.distributions import Actions
from purejaxppo.agent.policy import Policy
from purejaxppo.algorithms.ppo import PPO
from purejaxppo.core.losses import approx_kl
from purejaxppo.core.types import ActorOutput, Hparams, Metrics, Params
from purejaxppo.loop.batch import Batch, replay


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

    def __init__(self, actions: Actions, actor: ActorOutput, old: Batch) -> None:
        self._actions, self._actor, self._old = actions, actor, old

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


class Surrogate(PPO):
    """A subclass writes `objective`, and keeps PPO's advantages, epochs, value loss and entropy."""

    @abstractmethod
    def objective(self, steps: Steps, hparams: Hparams) -> Array:
        """Return what to maximise at each step."""

    def loss(
        self, policy: Policy, hparams: Hparams, params: Params, minibatch: Batch
    ) -> tuple[Array, Metrics]:
        new, old = replay(policy, params, minibatch)
        steps = Steps(policy.actions, new.actor, old)
        loss = policy_loss = -self.objective(steps, hparams)
        metrics = {"policy_loss": policy_loss}
        if old.value is not None:
            metrics["value_loss"] = self.value_loss(new.value, old, hparams)
            loss += hparams["vf_coef"] * metrics["value_loss"]
        metrics["entropy"] = steps.entropy
        if "target_kl" not in self.config._ignored:
            metrics["approx_kl"] = approx_kl(steps.log_ratio)
        return loss - hparams["ent_coef"] * steps.entropy, metrics
