// Matrix products, in tiles that stay in registers. Each sum is taken in order of its index.
#pragma once

#include "matrix.h"

namespace purejaxppo {
namespace {

// A block of the left factor of this size, and a strip of the right factor, fit in the L1 cache.
constexpr int64_t kBlockRows = 66, kBlockDepth = 64;

// A left factor is read a number at a time, so it may be transposed at no cost.
struct Factor {
  const float* data;
  int64_t rows, depth, row_stride, depth_stride;

  const float* at(int64_t row, int64_t k) const {
    return data + row * row_stride + k * depth_stride;
  }
};

Factor as_is(ConstMatrix x) { return {x.data, x.rows, x.columns, x.stride, 1}; }
Factor flipped(ConstMatrix x) { return {x.data, x.columns, x.rows, 1, x.stride}; }

template <int N>
struct Count {
  static constexpr int value = N;
};

// Calls `tile(vectors, column)` across a padded width, with at most `Most` vectors at a time.
template <int Most, typename Function>
INLINE void for_column_tiles(int64_t columns, Function tile, int64_t column = 0) {
  for (; padded(columns) - column >= Most * kLanes; column += Most * kLanes) {
    tile(Count<Most>{}, column);
  }
  if constexpr (Most * kLanes > kPadding) for_column_tiles<Most / 2>(columns, tile, column);
}

// One strip of `V` vectors, for as many rows as fill tiles of `R`, and then for the rest.
template <int R, int V>
INLINE void multiply_strip(Factor x, ConstMatrix y, ConstMatrix start, Matrix out, int64_t row) {
  for (; row + R <= x.rows; row += R) {
    Vec sums[R][V];
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int v = 0; v < V; ++v) {
        sums[r][v] = start.data ? load(start[row + r] + v * kLanes) : Vec{};
      }
    }
    const float *left = x.at(row, 0), *right = y.data;
    for (int64_t k = x.depth; k > 0; --k, left += x.depth_stride, right += y.stride) {
      Vec w[V];
      UNROLL for (int v = 0; v < V; ++v)
        w[v] = load(right + v * kLanes);
      UNROLL for (int r = 0; r < R; ++r) {
        UNROLL for (int v = 0; v < V; ++v)
          sums[r][v] += left[r * x.row_stride] * w[v];
      }
    }
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int v = 0; v < V; ++v)
        store(out[row + r] + v * kLanes, sums[r][v]);
    }
  }
  if constexpr (R > 1) multiply_strip<R == kTileRows ? 4 : R / 2, V>(x, y, start, out, row);
}

template <int V>
__attribute__((noinline)) void multiply_strip(const Factor& x, const ConstMatrix& y,
                                              const ConstMatrix& start, const Matrix& out) {
  multiply_strip<kTileRows, V>(x, y, start, out, 0);
}

// out = start + x @ y. `start` may be `out` itself, or a bias with a stride of 0, or empty.
void multiply(Factor x, ConstMatrix y, ConstMatrix start, Matrix out) {
  for (int64_t row = 0; row < x.rows; row += kBlockRows) {
    for (int64_t k = 0; k < x.depth; k += kBlockDepth) {
      const Factor block{x.at(row, k), least(x.rows - row, kBlockRows),
                         least(x.depth - k, kBlockDepth), x.row_stride, x.depth_stride};
      const ConstMatrix from = k ? ConstMatrix(out) : start;
      for_column_tiles<kTileVectors>(out.columns, [&](auto vectors, int64_t c) {
        multiply_strip<decltype(vectors)::value>(
            block, {y[k] + c, 0, 0, y.stride},
            {from.data ? from[row] + c : nullptr, 0, 0, from.stride},
            {out[row] + c, 0, 0, out.stride});
      });
    }
  }
}

void add_rows(ConstMatrix x, float* total) {
  for_column_tiles<4>(x.columns, [&](auto vectors, int64_t c) {
    constexpr int V = decltype(vectors)::value;
    Vec sums[V];
    UNROLL for (int v = 0; v < V; ++v)
      sums[v] = load(total + c + v * kLanes);
    for (int64_t r = 0; r < x.rows; ++r) {
      UNROLL for (int v = 0; v < V; ++v)
        sums[v] += load(x[r] + c + v * kLanes);
    }
    UNROLL for (int v = 0; v < V; ++v)
      store(total + c + v * kLanes, sums[v]);
  });
}

// out[r] = start + x[r] . y. The lanes of several rows' products are summed together.
void dot_rows(ConstMatrix x, const float* y, float start, float* out) {
  const int64_t width = padded(x.columns);
  for (int64_t row = 0; row < x.rows; row += 4) {
    const float* rows[4];
    Vec sums[4]{};
    UNROLL for (int r = 0; r < 4; ++r)
      rows[r] = x[least(row + r, x.rows - 1)];
    for (int64_t c = 0; c < width; c += kLanes) {
      UNROLL for (int r = 0; r < 4; ++r)
        sums[r] += load(rows[r] + c) * load(y + c);
    }
    const Vec totals = sum_lanes_of_four(sums) + start;
    std::memcpy(out + row, &totals, 4 * sizeof(float));
  }
}

}  // namespace
}  // namespace purejaxppo
