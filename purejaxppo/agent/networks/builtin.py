"""The built-in networks: an actor and a critic, separate or on a shared trunk."""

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

from purejaxppo.agent.distributions import BoxActions
from purejaxppo.agent.families import AnyActions
from purejaxppo.agent.networks import Network
from purejaxppo.agent.networks.custom import CustomNetwork
from purejaxppo.agent.networks.layers import ConvolutionShape, orthogonal_matrices
from purejaxppo.agent.networks.modules import as_module
from purejaxppo.agent.networks.tower import Layers, Tower
from purejaxppo.agent.observations import Field, Observations
from purejaxppo.config import CNN, LSTM, Config, Transformer, check_sequences, part_settings
from purejaxppo.config.networks import Recurrent
from purejaxppo.core.carries import repeated
from purejaxppo.core.types import ActorOutput, Flat, Outputs, Params, PyTree
from purejaxppo.util.errors import refuse_if_new
from purejaxppo.util.platforms import on_accelerator

_HIDDEN_GAIN = math.sqrt(2)
_OUTPUT_GAIN = {"actor": 0.01, "critic": 1.0}  # the policy starts near uniform
_MEMORY_GAIN = math.sqrt(3)  # its matrices are three gates wide, so each gate gets about 1
_PAIR = ("actor", "critic")
_MAX_PADDED_OUTPUTS = 64  # with more, padding the critic would cost as much as another layer
_FOR_GRIDS = CNN(channels=(16,))  # as in the MinAtar paper
_FOR_PIXELS = CNN(channels=(32, 64, 64), kernel_sizes=(8, 4, 3), strides=(4, 2, 1))  # as in DQN


