// A network's towers and inputs, with every shape checked, and the split of its samples into tasks.
//
// Tasks depend on one agent's shapes alone, so results are the same bits on any number of threads.
#pragma once

#include <vector>

#include "checks.h"
#include "team.h"

namespace purejaxppo {
namespace {

constexpr int64_t kTileUnit = 6, kTileSamples = 48;  // the products take six rows at a time
constexpr int64_t kTileFloats = 1 << 18;             // of activations, unless six samples need more
constexpr int64_t kGradientRows = 512, kMaxChunks = 32;  // each chunk needs a gradient buffer
constexpr int64_t kLopsided = 8, kLopsidedRows = 128;
constexpr double kWorkPerThread = 4e5;  // multiply-adds that repay waking a thread

// The number of threads to use: no more than `work` makes worthwhile, or than there are `tasks`.
template <typename Pool>
int64_t workers_for(Pool& pool, double work, int64_t tasks) {
  const int64_t wanted = std::min<double>(work / kWorkPerThread, tasks);
  return wanted > 1 ? std::min<int64_t>(wanted, pool.num_threads()) : 1;
}

TowerSpec tower_spec(Sizes layers, int64_t inputs, int64_t parameters) {
  constexpr size_t kFields = sizeof(LayerSpec) / sizeof(int64_t);
  require(layers.size() % kFields == 0, "a layer has the wrong number of fields");
  return {reinterpret_cast<const LayerSpec*>(layers.begin()), int64_t(layers.size() / kFields),
          inputs, parameters};
}

// The arguments that every call starts with. The second tower is the critic's, and has no layers
// if there is no separate critic.
struct NetworkArguments {
  std::string_view instruction_set;
  Sizes layers[2];
  Buffer params;
  ffi::AnyBuffer x[2];
  Buffer carry;
  Flags ended;
};

class Network {
 public:
  const InstructionSet* const code;
  const Sizes leading;
  const int64_t agents, towers, parameters, batch, steps, rows, memory;
  int64_t outputs = 0, kept = 0;  // of all towers together

  Network(const NetworkArguments& given, Sizes axes)
      : code(find_instruction_set(given.instruction_set)),
        leading(axes),
        agents(product(axes)),
        towers(given.layers[1].size() ? 2 : 1),
        parameters(side(given.params, -1)),
        batch(side(given.carry, -2)),
        steps(side(given.ended, -2)),
        rows(steps * batch),
        memory(side(given.carry, -1)),
        params_(given.params, axes, {parameters}, "params"),
        carry_(given.carry, axes, {towers, batch, memory}, "carry"),
        ended_(given.ended, axes, {steps, memory ? batch : 0}, "ended") {
    require(code, "this CPU lacks the instruction set");
    require(steps > 0, "a sequence needs a step");
    int64_t most_kept = 1;
    for (int64_t t = 0; t < towers; ++t) {
      const ffi::AnyBuffer& x = given.x[t];
      const bool is_bytes = x.element_type() == ffi::U8 || x.element_type() == ffi::PRED;
      require(is_bytes || x.element_type() == ffi::F32, "x must be float32, uint8 or bool");
      const TowerSpec spec = tower_spec(given.layers[t], side(x, -1), parameters);
      reuse_scratch();
      const TowerSizes sizes = code->measure(spec);
      require(sizes.memory == memory, "carry has the wrong shape");
      parts_.push_back({spec,
                        {x, axes, {rows, spec.inputs}, "x"},
                        is_bytes,
                        outputs,
                        kept,
                        t ? sizes.start : 0});
      outputs += sizes.outputs, kept += sizes.kept, most_kept = std::max(most_kept, sizes.kept);
    }
    const int64_t fitting = std::min(kTileSamples, kTileFloats / most_kept) / steps;
    tile_ = std::max<int64_t>(fitting / kTileUnit, 1) * kTileUnit;
  }

  int64_t outputs_before(int64_t tower) const { return parts_[tower].outputs_before; }
  int64_t kept_before(int64_t tower) const { return parts_[tower].kept_before; }
  int64_t parameters_before(int64_t tower) const {
    return tower < towers ? parts_[tower].parameters_before : parameters;
  }
  int64_t tiles(int64_t samples) const { return (samples + tile_ - 1) / tile_; }

  int64_t gradient_chunks(int64_t samples) const {
    // With one chunk each tower has a thread, and a small tower's would mostly wait for the other.
    const int64_t first = parameters_before(1), smaller = std::min(first, parameters - first);
    const bool is_lopsided = towers > 1 && parameters > kLopsided * smaller;
    const int64_t fewest = is_lopsided && samples * steps >= kLopsidedRows ? 2 : 1;
    const int64_t wanted = std::max(samples * steps / kGradientRows, fewest);
    return std::max<int64_t>(std::min({wanted, tiles(samples), kMaxChunks}), 1);
  }

  bool x_is_finite(int64_t agent) const {
    int32_t any_is_not = 0;
    for (const Part& part : parts_) {
      const float* const x = reinterpret_cast<const float*>(part.x[agent]);
      const int64_t count = part.x_is_bytes ? 0 : rows * part.spec.inputs;
      for (int64_t i = 0; i < count; ++i) any_is_not |= x[i] - x[i] != 0;
    }
    return !any_is_not;
  }

  // A rough count of one agent's multiply-adds in a forward pass. `kept` counts convolutions.
  double work(int64_t samples) const { return double(samples) * steps * (parameters + 16 * kept); }

  // Describes the pass over one of `chunks` parts of the `samples`, and frees the thread's scratch
  // for it. Activations are kept tile by tile, so a forward and a backward pass that share them
  // must both split the samples `in_tiles`.
  Pass pass(int64_t agent, int64_t tower, int64_t samples, int64_t chunk, int64_t chunks,
            bool in_tiles) const {
    const Part& part = parts_[tower];
    const int64_t unit = in_tiles ? tile_ : kTileUnit, units = (samples + unit - 1) / unit;
    const auto boundary = [&](int64_t i) { return std::min(units * i / chunks * unit, samples); };
    reuse_scratch();
    return {part.spec,
            params_[agent],
            part.x[agent],
            part.x_is_bytes,
            carry_[agent] + tower * batch * memory,
            ended_[agent],
            steps,
            batch,
            nullptr,
            boundary(chunk),
            boundary(chunk + 1),
            tile_,
            nullptr};
  }

 private:
  struct Part {
    TowerSpec spec;
    Stack<const char> x;
    bool x_is_bytes;
    int64_t outputs_before, kept_before, parameters_before;
  };
  const Stack<> params_, carry_;
  const Stack<const uint8_t> ended_;
  std::vector<Part> parts_;
  int64_t tile_;
};

}  // namespace
}  // namespace purejaxppo
