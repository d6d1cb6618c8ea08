"""`Policy`: a network with all that it needs to act on raw observations."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from purejaxppo.distributions import Actions
from purejaxppo.networks import Network
from purejaxppo.normalize import Moments, normalize_obs, reward_scale
from purejaxppo.observations import Observations
from purejaxppo.types import ActorOutput, Params, PyTree

Forward = Callable[[Array], tuple[ActorOutput, Array]]


class Policy(struct.PyTreeNode):
    """A trained agent, from `Trainer.policy`. As a pytree, it passes through `jit` and `vmap`.

    Every method takes raw observations: one, or a batch with any leading axes.
    """

    params: Params
    obs_moments: Moments | None
    return_moments: Moments | None
    actions: Actions
    observations: Observations = struct.field(pytree_node=False)
    network: Network = struct.field(pytree_node=False)

    def act(self, obs: ArrayLike, key: Array | None = None) -> Array:
        """An action inside the environment's bounds: greedy, or sampled if there is a `key`."""
        actor, _ = forward(self, self.observations.flatten(jnp.asarray(obs)))
        noise = 0.0 if key is None else self.actions.noise(key, actor.location.shape[:-1])
        return self.actions.to_env(self.actions.sample(actor, noise))

    def value(self, obs: ArrayLike) -> Array:
        """The critic's estimate of the discounted return, in the environment's reward units."""
        _, value = forward(self, self.observations.flatten(jnp.asarray(obs)))
        return value * reward_scale(self.return_moments)

    def initial_carry(self) -> PyTree:
        """The carry that `step` takes at the start of an episode."""
        return self.network.initial_carry()

    def step(self, obs: ArrayLike, carry: PyTree, key: Array | None = None) -> tuple[Array, PyTree]:
        """As `act`, but with a carry for the network's memory. The MLP's carry is empty."""
        return self.act(obs, key), carry


def forward(policy: Policy, obs: Array) -> tuple[ActorOutput, Array]:
    """The network's own outputs for flattened observations, with their leading axes."""
    return _through(policy, partial(policy.network.apply, policy.params), obs)


def frozen_forward(policy: Policy) -> Forward:
    """`forward` for a loop in which the parameters don't change. Call this before the loop."""
    return partial(_through, policy, policy.network.freeze(policy.params))


def _through(policy: Policy, network: Forward, obs: Array) -> tuple[ActorOutput, Array]:
    batch_shape = obs.shape[:-1]
    features = normalize_obs(policy.observations.features(obs), policy.obs_moments)
    actor, value = network(features)
    location = actor.location.reshape(*batch_shape, policy.actions.size)
    return actor._replace(location=location), value.reshape(batch_shape)


def check_interchangeable(given: Policy, fresh: Policy) -> None:
    """Raise unless training can start from `given` where it would have started from `fresh`."""
    if not isinstance(given, Policy):
        raise ValueError(f"policy must be a Policy, from Trainer.policy, not {type(given)}.")

    def traits(policy: Policy) -> dict[str, object]:
        return {
            "network": policy.network,
            "observations": policy.observations,
            "normalize_obs": policy.obs_moments is not None,
            "normalize_reward": policy.return_moments is not None,
            "parameter shapes": jax.tree.map(jnp.shape, policy.params),
        }

    for (name, got), expected in zip(traits(given).items(), traits(fresh).values(), strict=True):
        if got != expected:
            raise ValueError(f"policy has {name} {got}, but this config has {expected}.")
