// Summing the gradient's chunks, and Adam. `plain_adam` in core/sgd.py is the reference.
#pragma once

#include "arithmetic.h"
#include "simd.h"

namespace purejaxppo {
namespace {

float add_up(float* vectors, int64_t size, int64_t count, int64_t stride) {
  Vec squares{};
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) {
    Vec sum = load(vectors + i);
    for (int64_t other = 1; other < count; ++other) sum += load(vectors + other * stride + i);
    store(vectors + i, sum);
    squares += sum * sum;
  }
  float total = sum_lanes(squares);
  for (; i < size; ++i) {
    for (int64_t other = 1; other < count; ++other) vectors[i] += vectors[other * stride + i];
    total += vectors[i] * vectors[i];
  }
  return total;
}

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