@dataclass(frozen=True)
class ActorCritic:
    """What every built-in network is. They differ only in their `layers`."""

    observations: Observations = dataclasses.field(repr=False)
    layers: Layers
    shared_trunk: bool
    action_size: int
    continuous: bool
    has_critic: bool = True
    dtype: Any = dataclasses.field(
        default=None, repr=False
    )  # of the large products, if not float32
    critic_sizes: tuple[int, ...] | None = None  # its hidden layers, if they are not the actor's

    @property
    def recurrent(self) -> bool:
        return self.layers.memory_size is not None

    @property
    def has_own_critic(self) -> bool:
        """Say whether the critic's inputs or layers differ from the actor's."""
        return self.observations.has_privileged or self.critic_sizes is not None

    def with_critic(self, has_critic: bool) -> "ActorCritic":
        return replace(self, has_critic=has_critic)

    def in_bfloat16(self) -> "ActorCritic":
        return replace(self, dtype=jnp.bfloat16)

    def init(self, key: Array, inputs: Flat) -> Params:
        carry = repeated(self.initial_carry(), len(inputs[0]))
        params: Params = {}
        shared = None
        for part, tower in self._towers().items():
            arguments = (inputs, shared, _carry_of(part, carry), None)
            (output, _), variables = tower.init_with_output(key, *arguments)
            params[part] = variables.get("params", {})
            shared = output if part == "shared" else shared

        arrays: Any = flatten_dict(params)
        paths = [path for path in arrays if path[-1].endswith("kernel")]
        matrices = orthogonal_matrices(key, [arrays[path].shape for path in paths])
        for (part, layer, name), matrix in zip(paths, matrices, strict=True):
            arrays[part, layer, name] = _gain(part, layer) * matrix
        if self.continuous:
            arrays["actor", "log_std"] = jnp.zeros(self.action_size, jnp.float32)
        return {"shared": {}, "critic": {}, **unflatten_dict(arrays)}

    def apply(
        self, params: Params, inputs: Flat, carry: PyTree, ended: Array | None = None
    ) -> Outputs:
        if self._stacks_towers:
            return self._side_by_side(_stacked(params), inputs, carry, ended)
        return self._in_turn(params, inputs, carry, ended)

    def features(self, params: Params, inputs: Flat, carry: PyTree, ended: Array | None) -> Array:
        """They are what the actor's output layer reads."""
        part = "shared" if self.shared_trunk else "actor"
        tower, variables = self._towers()[part].clone(output_size=None), {"params": params[part]}
        result: Any = tower.apply(variables, inputs, None, _carry_of(part, carry), ended)
        return jnp.transpose(result[0])

    def freeze(self, params: Params) -> Callable[[Flat, PyTree], Outputs]:
        if self._stacks_towers and self.recurrent:  # both memories move on at every step
            return partial(self._side_by_side, _stacked(params))
        return partial(self._in_turn, params)

    def _in_turn(
        self, params: Params, inputs: Flat, carry: PyTree, ended: Array | None = None
    ) -> Outputs:
        outputs: dict[str, Array] = {}
        carries: dict[str, Any] = {}
        for part, tower in self._towers().items():
            arguments = (inputs, outputs.get("shared"), _carry_of(part, carry), ended)
            result: Any = tower.apply({"params": params[part]}, *arguments)
            outputs[part], carries[part] = result
        actor = ActorOutput(outputs["actor"].T, params["actor"].get("log_std"))
        carry = {part: carries[part] for part in carry} if self.recurrent else ()
        value = outputs["critic"][0] if self.has_critic else jnp.zeros_like(outputs["actor"][0])
        return Outputs(actor, value, carry)

    def _side_by_side(
        self, stacked: Params, inputs: Flat, carry: PyTree, ended: Array | None = None
    ) -> Outputs:
        """Run both towers as a batch of two, in half as many kernels."""

        def run(params: Params, carry: Array | None) -> Any:
            return self._towers()["actor"].apply({"params": params}, inputs, None, carry, ended)

        carries = jnp.stack([carry[part] for part in _PAIR]) if self.recurrent else None
        outputs, carries = jax.vmap(run)(stacked["towers"], carries)
        location, values = jnp.unstack(outputs)
        carry = dict(zip(_PAIR, carries, strict=True)) if self.recurrent else ()
        return Outputs(ActorOutput(location.T, stacked["log_std"]), values[0], carry)

    @property
    def _stacks_towers(self) -> bool:
        are_twins = self.has_critic and not (self.shared_trunk or self.has_own_critic)
        return on_accelerator() and are_twins and self.action_size <= _MAX_PADDED_OUTPUTS

    def initial_carry(self) -> PyTree:
        if self.layers.memory_size is None:
            return ()
        parts = ("shared",) if self.shared_trunk else self._towers()
        shape = self.layers.carry_shape
        return {part: jnp.zeros(shape, jnp.float32) for part in parts}

    def _towers(self) -> dict[str, Tower]:
        towers = self._all_towers()
        return {part: x for part, x in towers.items() if part != "critic" or self.has_critic}

    def _all_towers(self) -> dict[str, Tower]:
        """Return each part with the fields that it reads. Only the critic sees privileged ones."""
        fields = [None if field.is_mask else field for field in self.observations.fields]
        public = tuple(None if field and field.is_privileged else field for field in fields)
        private = tuple(field if field and field.is_privileged else None for field in fields)
        tower = partial(Tower, dtype=self.dtype)
        critic = self.layers
        if self.critic_sizes is not None:
            critic = replace(critic, hidden_sizes=self.critic_sizes)
        if not self.shared_trunk:
            return {
                "actor": tower(public, self.layers, self.action_size),
                "critic": tower(tuple(fields), critic, 1),
            }
        linear = Layers((), self.layers.activation)
        critic = replace(critic, memory_size=None, cell=None) if self.has_own_critic else linear
        return {
            "shared": tower(public, self.layers, None),
            "actor": tower((None,) * len(fields), linear, self.action_size),
            "critic": tower(private, critic, 1),
        }


def _stacked(params: Params) -> Params:
    """Zeros pad the critic's one output to as many as the actor has."""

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
    return {"memory": _MEMORY_GAIN, "attention": 1.0}.get(layer, _HIDDEN_GAIN)


