"""`Policy`: a network with everything that it needs to act on raw observations."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from purejaxppo.agent import history
from purejaxppo.agent.distributions import ActionArray, epsilon_greedy, masked
from purejaxppo.agent.exporting import export_policy
from purejaxppo.agent.families import AnyActions
from purejaxppo.agent.mixed import legal_outputs
from purejaxppo.agent.networks import Network
from purejaxppo.agent.networks.builtin import ActorCritic
from purejaxppo.agent.networks.teams import TeamNetwork
from purejaxppo.agent.observations import Observations, network_inputs
from purejaxppo.agent.policy_files import check_is_one, read_policy, write_policy
from purejaxppo.core.carries import batch_of_carries
from purejaxppo.core.normalize import Moments, reward_scale
from purejaxppo.core.types import ActorOutput, Flat, ObsMoments, Outputs, Params, PyTree
from purejaxppo.util.digests import digest
from purejaxppo.util.platforms import for_each_platform
from purejaxppo.util.storage import PathLike
from purejaxppo.util.summaries import count_in

Forward = Callable[[Flat, PyTree], Outputs]  # takes observations and a carry


class Policy(struct.PyTreeNode):
    """A trained agent that acts on raw observations: one, or a batch of any shape.

    Get one from `Trainer.policy` or `load_policy`. A policy holds its observation normaliser and
    action bounds, so it needs no environment. It is a pytree, and passes through `jit` and `vmap`.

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
    epsilon: Array | None = None  # in Q-learning, the probability of a random action
    action_array: ActionArray | None = struct.field(pytree_node=False, default=None)

    def __repr__(self) -> str:
        seen = ", ".join(f"{field.name}{list(field.shape)}" for field in self.observations.fields)
        kind = type(self.actions).__name__.removesuffix("Actions")
        carry = ", with a carry" if self.has_carry else ""
        return f"Policy({seen} to {kind} actions, {count_in(self.params):,} parameters{carry})"

    def act(self, obs: PyTree, key: Array | None = None) -> PyTree:
        """Return a legal action for each observation.

        A policy that is recurrent, or has an `obs_history`, needs `step` instead.

        Args:
            obs: `[..., *obs_shape]`, nested as the environment nests it. A `"privileged"` part may
                be left out. With Gymnasium's action masks, pass
                `{"obs": obs, "action_mask": mask}`.
            key: A PRNG key to sample the action with. Without one, the action is greedy.

        Returns:
            Actions with the batch axes of `obs`, ready for the environment's `step`.
        """
        if self.has_carry:
            kind = "is recurrent" if self.network.recurrent else "has an obs_history"
            raise ValueError(
                f"This policy {kind}, so act would forget the episode so far. Start with "
                "carry = policy.initial_carry(), and use action, carry = policy.step(obs, carry)."
            )
        return self.step(obs, self.initial_carry(), key)[0]

    def value(self, obs: PyTree, carry: PyTree = None) -> Array:
        """Estimate the discounted return, in the units of the training reward before normalisation.

        Args:
            obs: `[..., *obs_shape]`, including any `"privileged"` part.
            carry: What `step` would be given with `obs`. The default starts an episode.

        Returns:
            The critic's values, `[...]`, or after Q-learning, the largest Q-values.

        Raises:
            ValueError: If the policy was trained without a critic.
        """
        if not self.network.has_critic and self.epsilon is None:
            raise ValueError("This policy was trained without a critic, so it has no value.")
        if isinstance(self.network, TeamNetwork) and self.return_moments is not None:
            raise ValueError("With teams, value needs normalize_reward=False: each has its scale.")
        carry = self.initial_carry() if carry is None else carry
        outputs = outputs_for(self, obs, carry, needs_privileged=True)
        return outputs.value * reward_scale(self.return_moments)

    def initial_carry(self) -> PyTree:
        """Return the memory and the history at the start of an episode, to pass to `step`.

        The same carry starts a batch of episodes too. For a policy with neither, it is `()`.
        """
        if self.observations.history == 1:
            return self.network.initial_carry()
        stacked = [field for field in self.observations.fields if field.history > 1]
        return {
            "network": self.network.initial_carry(),
            "history": tuple(jnp.zeros(field.size, jnp.float32) for field in stacked),
            "started": jnp.float32(0),
        }

    @property
    def has_carry(self) -> bool:
        """Whether the policy remembers earlier steps, and so needs `step` in place of `act`."""
        return self.network.recurrent or self.observations.history > 1

    def step(self, obs: PyTree, carry: PyTree, key: Array | None = None) -> tuple[PyTree, PyTree]:
        """Act, and advance the network's memory and the history of observations.

        Args:
            obs: As for `act`.
            carry: What the previous `step` returned, or `initial_carry()` when an episode starts.
            key: As for `act`.

        Returns:
            `(action, carry)`: the actions as from `act`, and the carry for the next step.
        """
        outputs = outputs_for(self, obs, carry)
        noise = 0.0 if key is None else self.actions.noise(key, outputs.actor.location.shape[:-1])
        action = self.actions.to_env(self.actions.sample(outputs.actor, noise))
        if self.action_array:
            action = self.action_array.pack(action, obs)
        return action, outputs.carry

    def save(self, path: PathLike) -> None:
        """Write the policy to one file, for `load_policy`.

        A custom network's weights are saved, but not its code, so `load_policy` must be given the
        network again. The same goes for a custom distribution.

        Args:
            path: The `.npz` file to write.
        """
        if (suffix := Path(path).suffix.lower()) in (".onnx", ".stablehlo"):
            raise ValueError(
                f"save writes a NumPy archive for load_policy, so name it .npz, not {suffix}. "
                f"policy.export and purejaxppo export RUN --format {suffix[1:]} write that format."
            )
        write_policy(Path(path), self)

    def export(self, path: PathLike) -> None:
        """Write the greedy policy as a file that runs without this library.

        Args:
            path: The file to write. Its suffix, `.onnx` or `.stablehlo`, chooses the format.
                `docs/export.md` shows how to run each.
        """
        check_is_one(self)
        export_policy(self, Path(path))

    def content_digest(self) -> str:
        """Return a short hash of the arrays, by which a run recognises its opponent on a resume."""
        return digest(jax.tree.leaves(self))[:8]


