// The matrix products of a dense layer, in tiles that stay in registers.
#pragma once

#include "simd.h"

namespace {

// Row-major, with `columns` in use of each `stride`. Where a matrix is walked in vectors, the
// whole stride is, so it is a multiple of kLanes.
template <typename Float>
struct View {
  Float* data;
  int64_t rows, columns, stride;

  Float* operator[](int64_t row) const { return data + row * stride; }
  View slice(int64_t first, int64_t count) const { return {(*this)[first], count, columns, stride}; }
  operator View<const float>() const { return {data, rows, columns, stride}; }
};
using Matrix = View<float>;
using Input = View<const float>;

template <int N>
struct Count {
  static constexpr int value = N;
};

template <typename Function>
INLINE void for_row_tiles(int64_t rows, Function tile) {
  int64_t row = 0;
  for (; rows - row >= kTileRows; row += kTileRows) tile(Count<kTileRows>{}, row);
  if (rows - row >= 4) tile(Count<4>{}, row), row += 4;
  if (rows - row >= 2) tile(Count<2>{}, row), row += 2;
  if (rows - row >= 1) tile(Count<1>{}, row);
}

template <typename Function>
INLINE void for_column_tiles(int64_t width, Function tile) {
  int64_t column = 0;
  for (; width - column >= kTileVectors * kLanes; column += kTileVectors * kLanes) {
    tile(Count<kTileVectors>{}, column);
  }
  if constexpr (kLanes == 16) {  // narrower vectors tile any padded width exactly
    if (width - column >= 2 * kLanes) tile(Count<2>{}, column), column += 2 * kLanes;
    if (width - column >= kLanes) tile(Count<1>{}, column);
  }
}

// Which columns of `x` a tile visits: all of them,
struct EveryColumn {
  int64_t count;

  INLINE void find(Input x) { count = x.columns; }
  INLINE int64_t operator[](int64_t i) const { return i; }
};

// or those where some row of the tile is not zero. Grids and one-hot codes have few. Skipping the
// others changes no result, as long as the other operand is finite.
struct NonzeroColumns {
  int32_t* list;
  int64_t count = 0;

  INLINE void find(Input x) {
    count = 0;
    int64_t column = 0;
    while (column + kLanes <= x.columns) {
      const int64_t first = column;
      uint64_t mask = 0;
      for (; column < first + 64 && column + kLanes <= x.columns; column += kLanes) {
        Bits any{};
        UNROLL for (int64_t row = 0; row < x.rows; ++row) any |= (Bits)load(x[row] + column);
        mask |= nonzero_lanes(any) << (column - first);
      }
      for (; mask; mask &= mask - 1) list[count++] = first + __builtin_ctzll(mask);
    }
    while (column < x.columns) list[count++] = column++;
  }
  INLINE int64_t operator[](int64_t i) const { return list[i]; }
};

// out = x @ weights + bias. A null bias is zero.
template <typename Columns>
void multiply(Input x, Columns columns, Input weights, const float* bias, Matrix out) {
  for_row_tiles(x.rows, [&](auto rows, int64_t row) {
    constexpr int R = decltype(rows)::value;
    const Input tile = x.slice(row, R);
    columns.find(tile);
    for_column_tiles(out.stride, [&](auto vectors, int64_t column) {
      constexpr int V = decltype(vectors)::value;
      Vec sums[R][V];
      UNROLL for (int v = 0; v < V; ++v) {
        const Vec start = bias ? load(bias + column + v * kLanes) : Vec{};
        UNROLL for (int r = 0; r < R; ++r) sums[r][v] = start;
      }
      for (int64_t i = 0; i < columns.count; ++i) {
        const int64_t k = columns[i];
        Vec w[V];
        UNROLL for (int v = 0; v < V; ++v) w[v] = load(weights[k] + column + v * kLanes);
        UNROLL for (int r = 0; r < R; ++r) {
          UNROLL for (int v = 0; v < V; ++v) sums[r][v] += tile[r][k] * w[v];
        }
      }
      UNROLL for (int r = 0; r < R; ++r) {
        UNROLL for (int v = 0; v < V; ++v) store(out[row + r] + column + v * kLanes, sums[r][v]);
      }
    });
  });
}

// total += x.T @ y, adding the rows in order.
template <typename Columns>
void add_outer_products(Input x, Columns columns, Input y, Matrix total) {
  for_row_tiles(x.rows, [&](auto rows, int64_t row) {
    constexpr int R = decltype(rows)::value;
    const Input tile = x.slice(row, R);
    columns.find(tile);
    for_column_tiles(total.stride, [&](auto vectors, int64_t column) {
      constexpr int V = decltype(vectors)::value;
      Vec held[R][V];
      UNROLL for (int r = 0; r < R; ++r) {
        UNROLL for (int v = 0; v < V; ++v) held[r][v] = load(y[row + r] + column + v * kLanes);
      }
      for (int64_t i = 0; i < columns.count; ++i) {
        const int64_t k = columns[i];
        float* to = total[k] + column;
        Vec sums[V];
        UNROLL for (int v = 0; v < V; ++v) sums[v] = load(to + v * kLanes);
        UNROLL for (int r = 0; r < R; ++r) {
          UNROLL for (int v = 0; v < V; ++v) sums[v] += tile[r][k] * held[r][v];
        }
        UNROLL for (int v = 0; v < V; ++v) store(to + v * kLanes, sums[v]);
      }
    });
  });
}

INLINE float dot(const float* a, const float* b, int64_t size) {
  Vec sum{};
  for (int64_t i = 0; i < size; i += kLanes) sum += load(a + i) * load(b + i);
  return sum_lanes(sum);
}

// to = from.T
inline void transpose(Input from, Matrix to) {
  const int64_t rows = from.rows / kLanes * kLanes, columns = from.columns / kLanes * kLanes;
  for (int64_t r = 0; r < rows; r += kLanes) {
    for (int64_t c = 0; c < columns; c += kLanes) {
      transpose_square(from[r] + c, from.stride, to[c] + r, to.stride);
    }
  }
  for (int64_t c = 0; c < from.columns; ++c) {
    for (int64_t r = c < columns ? rows : 0; r < from.rows; ++r) to[c][r] = from[r][c];
  }
}

inline void copy(Input from, Matrix to) {
  if (from.stride == from.columns && to.stride == from.columns) {
    std::memcpy(to.data, from.data, from.rows * from.columns * sizeof(float));
    return;
  }
  for (int64_t r = 0; r < from.rows; ++r) std::memcpy(to[r], from[r], from.columns * sizeof(float));
}

}  // namespace
