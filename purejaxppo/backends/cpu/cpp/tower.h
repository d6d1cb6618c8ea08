// A tower's forward and backward pass, a block of rows at a time so that it stays in the cache.
#pragma once

#include "arithmetic.h"
#include "products.h"

namespace purejaxppo {
namespace {

constexpr int64_t kBlockRows = 48;
constexpr int64_t kSparseFrom = 32;  // with fewer inputs, finding zeros costs more than it saves

int64_t padded(int64_t size) { return (size + kPadding - 1) / kPadding * kPadding; }
int64_t block_rows(int64_t left) { return left < kBlockRows ? left : kBlockRows; }

template <typename T>
T* allocate(int64_t count) {
  return static_cast<T*>(scratch(count * sizeof(T)));
}

Matrix blank(int64_t rows, int64_t columns) {
  return {allocate<float>(rows * padded(columns)), rows, columns, padded(columns)};
}

Matrix zeros(int64_t rows, int64_t columns) {
  const Matrix matrix = blank(rows, columns);
  if (rows) std::memset(matrix.data, 0, rows * matrix.stride * sizeof(float));
  return matrix;
}

// `matrix` itself if its rows are whole vectors, or else a copy padded with zeros.
Input vectorizable(Input matrix) {
  if (matrix.columns == padded(matrix.columns)) return matrix;
  const Matrix wider = zeros(matrix.rows, matrix.columns);
  copy(matrix, wider);
  return wider;
}

// A layer's parameters, or their gradient: the bias is row 0, and the kernel the rest.
template <typename Float>
View<Float> next_layer(Float*& params, int64_t inputs, int64_t outputs) {
  const View<Float> layer{params, 1 + inputs, outputs, outputs};
  params += layer.rows * outputs;
  return layer;
}

template <typename Float>
View<Float> kernel_of(View<Float> layer) {
  return layer.slice(1, layer.rows - 1);
}

// All heads as one. They are narrow, so their vectors run along the inputs: a row for each output.
struct Heads {
  Matrix weights;
  float* bias;
};

Heads zero_heads(const Tower& tower) {
  int64_t outputs = 0;
  for (int64_t h = 0; h < tower.num_heads; ++h) outputs += tower.heads[h];
  const int64_t inputs = tower.depth ? tower.hidden[tower.depth - 1] : tower.inputs;
  return {zeros(outputs, inputs), zeros(1, outputs).data};
}

Heads read_heads(const Tower& tower, const float* params) {
  const Heads heads = zero_heads(tower);
  for (int64_t h = 0, first = 0; h < tower.num_heads; first += tower.heads[h++]) {
    const Input head = next_layer(params, heads.weights.columns, tower.heads[h]);
    std::memcpy(heads.bias + first, head[0], head.columns * sizeof(float));
    transpose(kernel_of(head), heads.weights.slice(first, head.columns));
  }
  return heads;
}

void write_heads(const Tower& tower, const Heads& heads, float* params) {
  for (int64_t h = 0, first = 0; h < tower.num_heads; first += tower.heads[h++]) {
    const Matrix head = next_layer(params, heads.weights.columns, tower.heads[h]);
    std::memcpy(head[0], heads.bias + first, head.columns * sizeof(float));
    transpose(heads.weights.slice(first, head.columns), kernel_of(head));
  }
}

void activate(Activation activation, Matrix h) {
  float* const end = h[h.rows];
  if (activation == Activation::kTanh) {
    for (float* at = h.data; at < end; at += kLanes) store(at, tanh(load(at)));
  } else {
    for (float* at = h.data; at < end; at += kLanes) store(at, at_least(load(at), Vec{}));
  }
  // An infinite input times the zero padding is NaN, which the heads must not read.
  for (int64_t c = h.columns; c < h.stride; ++c) {
    for (int64_t r = 0; r < h.rows; ++r) h[r][c] = 0;
  }
}

// Takes `delta` from the activation's output `h` to its input, and adds its rows to `bias`.
void deactivate(Activation activation, Input h, Matrix delta, float* bias) {
  for_column_tiles(delta.stride, [&](auto vectors, int64_t column) {
    constexpr int V = decltype(vectors)::value;
    Vec sums[V];
    UNROLL for (int v = 0; v < V; ++v) sums[v] = load(bias + column + v * kLanes);
    for (int64_t r = 0; r < h.rows; ++r) {
      UNROLL for (int v = 0; v < V; ++v) {
        const int64_t c = column + v * kLanes;
        const Vec out = load(h[r] + c), after = load(delta[r] + c);
        const Vec before = activation == Activation::kTanh ? after * (1 - out * out)
                                                           : (out > 0 ? after : Vec{});
        store(delta[r] + c, before);
        sums[v] += before;
      }
    }
    UNROLL for (int v = 0; v < V; ++v) store(bias + column + v * kLanes, sums[v]);
  });
}

// The rows of x as floats: in place where possible, or else in a buffer that each read reuses.
class Reader {
 public:
  Reader(const Tower& tower, const Rows& rows)
      : rows_(rows),
        // Without hidden layers the heads read x, and they need it padded.
        in_place_(!rows.x_is_bytes && tower.depth),
        buffer_(zeros(in_place_ ? 0 : tower.depth ? kTileRows : kBlockRows, tower.inputs)) {}

