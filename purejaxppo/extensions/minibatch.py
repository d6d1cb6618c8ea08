"""`Steps` and `Minibatch`: the views of a minibatch that a custom objective or loss is given."""

from functools import cached_property

import jax.numpy as jnp
from jax import Array

from purejaxppo.agent.families import AnyActions
from purejaxppo.agent.policy import Policy, forward, hidden_outputs
from purejaxppo.core.types import ActorOutput, Batch, Outputs, PyTree
from purejaxppo.extensions.contract import flat_like
from purejaxppo.extensions.update import Call


class Steps:
    """The steps of a minibatch, as your own objective sees them.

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
        """Each action's advantage, normalised if `normalize_advantages` is on."""
        return self._old.advantage

    @cached_property
    def log_prob(self) -> Array:
        """Each action's log-probability, under the policy being trained."""
        return self._actions.log_prob(self._actor, self._old.action)

    @cached_property
    def log_ratio(self) -> Array:
        """`log pi_new(a|s) - log pi_old(a|s)`."""
        return self.log_prob - self._old.log_prob

    @cached_property
    def ratio(self) -> Array:
        """`pi_new(a|s) / pi_old(a|s)`."""
        return jnp.exp(self.log_ratio)

    @cached_property
    def kl(self) -> Array:
        """The exact KL(old, new) of the two action distributions."""
        return self._actions.kl(self._old.actor, self._actor)

    @cached_property
    def entropy(self) -> Array:
        """The new policy's entropy, which `ent_coef` already adds to the objective."""
        return self._actions.entropy(self._actor)


class Minibatch(Steps):
    """A minibatch, as an extension's `loss` sees it. It also has all the attributes of `Steps`.

    Every array starts with `[minibatch]`, or `[num_steps, sequences]` with a recurrent network. The
    network runs only for the attributes that are read, and gradients flow through those.

    Examples:
        >>> class SmallFeatures:
        ...     def loss(self, update, minibatch):
        ...         return 1e-3 * jnp.square(minibatch.features).sum(-1)
        >>> train = make_train(config.replace(extensions=[SmallFeatures()]))
    """

    def __init__(self, policy: Policy, plain: Policy, old: Batch, call: Call) -> None:
        """Both policies have the parameters being trained. Only `plain` can give its features."""
        self._policy, self._plain, self._call = policy, plain, call
        self._actions, self._old = policy.actions, old

    @cached_property
    def obs(self) -> PyTree:
        """The raw observations, nested as the environment's."""
        return self._policy.observations.unflatten(self._old.obs)

    @cached_property
    def next_obs(self) -> PyTree:
        """The observation that each step led to, before any reset."""
        self._call.warn_without_final_obs()
        return self._policy.observations.unflatten(self._old.data["next_obs"])

    @property
    def action(self) -> Array:
        """The actions as sampled, as in `Update.action`."""
        return self._old.action

    @property
    def data(self) -> PyTree:
        """The minibatch's part of what the extension returned as `"data"` in this update."""
        return self._old.data["own"].get(self._call.part)

    @property
    def actor(self) -> Array:
        """The actor's outputs: masked logits, a mean, or a distribution's arguments."""
        return self._actor.location

    @property
    def action_distribution(self) -> ActorOutput:
        """The new policy's distribution: `actor` as `.location`, and `.log_std`."""
        return self._actor

    @property
    def rollout_weight(self) -> Array:
        """Weights that make a mean one over the real steps: 0 for the copies in `more_samples`."""
        weight: Array = self._old.data["original"]
        return weight

    @property
    def value(self) -> Array:
        """The critic's values, under the parameters being trained."""
        return self._outputs.value

    @property
    def target(self) -> Array:
        """The critic's targets."""
        return self._old.target

    @cached_property
    def features(self) -> PyTree:
        """The actor's last hidden layer, or your own network's extra outputs."""
        return hidden_outputs(self._plain, self._old.obs, self._old.first_carry, self._old.ended)

    def with_obs(self, obs: PyTree) -> "Minibatch":
        """Return the same steps, as the network sees them with these raw observations instead."""
        flat = flat_like("obs", obs, self._policy.observations, self._old.obs)
        return Minibatch(self._policy, self._plain, self._old._replace(obs=flat), self._call)

    @property
    def _actor(self) -> ActorOutput:
        return self._outputs.actor

    @cached_property
    def _outputs(self) -> Outputs:
        return forward(self._policy, self._old.obs, self._old.first_carry, self._old.ended)
