// Rows that are mostly zero, as grids and one-hot codes are, and the products that skip the zeros.
// If the other factor is finite, they take the sums of the dense `multiply`, in the same order.
#pragma once

#include "products.h"

namespace purejaxppo {
namespace {

// Lists the nonzeros of `count` rows, which `row(r)` gives. Returns false if there are too many.
template <typename Row>
bool compress_rows(int64_t count, int64_t columns, Row row, Nonzero* room, SparseRow* rows) {
  Nonzero *next = room, *const limit = room + count * columns / kColumnsForEachNonzero;
  for (int64_t r = 0; r < count && next <= limit; rows[r++].end = next) {
    const auto* const x = row(r);
    rows[r].begin = next;
    int64_t column = 0;
    while (column + 16 <= columns) {
      const int64_t first = column;
      uint64_t mask = 0;
      UNROLL for (int bit = 0; bit < 64; bit += 16) {
        if (column + 16 <= columns) mask |= nonzeros_of_16(x + column) << bit, column += 16;
      }
      for (; mask; mask &= mask - 1) {
        const int32_t found = first + __builtin_ctzll(mask);
        *next++ = {found, float(x[found])};
      }
    }
    for (; column < columns; ++column) {
      *next = {int32_t(column), float(x[column])};
      next += x[column] != 0;
    }
  }
  return next <= limit;
}

// out = bias + x @ kernel
void multiply(const SparseRow* x, ConstMatrix kernel, const float* bias, Matrix out) {
  for_column_tiles<8>(out.columns, [&](auto vectors, int64_t c) {
    constexpr int V = decltype(vectors)::value;
    for (int64_t r = 0; r < out.rows; ++r) {
      Vec sums[V];
      UNROLL for (int v = 0; v < V; ++v)
        sums[v] = load(bias + c + v * kLanes);
      for (const Nonzero *at = x[r].begin, *end = x[r].end; at < end; ++at) {
        const float* const w = kernel[at->column] + c;
        UNROLL for (int v = 0; v < V; ++v)
          sums[v] += at->value * load(w + v * kLanes);
      }
      UNROLL for (int v = 0; v < V; ++v)
        store(out[r] + c + v * kLanes, sums[v]);
    }
  });
}

// total += x.T @ y
void add_outer_products(const SparseRow* x, ConstMatrix y, Matrix total) {
  for_column_tiles<8>(y.columns, [&](auto vectors, int64_t c) {
    constexpr int V = decltype(vectors)::value;
    for (int64_t r = 0; r < y.rows; ++r) {
      Vec held[V];
      UNROLL for (int v = 0; v < V; ++v)
        held[v] = load(y[r] + c + v * kLanes);
      for (const Nonzero *at = x[r].begin, *end = x[r].end; at < end; ++at) {
        float* const to = total[at->column] + c;
        const float value = at->value;
        UNROLL for (int v = 0; v < V; ++v)
          store(to + v * kLanes, load(to + v * kLanes) + value * held[v]);
      }
    }
  });
}

}  // namespace
}  // namespace purejaxppo
