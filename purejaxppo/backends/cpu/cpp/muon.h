// One array's step of Muon. `muon` in core/optimizers.py is the reference.
#pragma once

#include "products.h"

namespace purejaxppo {
namespace {

// Returns x @ y, which must be symmetric, from the blocks on and above its diagonal.
Matrix symmetric_product(Factor x, ConstMatrix y) {
  constexpr int64_t kRows = 48;  // whole tiles, and whole vectors
  const int64_t size = x.rows;
  const Matrix out = blank(padded(size), size);
  for (int64_t row = 0; row < size; row += kRows) {
    const int64_t rows = least(kRows, size - row);
    multiply({x.at(row, 0), rows, x.depth, x.row_stride, x.depth_stride},
             {y.data + row, y.rows, size - row, y.stride}, {},
             {out[row] + row, rows, size - row, out.stride});
    for (int64_t r = row; r < row + rows; r += kLanes) {
      for (int64_t c = 0; c < row; c += kLanes) {
        transpose_square(out[c] + r, out.stride, out[r] + c, out.stride);
      }
    }
  }
  return out.slice(0, size);
}

// Takes `count` Newton-Schulz iterations x <- x @ p(x.T @ x), where x is tall.
//
// Each p is a polynomial in the first Gram matrix, so all are small, symmetric and commute. They
// are multiplied with each other, and only their product with x.
Matrix newton_schulz(MuonStep s, ConstMatrix x, int count) {
  Matrix gram = symmetric_product(flipped(x), x), product{};
  for (int iteration = 0; iteration < count; ++iteration) {
    const Matrix p = symmetric_product(as_is(gram), gram);
    for_vectors(p, [&](int64_t r, int64_t c) {
      store(p[r] + c, s.square * load(p[r] + c) + s.linear * load(gram[r] + c));
    });
    for (int64_t r = 0; r < p.rows; ++r) p[r][r] += s.constant;
    product = iteration ? symmetric_product(as_is(product), p) : p;
    if (iteration + 1 < count)
      gram = symmetric_product(as_is(p), symmetric_product(as_is(gram), p));
  }
  const Matrix out = blank(x.rows, x.columns);
  multiply(as_is(x), product, {}, out);
  return out;
}

void step_matrix(const MuonStep& step, float grad_scale, const ArraySpec& array, const float* grads,
                 float* params, float* mean) {
  constexpr float kDecay = 0.95f, kWeight = 0.05f, kEpsilon = 1e-8f, kRootMeanSquare = 0.2f;
  const MuonStep s = step;
  const int64_t columns = array.columns;
  Matrix x = zeros(array.rows, columns);
  for (int64_t r = 0; r < x.rows; ++r) {
    const float* __restrict const from = grads + r * columns;
    float* __restrict const average = mean + r * columns, * __restrict const to = x[r];
    for (int64_t c = 0; c < columns; ++c) {
      average[c] = kDecay * average[c] + kWeight * (grad_scale * from[c]);
      to[c] = s.matrix_mean * average[c] + s.matrix_grad * (grad_scale * from[c]);
    }
  }
  const bool is_wide = x.rows < columns;
  if (is_wide) x = transposed(x);
  Vec squares{};
  for_vectors(x, [&](int64_t r, int64_t c) { squares += load(x[r] + c) * load(x[r] + c); });
  const float scale = 1 / (__builtin_sqrtf(sum_lanes(squares)) + kEpsilon);
  for_vectors(x, [&](int64_t r, int64_t c) { store(x[r] + c, scale * load(x[r] + c)); });
  // All five iterations from one Gram matrix would magnify its rounding errors 100,000 times.
  x = newton_schulz(s, newton_schulz(s, x, 2), 3);
  const float rate = s.rate * kRootMeanSquare * __builtin_sqrtf(x.rows);
  if (is_wide) x = transposed(x);
  for (int64_t r = 0; r < x.rows; ++r) {
    const float* __restrict const from = x[r];
    float* __restrict const to = params + r * columns;
    for (int64_t c = 0; c < columns; ++c) to[c] -= rate * from[c];
  }
}

// Vectors get Adam with Nesterov's momentum, as in Optax.
void step_vector(const MuonStep& s, float grad_scale, int64_t size, const float* __restrict grads,
                 float* __restrict params, float* __restrict mean, float* __restrict mean_square) {
  for (int64_t i = 0; i < size; ++i) {
    const float grad = grad_scale * grads[i];
    mean[i] = 0.9f * mean[i] + 0.1f * grad;
    mean_square[i] = 0.999f * mean_square[i] + 0.001f * (grad * grad);
    params[i] -= s.rate * (s.vector_mean * mean[i] + s.vector_grad * grad) /
                 (__builtin_sqrtf(s.vector_square * mean_square[i]) + 1e-8f);
  }
}

void muon(const MuonStep& step, float grad_scale, const ArraySpec& array, const float* grads,
          float* params, float* mean, float* mean_square) {
  const int64_t i = array.start;
  if (array.rows) return step_matrix(step, grad_scale, array, grads + i, params + i, mean + i);
  step_vector(step, grad_scale, array.columns, grads + i, params + i, mean + i, mean_square + i);
}

}  // namespace
}  // namespace purejaxppo
