// The gather: some columns of x, for the tile's rows, as floats.
#pragma once

#include "layer.h"

namespace purejaxppo {
namespace {

// Some columns of a row of x: where they lie if they are floats, or else widened into `buffer`.
const float* as_floats(const Pass& pass, int64_t row, int64_t first, int64_t count, float* buffer) {
  const int64_t at = row * pass.tower.inputs + first;
  if (!pass.x_is_bytes) return static_cast<const float*>(pass.x) + at;
  widen(static_cast<const uint8_t*>(pass.x) + at, buffer, count);
  return buffer;
}

bool compress(const Pass& pass, Nonzero* room, SparseRow* rows) {
  const int64_t columns = pass.tower.inputs;
  float* const buffer = allocate<float>(columns);
  const auto row = [&](int64_t r) { return as_floats(pass, pass.begin + r, 0, columns, buffer); };
  return compress_rows(pass.end - pass.begin, columns, row, room, rows + pass.begin);
}

class Input final : public Layer {
 public:
  Values out;

  Input(const LayerSpec& spec, int64_t inputs)
      : out{spec.size, spec.height, spec.width},
        first_(spec.start),
        length_(out.positions() * spec.size) {
    require(length_ > 0 && first_ + length_ <= inputs, "an input lies outside x");
  }

  void prepare(const Setup& setup) override {
    rows_ = blank(setup.rows, length_);
    if (out.may_be_sparse) {
      room_ = allocate<Nonzero>(room_to_compress(setup.rows, length_));
      sparse_ = allocate<SparseRow>(setup.rows);
    }
    // Only `Patches` reads an image, and it wants no gaps between the positions.
    if (out.positions() > 1) rows_.stride = length_;
  }

  void read(const Tile& tile) override {
    const int64_t stride = out.positions() > 1 ? out.columns : rows_.stride;
    out.value = {rows_.data, tile.size * out.positions(), out.columns, stride};
    out.sparse = out.may_be_sparse && find_nonzeros(tile) ? sparse_ : nullptr;
    if (out.sparse) return;
    for (int64_t r = 0; r < tile.size; ++r) {
      if (out.positions() == 1) std::memset(rows_[r] + padded(length_) - kPadding, 0, 4 * kPadding);
      const float* const row = as_floats(tile.pass, tile.rows[r], first_, length_, rows_[r]);
      if (row != rows_[r]) copy(row, rows_[r], length_);
    }
  }

 private:
  bool find_nonzeros(const Tile& tile) {
    const Pass& pass = tile.pass;
    if (!pass.sparse || length_ != pass.tower.inputs) {
      const auto row = [&](int64_t r) {
        return as_floats(pass, tile.rows[r], first_, length_, rows_.data);
      };
      return compress_rows(tile.size, length_, row, room_, sparse_);
    }
    for (int64_t r = 0; r < tile.size; ++r) {
      sparse_[r] = pass.sparse[tile.rows[r]];
      // The rows are scattered, and the products that read them would wait for each in turn.
      for (const Nonzero* at = sparse_[r].begin; at < sparse_[r].end; at += 64 / sizeof *at)
        __builtin_prefetch(at);
    }
    return true;
  }

  const int64_t first_, length_;
  Matrix rows_{};
  Nonzero* room_ = nullptr;
  SparseRow* sparse_ = nullptr;
};

}  // namespace
}  // namespace purejaxppo
