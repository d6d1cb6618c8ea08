"""The network that a config names, fitted to an environment's spaces."""

import math
from dataclasses import replace
from typing import Any

from purejaxppo.agent.distributions import BoxActions
from purejaxppo.agent.families import AnyActions
from purejaxppo.agent.networks import Network
from purejaxppo.agent.networks.builtin import ActorCritic
from purejaxppo.agent.networks.custom import CustomNetwork
from purejaxppo.agent.networks.layers import ConvolutionShape
from purejaxppo.agent.networks.modules import as_module
from purejaxppo.agent.networks.tower import Layers
from purejaxppo.agent.observations import Field, Observations
from purejaxppo.config import CNN, LSTM, Config, Transformer, check_sequences, part_settings
from purejaxppo.config.networks import Recurrent
from purejaxppo.util.errors import refuse_if_new

_FOR_GRIDS = CNN(channels=(16,))  # as in the MinAtar paper
_FOR_PIXELS = CNN(channels=(32, 64, 64), kernel_sizes=(8, 4, 3), strides=(4, 2, 1))  # as in DQN


def make_network(
    config: Config, observations: Observations, actions: AnyActions, choice: Any = None
) -> Network:
    """Build it, or raise `ValueError` if it doesn't suit the spaces or the config.

    `choice` takes the place of `config.network`.
    """
    if config.normalize_obs:
        observations = observations.normalized()
    outputs = actions.size, isinstance(actions, BoxActions), config._traits.has_critic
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
