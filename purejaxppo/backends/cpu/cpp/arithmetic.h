// What the handlers ask of the code that is compiled once for each instruction set.
//
// That code has internal linkage, and nothing here has a body. So the linker can never put wide
// instructions into a function that every CPU runs.
#pragma once

#include <cstdint>

namespace purejaxppo {

constexpr int64_t kPadding = 16;  // stored activations are a multiple of this wide

enum class Activation { kTanh, kRelu };

// Hidden layers, and the linear heads that read the last of them. The parameters lie in one vector:
// for each layer and then each head, the bias and then the row-major kernel [inputs, outputs].
struct Tower {
  int64_t inputs;
  const int64_t* hidden;
  int64_t depth;
  const int64_t* heads;
  int64_t num_heads;
  Activation activation;
};

// The rows from `begin` to `end` of a batch. Pointers are to the whole batch.
struct Rows {
  const float* params;
  const void* x;  // [batch, inputs], of uint8 if `x_is_bytes` and otherwise of float
  bool x_is_bytes;
  int64_t batch, begin, end;
};

struct AdamStep {
  float taken, grad_scale, mean_weight, square_weight, rate, eps;
};

struct InstructionSet {
  // `outputs` is [all heads' outputs, batch]. `saved`, unless null, receives a matrix of shape
  // [batch, padded width] for each hidden layer.
  void (*forward)(const Tower&, const Rows&, float* outputs, float* saved);
  // Writes these rows' share of the gradient, in the layout of the parameters.
  void (*backward)(const Tower&, const Rows&, const float* cotangents, const float* saved,
                   float* gradient);
  void (*adam)(const AdamStep&, const float* grads, float* params, float* mean, float* mean_square,
               int64_t size);
};

extern const InstructionSet baseline, avx2, avx512;

// Memory of this thread, aligned to a cache line and valid until it calls `reuse_scratch`.
void* scratch(int64_t bytes);
void reuse_scratch();

}  // namespace purejaxppo
