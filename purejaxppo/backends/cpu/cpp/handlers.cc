// The calls that XLA makes: check every shape, cut the work into tasks, and run them.
//
// Tasks depend on the shapes alone, so results are the same bits on any number of threads.
#include <cstring>
#include <string_view>
#include <vector>

#include "checks.h"
#include "parallel.h"

namespace purejaxppo {
namespace {

constexpr int64_t kMaxSize = 1 << 24;   // of one layer; it keeps the sums below from overflowing
constexpr int64_t kMaxLayers = 1 << 12;
constexpr int64_t kForwardRows = 192;
constexpr int64_t kAdamChunk = 1 << 14;
constexpr double kAdamWork = 20;        // for each parameter, as the time of so many multiply-adds
constexpr double kWorkPerThread = 4e5;  // multiply-adds that repay waking a thread

// Uses as many threads as the `work` repays.
template <typename Pool, typename Task>
void run_tasks(Pool& pool, int64_t count, double work, const Task& task) {
  const int64_t wanted = std::min(work / kWorkPerThread, 1024.0);
  const int64_t workers = wanted > 1 ? std::min(wanted, pool.num_threads()) : 1;
  if (!parallel_for(pool, workers, count, task)) throw std::bad_alloc();
}

// A network as towers: one with every head if the trunk is shared, or else one for each head.
struct Plan {
  struct Part {
    Tower tower;
    int64_t first_param, first_output;
  };
  std::vector<Part> parts;
  const InstructionSet* code;
  bool x_is_bytes;
  Sizes leading;
  int64_t items = 1, batch, inputs, params = 0, outputs = 0, saved_width = 0;

  Plan(const ffi::AnyBuffer& x, const Buffer& result, size_t result_rank, Sizes hidden, Sizes heads,
       bool shared, std::string_view activation, std::string_view instruction_set)
      : code(find_instruction_set(instruction_set)),
        x_is_bytes(x.element_type() == ffi::U8 || x.element_type() == ffi::PRED) {
    require(x_is_bytes || x.element_type() == ffi::F32, "x must be float32, uint8 or bool");
    require(code, "this CPU lacks the instruction set");
    require(activation == "tanh" || activation == "relu", "the activation is unknown");
    require(x.dimensions().size() >= 2, "x must be a matrix");
    leading = Sizes(result.dimensions().begin(), x.dimensions().size() - 2);
    require(result.dimensions().size() == leading.size() + result_rank, "the ranks differ");
    for (int64_t size : leading) items *= size;
    batch = x.dimensions()[leading.size()];
    inputs = x.dimensions().back();
    require(heads.size() && hidden.size() + heads.size() <= kMaxLayers, "bad number of layers");
    for (Sizes sizes : {hidden, heads, Sizes(&inputs, 1)}) {
      for (int64_t size : sizes) require(0 < size && size <= kMaxSize, "a size is out of range");
    }

    int64_t trunk_params = 0, width = inputs;
    for (int64_t size : hidden) {
      trunk_params += (1 + width) * size;
      saved_width += (size + kPadding - 1) / kPadding * kPadding;
      width = size;
    }
    require(trunk_params < int64_t{1} << 40, "the network is too large");
    for (size_t h = 0; h < heads.size(); ++h) {
      if (h == 0 || !shared) {
        const Tower tower{inputs,    hidden.begin(),
                          int64_t(hidden.size()),
                          &heads[h], shared ? int64_t(heads.size()) : 1,
                          activation == "tanh" ? Activation::kTanh : Activation::kRelu};
        parts.push_back({tower, params, outputs});
        params += trunk_params;
      }
      params += (1 + width) * heads[h];
      outputs += heads[h];
    }
  }

  int64_t towers() const { return parts.size(); }

  // Calls `task(item, tower, chunk)` for each of them.
  template <typename Pool, typename Task>
  void run(Pool& pool, int64_t chunks, double work, const Task& task) const {
    const auto one = [&](int64_t index) {
      reuse_scratch();
      // Towers vary fastest, so that the second finds its rows of x in the cache.
      task(index / towers() / chunks, index % towers(), index / towers() % chunks);
    };
    run_tasks(pool, items * towers() * chunks, work, one);
  }