def load_policy(path: PathLike, *, network: Any = None, distribution: Any = None) -> Policy:
    """Read a policy that `Policy.save` wrote. No environment is needed.

    Args:
        path: The `.npz` file.
        network: The policy's custom network, if it has one, as you gave it to `Config`.
        distribution: The policy's custom distribution, likewise.

    Returns:
        The `Policy`, which acts as the saved one did.

    Examples:
        >>> policy.save("agent.npz")
        >>> load_policy("agent.npz").act(jnp.zeros(4)).shape
        ()
    """
    fields, role = read_policy(Path(path), network, distribution)
    if role is not None:
        raise ValueError(f"{path} is a reward model. Use purejaxppo.rewards.load_reward_model.")
    return Policy(**fields)


def outputs_for(
    policy: Policy, obs: PyTree, carry: PyTree, *, needs_privileged: bool = False
) -> Outputs:
    """Run the network on a user's raw observations, with a carry as from `Policy.step`."""
    layout = policy.observations
    flat = history.frame_layout(layout).flatten(obs, needs_privileged=needs_privileged)
    batch_shape = flat[0].shape[:-1]
    carry = batch_of_carries(carry, policy.initial_carry(), batch_shape)
    if layout.history == 1:
        outputs: Outputs = for_each_platform(lambda: frozen_forward(policy)(flat, carry))
        after = outputs.carry
    else:
        flat, stored = _with_history(layout, flat, carry["history"], carry["started"] > 0)
        outputs = for_each_platform(lambda: frozen_forward(policy)(flat, carry["network"]))
        started = jnp.ones_like(carry["started"])
        after = {"network": outputs.carry, "history": stored, "started": started}
    after = jax.tree.map(lambda x: x.reshape(batch_shape + x.shape[1:]), after)
    return outputs._replace(carry=after)