  Input read(int64_t first, int64_t count) const {
    const int64_t size = buffer_.columns;
    if (rows_.x_is_bytes) {
      const uint8_t* const bytes = static_cast<const uint8_t*>(rows_.x) + first * size;
      for (int64_t r = 0; r < count; ++r) widen(bytes + r * size, buffer_[r], size);
    } else {
      const Input x{static_cast<const float*>(rows_.x) + first * size, count, size, size};
      if (in_place_) return x;
      copy(x, buffer_);
    }
    return buffer_.slice(0, count);
  }

  // Calls `use(x, offset)` for each piece of a block. Widened pieces are small, to stay in L1.
  template <typename Use>
  void for_pieces(int64_t first, int64_t count, Use use) const {
    const int64_t piece = in_place_ ? count : kTileRows;
    for (int64_t offset = 0; offset < count; offset += piece) {
      use(read(first + offset, count - offset < piece ? count - offset : piece), offset);
    }
  }

 private:
  const Rows& rows_;
  const bool in_place_;
  const Matrix buffer_;
};

template <typename Float>
View<Float> next_saved(Float*& saved, int64_t batch, int64_t width) {
  const View<Float> matrix{saved, batch, width, padded(width)};
  saved += batch * matrix.stride;
  return matrix;
}

void forward(const Tower& tower, const Rows& rows, float* outputs, float* saved) {
  struct Layer {
    Input params;
    Matrix out;  // for the whole batch if it is saved, or else for one block
  };
  Layer* const layers = allocate<Layer>(tower.depth);
  const float* params = rows.params;
  for (int64_t l = 0; l < tower.depth; ++l) {
    const int64_t inputs = l ? tower.hidden[l - 1] : tower.inputs, width = tower.hidden[l];
    layers[l] = {vectorizable(next_layer(params, inputs, width)),
                 saved ? next_saved(saved, rows.batch, width) : blank(kBlockRows, width)};
  }
  const Heads heads = read_heads(tower, params);
  const Reader reader(tower, rows);
  const NonzeroColumns nonzero{allocate<int32_t>(tower.inputs)};
  const bool skip_zeros =
      tower.depth && tower.inputs >= kSparseFrom &&
      all_finite(layers[0].params.data, layers[0].params.rows * layers[0].params.stride);

  for (int64_t first = rows.begin; first < rows.end; first += kBlockRows) {
    const int64_t count = block_rows(rows.end - first);
    Input h = tower.depth ? Input{} : reader.read(first, count);
    for (int64_t l = 0; l < tower.depth; ++l) {
      const Input kernel = kernel_of(layers[l].params);
      const float* const bias = layers[l].params[0];
      const Matrix out = layers[l].out.slice(saved ? first : 0, count);
      if (l > 0) {
        multiply(h, EveryColumn{}, kernel, bias, out);
      } else {
        reader.for_pieces(first, count, [&](Input x, int64_t offset) {
          if (skip_zeros) return multiply(x, nonzero, kernel, bias, out.slice(offset, x.rows));
          multiply(x, EveryColumn{}, kernel, bias, out.slice(offset, x.rows));
        });
      }
      activate(tower.activation, out);
      h = out;
    }
    for (int64_t o = 0; o < heads.weights.rows; ++o) {
      for (int64_t r = 0; r < h.rows; ++r) {
        outputs[o * rows.batch + first + r] = dot(h[r], heads.weights[o], h.stride) + heads.bias[o];
      }
    }
  }
}

void backward(const Tower& tower, const Rows& rows, const float* cotangents, const float* saved,
              float* gradient) {
  struct Layer {
    Input out;
    Matrix transposed_kernel, delta, gradient;
  };
  Layer* const layers = allocate<Layer>(tower.depth);
  const float* params = rows.params;
  for (int64_t l = 0; l < tower.depth; ++l) {
    const int64_t inputs = l ? tower.hidden[l - 1] : tower.inputs, width = tower.hidden[l];
    const Input kernel = kernel_of(next_layer(params, inputs, width));
    // The input needs no gradient, so the first kernel is not used.
    layers[l] = {next_saved(saved, rows.batch, width), zeros(l ? width : 0, inputs),
                 blank(kBlockRows, width), zeros(1 + inputs, width)};
    if (l) transpose(kernel, layers[l].transposed_kernel);
  }
  const Heads heads = read_heads(tower, params), heads_gradient = zero_heads(tower);
  const Matrix heads_delta = blank(kBlockRows, heads.weights.rows);
  const Reader reader(tower, rows);
  const NonzeroColumns nonzero{allocate<int32_t>(tower.inputs)};

  for (int64_t first = rows.begin; first < rows.end; first += kBlockRows) {
    const int64_t count = block_rows(rows.end - first);
    Matrix delta = heads_delta.slice(0, count);
    for (int64_t o = 0; o < delta.columns; ++o) {
      float sum = 0;
      for (int64_t r = 0; r < count; ++r) sum += delta[r][o] = cotangents[o * rows.batch + first + r];
      heads_gradient.bias[o] += sum;
    }
    const Input top =
        tower.depth ? layers[tower.depth - 1].out.slice(first, count) : reader.read(first, count);
    add_outer_products(delta, EveryColumn{}, top, heads_gradient.weights);

    Input transposed_kernel = heads.weights;
    for (int64_t l = tower.depth - 1; l >= 0; --l) {
      const Layer& layer = layers[l];
      multiply(delta, EveryColumn{}, transposed_kernel, nullptr, layer.delta);
      delta = layer.delta.slice(0, count);
      deactivate(tower.activation, layer.out.slice(first, count), delta, layer.gradient[0]);
      const Matrix total = kernel_of(layer.gradient);
      if (l > 0) {
        add_outer_products(layers[l - 1].out.slice(first, count), EveryColumn{}, delta, total);
      } else {
        // The bias gradient sums every delta, so it is finite only if they all are.
        const bool skip_zeros =
            tower.inputs >= kSparseFrom && all_finite(layer.gradient[0], delta.stride);
        reader.for_pieces(first, count, [&](Input x, int64_t offset) {
          if (skip_zeros) return add_outer_products(x, nonzero, delta.slice(offset, x.rows), total);
          add_outer_products(x, EveryColumn{}, delta.slice(offset, x.rows), total);
        });
      }
      transposed_kernel = layer.transposed_kernel;
    }
  }

  for (int64_t l = 0; l < tower.depth; ++l) {
    const Matrix total = layers[l].gradient;
    copy(total, next_layer(gradient, total.rows - 1, total.columns));
  }
  write_heads(tower, heads_gradient, gradient);
}

}  // namespace
}  // namespace purejaxppo
