// The input layer, which gathers the tile's rows from some columns of x and converts them to float.
#pragma once

#include "layer.h"

namespace purejaxppo {
namespace {

// Calls `use(x)` with a pointer of the type that x has.
template <typename Use>
INLINE auto with_x(const Pass& pass, Use use) {
  return pass.x_is_bytes ? use(static_cast<const uint8_t*>(pass.x))
                         : use(static_cast<const float*>(pass.x));
}

bool compress(const Pass& pass, Nonzero* room, SparseRow* rows) {
  return with_x(pass, [&](auto* x) {
    const auto row = [&](int64_t r) { return x + (pass.begin + r) * pass.tower.inputs; };
    return compress_rows(pass.end - pass.begin, pass.tower.inputs, row, room, rows + pass.begin);
  });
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
    with_x(tile.pass, [&](auto* x) {
      const Matrix to = rows_;
      const int64_t inputs = tile.pass.tower.inputs, last = padded(to.columns) - kPadding;
      const bool pads = out.positions() == 1;
      for (int64_t r = 0; r < tile.size; ++r) {
        if (pads) std::memset(to[r] + last, 0, kPadding * sizeof(float));
        copy(x + tile.rows[r] * inputs + first_, to[r], to.columns);
      }
    });
  }

 private:
  bool find_nonzeros(const Tile& tile) {
    const Pass& pass = tile.pass;
    if (!pass.sparse || length_ != pass.tower.inputs) {
      return with_x(pass, [&](auto* x) {
        const auto row = [&](int64_t r) { return x + tile.rows[r] * pass.tower.inputs + first_; };
        return compress_rows(tile.size, length_, row, room_, sparse_);
      });
    }
    for (int64_t r = 0; r < tile.size; ++r) {
      sparse_[r] = pass.sparse[tile.rows[r]];
      // The rows are scattered, and the products that read them would stall on each one.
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