  Rows rows(const float* params, const void* x, int64_t chunk, int64_t chunks) const {
    return {params, x, x_is_bytes, batch, batch * chunk / chunks, batch * (chunk + 1) / chunks};
  }
};

// A `saved` of width 0 asks for no activations.
template <typename Pool>
ffi::Error forward(Pool pool, Sizes hidden, Sizes heads, bool shared,
                   std::string_view activation, std::string_view instruction_set,
                   Buffer params_buffer, ffi::AnyBuffer x_buffer, Result outputs_buffer,
                   Result saved_buffer) {
  return guarded([&] {
    const Plan plan(x_buffer, *outputs_buffer, 2, hidden, heads, shared, activation,
                    instruction_set);
    const int64_t batch = plan.batch;
    const int64_t width = saved_buffer->element_count() ? plan.saved_width : 0;
    const Stack params(params_buffer, plan.leading, {plan.params}, "params", true);
    const Stack<char> x(x_buffer, plan.leading, {batch, plan.inputs}, "x", true);
    const Stack outputs(*outputs_buffer, plan.leading, {plan.outputs, batch}, "outputs", false);
    const Stack saved(*saved_buffer, plan.leading, {plan.towers(), batch * width}, "saved", false);

    const int64_t chunks = (batch + kForwardRows - 1) / kForwardRows;
    const double work = double(plan.items) * batch * plan.params;
    plan.run(pool, chunks, work, [&](int64_t item, int64_t tower, int64_t chunk) {
      const Plan::Part& part = plan.parts[tower];
      const Rows rows = plan.rows(params[item] + part.first_param, x[item], chunk, chunks);
      plan.code->forward(part.tower, rows, outputs[item] + part.first_output * batch,
                         width ? saved[item] + tower * batch * width : nullptr);
    });
  });
}

// The rows are cut into one more chunk than `shares` has rows. The first chunk's share of the
// gradient goes straight to the result, and the others are added to it in order.
template <typename Pool>
ffi::Error backward(Pool pool, Sizes hidden, Sizes heads, bool shared,
                    std::string_view activation, std::string_view instruction_set,
                    Buffer params_buffer, ffi::AnyBuffer x_buffer, Buffer saved_buffer,
                    Buffer cotangents_buffer, Result gradient_buffer, Result shares_buffer) {
  return guarded([&] {
    const Plan plan(x_buffer, *gradient_buffer, 1, hidden, heads, shared, activation,
                    instruction_set);
    const Sizes leading = plan.leading;
    require(shares_buffer->dimensions().size() == leading.size() + 2, "the ranks differ");
    const int64_t batch = plan.batch, size = plan.params, saved_size = batch * plan.saved_width;
    const int64_t chunks = 1 + shares_buffer->dimensions()[leading.size()];
    const Stack params(params_buffer, leading, {size}, "params", true);
    const Stack<char> x(x_buffer, leading, {batch, plan.inputs}, "x", true);
    const Stack saved(saved_buffer, leading, {plan.towers(), saved_size}, "saved", true);
    const Stack cotangents(cotangents_buffer, leading, {plan.outputs, batch}, "cotangents", true);
    const Stack gradient(*gradient_buffer, leading, {size}, "gradient", false);
    const Stack shares(*shares_buffer, leading, {chunks - 1, size}, "shares", false);

    std::vector<std::atomic<int64_t>> finished(plan.items * plan.towers());
    const double work = 2.0 * plan.items * batch * size;
    plan.run(pool, chunks, work, [&](int64_t item, int64_t tower, int64_t chunk) {
      const Plan::Part& part = plan.parts[tower];
      const int64_t first = part.first_param;
      const int64_t end = tower + 1 < plan.towers() ? plan.parts[tower + 1].first_param : size;
      float* const total = gradient[item];
      plan.code->backward(part.tower, plan.rows(params[item] + first, x[item], chunk, chunks),
                          cotangents[item] + part.first_output * batch,
                          saved[item] + tower * saved_size,
                          (chunk ? shares[item] + (chunk - 1) * size : total) + first);
      // Whichever thread finishes a tower's last chunk adds them up.
      if (++finished[item * plan.towers() + tower] < chunks) return;
      for (int64_t other = 0; other < chunks - 1; ++other) {
        const float* const share = shares[item] + other * size;
        for (int64_t i = first; i < end; ++i) total[i] += share[i];
      }
    });
  });
}

template <typename Pool>
ffi::Error adam(Pool pool, std::string_view instruction_set, Buffer old_params, Buffer old_mean,
                Buffer old_mean_square, Buffer grads_buffer, Buffer steps_buffer,
                Result params_buffer, Result mean_buffer, Result mean_square_buffer) {
  return guarded([&] {
    const InstructionSet* const code = find_instruction_set(instruction_set);
    require(code, "this CPU lacks the instruction set");
    const Sizes shape = grads_buffer.dimensions(), leading(shape.begin(), shape.size() - 1);
    require(shape.size() && shape.back(), "grads must be a vector");
    const int64_t size = shape.back(), items = grads_buffer.element_count() / size;
    const auto in_place = [&](const Buffer& before, const Buffer& after, const char* name) {
      const Stack from(before, leading, {size}, name, false), to(after, leading, {size}, name, false);
      if (items && to[0] != from[0]) std::memcpy(to[0], from[0], after.size_bytes());
      return to;
    };
    const Stack params = in_place(old_params, *params_buffer, "params");
    const Stack mean = in_place(old_mean, *mean_buffer, "mean");
    const Stack mean_square = in_place(old_mean_square, *mean_square_buffer, "mean_square");
    const Stack grads(grads_buffer, leading, {size}, "grads", false);
    const Stack steps(steps_buffer, leading, {sizeof(AdamStep) / sizeof(float)}, "step", false);

    const int64_t chunks = (size + kAdamChunk - 1) / kAdamChunk;
    run_tasks(pool, items * chunks, kAdamWork * items * size, [&](int64_t index) {
      const int64_t item = index / chunks, first = index % chunks * kAdamChunk;
      AdamStep step;
      std::memcpy(&step, steps[item], sizeof step);
      if (!step.taken) return;
      code->adam(step, grads[item] + first, params[item] + first, mean[item] + first,
                 mean_square[item] + first, std::min(kAdamChunk, size - first));
    });
  });
}

auto with_settings() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Attr<Sizes>("hidden")
      .Attr<Sizes>("heads")
      .Attr<bool>("shared")
      .Attr<std::string_view>("activation")
      .Attr<std::string_view>("instruction_set")
      .Arg<Buffer>()
      .Arg<ffi::AnyBuffer>();
}

}  // namespace
}  // namespace purejaxppo

#pragma GCC visibility push(default)

extern "C" bool purejaxppo_supports(const char* instruction_set) {
  return purejaxppo::find_instruction_set(instruction_set);
}

using purejaxppo::Buffer;

XLA_FFI_DEFINE_HANDLER_SYMBOL(purejaxppo_mlp_forward, purejaxppo::forward<xla::ffi::ThreadPool>,
                              purejaxppo::with_settings().Ret<Buffer>().Ret<Buffer>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    purejaxppo_mlp_backward, purejaxppo::backward<xla::ffi::ThreadPool>,
    purejaxppo::with_settings().Arg<Buffer>().Arg<Buffer>().Ret<Buffer>().Ret<Buffer>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(purejaxppo_adam, purejaxppo::adam<xla::ffi::ThreadPool>,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .Attr<std::string_view>("instruction_set")
                                  .Arg<Buffer>().Arg<Buffer>().Arg<Buffer>()
                                  .Arg<Buffer>().Arg<Buffer>()
                                  .Ret<Buffer>().Ret<Buffer>().Ret<Buffer>());

#pragma GCC visibility pop
