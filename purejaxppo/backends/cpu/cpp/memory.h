// What the GRU and the LSTM have in common: gates that read the layer's input and its last output.
#pragma once

#include "dense.h"
#include "functions.h"

namespace purejaxppo {
namespace {

// The parameters are the bias, the kernel and the recurrent kernel, each `kGates` gates wide.
template <int kGates>
class Memory : public Layer {
 public:
  Values out;

  Memory(const LayerSpec& spec, Values& in, Kept& kept) : out{spec.size}, in_(in) {
    const int64_t size = spec.size, all = kGates * size;
    for (int64_t g = 0; g < kGates; ++g) {
      const int64_t start = spec.start + g * size;
      gates_[g] = {{start, 1, size, all},
                   {start + all, in.columns, size, all},
                   {start + (1 + in.columns) * all, size, size, all}};
      kept.add(gates_[g].value, 1, size);
    }
    out.learned = true;
    kept.add(out), kept.add(earlier_outputs_, 1, size);
  }

  static int64_t parameters(int64_t inputs, int64_t size) {
    return (1 + inputs + size) * kGates * size;
  }

  void prepare(const Setup& setup) override {
    for (Gate& gate : gates_) {
      gate.bias.prepare(setup), gate.kernel.prepare(setup, in_.learned);
      gate.recurrent.prepare(setup, true);
      if (setup.training) gate.delta = gate.by_recurrent = blank(setup.rows, out.columns);
    }
    make_room_for_delta(out, setup);
  }

  void write(float* gradient) const override {
    for (const Gate& gate : gates_) {
      gate.bias.write(gradient), gate.kernel.write(gradient), gate.recurrent.write(gradient);
    }
  }

 protected:
  struct Gate {
    Weights bias, kernel, recurrent;
    Matrix value{};
    Matrix delta{};         // the gradient for the gate's pre-activation
    Matrix by_recurrent{};  // that for its recurrent term, which is usually the same matrix
  };

  ~Memory() = default;

  // Sets each gate's value to its input term. That needs no carry, so it is one product for all
  // steps.
  void read_input() {
    for (Gate& gate : gates_) {
      multiply(as_is(in_.value), gate.kernel.value, gate.bias.for_every_row(), gate.value);
    }
  }

  // The gradients of the weights and the input don't feed the recurrence, so they come after it.
  void finish_backward(const Tile& tile) {
    for (Gate& gate : gates_) {
      const Matrix delta = gate.delta.slice(0, tile.size);
      add_rows(delta, gate.bias.gradient.data);
      multiply(flipped(in_.value), delta, gate.kernel.gradient, gate.kernel.gradient);
      multiply(flipped(earlier_outputs_), gate.by_recurrent, gate.recurrent.gradient,
               gate.recurrent.gradient);
      if (!in_.learned) continue;
      multiply(as_is(delta), gate.kernel.transpose, &gate == gates_ ? Matrix{} : in_.delta,
               in_.delta);
    }
  }

  // Copies the samples' rows of `all`, which are `stride` apart, to `room`. Null stands for zeros.
  static Matrix gathered(const Tile& tile, const float* all, int64_t stride, Matrix room) {
    std::memset(room.data, 0, tile.samples * room.stride * sizeof(float));
    for (int64_t s = 0; all && s < tile.samples; ++s) {
      copy(all + tile.rows[s] * stride, room[s], room.columns);
    }
    return room.slice(0, tile.samples);
  }

  static void scatter(const Tile& tile, ConstMatrix carry, float* all, int64_t stride) {
    for (int64_t s = 0; s < tile.samples; ++s) {
      copy(carry[s], all + tile.rows[s] * stride, carry.columns);
    }
  }

  Values& in_;
  Gate gates_[kGates]{};
  Matrix earlier_outputs_{};  // for each step, the output that the carry brought to it
};

}  // namespace
}  // namespace purejaxppo
