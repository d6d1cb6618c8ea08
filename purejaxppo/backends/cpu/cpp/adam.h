// Adam's pass over the parameters. `plain_adam` in kernels/adam.py is its reference.
#pragma once

#include "arithmetic.h"

namespace purejaxppo {
namespace {

void adam(const AdamStep& step, const float* __restrict grads, float* __restrict params,
          float* __restrict mean, float* __restrict mean_square, int64_t size) {
  const AdamStep s = step;
  for (int64_t i = 0; i < size; ++i) {
    const float grad = s.grad_scale * grads[i];
    mean[i] += s.mean_weight * (grad - mean[i]);
    mean_square[i] += s.square_weight * (grad * grad - mean_square[i]);
    params[i] -= s.rate * mean[i] / (__builtin_sqrtf(mean_square[i]) + s.eps);
  }
}

}  // namespace
}  // namespace purejaxppo
