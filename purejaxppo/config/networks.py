"""The settings that only one built-in network has."""

from dataclasses import dataclass
from typing import Any

from purejaxppo.config import checks
from purejaxppo.config.parts import Settings, static
from purejaxppo.util.errors import unknown_name

_SIZES = checks.optional(checks.counts)


@dataclass(frozen=True, kw_only=True)
class CNN(Settings):
    """These settings put convolutions before the hidden layers, as `network="cnn"` does.

    Args:
        channels: The outputs of each layer. Without them, the image's size chooses the layers.
        kernel_sizes: The side of each layer's kernel, by default 3.
        strides: The stride of each layer, by default 1.
        image_shape: The height, width and channels of an image that a flat observation starts with.
            It also confirms that an image which looks like channels first has its channels last.

    Examples:
        >>> config = Config(env="Breakout-MinAtar", network=CNN(channels=(16, 32)))
    """

    part = "network"

    channels: tuple[int, ...] | None = static(None, _SIZES)
    kernel_sizes: tuple[int, ...] | None = static(None, _SIZES)
    strides: tuple[int, ...] | None = static(None, _SIZES)
    image_shape: tuple[int, ...] | None = static(None, _SIZES)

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

    def layers(self) -> list[tuple[int, int, int]]:
        """Return the channels, kernel size and stride of each layer."""
        channels = self.channels or ()
        sizes, strides = (
            self.kernel_sizes or (3,) * len(channels),
            self.strides or (1,) * len(channels),
        )
        return list(zip(channels, sizes, strides, strict=True))


@dataclass(frozen=True, kw_only=True)
class GRU(Settings):
    """These settings put a gated recurrent unit after the hidden layers, as `network="gru"` does.

    Args:
        size: Its number of units.

    Examples:
        >>> config = Config(env="MemoryChain-bsuite", network=GRU(size=16))
    """

    part = "network"

    size: int = static(64, checks.count)


@dataclass(frozen=True, kw_only=True)
class LSTM(Settings):
    """These settings put a long short-term memory after the hidden layers, as `"lstm"` does.

    Args:
        size: Its number of units.

    Examples:
        >>> config = Config(env="MemoryChain-bsuite", network=LSTM(size=16))
    """

    part = "network"

    size: int = static(64, checks.count)


@dataclass(frozen=True, kw_only=True)
class Transformer(Settings):
    """These settings add attention over recent steps, as `network="transformer"` does.

    Args:
        size: The width of its layers.
        window: The steps that a layer attends to, the present one among them.
        heads: The attention heads of a layer. It must divide `size`.
        layers: How many layers. Each reaches `window - 1` steps further back.

    Examples:
        >>> config = Config(env="MemoryChain-bsuite", network=Transformer(window=8))
    """

    part = "network"

    size: int = static(64, checks.count)
    window: int = static(16, checks.count)
    heads: int = static(4, checks.count)
    layers: int = static(1, checks.count)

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
    if isinstance(value, str) and value not in NETWORKS:
        raise unknown_name(name, value, NETWORKS)
    if isinstance(value, type) and issubclass(value, Settings):
        raise ValueError(f"{name} is the class {value.__name__}; pass {value.__name__}() instead.")
    if isinstance(value, CNN | Recurrent):  # so that equal settings make equal configs
        return next((x for x, default in NETWORKS.items() if value == default), value)
    if not isinstance(value, str) and not callable(value):
        raise ValueError(
            f"{name}={value!r} must be one of {', '.join(map(repr, NETWORKS))}, settings such as "
            "GRU(...), a Flax Linen module, or a function from rngs to a Flax NNX module."
        )
    return value
