"""The built-in networks, and `make_network`, which builds the network that a config asks for."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array

from purejaxppo.agent.families import AnyActions
from purejaxppo.agent.mixed import boxes_in
from purejaxppo.agent.networks import Network, deviations
from purejaxppo.agent.networks.custom import CustomNetwork
from purejaxppo.agent.networks.images import convolutions_for, flat_image_shape
from purejaxppo.agent.networks.layers import orthogonal_matrices
from purejaxppo.agent.networks.modules import as_module
from purejaxppo.agent.networks.tower import Layers, Tower
from purejaxppo.agent.observations import Observations
from purejaxppo.config import LSTM, Config, Transformer, check_sequences, part_settings
from purejaxppo.config.networks import IMPALA, Convolutional, Recurrent, memory_of
from purejaxppo.core.carries import repeated
from purejaxppo.core.types import ActorOutput, Flat, Outputs, Params, PyTree
from purejaxppo.util.platforms import on_accelerator

# The gains of the orthogonal initialisation.
_HIDDEN_GAIN = math.sqrt(2)
_OUTPUT_GAIN = {"actor": 0.01, "critic": 1.0}  # so that the policy starts near uniform
_OTHER_GAINS = {  # by the last word of a layer's name
    "memory": math.sqrt(3),  # a GRU's matrices are three gates wide, so each gate gets about 1
    "attention": 1.0,
    "stage": 1.0,  # no relu comes before it
    "residual": 0.25,  # so that the blocks start near the identity, and their sum stays small
}
_PAIR = ("actor", "critic")
# Stacking pads the critic's output to the actor's. Beyond this, that costs as much as a layer.
_MAX_PADDED_OUTPUTS = 64


@dataclass(frozen=True)
class ActorCritic:
    """The `Network` behind every built-in name. The names differ only in their `layers`.

    The actor and the critic are each a `Tower`. With `shared_trunk`, a third tower feeds both.

    Attributes:
        observations: The layout of the inputs.
        layers: The layers of the actor, or of the shared trunk.
        shared_trunk: Whether the actor and the critic share those layers.
        action_size: The number of logits or means that the actor gives.
        continuous: Whether the actor also has standard deviations.
        has_critic: If False, there is no critic's tower, and every value is 0.
        dtype: The dtype of the large matrix products, or None for float32.
        critic_sizes: The critic's hidden sizes, or None for the same as the actor's.
        state_dependent_std: Whether those deviations are outputs, and not a parameter `log_std`.
    """

    observations: Observations = dataclasses.field(repr=False)
    layers: Layers
    shared_trunk: bool
    action_size: int
    continuous: bool
    has_critic: bool = True
    dtype: Any = dataclasses.field(default=None, repr=False)
    critic_sizes: tuple[int, ...] | None = None
    state_dependent_std: bool = False

    @property
    def actor_size(self) -> int:
        """The width of the actor's output layer."""
        return 2 * self.action_size if self.state_dependent_std else self.action_size

    @property
    def recurrent(self) -> bool:
        return self.layers.memory_size is not None

    @property
    def has_distinct_critic(self) -> bool:
        """Whether the critic's inputs or layers differ from the actor's."""
        return self.observations.has_privileged or self.critic_sizes is not None

    def with_critic(self, has_critic: bool) -> "ActorCritic":
        return replace(self, has_critic=has_critic)

    def in_bfloat16(self) -> "ActorCritic":
        return replace(self, dtype=jnp.bfloat16)

    def init(self, key: Array, inputs: Flat) -> Params:
        carry = repeated(self.initial_carry(), len(inputs[0]))
        params: Params = {}
        shared = None
        for part, tower in self.towers().items():
            arguments = (inputs, shared, _carry_of(part, carry), None)
            (output, _), variables = tower.init_with_output(key, *arguments)
            params[part] = variables.get("params", {})
            shared = output if part == "shared" else shared

        # The layers start at zero, and the kernels are drawn together, as that compiles faster.
        arrays: Any = flatten_dict(params)
        paths = [path for path in arrays if path[-1].endswith("kernel")]
        matrices = orthogonal_matrices(key, [arrays[path].shape for path in paths])
        for (part, layer, name), matrix in zip(paths, matrices, strict=True):
            arrays[part, layer, name] = _gain(part, layer) * matrix
        if self.continuous and not self.state_dependent_std:
            arrays["actor", "log_std"] = jnp.zeros(self.action_size, jnp.float32)
        return {"shared": {}, "critic": {}, **unflatten_dict(arrays)}

    def apply(
        self, params: Params, inputs: Flat, carry: PyTree, ended: Array | None = None
    ) -> Outputs:
        return self.with_std(self.last_layers(params, inputs, carry, ended))

    def with_std(self, outputs: Outputs) -> Outputs:
        """Split off the half of the actor's outputs that is for the deviations, if there is one."""
        if not self.state_dependent_std:
            return outputs
        return outputs._replace(actor=deviations.from_outputs(outputs.actor.location))

    def last_layers(
        self, params: Params, inputs: Flat, carry: PyTree, ended: Array | None = None
    ) -> Outputs:
        """Do `apply`, but leave all of the actor's outputs in its `location`."""
        if self._stacks_towers:
            return self._apply_stacked(_stacked(params), inputs, carry, ended)
        return self._apply_separately(params, inputs, carry, ended)

    def features(self, params: Params, inputs: Flat, carry: PyTree, ended: Array | None) -> Array:
        """Return the activations that the actor's output layer reads."""
        part = "shared" if self.shared_trunk else "actor"
        tower, variables = self.towers()[part].clone(output_size=None), {"params": params[part]}
        result: Any = tower.apply(variables, inputs, None, _carry_of(part, carry), ended)
        return jnp.transpose(result[0])

    def activations(
        self, params: Params, inputs: Flat, carry: PyTree, ended: Array | None
    ) -> dict[str, dict[str, Array]]:
        """Return the outputs of each tower's hidden layers, under those layers' names."""
        found, shared = {}, None
        for part, tower in self.towers().items():
            arguments = (inputs, shared, _carry_of(part, carry), ended)
            result: Any = tower.apply({"params": params[part]}, *arguments, mutable="intermediates")
            (output, _), sown = result
            layers = sown.get("intermediates", {}).get("activations", ())
            found[part] = {f"hidden_{index}": x.T for index, x in enumerate(layers)}
            shared = output if part == "shared" else shared
        return found

    def freeze(self, params: Params) -> Callable[[Flat, PyTree], Outputs]:
        # Acting needs the critic only if it has a carry to advance. Otherwise, keeping the towers
        # apart lets the compiler remove it.
        if self._stacks_towers and self.recurrent:
            last_layers = partial(self._apply_stacked, _stacked(params))
        else:
            last_layers = partial(self._apply_separately, params)
        return lambda inputs, carry: self.with_std(last_layers(inputs, carry))

    def _apply_separately(
        self, params: Params, inputs: Flat, carry: PyTree, ended: Array | None = None
    ) -> Outputs:
        """Run the towers one after another."""
        outputs: dict[str, Array] = {}
        carries: dict[str, Any] = {}
        for part, tower in self.towers().items():
            arguments = (inputs, outputs.get("shared"), _carry_of(part, carry), ended)
            result: Any = tower.apply({"params": params[part]}, *arguments)
            outputs[part], carries[part] = result
        actor = ActorOutput(outputs["actor"].T, params["actor"].get("log_std"))
        carry = {part: carries[part] for part in carry} if self.recurrent else ()
        value = outputs["critic"][0] if self.has_critic else jnp.zeros_like(outputs["actor"][0])
        return Outputs(actor, value, carry)

    def _apply_stacked(
        self, stacked: Params, inputs: Flat, carry: PyTree, ended: Array | None = None
    ) -> Outputs:
        """Run the actor and the critic as a batch of two, which halves the kernel launches."""

        def run(params: Params, carry: Array | None) -> Any:
            return self.towers()["actor"].apply({"params": params}, inputs, None, carry, ended)

        carries = jnp.stack([carry[part] for part in _PAIR]) if self.recurrent else None
        outputs, carries = jax.vmap(run)(stacked["towers"], carries)
        location, values = jnp.unstack(outputs)
        carry = dict(zip(_PAIR, carries, strict=True)) if self.recurrent else ()
        return Outputs(ActorOutput(location.T, stacked["log_std"]), values[0], carry)

    @property
    def _stacks_towers(self) -> bool:
        same_layers = self.has_critic and not (self.shared_trunk or self.has_distinct_critic)
        return on_accelerator() and same_layers and self.actor_size <= _MAX_PADDED_OUTPUTS

    def initial_carry(self) -> PyTree:
        if self.layers.memory_size is None:
            return ()
        parts = ("shared",) if self.shared_trunk else self.towers()
        shape = self.layers.carry_shape
        return {part: jnp.zeros(shape, jnp.float32) for part in parts}

    def towers(self) -> dict[str, Tower]:
        """Return the tower for each key of the parameters, in the order in which they run."""
        fields = tuple(None if field.is_mask else field for field in self.observations.fields)
        public = tuple(None if field and field.is_privileged else field for field in fields)
        privileged = tuple(field if field and field.is_privileged else None for field in fields)
        tower = partial(Tower, dtype=self.dtype)
        critic = self.layers
        if self.critic_sizes is not None:
            critic = replace(critic, hidden_sizes=self.critic_sizes)
        if self.shared_trunk:
            linear = Layers((), self.layers.activation)
            critic = (
                replace(critic, memory_size=None, cell=None) if self.has_distinct_critic else linear
            )
            towers = {
                "shared": tower(public, self.layers, None),
                "actor": tower((None,) * len(fields), linear, self.actor_size),
                "critic": tower(privileged, critic, 1),
            }
        else:
            towers = {
                "actor": tower(public, self.layers, self.actor_size),
                "critic": tower(fields, critic, 1),
            }
        if not self.has_critic:
            del towers["critic"]
        return towers


