// Rows that are mostly zero, as grids and one-hot codes are, and the products that skip the zeros.
// While the other factor is finite, those give the sums of `multiply`, in the same order.
#pragma once

#include "products.h"

namespace purejaxppo {
namespace {

class SparseRows {
 public:
  // With fewer columns, or with a larger share that isn't zero, the search costs more than it saves.
  static constexpr int64_t kMinColumns = 32, kZerosToEach = 3;

  SparseRows() = default;
  SparseRows(int64_t rows, int64_t columns)
      : columns_(columns),
        entries_(allocate<Entry>(rows * columns / (1 + kZerosToEach) + columns)),
        ends_(allocate<int64_t>(rows + 1)) {}

  void clear() { rows_ = ends_[0] = 0; }

  // Returns false once there is too much that isn't zero for a matrix of `all_rows`.
  bool append(const float* row, int64_t all_rows) {
    Entry* next = entries_ + ends_[rows_];
    int64_t column = 0;
    while (column + kLanes <= columns_) {
      const int64_t first = column;
      uint64_t mask = 0;
      UNROLL for (int lane = 0; lane < 64; lane += kLanes) {
        if (column + kLanes > columns_) break;
        mask |= nonzero_lanes((Bits)load(row + column)) << lane;
        column += kLanes;
      }
      for (; mask; mask &= mask - 1) {
        const int32_t found = first + __builtin_ctzll(mask);
        *next++ = {found, row[found]};
      }
    }
    for (; column < columns_; ++column) {
      *next = {int32_t(column), row[column]};
      next += row[column] != 0;
    }
    ends_[++rows_] = next - entries_;
    return ends_[rows_] <= all_rows * columns_ / (1 + kZerosToEach);
  }

  // out = bias + this @ kernel
  void multiply(ConstMatrix kernel, const float* bias, Matrix out) const {
    for_column_tiles<8>(out.columns, [&](auto vectors, int64_t c) {
      constexpr int V = decltype(vectors)::value;
      for (int64_t r = 0; r < rows_; ++r) {
        Vec sums[V];
        UNROLL for (int v = 0; v < V; ++v) sums[v] = load(bias + c + v * kLanes);
        for (const Entry *x = entries_ + ends_[r], *end = entries_ + ends_[r + 1]; x < end; ++x) {
          const float* const w = kernel[x->column] + c;
          UNROLL for (int v = 0; v < V; ++v) sums[v] += x->value * load(w + v * kLanes);
        }
        UNROLL for (int v = 0; v < V; ++v) store(out[r] + c + v * kLanes, sums[v]);
      }
    });
  }

  // total += this.T @ y
  void add_outer_products(ConstMatrix y, Matrix total) const {
    for_column_tiles<8>(y.columns, [&](auto vectors, int64_t c) {
      constexpr int V = decltype(vectors)::value;
      for (int64_t r = 0; r < rows_; ++r) {
        Vec held[V];
        UNROLL for (int v = 0; v < V; ++v) held[v] = load(y[r] + c + v * kLanes);
        for (const Entry *x = entries_ + ends_[r], *end = entries_ + ends_[r + 1]; x < end; ++x) {
          float* const to = total[x->column] + c;
          const float value = x->value;
          UNROLL for (int v = 0; v < V; ++v) store(to + v * kLanes, load(to + v * kLanes) + value * held[v]);
        }
      }
    });
  }

 private:
  struct Entry {
    int32_t column;
    float value;
  };
  int64_t columns_ = 0, rows_ = 0;
  Entry* entries_ = nullptr;
  int64_t* ends_ = nullptr;
};

}  // namespace
}  // namespace purejaxppo
