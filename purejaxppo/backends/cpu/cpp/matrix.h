// Matrices whose rows are padded to whole SIMD vectors.
#pragma once

#include "arithmetic.h"
#include "simd.h"

namespace purejaxppo {
namespace {

// Rows are padded to a multiple of this for every instruction set, so that buffers have one size.
constexpr int64_t kPadding = 16;

int64_t padded(int64_t size) { return (size + kPadding - 1) / kPadding * kPadding; }
int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

// A row-major matrix. Rows are `stride` floats apart, and the first `columns` of each are in use.
template <typename Float>
struct View {
  Float* data;
  int64_t rows, columns, stride;

  Float* operator[](int64_t row) const { return data + row * stride; }
  View slice(int64_t first, int64_t count) const {
    return {(*this)[first], count, columns, stride};
  }
  operator View<const float>() const { return {data, rows, columns, stride}; }
};
using Matrix = View<float>;
using ConstMatrix = View<const float>;

template <typename T>
T* allocate(int64_t count) {
  return static_cast<T*>(scratch(count * sizeof(T)));
}

// Rows a large power of two apart would all fall into a few sets of the cache.
int64_t stride_for(int64_t columns) {
  return padded(columns) + (padded(columns) % 128 ? 0 : kPadding);
}

Matrix blank(int64_t rows, int64_t columns) {
  return {allocate<float>(rows * stride_for(columns)), rows, columns, stride_for(columns)};
}

Matrix zeros(int64_t rows, int64_t columns) {
  const Matrix matrix = blank(rows, columns);
  std::memset(matrix.data, 0, rows * matrix.stride * sizeof(float));
  return matrix;
}

// Calls `visit(row, column)` at the start of each vector, padding included.
template <typename Visit>
INLINE void for_vectors(ConstMatrix matrix, Visit visit) {
  const int64_t width = padded(matrix.columns);
  for (int64_t r = 0; r < matrix.rows; ++r) {
    for (int64_t c = 0; c < width; c += kLanes) visit(r, c);
  }
}

// An infinite input times a kernel's zero padding is NaN, which a later sum must not read.
void clear_padding(Matrix matrix) {
  for (int64_t c = matrix.columns / kLanes * kLanes; c < padded(matrix.columns); c += kLanes) {
    const Bits real = first_lanes(matrix.columns - c);
    for (int64_t r = 0; r < matrix.rows; ++r) store(matrix[r] + c, real ? load(matrix[r] + c) : 0);
  }
}

bool all_finite(ConstMatrix matrix) {
  Bits any{};
  const auto look = [&](const float* row, int64_t size) {
    UNROLL for (int64_t c = 0; c < size; c += kLanes)
      any |= (Bits)(0 * load(row + c));
  };
  if (matrix.stride == matrix.columns)
    look(matrix.data, matrix.rows * matrix.columns);
  else
    for (int64_t r = 0; r < matrix.rows; ++r) look(matrix[r], padded(matrix.columns));
  return !nonzero_lanes(any & 0x7fffffff);
}

// Most rows are short, and for those a call of memcpy costs more than the copy.
INLINE void copy(const float* from, float* to, int64_t size) {
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) store(to + i, load(from + i));
  UNROLL for (int part = kLanes / 2; part; part /= 2) {
    if (size & part) std::memcpy(to + i, from + i, part * sizeof(float)), i += part;
  }
}

INLINE void copy(const uint8_t* __restrict from, float* __restrict to, int64_t size) {
  for (int64_t i = 0; i < size; ++i) to[i] = from[i];
}

void copy(ConstMatrix from, Matrix to) {
  for (int64_t r = 0; r < from.rows; ++r) copy(from[r], to[r], from.columns);
}

// `matrix` itself if its rows are whole vectors, or else a copy padded with zeros. One that is read
// `often` is copied in any case, as a vector that spans two cache lines takes twice as long to
// load.
ConstMatrix vectorizable(ConstMatrix matrix, bool often) {
  const bool is_whole = matrix.columns == padded(matrix.columns);
  if (is_whole && !often) return matrix;
  const Matrix aligned = (is_whole ? blank : zeros)(matrix.rows, matrix.columns);
  copy(matrix, aligned);
  return aligned;
}

Matrix transposed(ConstMatrix from) {
  const Matrix to = blank(from.columns, from.rows);
  const int64_t rows = from.rows / kLanes * kLanes, columns = from.columns / kLanes * kLanes;
  for (int64_t r = 0; r < rows; r += kLanes) {
    for (int64_t c = 0; c < columns; c += kLanes) {
      transpose_square(from[r] + c, from.stride, to[c] + r, to.stride);
    }
  }
  for (int64_t c = 0; c < from.columns; ++c) {
    UNROLL for (int64_t r = c < columns ? rows : 0; r < from.rows; ++r)
      to[c][r] = from[r][c];
  }
  clear_padding(to);
  return to;
}

}  // namespace
}  // namespace purejaxppo