def _stacked(params: Params) -> Params:
    """Stack the actor's and the critic's parameters, padding the critic's output with zeros."""

    def stack(actor: Array, critic: Array) -> Array:
        padding = [(0, 0)] * (actor.ndim - 1) + [(0, actor.shape[-1] - critic.shape[-1])]
        return jnp.stack([actor, jnp.pad(critic, padding)])

    actor = dict(params["actor"])
    log_std = actor.pop("log_std", None)
    return {"towers": jax.tree.map(stack, actor, params["critic"]), "log_std": log_std}


def _carry_of(part: str, carry: PyTree) -> Array | None:
    return carry.get(part) if carry else None


def _gain(part: str, layer: str) -> float:
    if layer == "output":
        return _OUTPUT_GAIN[part]
    return _OTHER_GAINS.get(layer.rpartition("_")[2], _HIDDEN_GAIN)


def make_network(
    config: Config, observations: Observations, actions: AnyActions, choice: Any = None
) -> Network:
    """Build the network that a config asks for.

    Args:
        config: Gives the network and its settings.
        observations: The layout of the raw observations.
        actions: The action distribution, which decides the actor's outputs.
        choice: A network to build instead of `config.network`.

    Raises:
        ValueError: If the network doesn't suit the spaces or the config.
    """
    if config.normalize_obs:
        observations = observations.normalized()
    continuous, has_critic = bool(boxes_in(actions)), config.traits.has_critic
    if config.state_dependent_std and not continuous and config.distribution == "gaussian":
        raise ValueError("state_dependent_std=True is for Box actions, and there are none.")
    choice = part_settings("network", config.network if choice is None else choice)
    if choice is None or isinstance(choice, Convolutional | Recurrent):
        layers = Layers(config.hidden_sizes, config.activation, config.layer_norm)
        if isinstance(choice, Convolutional):
            layers = replace(
                layers,
                convolutions=convolutions_for(choice, observations),
                image_shape=flat_image_shape(choice, observations),
                residual=isinstance(choice, IMPALA),
            )
        if memory := memory_of(choice):
            cell = memory if isinstance(memory, LSTM | Transformer) else None
            layers = replace(layers, memory_size=memory.size, cell=cell)
        return ActorCritic(
            observations,
            layers,
            config.shared_trunk,
            actions.size,
            continuous,
            has_critic,
            critic_sizes=config.critic_hidden_sizes,
            state_dependent_std=config.state_dependent_std and continuous,
        )
    network = CustomNetwork(as_module(choice), observations, actions.size, continuous, has_critic)
    network.check()
    if network.recurrent:
        check_sequences(config)
    return network
