// A gated recurrent unit over the tile's sequences. `GRULayer` in memory.py is the reference.
#pragma once

#include "memory.h"

namespace purejaxppo {
namespace {

class Gru final : public Memory<3> {
 public:
  static constexpr int64_t kCarried = 1;  // vectors of the layer's size

  Gru(const LayerSpec& spec, Values& in, Kept& kept) : Memory(spec, in, kept) {
    kept.add(recalled_, 1, spec.size);
  }

  void prepare(const Setup& setup) override {
    Memory::prepare(setup);
    if (setup.training) gates_[2].by_recurrent = blank(setup.rows, out.columns);
    carry_ = blank(setup.samples, out.columns);
  }

  void forward(const Tile& tile) override {
    Gate &reset = gates_[0], &keep = gates_[1], &fresh = gates_[2];
    read_input();
    const Matrix carry = gathered(tile, tile.pass.carry, out.columns, carry_);
    for (int64_t first = 0; first < tile.size; first += tile.samples) {
      const auto now = [&](Matrix matrix) { return matrix.slice(first, tile.samples); };
      const Matrix r = now(reset.value), z = now(keep.value), n = now(fresh.value);
      const Matrix recalled = now(recalled_), before = now(earlier_outputs_), h = now(out.value);
      multiply(as_is(carry), reset.recurrent.value, r, r);
      multiply(as_is(carry), keep.recurrent.value, z, z);
      multiply(as_is(carry), fresh.recurrent.value, {}, recalled);
      for_vectors(carry, [&](int64_t s, int64_t c) {
        store(r[s] + c, sigmoid(load(r[s] + c)));
        store(z[s] + c, sigmoid(load(z[s] + c)));
      });
      for_vectors(carry, [&](int64_t s, int64_t c) {
        const Vec value = tanh(load(n[s] + c) + load(r[s] + c) * load(recalled[s] + c));
        const Vec old = load(carry[s] + c), output = value + load(z[s] + c) * (old - value);
        store(n[s] + c, value), store(before[s] + c, old), store(h[s] + c, output);
        store(carry[s] + c, tile.pass.ended[tile.rows[first + s]] ? Vec{} : output);
      });
    }
    clear_padding(out.value);
    if (tile.last_carry) scatter(tile, carry, tile.last_carry, out.columns);
  }

  void backward(const Tile& tile) override {
    Gate &reset = gates_[0], &keep = gates_[1], &fresh = gates_[2];
    const Matrix by_carry = gathered(tile, tile.by_last_carry, out.columns, carry_);
    for (int64_t first = tile.size - tile.samples; first >= 0; first -= tile.samples) {
      const auto now = [&](Matrix matrix) { return matrix.slice(first, tile.samples); };
      const Matrix by_r = now(reset.delta), by_z = now(keep.delta), by_n = now(fresh.delta);
      const Matrix by_recalled = now(fresh.by_recurrent);
      for_vectors(by_carry, [&](int64_t s, int64_t c) {
        const auto at = [&](const Matrix& matrix) { return load(matrix[first + s] + c); };
        const Vec r = at(reset.value), z = at(keep.value), n = at(fresh.value);
        const bool ended = tile.pass.ended[tile.rows[first + s]];
        const Vec by_h = at(out.delta) + (ended ? Vec{} : load(by_carry[s] + c));
        const Vec by_sum = by_h * (1 - z) * (1 - n * n);
        store(by_r[s] + c, by_sum * at(recalled_) * r * (1 - r));
        store(by_z[s] + c, by_h * (at(earlier_outputs_) - n) * z * (1 - z));
        store(by_n[s] + c, by_sum), store(by_recalled[s] + c, by_sum * r);
        store(by_carry[s] + c, by_h * z);
      });
      multiply(as_is(by_r), reset.recurrent.transpose, by_carry, by_carry);
      multiply(as_is(by_z), keep.recurrent.transpose, by_carry, by_carry);
      multiply(as_is(by_recalled), fresh.recurrent.transpose, by_carry, by_carry);
    }
    finish_backward(tile);
  }

 private:
  Matrix recalled_{};  // for each step, the carry's term in the candidate
  Matrix carry_{};     // or in the backward pass, its gradient
};

}  // namespace
}  // namespace purejaxppo
