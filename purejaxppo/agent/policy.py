"""`Policy`: a network with all that it needs to act on raw observations."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from purejaxppo.agent.distributions import ActionArray, Actions, BoxActions, epsilon_greedy, masked
from purejaxppo.agent.exporting import export_policy
from purejaxppo.agent.families import AnyActions, distribution_of, space_of, with_distribution
from purejaxppo.agent.networks import Network
from purejaxppo.agent.networks.builtin import ActorCritic
from purejaxppo.agent.observations import Observations, network_inputs
from purejaxppo.agent.policy_files import check_is_one, read_policy, write_policy
from purejaxppo.core.carries import batch_of_carries
from purejaxppo.core.normalize import Moments, reward_scale
from purejaxppo.core.types import ActorOutput, Flat, ObsMoments, Outputs, Params, PyTree
from purejaxppo.util.storage import PathLike

Forward = Callable[[Flat, PyTree], Outputs]  # from observations and a carry


class Policy(struct.PyTreeNode):
    """A policy is a trained agent that acts on raw observations: one, or a batch of any shape.

    It comes from `Trainer.policy` or `load_policy`, and carries its normalisers and action bounds.
    It is a pytree, so it passes through `jit` and `vmap`.

    Examples:
        >>> policy.act(jnp.zeros((5, 4))).shape
        (5,)
        >>> action, carry = policy.step(jnp.zeros(4), policy.initial_carry(), key)
    """

    params: Params
    obs_moments: ObsMoments | None
    return_moments: Moments | None
    actions: AnyActions
    observations: Observations = struct.field(pytree_node=False)
    network: Network = struct.field(pytree_node=False)
    epsilon: Array | None = None  # how often it explores, if the actor gives Q-values
    action_array: ActionArray | None = struct.field(pytree_node=False, default=None)

    def act(self, obs: PyTree, key: Array | None = None) -> PyTree:
        """Return a legal action for each observation. A recurrent policy needs `step` instead.

        Args:
            obs: `[..., *obs_shape]`, nested as the environment's. It needs no `"privileged"`.
                With Gymnasium's action masks it is `{"obs": obs, "action_mask": mask}`.
            key: With one, the action is sampled. Without, it is greedy.
        """
        if self.network.recurrent:
            raise ValueError(
                "This policy is recurrent, so act would forget the episode so far. Start with "
                "carry = policy.initial_carry(), and use action, carry = policy.step(obs, carry)."
            )
        return self.step(obs, self.initial_carry(), key)[0]

    def value(self, obs: PyTree, carry: PyTree = None) -> Array:
        """Estimate the discounted return, in the units of the reward that was learned from.

        After Q-learning it is the largest Q-value. A policy without a critic raises `ValueError`.

        Args:
            obs: `[..., *obs_shape]`, with any `"privileged"` part. The result is `[...]`.
            carry: The memory that goes with `obs`. By default it is that of an episode's start.
        """
        if not self.network.has_critic and self.epsilon is None:
            raise ValueError("This policy was trained without a critic, so it has no value.")
        carry = self.initial_carry() if carry is None else carry
        outputs = self._outputs(self.observations.flatten(obs), carry)
        return outputs.value * reward_scale(self.return_moments)

    def initial_carry(self) -> PyTree:
        """Return the memory at an episode's start. It serves a batch too, and may be empty."""
        return self.network.initial_carry()

    def step(self, obs: PyTree, carry: PyTree, key: Array | None = None) -> tuple[PyTree, PyTree]:
        """Act with the network's memory, and return `(action, carry)`.

        Args:
            obs: As for `act`.
            carry: From the step before, or from `initial_carry` when an episode starts.
            key: As for `act`.
        """
        flat = self.observations.flatten(obs, needs_privileged=False)
        actor, _, carry, _ = self._outputs(flat, carry)
        noise = 0.0 if key is None else self.actions.noise(key, actor.location.shape[:-1])
        action = self.actions.to_env(self.actions.sample(actor, noise))
        return self.action_array.pack(action, obs) if self.action_array else action, carry

    def save(self, path: PathLike) -> None:
        """Write all of it to the `.npz` file `path`. Of your own network, only the name is kept."""
        if (suffix := Path(path).suffix.lower()) in (".onnx", ".stablehlo"):
            raise ValueError(
                f"save writes a NumPy archive for load_policy, so name it .npz, not {suffix}. "
                f"policy.export and purejaxppo export RUN --format {suffix[1:]} write that format."
            )
        write_policy(Path(path), self)

    def export(self, path: PathLike) -> None:
        """Write the greedy policy as a file that runs without this library.

        Args:
            path: It ends in `.onnx` or `.stablehlo`. `docs/export.md` shows the use of each.
        """
        check_is_one(self)
        export_policy(self, Path(path))

    def _outputs(self, obs: Flat, carry: PyTree) -> Outputs:
        batch_shape = obs[0].shape[:-1]
        outputs = forward(self, obs, batch_of_carries(carry, self.initial_carry(), batch_shape))
        carry = jax.tree.map(lambda x: x.reshape(batch_shape + x.shape[1:]), outputs.carry)
        return outputs._replace(carry=carry)


