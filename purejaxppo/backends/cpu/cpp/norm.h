// Layer normalisation (Ba et al., 2016) of each row, in place.
#pragma once

#include "dense.h"

namespace purejaxppo {
namespace {

// The layer's parameters are the bias, and then the scale.
class Norm final : public Layer {
 public:
  Norm(const LayerSpec& spec, Values& values, Kept& kept)
      : values_(values),
        size_(values.columns),
        bias_{spec.start, 1, size_, size_},
        scale_{spec.start + size_, 1, size_, size_} {
    kept.add(unit_, values.positions(), size_);
    kept.add(inverse_std_, values.positions(), 1);
  }

  static int64_t parameters(int64_t size) { return 2 * size; }

  void prepare(const Setup& setup) override { bias_.prepare(setup), scale_.prepare(setup); }

  void forward(const Tile&) override {
    const Matrix h = values_.value;
    const float *const bias = bias_.value.data, *const scale = scale_.value.data;
    for (int64_t r = 0; r < h.rows; ++r) {
      const float *const x = h[r], centre = mean([&](int64_t c) { return load(x + c); });
      const float variance =
          mean([&](int64_t c) { return (load(x + c) - centre) * (load(x + c) - centre); });
      const float inverse_std = *inverse_std_[r] = 1 / __builtin_sqrtf(variance + kEpsilon);
      for (int64_t c = 0; c < padded(size_); c += kLanes) {
        const Vec unit = (load(x + c) - centre) * inverse_std;
        store(unit_[r] + c, unit);
        store(h[r] + c, unit * load(scale + c) + load(bias + c));
      }
    }
  }

  void backward(const Tile&) override {
    const Matrix delta = delta_of(values_);
    float* const by_scale = scale_.gradient.data;
    add_rows(delta, bias_.gradient.data);
    for (int64_t r = 0; r < delta.rows; ++r) {
      const auto unit = [&](int64_t c) { return load(unit_[r] + c); };
      const auto by_unit = [&](int64_t c) {
        return load(delta[r] + c) * load(scale_.value.data + c);
      };
      // Shifting or scaling a row doesn't change its output, so the gradient loses those two parts.
      const float shift = mean(by_unit);
      const float stretch = mean([&](int64_t c) { return by_unit(c) * unit(c); });
      for (int64_t c = 0; c < padded(size_); c += kLanes) {
        store(by_scale + c, load(by_scale + c) + load(delta[r] + c) * unit(c));
        store(delta[r] + c, (by_unit(c) - shift - stretch * unit(c)) * *inverse_std_[r]);
      }
    }
  }

  void write(float* gradient) const override { bias_.write(gradient), scale_.write(gradient); }

 private:
  static constexpr float kEpsilon = 1e-6f;  // Flax's

  template <typename Term>
  INLINE float mean(Term term) const {
    Vec sum{};
    for (int64_t c = 0; c < size_; c += kLanes) sum += first_lanes(size_ - c) ? term(c) : 0;
    return sum_lanes(sum) / size_;
  }

  Values& values_;
  const int64_t size_;
  Weights bias_, scale_;
  Matrix unit_{}, inverse_std_{};
};

}  // namespace
}  // namespace purejaxppo
