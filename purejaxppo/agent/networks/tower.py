"""One stack of layers: convolutions, hidden layers, a memory and an output, each optional."""

import math
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.agent.networks.layers import Convolution, ConvolutionShape, Dense, batch_last
from purejaxppo.agent.networks.memory import Attention, LongShortTermMemory, Memory
from purejaxppo.agent.observations import Field
from purejaxppo.config import LSTM, Transformer
from purejaxppo.core.types import Flat


@dataclass(frozen=True)
class Layers:
    hidden_sizes: tuple[int, ...]
    activation: str
    layer_norm: bool = False
    convolutions: tuple[tuple[ConvolutionShape, ...], ...] = ()  # for each observation field
    memory_size: int | None = None
    cell: LSTM | Transformer | None = None  # if the memory is not a GRU
    image_shape: tuple[int, ...] | None = None  # if the one field with convolutions is flat

    @property
    def carry_shape(self) -> tuple[int, ...]:
        return self.memory(parent=None).carry_shape

    def memory(self, **options: Any) -> Memory | LongShortTermMemory | Attention:
        assert self.memory_size
        if isinstance(self.cell, Transformer):
            return Attention(self.cell, name="attention", **options)
        kind = LongShortTermMemory if self.cell else Memory
        return kind(self.memory_size, name="memory", **options)


class Tower(nn.Module):
    """From the inputs whose `fields` are not None, and a trunk's output, to `[size, batch]`."""

    fields: tuple[Field | None, ...]
    layers: Layers
    output_size: int | None
    dtype: Any = None  # of the products in the convolutions and the hidden layers

    @nn.compact
    def __call__(
        self, inputs: Flat, trunk: Array | None, carry: Array | None, ended: Array | None
    ) -> tuple[Array, Array | None]:
        x = self._read(inputs, trunk)
        for index, size in enumerate(self.layers.hidden_sizes):
            x = self._activate(
                Dense(size, self.dtype, name=f"hidden_{index}")(x), f"hidden_{index}"
            )
        if self.layers.memory_size is not None:
            assert carry is not None
            x, carry = self.layers.memory()(x, carry, ended)
        if self.output_size is not None:
            x = Dense(self.output_size, name="output")(x)
        return x, carry

    def _read(self, inputs: Flat, trunk: Array | None) -> Array:
        vectors: list[Array] = []
        pieces = []
        for index, (field, rows) in enumerate(zip(self.fields, inputs, strict=True)):
            if field and self.layers.convolutions and self.layers.convolutions[index]:
                shape, image = self.layers.image_shape or field.shape, field.features(rows)
                if (size := math.prod(shape)) < field.size:
                    vectors.insert(0, image[:, size:])
                    image = image[:, :size]
                pieces.append(self._convolve(index, shape, image))
            elif field:
                vectors.append(field.features(rows))
        if vectors:
            pieces.append(batch_last(jnp.concatenate(vectors, axis=1)))
        return jnp.concatenate(pieces if trunk is None else [trunk, *pieces])

    def _convolve(self, index: int, image_shape: tuple[int, ...], rows: Array) -> Array:
        x = rows.T.reshape(*image_shape[:2], -1, len(rows))
        for depth, shape in enumerate(self.layers.convolutions[index]):
            name = f"image_{index}_{depth}"
            x = self._activate(Convolution(shape, self.dtype, name=name)(x), name)
        return x.reshape(-1, len(rows))

    def _activate(self, x: Array, layer: str) -> Array:
        if self.layers.layer_norm:
            x = nn.LayerNorm(
                reduction_axes=-2, feature_axes=-2, use_fast_variance=False, name=f"{layer}_norm"
            )(x)
        activation = self.layers.activation
        activated: Array = (_relu if activation == "relu" else getattr(nn, activation))(x)
        return activated


@jax.custom_jvp
def _relu(x: Array) -> Array:
    return jnp.maximum(x, 0)


# On the CPU a product is faster than the usual `where`.
_relu.defjvps(lambda tangent, output, _: tangent * jnp.sign(output))
