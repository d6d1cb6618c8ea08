// A gated recurrent unit over the tile's sequences. `GRULayer` in memory.py is the reference.
#pragma once

#include "dense.h"
#include "functions.h"

namespace purejaxppo {
namespace {

// The GRU's parameters are the bias, the kernel and the recurrent kernel, each three gates wide.
class Memory final : public Layer {
 public:
  Values out;

  Memory(const LayerSpec& spec, Values& in, Kept& kept) : out{spec.size}, in_(in) {
    const int64_t size = spec.size, all = 3 * size;
    for (int64_t g = 0; g < 3; ++g) {
      const int64_t start = spec.start + g * size;
      gates_[g] = {{start, 1, size, all},
                   {start + all, in.columns, size, all},
                   {start + (1 + in.columns) * all, size, size, all}};
      kept.add(gates_[g].value, 1, size);
    }
    out.learned = true;
    kept.add(out), kept.add(carries_, 1, size), kept.add(recalled_, 1, size);
  }

  static int64_t parameters(int64_t inputs, int64_t size) { return (1 + inputs + size) * 3 * size; }

  void prepare(const Setup& setup) override {
    for (Gate& gate : gates_) {
      gate.bias.prepare(setup), gate.kernel.prepare(setup, in_.learned);
      gate.recurrent.prepare(setup, true);
      if (setup.training) gate.delta = blank(setup.rows, out.columns);
    }
    make_room_for_delta(out, setup);
    if (setup.training) by_recalled_ = blank(setup.rows, out.columns);
    carry_ = blank(setup.samples, out.columns);
  }

  void forward(const Tile& tile) override {
    Gate &reset = gates_[0], &keep = gates_[1], &fresh = gates_[2];
    for (Gate& gate : gates_) {
      multiply(as_is(in_.value), gate.kernel.value, gate.bias.for_every_row(), gate.value);
    }
    const Matrix carry = gathered(tile, tile.pass.carry);
    for (int64_t first = 0; first < tile.size; first += tile.samples) {
      const auto now = [&](Matrix matrix) { return matrix.slice(first, tile.samples); };
      const Matrix r = now(reset.value), z = now(keep.value), n = now(fresh.value);
      const Matrix recalled = now(recalled_), before = now(carries_), h = now(out.value);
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
    for (int64_t s = 0; tile.last_carry && s < tile.samples; ++s) {
      copy(carry[s], tile.last_carry + tile.rows[s] * out.columns, out.columns);
    }
  }

  void backward(const Tile& tile) override {
    Gate &reset = gates_[0], &keep = gates_[1], &fresh = gates_[2];
    const Matrix by_carry = gathered(tile, tile.by_last_carry);
    for (int64_t first = tile.size - tile.samples; first >= 0; first -= tile.samples) {
      const auto now = [&](Matrix matrix) { return matrix.slice(first, tile.samples); };
      const Matrix by_r = now(reset.delta), by_z = now(keep.delta), by_n = now(fresh.delta);
      const Matrix by_recalled = now(by_recalled_);
      for_vectors(by_carry, [&](int64_t s, int64_t c) {
        const auto at = [&](const Matrix& matrix) { return load(matrix[first + s] + c); };
        const Vec r = at(reset.value), z = at(keep.value), n = at(fresh.value);
        const bool ended = tile.pass.ended[tile.rows[first + s]];
        const Vec by_h = at(out.delta) + (ended ? Vec{} : load(by_carry[s] + c));
        const Vec by_sum = by_h * (1 - z) * (1 - n * n);
        store(by_r[s] + c, by_sum * at(recalled_) * r * (1 - r));
        store(by_z[s] + c, by_h * (at(carries_) - n) * z * (1 - z));
        store(by_n[s] + c, by_sum), store(by_recalled[s] + c, by_sum * r);
        store(by_carry[s] + c, by_h * z);
      });
      multiply(as_is(by_r), reset.recurrent.transpose, by_carry, by_carry);
      multiply(as_is(by_z), keep.recurrent.transpose, by_carry, by_carry);
      multiply(as_is(by_recalled), fresh.recurrent.transpose, by_carry, by_carry);
    }
    // The weights' gradients don't feed the recurrence, so they are a few large products here.
    for (Gate& gate : gates_) {
      const Matrix delta = gate.delta.slice(0, tile.size);
      add_rows(delta, gate.bias.gradient.data);
      multiply(flipped(in_.value), delta, gate.kernel.gradient, gate.kernel.gradient);
      multiply(flipped(carries_), &gate == &fresh ? by_recalled_ : delta, gate.recurrent.gradient,
               gate.recurrent.gradient);
      if (!in_.learned) continue;
      multiply(as_is(delta), gate.kernel.transpose, &gate == &reset ? Matrix{} : in_.delta,
               in_.delta);
    }
  }

  void write(float* gradient) const override {
    for (const Gate& gate : gates_) {
      gate.bias.write(gradient), gate.kernel.write(gradient), gate.recurrent.write(gradient);
    }
  }

 private:
  struct Gate {
    Weights bias, kernel, recurrent;
    Matrix value{}, delta{};  // the delta is for the pre-activation
  };

  // The samples' rows of `all`, or zeros if it is null.
  Matrix gathered(const Tile& tile, const float* all) const {
    std::memset(carry_.data, 0, tile.samples * carry_.stride * sizeof(float));
    for (int64_t s = 0; all && s < tile.samples; ++s) {
      copy(all + tile.rows[s] * out.columns, carry_[s], out.columns);
    }
    return carry_.slice(0, tile.samples);
  }

  Values& in_;
  Gate gates_[3]{};
  Matrix carries_{}, recalled_{};  // by step: the incoming carry, and its term in the candidate
  Matrix carry_{}, by_recalled_{};
};

}  // namespace
}  // namespace purejaxppo
