"""The settings of each built-in network."""

from dataclasses import dataclass
from typing import Any

from purejaxppo.config import checks, text
from purejaxppo.config.parts import Settings, static
from purejaxppo.util.errors import unknown_name

_SIZES = checks.optional(checks.counts)


@dataclass(frozen=True, kw_only=True)
class CNN(Settings):
    """Settings for convolutions before the hidden layers: `network="cnn"`.

    Args:
        channels: The output channels of each layer. By default the image's size decides the layers.
        kernel_sizes: The side of each layer's kernel, by default 3.
        strides: The stride of each layer, by default 1.
        image_shape: The height, width and channels of an image at the start of a flat observation.
            Give it also to confirm that an image which looks channels-first is channels-last.

    Examples:
        >>> config = Config(env="Breakout-MinAtar", network=CNN(channels=(16, 32)))
    """

    part = "network"

    channels: tuple[int, ...] | None = static(None, _SIZES, "of each convolution", text.SIZES)
    kernel_sizes: tuple[int, ...] | None = static(None, _SIZES, "of each convolution", text.SIZES)
    strides: tuple[int, ...] | None = static(None, _SIZES, "of each convolution", text.SIZES)
    image_shape: tuple[int, ...] | None = static(
        None, _SIZES, "height, width, channels", text.SIZES
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.image_shape is not None and len(self.image_shape) != 3:
            raise ValueError(
                f"network.image_shape={self.image_shape} must be a height, a width and channels."
            )
        for name in ("channels", "kernel_sizes", "strides"):
            sizes = getattr(self, name)
            if sizes is not None and not 0 < len(sizes) == len(self.channels or ()):
                raise ValueError(
                    f"network.{name}={sizes} must have one entry for each of one or more layers, "
                    f"and network.channels={self.channels} sets their number."
                )

    def convolutions(self) -> list[tuple[int, int, int]]:
        """Return the channels, kernel size and stride of each layer."""
        channels = self.channels or ()
        sizes = self.kernel_sizes or (3,) * len(channels)
        strides = self.strides or (1,) * len(channels)
        return list(zip(channels, sizes, strides, strict=True))


@dataclass(frozen=True, kw_only=True)
class GRU(Settings):
    """Settings for a gated recurrent unit after the hidden layers: `network="gru"`.

    Args:
        size: The number of units.

    Examples:
        >>> config = Config(env="MemoryChain-bsuite", network=GRU(size=16))
    """

    part = "network"

    size: int = static(64, checks.layer_size, "the width of the recurrent layer")


@dataclass(frozen=True, kw_only=True)
class LSTM(Settings):
    """Settings for a long short-term memory after the hidden layers: `network="lstm"`.

    Args:
        size: The number of units.

    Examples:
        >>> config = Config(env="MemoryChain-bsuite", network=LSTM(size=16))
    """

    part = "network"

    size: int = static(64, checks.layer_size, "the width of the recurrent layer")


@dataclass(frozen=True, kw_only=True)
class Transformer(Settings):
    """Settings for attention over the most recent steps: `network="transformer"`.

    Args:
        size: The width of the attention layers.
        window: The number of steps that a layer attends to, including the current one.
        heads: The number of attention heads per layer. It must divide `size`.
        layers: The number of layers. Each reaches `window - 1` steps further back.

    Examples:
        >>> config = Config(env="MemoryChain-bsuite", network=Transformer(window=8))
    """

    part = "network"

    size: int = static(64, checks.layer_size, "the width of the recurrent layer")
    window: int = static(16, checks.layer_size, "steps that a transformer attends to")
    heads: int = static(4, checks.layer_size, "attention heads")
    layers: int = static(1, checks.whole(1, 100), "transformer blocks")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.size % self.heads:
            raise ValueError(
                f"network.heads={self.heads} does not divide network.size={self.size}."
            )
        if self.window < 2:
            raise ValueError("network.window=1 would remember nothing: it must be 2 or more.")


Recurrent = GRU | LSTM | Transformer
NETWORKS = {"mlp": None, "cnn": CNN(), "gru": GRU(), "lstm": LSTM(), "transformer": Transformer()}


def check_network(name: str, value: Any) -> Any:
    """Accept a built-in network's name or settings, or a custom network."""
    if isinstance(value, str) and value not in NETWORKS:
        raise unknown_name(name, value, NETWORKS)
    if isinstance(value, type) and issubclass(value, Settings):  # another class may be a factory
        checks.instance(name, value)
    if isinstance(value, CNN | Recurrent):  # default settings become their name
        return next((x for x, default in NETWORKS.items() if value == default), value)
    if not isinstance(value, str) and not callable(value):
        raise ValueError(
            f"{name}={value!r} must be one of {', '.join(map(repr, NETWORKS))}, settings such as "
            "GRU(...), a Flax Linen module, or a function from rngs to a Flax NNX module."
        )
    return value
