// An LSTM over the tile's sequences. `LSTMLayer` in memory.py is the reference.
#pragma once

#include "memory.h"

namespace purejaxppo {
namespace {

// A row of the carry is the cell state, and then the output.
class Lstm final : public Memory<4> {
 public:
  static constexpr int64_t kCarried = 2;  // vectors of the layer's size

  Lstm(const LayerSpec& spec, Values& in, Kept& kept) : Memory(spec, in, kept) {
    kept.add(earlier_cells_, 1, spec.size), kept.add(tanh_cells_, 1, spec.size);
  }

  void prepare(const Setup& setup) override {
    Memory::prepare(setup);
    cell_ = blank(setup.samples, out.columns), output_ = blank(setup.samples, out.columns);
  }

  void forward(const Tile& tile) override {
    const int64_t size = out.columns;
    read_input();
    const Matrix cell = gathered(tile, tile.pass.carry, 2 * size, cell_);
    const Matrix output = gathered(tile, tile.pass.carry + size, 2 * size, output_);
    for (int64_t first = 0; first < tile.size; first += tile.samples) {
      const auto now = [&](Matrix matrix) { return matrix.slice(first, tile.samples); };
      for (Gate& gate : gates_) {
        multiply(as_is(output), gate.recurrent.value, now(gate.value), now(gate.value));
      }
      const Matrix write = now(gates_[0].value), forget = now(gates_[1].value);
      const Matrix fresh = now(gates_[2].value), read = now(gates_[3].value);
      for_vectors(cell, [&](int64_t s, int64_t c) {
        store(write[s] + c, sigmoid(load(write[s] + c)));
        store(forget[s] + c, sigmoid(load(forget[s] + c) + kForgetBias));
        store(fresh[s] + c, tanh(load(fresh[s] + c)));
        store(read[s] + c, sigmoid(load(read[s] + c)));
      });
      const Matrix old_cell = now(earlier_cells_), old_output = now(earlier_outputs_);
      const Matrix tanh_cell = now(tanh_cells_), h = now(out.value);
      for_vectors(cell, [&](int64_t s, int64_t c) {
        const auto at = [&](const Matrix& matrix) { return load(matrix[s] + c); };
        const Vec new_cell = at(forget) * at(cell) + at(write) * at(fresh);
        const Vec squashed = tanh(new_cell), new_output = at(read) * squashed;
        store(old_cell[s] + c, at(cell)), store(old_output[s] + c, at(output));
        store(tanh_cell[s] + c, squashed), store(h[s] + c, new_output);
        const bool ended = tile.pass.ended[tile.rows[first + s]];
        store(cell[s] + c, ended ? Vec{} : new_cell);
        store(output[s] + c, ended ? Vec{} : new_output);
      });
    }
    clear_padding(out.value);
    if (!tile.last_carry) return;
    scatter(tile, cell, tile.last_carry, 2 * size);
    scatter(tile, output, tile.last_carry + size, 2 * size);
  }

  void backward(const Tile& tile) override {
    const int64_t size = out.columns;
    const float* const by_last = tile.by_last_carry;
    const Matrix by_cell = gathered(tile, by_last, 2 * size, cell_);
    const Matrix by_output = gathered(tile, by_last ? by_last + size : nullptr, 2 * size, output_);
    for (int64_t first = tile.size - tile.samples; first >= 0; first -= tile.samples) {
      for_vectors(by_cell, [&](int64_t s, int64_t c) {
        const auto at = [&](const Matrix& matrix) { return load(matrix[first + s] + c); };
        const auto set = [&](int gate, Vec delta) {
          store(gates_[gate].delta[first + s] + c, delta);
        };
        const Vec write = at(gates_[0].value), forget = at(gates_[1].value);
        const Vec fresh = at(gates_[2].value), read = at(gates_[3].value);
        const Vec squashed = at(tanh_cells_);
        const bool ended = tile.pass.ended[tile.rows[first + s]];
        const Vec by_h = at(out.delta) + (ended ? Vec{} : load(by_output[s] + c));
        const Vec by_c =
            by_h * read * (1 - squashed * squashed) + (ended ? Vec{} : load(by_cell[s] + c));
        set(0, by_c * fresh * write * (1 - write));
        set(1, by_c * at(earlier_cells_) * forget * (1 - forget));
        set(2, by_c * write * (1 - fresh * fresh));
        set(3, by_h * squashed * read * (1 - read));
        store(by_cell[s] + c, by_c * forget);
      });
      for (Gate& gate : gates_) {
        multiply(as_is(gate.delta.slice(first, tile.samples)), gate.recurrent.transpose,
                 &gate == gates_ ? Matrix{} : by_output, by_output);
      }
    }
    finish_backward(tile);
  }

 private:
  static constexpr float kForgetBias = 1;
  Matrix earlier_cells_{}, tanh_cells_{};  // for each step: the incoming cell, and tanh of the new
  Matrix cell_{}, output_{};               // the carry, or in the backward pass its gradient
};

}  // namespace
}  // namespace purejaxppo
