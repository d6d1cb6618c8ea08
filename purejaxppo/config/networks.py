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

    Examples:
        >>> config = Config(env="Breakout-MinAtar", network=CNN(channels=(16, 32)))
    """

    part = "network"

    channels: tuple[int, ...] | None = static(None, _SIZES)
    kernel_sizes: tuple[int, ...] | None = static(None, _SIZES)
    strides: tuple[int, ...] | None = static(None, _SIZES)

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


NETWORKS = {"mlp": None, "cnn": CNN(), "gru": GRU()}


def check_network(name: str, value: Any) -> Any:
    if isinstance(value, str) and value not in NETWORKS:
        raise unknown_name(name, value, NETWORKS)
    if value is CNN or value is GRU:
        raise ValueError(f"{name} is the class {value.__name__}; pass {value.__name__}() instead.")
    if not isinstance(value, str | CNN | GRU) and not callable(value):
        raise ValueError(
            f"{name}={value!r} must be one of {', '.join(map(repr, NETWORKS))}, a CNN(...) or "
            "GRU(...), a Flax Linen module, or a function from rngs to a Flax NNX module."
        )
    names = [
        name
        for name, default in NETWORKS.items()
        if isinstance(value, CNN | GRU) and value == default
    ]
    return names[0] if names else value  # so that equal settings make equal configs
