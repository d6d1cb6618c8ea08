// The layers that multiply by a kernel: hidden layers, and the heads that give the outputs.
#pragma once

#include "layer.h"

namespace purejaxppo {
namespace {

// A matrix of parameters, or some of its columns, with its gradient. A bias is a one-row matrix.
struct Weights {
  static constexpr int64_t kRowsToRepayACopy = 96;
  int64_t start, rows, columns, stride;
  ConstMatrix value, transpose;
  Matrix gradient;

  Weights() = default;
  Weights(int64_t first, int64_t height, int64_t width, int64_t step)
      : start(first), rows(height), columns(width), stride(step) {}

  void prepare(const Setup& setup, bool needs_transpose = false) {
    value = vectorizable({setup.params + start, rows, columns, stride},
                         setup.all_rows >= kRowsToRepayACopy);
    if (setup.training) gradient = zeros(rows, columns);
    if (setup.training && needs_transpose) transpose = transposed(value);
  }

  ConstMatrix for_every_row() const { return {value.data, 0, columns, 0}; }
  void write(float* all) const { copy(gradient, {all + start, rows, columns, stride}); }
};

// A hidden layer. Its parameters are the bias, and then the kernel [inputs, outputs].
class Dense final : public Layer {
 public:
  Values out;

  Dense(const LayerSpec& spec, Values& in, Kept& kept)
      : out{spec.size, in.height, in.width},
        in_(in),
        bias_{spec.start, 1, spec.size, spec.size},
        kernel_{spec.start + spec.size, in.columns, spec.size, spec.size} {
    out.learned = true;
    kept.add(out);
  }

  static int64_t parameters(int64_t inputs, int64_t size) { return (1 + inputs) * size; }

  // Layers are prepared from the last to the first, so the input sees `may_be_sparse` in time.
  void prepare(const Setup& setup) override {
    bias_.prepare(setup);
    kernel_.prepare(setup, in_.learned);
    make_room_for_delta(out, setup);
    in_.may_be_sparse = !in_.learned && in_.positions() == 1 && in_.columns >= kMinSparseColumns &&
                        all_finite(kernel_.value);
  }

  void forward(const Tile&) override {
    if (in_.sparse) return multiply(in_.sparse, kernel_.value, bias_.value.data, out.value);
    multiply(as_is(in_.value), kernel_.value, bias_.for_every_row(), out.value);
  }

  void backward(const Tile&) override {
    const Matrix delta = delta_of(out), total = kernel_.gradient;
    add_rows(delta, bias_.gradient.data);
    if (in_.learned) multiply(as_is(delta), kernel_.transpose, {}, in_.delta);
    if (!in_.sparse) return multiply(flipped(in_.value), delta, total, total);
    add_outer_products(in_.sparse, delta, total);
    // In a dense product, 0 times a delta that isn't finite is NaN. Such a delta shows in the
    // bias's gradient, so spread it from there to the rows that the sparse product skipped.
    if (all_finite(bias_.gradient)) return;
    for_vectors(total, [&](int64_t r, int64_t c) {
      store(total[r] + c, load(total[r] + c) + 0 * load(bias_.gradient.data + c));
    });
  }

  void write(float* gradient) const override { bias_.write(gradient), kernel_.write(gradient); }

 private:
  Values& in_;
  Weights bias_, kernel_;
};

// An output layer. It has few outputs, so it vectorises over the inputs and gives [outputs, rows].
class Head final : public Layer {
 public:
  Matrix outputs, by_outputs;  // views of the tower's matrices

  // With two heads on one trunk, the second runs backward first and sets the trunk's delta. The
  // first head then `adds` to it.
  Head(const LayerSpec& spec, Values& in, bool adds)
      : in_(in), start_(spec.start), size_(spec.size), adds_(adds) {}

  int64_t size() const { return size_; }

  void prepare(const Setup& setup) override {
    bias_ = setup.params + start_;
    kernel_ = transposed({bias_ + size_, in_.columns, size_, size_});
    if (setup.training) by_bias_ = zeros(1, size_), by_kernel_ = zeros(size_, in_.columns);
  }

  void forward(const Tile&) override {
    for (int64_t o = 0; o < size_; ++o) dot_rows(in_.value, kernel_[o], bias_[o], outputs[o]);
  }

  void backward(const Tile& tile) override {
    const ConstMatrix delta{by_outputs.data, size_, tile.size, by_outputs.stride};
    for (int64_t o = 0; o < size_; ++o) {
      Vec sum{};
      for (int64_t r = 0; r < tile.size; r += kLanes) {
        sum += first_lanes(tile.size - r) ? load(delta[o] + r) : 0;
      }
      by_bias_.data[o] += sum_lanes(sum);
    }
    multiply(as_is(delta), in_.value, by_kernel_, by_kernel_);
    if (in_.learned) multiply(flipped(delta), kernel_, adds_ ? in_.delta : Matrix{}, in_.delta);
  }

  void write(float* gradient) const override {
    copy(by_bias_.data, gradient + start_, size_);
    for (int64_t i = 0; i < in_.columns; ++i) {
      for (int64_t o = 0; o < size_; ++o) gradient[start_ + (1 + i) * size_ + o] = by_kernel_[o][i];
    }
  }

 private:
  Values& in_;
  const int64_t start_, size_;
  const bool adds_;
  const float* bias_ = nullptr;
  Matrix kernel_, by_bias_, by_kernel_;
};

}  // namespace
}  // namespace purejaxppo
