// The separate forward, backward and Adam calls, for acting and for losses that XLA computes.
#pragma once

#include "network.h"

namespace purejaxppo {
namespace {

constexpr double kWorkToBalance = 2e7;  // past this per thread, tasks are cut finer to balance
constexpr int64_t kAdamChunk = 1 << 14;
constexpr double kAdamWork = 20;  // Adam's time for one parameter, in multiply-adds

// Calls `task(agent, tower, chunk)` for every combination of the three.
template <typename Pool, typename Task>
void run_chunks(Pool& pool, const Network& net, int64_t chunks, double work, const Task& task) {
  const int64_t count = net.agents * net.towers * chunks;
  // A thread takes neighbouring tasks, so from call to call it keeps to one tower's parameters.
  Team(pool, workers_for(pool, net.agents * work, count)).run(count, [&](int64_t index) {
    task(index / chunks / net.towers, index / chunks % net.towers, index % chunks);
  });
}

// The forward pass. If `kept_buffer` is empty, no activations are kept.
template <typename Pool>
void forward(Pool& pool, const NetworkArguments& given, const Buffer& outputs_buffer,
             const Buffer& carry_buffer, const Buffer& kept_buffer) {
  const Network net(given, leading_axes(outputs_buffer, 2));
  const int64_t width = kept_buffer.element_count() ? net.kept : 0,
                of_carry = net.batch * net.memory;
  const Stack<float> outputs(outputs_buffer, net.leading, {net.outputs, net.rows}, "outputs",
                             false);
  const Stack<float> carry(carry_buffer, net.leading, {net.towers, net.batch, net.memory}, "carry",
                           false);
  const Stack<float> kept(kept_buffer, net.leading, {width * net.rows}, "kept", false);

  // A row's result doesn't depend on its neighbours, so the split may depend on the threads.
  const int64_t threads = workers_for(pool, net.agents * net.work(net.batch), net.batch);
  const int64_t for_each = net.work(net.batch) > kWorkToBalance * threads ? 4 : 1;
  const int64_t wanted =
      (for_each * threads - 1) / std::max<int64_t>(net.agents * net.towers, 1) + 1;
  const int64_t chunks = std::min(wanted, (net.batch + kTileUnit - 1) / kTileUnit);
  run_chunks(pool, net, chunks, net.work(net.batch),
             [&](int64_t agent, int64_t tower, int64_t chunk) {
               net.code->forward(net.pass(agent, tower, net.batch, chunk, chunks, width > 0),
                                 outputs[agent] + net.outputs_before(tower) * net.rows,
                                 carry[agent] + tower * of_carry,
                                 width ? kept[agent] + net.kept_before(tower) * net.rows : nullptr);
             });
}

template <typename Pool>
void backward(Pool& pool, const NetworkArguments& given, const Buffer& kept_buffer,
              const Buffer& by_outputs_buffer, const Buffer& by_carry_buffer,
              const Buffer& gradient_buffer) {
  const Network net(given, leading_axes(gradient_buffer, 1));
  const int64_t size = net.parameters, chunks = net.gradient_chunks(net.batch);
  const Stack kept(kept_buffer, net.leading, {net.kept * net.rows}, "kept");
  const Stack by_outputs(by_outputs_buffer, net.leading, {net.outputs, net.rows}, "by_outputs");
  const Stack by_carry(by_carry_buffer, net.leading, {net.towers, net.batch, net.memory},
                       "by_carry");
  const Stack<float> gradient(gradient_buffer, net.leading, {size}, "gradient", false);

  // With several chunks, whichever thread finishes a tower's last one sums their gradients.
  const std::unique_ptr<float[]> shares(chunks > 1 ? new float[net.agents * chunks * size]
                                                   : nullptr);
  std::vector<std::atomic<int64_t>> finished(net.agents * net.towers);
  const auto task = [&](int64_t agent, int64_t tower, int64_t chunk) {
    float* const all = shares ? &shares[agent * chunks * size] : gradient[agent];
    const int64_t first = net.parameters_before(tower),
                  count = net.parameters_before(tower + 1) - first;
    std::fill_n(all + chunk * size + first, count, 0.f);  // for `log_std`, which is in no layer
    net.code->backward(net.pass(agent, tower, net.batch, chunk, chunks, true),
                       by_outputs[agent] + net.outputs_before(tower) * net.rows,
                       by_carry[agent] + tower * net.batch * net.memory,
                       kept[agent] + net.kept_before(tower) * net.rows, all + chunk * size);
    if (!shares || ++finished[agent * net.towers + tower] < chunks) return;
    net.code->add_up(all + first, count, chunks, size);
    std::copy_n(all + first, count, gradient[agent] + first);
  };
  run_chunks(pool, net, chunks, 2 * net.work(net.batch), task);
}

// The parameters and Adam's two moments, each as an argument and as the result that replaces it.
struct AdamArguments {
  Buffer before[3], after[3];
};

struct AdamVectors {
  const Sizes leading;
  const int64_t size;
  const Stack<float> params, mean, square;

  explicit AdamVectors(const AdamArguments& given)
      : leading(leading_axes(given.after[0], 1)),
        size(side(given.after[0], -1)),
        params(in_place(given.before[0], given.after[0], leading, size, "params")),
        mean(in_place(given.before[1], given.after[1], leading, size, "mean")),
        square(in_place(given.before[2], given.after[2], leading, size, "mean_square")) {}
};

template <typename Pool>
void adam(Pool& pool, std::string_view instruction_set, const AdamArguments& given,
          const Buffer& grads_buffer, const Buffer& steps_buffer) {
  const InstructionSet* const code = find_instruction_set(instruction_set);
  require(code, "this CPU lacks the instruction set");
  const AdamVectors to(given);
  const Stack grads(grads_buffer, to.leading, {to.size}, "grads");
  const Stack steps(steps_buffer, to.leading, {sizeof(AdamStep) / sizeof(float)}, "step");

  const int64_t agents = product(to.leading), chunks = (to.size + kAdamChunk - 1) / kAdamChunk;
  Team team(pool, workers_for(pool, kAdamWork * agents * to.size, agents * chunks));
  team.run(agents * chunks, [&](int64_t index) {
    const int64_t agent = index / chunks, first = index % chunks * kAdamChunk;
    AdamStep step;
    std::memcpy(&step, steps[agent], sizeof step);
    if (!step.taken) return;
    code->adam(step, grads[agent] + first, to.params[agent] + first, to.mean[agent] + first,
               to.square[agent] + first, std::min(kAdamChunk, to.size - first));
  });
}

}  // namespace
}  // namespace purejaxppo
