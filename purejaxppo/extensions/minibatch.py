"""`Minibatch`: what an extension's loss is shown."""

from functools import cached_property

from jax import Array

from purejaxppo.agent.policy import Policy, forward, hidden_outputs
from purejaxppo.core.types import ActorOutput, Outputs, PyTree
from purejaxppo.extensions.contract import flat_like
from purejaxppo.extensions.update import Update
from purejaxppo.loop.batch import Batch
from purejaxppo.loop.steps import Steps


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

    def __init__(self, policy: Policy, plain: Policy, old: Batch, update: Update) -> None:
        """Both policies have the parameters being trained. Only `plain` shows its insides."""
        self._policy, self._plain, self._update = policy, plain, update
        self._actions, self._old = policy.actions, old

    @cached_property
    def obs(self) -> PyTree:
        """They are the raw observations, nested as the environment's."""
        return self._policy.observations.unflatten(self._old.obs)

    @cached_property
    def next_obs(self) -> PyTree:
        """They are what each step led to, before any reset."""
        self._update._check_final_obs()
        return self._policy.observations.unflatten(self._old.data["next_obs"])

    @property
    def action(self) -> Array:
        """They are the actions as sampled, as in `Update.action`."""
        return self._old.action

    @property
    def data(self) -> PyTree:
        """It is these samples' part of what the extension returned as `"data"` in this update."""
        return self._old.data["own"].get(self._update._part)

    @property
    def actor(self) -> Array:
        """They are the actor's outputs: masked logits, a mean, or a distribution's arguments."""
        return self._actor.location

    @property
    def value(self) -> Array:
        """They are the critic's values, under the parameters being trained."""
        return self._outputs.value

    @property
    def target(self) -> Array:
        """They are the critic's targets."""
        return self._old.target

    @cached_property
    def features(self) -> PyTree:
        """They are the actor's last hidden layer, or your own network's extra outputs."""
        return hidden_outputs(self._plain, self._old.obs, self._old.first_carry, self._old.ended)

    def with_obs(self, obs: PyTree) -> "Minibatch":
        """Return the same steps, as the network sees them with these raw observations instead."""
        flat = flat_like("obs", obs, self._policy.observations, self._old.obs)
        return Minibatch(self._policy, self._plain, self._old._replace(obs=flat), self._update)

    @property
    def _actor(self) -> ActorOutput:
        return self._outputs.actor

    @cached_property
    def _outputs(self) -> Outputs:
        return forward(self._policy, self._old.obs, self._old.first_carry, self._old.ended)