def _with_history(
    layout: Observations, frame: Flat, stored: Flat, has_started: Array
) -> tuple[Flat, Flat]:
    """Add a frame to a carry's history. Return the network's input, and the next `stored`."""
    first, indices = history.at_start(layout, frame), range(len(frame))
    stacked = [index for index in indices if layout.fields[index].history > 1]
    earlier = list(first)
    for index, rows in zip(stacked, stored, strict=True):
        earlier[index] = rows.reshape(first[index].shape).astype(layout.fields[index].dtype)
    has_started = has_started.reshape(*frame[0].shape[:-1], 1)
    later = history.pushed(layout, tuple(earlier), frame)
    obs = tuple(
        jnp.where(has_started, later[i], first[i]) if i in stacked else frame[i] for i in indices
    )
    kept = (obs[i].reshape(x.shape).astype(x.dtype) for i, x in zip(stacked, stored, strict=True))
    return obs, tuple(kept)


def forward(policy: Policy, obs: Flat, carry: PyTree = (), ended: Array | None = None) -> Outputs:
    """Normalise `obs`, run the network, and mask the logits of illegal actions.

    Args:
        policy: The network, with its parameters and observation moments.
        obs: Flattened observations with any batch axes, which the outputs keep.
        carry: A recurrent network's state, with one row for each episode.
        ended: `[steps, episodes]`. With it, a recurrent network runs over the first axis of `obs`
            and resets after each end. Without it, the network takes one step.
    """
    return _forward(policy, partial(policy.network.apply, policy.params, ended=ended), obs, carry)


def frozen_forward(policy: Policy) -> Forward:
    """Return a one-step `forward` for fixed parameters. Call this outside the loop that acts."""
    return partial(_forward, policy, policy.network.freeze(policy.params))


def hidden_outputs(policy: Policy, obs: Flat, carry: PyTree, ended: Array | None) -> PyTree:
    """Return the network's `features`, with the batch axes of `obs`. Arguments are `forward`'s."""
    inputs = network_inputs(obs, policy.obs_moments)
    ended = ended if policy.network.recurrent else None
    features = policy.network.features(policy.params, inputs, carry, ended)
    return jax.tree.map(lambda x: x.reshape(obs[0].shape[:-1] + x.shape[1:]), features)


def layer_outputs(policy: Policy, obs: Flat, carry: PyTree, ended: Array | None) -> PyTree:
    """Return the outputs of every hidden layer. The arguments are `forward`'s."""
    if not isinstance(network := policy.network, ActorCritic):
        raise ValueError("activations are those of one built-in network. Use features instead.")
    inputs = network_inputs(obs, policy.obs_moments)
    found = network.activations(policy.params, inputs, carry, ended if network.recurrent else None)
    return jax.tree.map(lambda x: x.reshape(obs[0].shape[:-1] + x.shape[1:]), found)


def _forward(policy: Policy, apply: Forward, obs: Flat, carry: PyTree) -> Outputs:
    batch_shape = obs[0].shape[:-1]
    outputs = apply(network_inputs(obs, policy.obs_moments), carry)
    location = outputs.actor.location.reshape(*batch_shape, policy.actions.size)
    log_std = outputs.actor.log_std
    if log_std is not None and log_std.ndim > 1:  # it depends on the state
        log_std = log_std.reshape(location.shape)
    legal = legal_outputs(policy.actions, policy.observations, obs)
    if policy.epsilon is not None:
        logits, value = epsilon_greedy(location, legal, policy.epsilon)
        return Outputs(ActorOutput(logits, None, q_values=location), value, outputs.carry)
    actor = ActorOutput(masked(location, legal), log_std)
    return Outputs(actor, outputs.value.reshape(batch_shape), outputs.carry)
