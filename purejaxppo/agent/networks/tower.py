"""`Tower`: convolutions, hidden layers, a recurrent layer and an output layer, each optional."""

import math
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.agent.networks.layers import (
    Convolution,
    ConvolutionShape,
    Dense,
    batch_last,
    max_pool,
    with_border,
)
from purejaxppo.agent.networks.memory import GRULayer, LSTMLayer, TransformerLayer
from purejaxppo.agent.observations import Field
from purejaxppo.config import LSTM, Transformer
from purejaxppo.core.types import Flat


@dataclass(frozen=True)
class Layers:
    """The description of a tower's layers, before its output layer.

    Attributes:
        hidden_sizes: The widths of the dense layers.
        activation: The name of a function in `flax.linen`.
        layer_norm: Whether a LayerNorm comes before each activation.
        convolutions: For each field of the observation, its convolutions. Empty without a CNN.
        memory_size: The width of the recurrent layer, or None if there is none.
        cell: The recurrent layer's settings, or None for a GRU.
        image_shape: The image's shape, if the field with convolutions is a flat vector.
        residual: Whether each of the convolutions is a stage of IMPALA's network.
    """

    hidden_sizes: tuple[int, ...]
    activation: str
    layer_norm: bool = False
    convolutions: tuple[tuple[ConvolutionShape, ...], ...] = ()
    memory_size: int | None = None
    cell: LSTM | Transformer | None = None
    image_shape: tuple[int, ...] | None = None
    residual: bool = False

    @property
    def carry_shape(self) -> tuple[int, ...]:
        return self.memory(parent=None).carry_shape

    def memory(self, **options: Any) -> GRULayer | LSTMLayer | TransformerLayer:
        """Build the recurrent layer, with these options for Linen."""
        assert self.memory_size
        if isinstance(self.cell, Transformer):
            return TransformerLayer(self.cell, name="attention", **options)
        kind = LSTMLayer if self.cell else GRULayer
        return kind(self.memory_size, name="memory", **options)


class Tower(nn.Module):
    """An actor, a critic or a shared trunk.

    A call takes the inputs, the output of any trunk, and the `carry` and `ended` of
    `Network.apply`. It returns the output, `[size, batch]`, and the next carry.

    Attributes:
        fields: The observation's fields, with None for each that this tower doesn't read.
        layers: The layers before the output.
        output_size: The width of the linear output layer, or None for no such layer.
        dtype: The dtype of the products in convolutions and hidden layers, or None for float32.
    """

    fields: tuple[Field | None, ...]
    layers: Layers
    output_size: int | None
    dtype: Any = None

    @nn.compact
    def __call__(
        self, inputs: Flat, trunk: Array | None, carry: Array | None, ended: Array | None
    ) -> tuple[Array, Array | None]:
        x = self._read(inputs, trunk)
        for index, size in enumerate(self.layers.hidden_sizes):
            name = f"hidden_{index}"
            x = self._activate(Dense(size, self.dtype, name=name)(x), name)
            self.sow("intermediates", "activations", x)
        if self.layers.memory_size is not None:
            assert carry is not None
            x, carry = self.layers.memory()(x, carry, ended)
        if self.output_size is not None:
            x = Dense(self.output_size, name="output")(x)
        return x, carry

    def _read(self, inputs: Flat, trunk: Array | None) -> Array:
        """Concatenate the trunk's output, the convolved images and the other fields, in order."""
        vectors: list[Array] = []
        pieces = []
        for index, (field, rows) in enumerate(zip(self.fields, inputs, strict=True)):
            if field and self.layers.convolutions and self.layers.convolutions[index]:
                shape, image = self.layers.image_shape or field.shape, field.features(rows)
                if (size := math.prod(shape)) < field.size:  # other numbers follow the image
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
            if self.layers.residual:
                x = self._residual_stage(x, shape, name)
            else:
                x = self._activate(Convolution(shape, self.dtype, name=name)(x), name)
        return (_relu(x) if self.layers.residual else x).reshape(-1, len(rows))

    def _residual_stage(self, x: Array, shape: ConvolutionShape, name: str) -> Array:
        def convolved(x: Array, name: str) -> Array:
            return Convolution(shape, self.dtype, name=name)(with_border(x))

        x = max_pool(convolved(x, f"{name}_stage"))
        for block in range(2):
            branch = convolved(_relu(x), f"{name}_block_{block}")
            x += convolved(_relu(branch), f"{name}_block_{block}_residual")
        return x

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


# On a CPU, multiplying by the sign is faster than the `where` in JAX's derivative of relu.
_relu.defjvps(lambda tangent, output, _: tangent * jnp.sign(output))
