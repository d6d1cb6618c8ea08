// The gather: some columns of x, for the tile's rows, as floats.
#pragma once

#include "layer.h"

namespace purejaxppo {
namespace {

class Input final : public Layer {
 public:
  Values out;

  Input(const LayerSpec& spec, int64_t inputs)
      : out{spec.size, spec.height, spec.width}, first_(spec.start), length_(out.positions() * spec.size) {
    require(length_ > 0 && first_ + length_ <= inputs, "an input lies outside x");
  }

  void prepare(const Setup& setup) override {
    rows_ = blank(setup.rows, length_);
    if (out.may_be_sparse) sparse_ = SparseRows(setup.rows, length_);
    // Only `Patches` reads an image, and it wants no gaps between the positions.
    if (out.positions() > 1) rows_.stride = length_;
  }

  void read(const Tile& tile) override {
    const int64_t stride = out.positions() > 1 ? out.columns : rows_.stride;
    out.value = {rows_.data, tile.size * out.positions(), out.columns, stride};
    out.sparse = out.may_be_sparse && compress(tile) ? &sparse_ : nullptr;
    if (out.sparse) return;
    for (int64_t r = 0; r < tile.size; ++r) {
      if (out.positions() == 1) std::memset(rows_[r] + padded(length_) - kPadding, 0, 4 * kPadding);
      const float* const row = as_floats(tile, r, rows_[r]);
      if (row != rows_[r]) copy(row, rows_[r], length_);
    }
  }

 private:
  // Returns the row where it lies if it holds floats, and otherwise widens it into `buffer`.
  const float* as_floats(const Tile& tile, int64_t r, float* buffer) const {
    const int64_t at = tile.rows[r] * tile.pass.tower.inputs + first_;
    if (!tile.pass.x_is_bytes) return static_cast<const float*>(tile.pass.x) + at;
    widen(static_cast<const uint8_t*>(tile.pass.x) + at, buffer, length_);
    return buffer;
  }

  bool compress(const Tile& tile) {
    sparse_.clear();
    for (int64_t r = 0; r < tile.size; ++r) {
      if (!sparse_.append(as_floats(tile, r, rows_.data), tile.size)) return false;
    }
    return true;
  }

  const int64_t first_, length_;
  Matrix rows_{};
  SparseRows sparse_;
};

}  // namespace
}  // namespace purejaxppo
