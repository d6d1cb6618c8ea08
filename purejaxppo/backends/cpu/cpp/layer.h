// What all layers have in common. A layer works on a tile: a few samples, whose activations are
// small enough to stay in the cache.
#pragma once

#include <new>

#include "sparse.h"

namespace purejaxppo {
namespace {

constexpr int64_t kMaxSize = int64_t{1} << 30;  // of any array's side, so no product overflows

struct Tile {
  const Pass& pass;
  int64_t* rows;               // each row's index in the batch, time-major
  int64_t samples, size;       // `size` is the number of rows: samples times steps
  float* last_carry;           // where to write the carry after the last step, or null
  const float* by_last_carry;  // the gradient for that carry, or null for zero
};

// The activations between two layers. An image has a row for each of its positions.
struct Values {
  int64_t columns, height, width;
  Matrix value;
  Matrix delta;          // the loss's gradient with respect to `value`, if `learned`
  bool learned = false;  // whether the values depend on any parameter
  bool may_be_sparse = false;
  const SparseRow* sparse = nullptr;  // if it isn't null, it stands in for `value`

  Values(int64_t size, int64_t down = 1, int64_t across = 1)
      : columns(size), height(down), width(across) {}
  int64_t positions() const { return height * width; }
};

// The matrices that the forward pass leaves for the backward pass, end to end in one piece of
// memory.
class Kept {
 public:
  void add(Matrix& matrix, int64_t positions, int64_t columns) {
    require(0 < columns && columns < kMaxSize && positions < kMaxSize, "a size is out of range");
    matrix = {nullptr, 0, columns, stride_for(columns)};
    last_ = new (allocate<Entry>(1)) Entry{&matrix, positions, last_};
    floats_ += positions * matrix.stride;
    require(floats_ < kMaxSize, "the network is too large");
  }

  void add(Values& values) { add(values.value, values.positions(), values.columns); }
  int64_t floats_for_a_row() const { return floats_; }

  void place(float* memory, int64_t rows) const {
    for (const Entry* entry = last_; entry; entry = entry->before) {
      entry->matrix->data = memory;
      entry->matrix->rows = rows * entry->positions;
      memory = (*entry->matrix)[entry->matrix->rows];
    }
  }

  // Removes `row`, by moving the last row into its place.
  void drop(int64_t row) const {
    for (const Entry* entry = last_; entry; entry = entry->before) {
      Matrix& matrix = *entry->matrix;
      matrix.rows -= entry->positions;
      copy(matrix[matrix.rows], matrix[row * entry->positions], entry->positions * matrix.stride);
    }
  }

 private:
  struct Entry {
    Matrix* matrix;
    int64_t positions;
    const Entry* before;
  };
  const Entry* last_ = nullptr;
  int64_t floats_ = 0;
};

struct Setup {
  const float* params;
  int64_t samples, rows;  // in the largest tile
  int64_t all_rows;       // in all of the task's tiles
  bool training;          // whether there will be a backward pass
};

// A layer lives in scratch memory for one task, and is never destroyed.
class Layer {
 public:
  virtual void prepare(const Setup&) {}
  virtual void read(const Tile&) {}  // gathers from the batch, before either pass
  virtual void forward(const Tile&) {}
  // Adds to the layer's own gradient, and sets the `delta` of its input if that is learned.
  virtual void backward(const Tile&) {}
  virtual void write(float* /*gradient*/) const {}

 protected:
  ~Layer() = default;

  static void make_room_for_delta(Values& values, const Setup& setup) {
    if (setup.training) values.delta = blank(setup.rows * values.positions(), values.columns);
  }

  static Matrix delta_of(const Values& values) { return values.delta.slice(0, values.value.rows); }
};

}  // namespace
}  // namespace purejaxppo
