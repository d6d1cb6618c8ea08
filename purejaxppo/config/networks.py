"""The settings of each built-in network."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from purejaxppo.config import checks, text
from purejaxppo.config.parts import Settings, static
from purejaxppo.util.errors import unknown_name

_SIZES = checks.optional(checks.counts)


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
MEMORIES: dict[str, Recurrent] = {"gru": GRU(), "lstm": LSTM(), "transformer": Transformer()}


def _check_image_shape(name: str, value: Any) -> Any:
    shape = _SIZES(name, value)
    if shape is not None and len(shape) != 3:
        raise ValueError(f"{name}={shape} must be a height, a width and channels.")
    return shape


def _check_memory(name: str, value: Any) -> Any:
    """Accept a recurrent layer's name, its settings, or those as a table with its `name`."""
    if isinstance(value, Mapping) and "name" in value:
        default = MEMORIES[_check_memory(name, str(value["name"]))]
        settings = {key: x for key, x in value.items() if key != "name"}
        if unknown := settings.keys() - vars(default).keys():
            raise unknown_name(f"setting of {name}", min(unknown), vars(default))
        value = replace(default, **settings)
    if isinstance(checks.instance(name, value), Recurrent):  # default settings become their name
        return next((x for x, default in MEMORIES.items() if value == default), value)
    return checks.choice(*MEMORIES)(name, value.lower() if isinstance(value, str) else value)


@dataclass(frozen=True, kw_only=True)
class CNN(Settings):
    """Settings for convolutions before the hidden layers: `network="cnn"`.

    Args:
        channels: The output channels of each layer. By default the image's size decides the layers.
        kernel_sizes: The side of each layer's kernel, by default 3.
        strides: The stride of each layer, by default 1.
        image_shape: The height, width and channels of an image at the start of a flat observation.
            Give it also to confirm that an image which looks channels-first is channels-last.
        memory: A recurrent layer after the hidden layers: `"gru"`, `"lstm"`, `"transformer"`, or
            settings such as `GRU(size=128)`.

    Examples:
        >>> config = Config(env="Breakout-MinAtar", network=CNN(channels=(16, 32)))
    """

    part = "network"

    channels: tuple[int, ...] | None = static(None, _SIZES, "of each convolution", text.SIZES)
    kernel_sizes: tuple[int, ...] | None = static(None, _SIZES, "of each convolution", text.SIZES)
    strides: tuple[int, ...] | None = static(None, _SIZES, "of each convolution", text.SIZES)
    image_shape: tuple[int, ...] | None = static(
        None, _check_image_shape, "height, width, channels", text.SIZES
    )
    memory: Any = static(None, checks.optional(_check_memory), ", ".join(MEMORIES), text.TABLE)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("channels", "kernel_sizes", "strides"):
            sizes = getattr(self, name)
            if sizes is not None and not 0 < len(sizes) == len(self.channels or ()):
                raise ValueError(
                    f"network.{name}={sizes} must have one entry for each of one or more layers, "
                    f"and network.channels={self.channels} sets their number."
                )

    def layers(self) -> list[tuple[int, int, int]]:
        """Return the channels, kernel size and stride of each layer."""
        channels = self.channels or ()
        sizes = self.kernel_sizes or (3,) * len(channels)
        strides = self.strides or (1,) * len(channels)
        return list(zip(channels, sizes, strides, strict=True))


@dataclass(frozen=True, kw_only=True)
class IMPALA(Settings):
    """Settings for the residual network of Espeholt et al. (2018): `network="impala"`.

    Each stage is a 3 by 3 convolution, a max-pool that halves the image, and two residual blocks.
    They use relu. The hidden layers follow them, with the config's `activation`.

    Args:
        channels: The channels of each stage, by default 16, 32 and 32.
        image_shape: As for `CNN`.
        memory: As for `CNN`.

    Examples:
        >>> config = Config(env="Breakout-MinAtar", network=IMPALA(channels=(16,), memory="lstm"))
    """

    part = "network"

    channels: tuple[int, ...] = static((16, 32, 32), checks.counts, "of each layer", text.SIZES)
    image_shape: tuple[int, ...] | None = static(
        None, _check_image_shape, "height, width, channels", text.SIZES
    )
    memory: Any = static(None, checks.optional(_check_memory), ", ".join(MEMORIES), text.TABLE)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.channels:
            raise ValueError("network.channels=() must have an entry for one or more stages.")

    def layers(self) -> list[tuple[int, int, int]]:
        """Return the channels, kernel size and stride of each stage's convolutions."""
        return [(channels, 3, 1) for channels in self.channels]


Convolutional = CNN | IMPALA
NETWORKS = {"mlp": None, "cnn": CNN(), **MEMORIES, "impala": IMPALA()}


def memory_of(settings: Any) -> Recurrent | None:
    """Return the settings of a built-in network's recurrent layer, or None if it has none."""
    memory = settings.memory if isinstance(settings, Convolutional) else settings
    memory = MEMORIES[memory] if isinstance(memory, str) else memory
    return memory if isinstance(memory, Recurrent) else None


def check_network(name: str, value: Any) -> Any:
    """Accept a built-in network's name or settings, or a custom network."""
    if isinstance(value, str) and value not in NETWORKS:
        raise unknown_name(name, value, NETWORKS)
    if isinstance(value, type) and issubclass(value, Settings):  # another class may be a factory
        checks.instance(name, value)
    if isinstance(value, Convolutional | Recurrent):  # default settings become their name
        return next((x for x, default in NETWORKS.items() if value == default), value)
    if not isinstance(value, str) and not callable(value):
        raise ValueError(
            f"{name}={value!r} must be one of {', '.join(map(repr, NETWORKS))}, settings such as "
            "GRU(...), a Flax Linen module, or a function from rngs to a Flax NNX module."
        )
    return value