def load_policy(path: PathLike, *, network: Any = None, distribution: Any = None) -> Policy:
    """Read what `Policy.save` wrote. It needs no environment.

    Args:
        path: The `.npz` file.
        network: Your own network, if it has one, as you gave it to `Config`.
        distribution: Your own distribution, likewise.

    Examples:
        >>> policy.save("agent.npz")
        >>> load_policy("agent.npz").act(jnp.zeros(4)).shape
        ()
    """
    fields, role = read_policy(Path(path), network, distribution)
    if role is not None:
        raise ValueError(f"{path} is a reward model. Use purejaxppo.rewards.load_reward_model.")
    return Policy(**fields)


def forward(policy: Policy, obs: Flat, carry: PyTree = (), ended: Array | None = None) -> Outputs:
    """Return the network's outputs, masked, with the leading axes of `obs`.

    A recurrent network takes one step, or, given `ended`, a step for each entry of the first axis.
    """
    return _through(policy, partial(policy.network.apply, policy.params, ended=ended), obs, carry)


def frozen_forward(policy: Policy) -> Forward:
    """Return `forward` for a loop that keeps the parameters fixed. Call this before the loop."""
    return partial(_through, policy, policy.network.freeze(policy.params))


def hidden_outputs(policy: Policy, obs: Flat, carry: PyTree, ended: Array | None) -> PyTree:
    """Return the network's `features`, with the leading axes of `obs`."""
    inputs, ended = (
        network_inputs(obs, policy.obs_moments),
        ended if policy.network.recurrent else None,
    )
    features = policy.network.features(policy.params, inputs, carry, ended)
    return jax.tree.map(lambda x: x.reshape(obs[0].shape[:-1] + x.shape[1:]), features)


def _through(policy: Policy, network: Forward, obs: Flat, carry: PyTree) -> Outputs:
    batch_shape = obs[0].shape[:-1]
    inputs = network_inputs(obs, policy.obs_moments)
    (location, log_std, _), value, carry, _ = network(inputs, carry)
    location = location.reshape(*batch_shape, policy.actions.size)
    if log_std is not None and log_std.ndim > 1:
        log_std = log_std.reshape(location.shape)
    legal = policy.observations.mask(obs)
    if policy.epsilon is not None:
        logits, value = epsilon_greedy(location, legal, policy.epsilon)
        return Outputs(ActorOutput(logits, None, location), value, carry)
    return Outputs(ActorOutput(masked(location, legal), log_std), value.reshape(batch_shape), carry)


def started_from(given: Policy, fresh: Policy) -> Policy:
    """Check that `given` can take the place of `fresh`, which supplies what it lacks."""
    if not isinstance(given, Policy):
        raise ValueError(f"policy must be a Policy, from Trainer.policy, not {type(given)}.")
    given = obeying_mask(given, fresh.observations)

    def traits(policy: Policy) -> dict[str, object]:
        return {
            "observations": policy.observations,
            "normalize_obs": policy.obs_moments is not None,
            "Q-values": policy.epsilon is not None,
            "squash_actions": getattr(policy.actions, "squashed", False),
            "distribution": type(policy.actions).__name__.removesuffix("Actions"),
            "network": policy.network.with_critic(True),
            "parameter shapes": jax.tree.map(jnp.shape, policy.params),
            "normalize_reward": policy.return_moments is not None,
        }

    if not ((given.network.has_critic and fresh.network.has_critic) or given.epsilon is not None):
        # No values come across, so the rewards' scale is of no use either.
        params = {**given.params, "critic": fresh.params["critic"]}
        given = given.replace(params=params, return_moments=fresh.return_moments)
    for (name, got), expected in zip(traits(given).items(), traits(fresh).values(), strict=True):
        if got != expected:
            raise ValueError(
                f"policy has {name} {got}, but this config has {expected}. Use the settings that "
                "it was trained with."
            )
    return given


def playing_in(policy: Policy, observations: Observations, space: Actions) -> Policy:
    """Check that `policy` suits an environment, and give it that one's action bounds."""
    check_is_one(policy)
    policy, own = obeying_mask(policy, observations), space_of(policy.actions)
    if isinstance(space, BoxActions):
        space = space.replace(squashed=getattr(own, "squashed", False))
    traits = [(policy.observations, _choices(own)), (observations, _choices(space))]
    if traits[0] != traits[1]:
        raise ValueError(f"The policy has the spaces {traits[0]}, but the config has {traits[1]}.")
    return policy.replace(actions=with_distribution(space, distribution_of(policy.actions)))


def obeying_mask(policy: Policy, observations: Observations) -> Policy:
    """Give a policy that was trained without it the mask that is added to `observations`."""
    mask = observations.added_mask
    if mask is None or policy.observations.added_mask is not None:
        return policy
    added, network = len(jax.tree.leaves(mask)), cast(Any, policy.network)
    network = replace(network, observations=network.observations.with_mask(mask))
    if isinstance(network, ActorCritic) and (stacks := network.layers.convolutions):
        layers = replace(network.layers, convolutions=stacks + ((),) * added)
        network = replace(network, layers=layers)
    return policy.replace(
        observations=policy.observations.with_mask(mask),
        obs_moments=policy.obs_moments and policy.obs_moments + (None,) * added,
        network=network,
    )


def _choices(space: Actions) -> str:
    """Describe what the actor's outputs stand for."""
    if isinstance(space, BoxActions):
        return f"Box{space.shape}"
    return " and ".join(f"Discrete({x.size})" for x in getattr(space, "parts", [space]))