def make_network(
    config: Config, observations: Observations, actions: AnyActions, choice: Any = None
) -> Network:
    """Build it, or raise `ValueError` if it doesn't suit the spaces or the config.

    `choice` takes the place of `config.network`.
    """
    if config.normalize_obs:
        observations = observations.normalized()
    outputs = actions.size, isinstance(actions, BoxActions), config.traits.has_critic
    choice = part_settings("network", config.network if choice is None else choice)
    if choice is None or isinstance(choice, CNN | Recurrent):
        layers = Layers(
            config.hidden_sizes,
            config.activation,
            config.layer_norm,
            _convolutions(choice, observations) if isinstance(choice, CNN) else (),
            choice.size if isinstance(choice, Recurrent) else None,
            choice if isinstance(choice, LSTM | Transformer) else None,
            _flat_image(choice, observations) if isinstance(choice, CNN) else None,
        )
        critic = config.critic_hidden_sizes
        return ActorCritic(observations, layers, config.shared_trunk, *outputs, critic_sizes=critic)
    network = CustomNetwork(as_module(choice), observations, *outputs)
    network.check()
    if network.recurrent:
        check_sequences(config)
    return network


def _convolutions(cnn: CNN, observations: Observations) -> tuple[tuple[ConvolutionShape, ...], ...]:
    """Give each field its convolutions, if it is an image that they fit."""
    for field in observations.fields:
        if field.is_quantity and _may_be_channels_first(field) and field.shape != cnn.image_shape:
            refuse_if_new(
                f"{field.name} has shape {field.shape}, which looks like channels first. A CNN "
                "needs [height, width, channels]: move the axis with moveaxis(image, 0, -1). "
                f"If its channels are last already, say so: CNN(image_shape={field.shape})."
            )
    choices = [cnn] if cnn.channels else [_FOR_PIXELS, _FOR_GRIDS]
    stacks = [tuple(map(ConvolutionShape._make, choice.layers())) for choice in choices]
    flat_image = _flat_image(cnn, observations)
    fields = _unflattened(observations, flat_image) if flat_image else observations.fields
    fitting = tuple(next((x for x in stacks if _fits(x, field)), ()) for field in fields)
    if any(fitting):
        return fitting
    side = _smallest_side(stacks[-1])
    if cnn.image_shape:
        raise ValueError(
            f"network.image_shape={cnn.image_shape} is too small: these kernels need at least "
            f"{side} by {side}."
        )
    shapes = ", ".join(f"{field.name} has shape {field.shape}" for field in fields)
    raise ValueError(
        "A CNN needs an image of shape [height, width] or [height, width, channels], at least "
        f"{side} by {side} for these kernels, but {shapes}. Use network='mlp' for vectors, "
        "or CNN(image_shape=...) for one that starts with an image."
    )


def _may_be_channels_first(field: Field) -> bool:
    """Say whether its last two axes make a likelier height and width than its first two."""
    if len(field.shape) != 3:
        return False
    first, second, third = field.shape
    if second == third:
        return first != second > 4
    return first < min(second, third) and second / first >= min(third / second, 2)


def _flat_image(cnn: CNN, observations: Observations) -> tuple[int, ...] | None:
    """Return `image_shape`, unless it only confirms the shape of a field."""
    doubtful = [field.shape for field in observations.fields if _may_be_channels_first(field)]
    return None if cnn.image_shape in doubtful else cnn.image_shape


def _unflattened(observations: Observations, shape: tuple[int, ...]) -> tuple[Field, ...]:
    """Return the fields, with the shape of the image in the vector that holds it."""
    fields, size = observations.fields, math.prod(shape)
    holders = [x for x in fields if x.is_quantity and not x.is_privileged and x.size >= size]
    if len(holders) != 1 or any(len(x.shape) > 1 for x in fields if x.is_quantity):
        shapes = ", ".join(f"{field.name} has shape {field.shape}" for field in fields)
        raise ValueError(
            f"network.image_shape={shape} needs flat observations, just one of them with {size} "
            f"numbers or more, but {shapes}."
        )
    return tuple(replace(x, shape=shape) if x is holders[0] else x for x in fields)


def _fits(stack: tuple[ConvolutionShape, ...], field: Field) -> bool:
    is_image = field.is_quantity and len(field.shape) in (2, 3)
    return is_image and min(field.shape[:2]) >= _smallest_side(stack)


def _smallest_side(stack: tuple[ConvolutionShape, ...]) -> int:
    side = 1
    for shape in reversed(stack):
        side = (side - 1) * shape.stride + shape.kernel_size
    return side
