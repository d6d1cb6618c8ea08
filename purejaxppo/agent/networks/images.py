"""Which fields of an observation are images, and which convolutions a CNN gives each."""

import math
from dataclasses import replace

from purejaxppo.agent.networks.layers import ConvolutionShape
from purejaxppo.agent.observations import Field, Observations
from purejaxppo.config import CNN
from purejaxppo.config.networks import Convolutional
from purejaxppo.util.errors import refuse_if_new

Stack = tuple[ConvolutionShape, ...]  # one image's convolutions, in order

# The defaults. An image gets the second if it is large enough.
_FOR_GRIDS = CNN(channels=(16,))  # as in the MinAtar paper
_FOR_PIXELS = CNN(channels=(32, 64, 64), kernel_sizes=(8, 4, 3), strides=(4, 2, 1))  # as in DQN


def convolutions_for(cnn: Convolutional, observations: Observations) -> tuple[Stack, ...]:
    """Return each field's convolutions, which are `()` unless it is an image that they fit.

    Raises:
        ValueError: If no field is such an image, or if one seems to have its channels first.
    """
    for field in observations.fields:
        shape = field.one_frame
        if field.is_quantity and _may_be_channels_first(shape) and shape != cnn.image_shape:
            refuse_if_new(
                f"{field.name} has shape {shape}, which looks like channels first. A CNN "
                "needs [height, width, channels]: move the axis with moveaxis(image, 0, -1). "
                f"If its channels are last already, say so: CNN(image_shape={shape})."
            )
    choices = [cnn] if cnn.channels else [_FOR_PIXELS, _FOR_GRIDS]
    stacks = [tuple(ConvolutionShape(*layer) for layer in choice.layers()) for choice in choices]
    flat_image = flat_image_shape(cnn, observations)
    fields = _unflattened(observations, flat_image) if flat_image else observations.fields
    # IMPALA pads its convolutions, so an image needs to fit only one of them.
    sides = {x: _smallest_side(x if isinstance(cnn, CNN) else x[:1]) for x in stacks}
    fitting = tuple(next((x for x in stacks if _fits(sides[x], field)), ()) for field in fields)
    if any(fitting):
        return fitting
    side = sides[stacks[-1]]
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


def _may_be_channels_first(shape: tuple[int, ...]) -> bool:
    """Return whether the last two axes look more like a height and width than the first two."""
    if len(shape) != 3:
        return False
    first, second, third = shape
    if second == third:
        return first != second > 4
    return first < min(second, third) and second / first >= min(third / second, 2)


def flat_image_shape(cnn: Convolutional, observations: Observations) -> tuple[int, ...] | None:
    """Return the shape of the image at the start of a flat observation, or None if there is none.

    That is `cnn.image_shape`, unless the user gave it only to confirm that channels come last.
    """
    doubtful = [x.one_frame for x in observations.fields if _may_be_channels_first(x.one_frame)]
    return None if cnn.image_shape in doubtful else cnn.image_shape


def _unflattened(observations: Observations, shape: tuple[int, ...]) -> tuple[Field, ...]:
    """Return the fields, giving the one vector that holds the image the image's `shape`."""
    fields, size = observations.fields, math.prod(shape)
    if observations.history > 1:
        raise ValueError(
            "obs_history needs an image in its own shape, and not network.image_shape."
        )
    holders = [x for x in fields if x.is_quantity and not x.is_privileged and x.size >= size]
    if len(holders) != 1 or any(len(x.shape) > 1 for x in fields if x.is_quantity):
        shapes = ", ".join(f"{field.name} has shape {field.shape}" for field in fields)
        raise ValueError(
            f"network.image_shape={shape} needs flat observations, just one of them with {size} "
            f"numbers or more, but {shapes}."
        )
    return tuple(replace(x, shape=shape) if x is holders[0] else x for x in fields)


def _fits(side: int, field: Field) -> bool:
    is_image = field.is_quantity and len(field.shape) in (2, 3)
    return is_image and min(field.shape[:2]) >= side


def _smallest_side(stack: Stack) -> int:
    """Return the smallest height or width from which `stack` leaves at least one position."""
    side = 1
    for shape in reversed(stack):
        side = (side - 1) * shape.stride + shape.kernel_size
    return side
