// The activations, each with its derivative. All of them work in place.
#pragma once

#include "functions.h"
#include "layer.h"

namespace purejaxppo {
namespace {

// `of` is the function, and `back` backpropagates a gradient through it. `back` is given the
// output, or with `kNeedsInput` the input, where the output doesn't determine the derivative.
struct Tanh {
  static constexpr bool kNeedsInput = false;
  static INLINE Vec of(Vec x) { return tanh(x); }
  static INLINE Vec back(Vec delta, Vec y) { return delta * (1 - y * y); }
};

struct Relu {
  static constexpr bool kNeedsInput = false;
  static INLINE Vec of(Vec x) { return at_least(x, Vec{}); }
  static INLINE Vec back(Vec delta, Vec y) { return delta * (y > 0 ? 1 : y); }
};

struct LeakyRelu {
  static constexpr bool kNeedsInput = false;
  static constexpr float kLeak = 0.01f;
  static INLINE Vec of(Vec x) { return x >= 0 ? x : kLeak * x; }
  static INLINE Vec back(Vec delta, Vec y) { return y >= 0 ? delta : kLeak * delta; }
};

struct Elu {
  static constexpr bool kNeedsInput = false;
  static INLINE Vec of(Vec x) { return x > 0 ? x : expm1(x); }
  static INLINE Vec back(Vec delta, Vec y) { return y > 0 ? delta : delta * (y + 1); }
};

struct Swish {
  static constexpr bool kNeedsInput = true;
  static INLINE Vec of(Vec x) { return x / (1 + exp(-x)); }
  static INLINE Vec back(Vec delta, Vec x) {
    const Vec gate = 1 / (1 + exp(-x));
    return delta * gate * (1 + x * (1 - gate));
  }
};

// As in Flax, the normal distribution's CDF is approximated with tanh.
struct Gelu {
  static constexpr bool kNeedsInput = true;
  static constexpr float kLinear = 0.797884561f, kCubic = 0.044715f * kLinear;
  static INLINE Vec of(Vec x) { return x * (0.5f + 0.5f * tanh(x * (kLinear + kCubic * x * x))); }
  static INLINE Vec back(Vec delta, Vec x) {
    const Vec t = tanh(x * (kLinear + kCubic * x * x));
    return delta * 0.5f * (1 + t + x * (1 - t * t) * (kLinear + 3 * kCubic * x * x));
  }
};

template <typename Function>
class Activation final : public Layer {
 public:
  Activation(Values& values, Kept& kept) : values_(values) {
    if (Function::kNeedsInput) kept.add(input_, values.positions(), values.columns);
  }

  void forward(const Tile&) override {
    const Matrix h = values_.value, input = input_;
    for_vectors(h, [&](int64_t r, int64_t c) {
      const Vec x = load(h[r] + c);
      if (Function::kNeedsInput) store(input[r] + c, x);
      store(h[r] + c, Function::of(x));
    });
    clear_padding(h);
  }

  void backward(const Tile&) override {
    const Matrix known = Function::kNeedsInput ? input_ : values_.value, delta = values_.delta;
    for_vectors(known, [&](int64_t r, int64_t c) {
      store(delta[r] + c, Function::back(load(delta[r] + c), load(known[r] + c)));
    });
  }

 private:
  Values& values_;
  Matrix input_{};
};

}  // namespace
}  // namespace purejaxppo
