"""Dense layers in Triton, on tiles of `[samples, features]`. Padding is zero, and stays zero."""

import triton
import triton.language as tl

# Tensor cores truncate each factor to TF32, which on average shrinks a product by this factor.
# Uncorrected, that would bias every log-probability against the one from the rollout.
_UNTRUNCATED = tl.constexpr(1 + 2 * 0.69 * 2**-11)


@triton.jit
def places(layer: tl.constexpr) -> tl.tuple:
    """Return the offsets of a layer's kernel and bias, each with a mask of what isn't padding."""
    rows, columns = tl.arange(0, layer.height)[:, None], tl.arange(0, layer.width)
    kernel = layer.kernel + rows * layer.outputs + columns[None, :]
    in_kernel = (rows < layer.inputs) & (columns[None, :] < layer.outputs)
    return kernel, in_kernel, layer.bias + columns, columns < layer.outputs


@triton.jit
def load_layer(vector: tl.tensor, layer: tl.constexpr) -> tl.tuple:
    kernel, in_kernel, bias, in_bias = places(layer)
    return tl.load(vector + kernel, in_kernel, 0.0), tl.load(vector + bias, in_bias, 0.0)


@triton.jit
def gather(array: tl.tensor, index: tl.tensor, size: tl.constexpr, width: tl.constexpr) -> tl.tuple:
    """Read the rows `index` of a `[samples, size]` array, and pad them to `width`."""
    columns = tl.arange(0, width)[None, :]
    return tl.load(array + index[:, None] * size + columns, columns < size, 0)


@triton.jit
def product(left: tl.tensor, right: tl.tensor, start: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    return tl.dot(left, right, start, input_precision=plan.precision)


@triton.jit
def dense(x: tl.tensor, weights: tl.tuple, plan: tl.constexpr) -> tl.tensor:
    kernel, bias = weights
    gain: tl.constexpr = _UNTRUNCATED if plan.precision == "tf32" else 1.0
    return product(x, kernel, None, plan) * gain + bias[None, :]


@triton.jit
def activate(x: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    if plan.activation == "relu":
        return tl.where(x < 0, 0.0, x)  # unlike `tl.maximum`, this keeps a NaN
    else:
        return 1 - 2 / (tl.exp(2 * x) + 1)


@triton.jit
def before_activation(slope: tl.tensor, output: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """Backpropagate a gradient from an activation's `output` to its input."""
    if plan.activation == "relu":
        return tl.where(output > 0, slope, 0.0)
    else:
        return slope * (1 - output * output)
