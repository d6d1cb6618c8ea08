// The handlers without XLA, for sanitizers and emulators: see .ci/check-kernel.
//
// On random shapes, in buffers of exactly the right size, every instruction set must agree with
// scalar double precision, and every thread pool must give the same bits.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <random>

#include "handlers.cc"

using namespace purejaxppo;
using Floats = std::vector<float>;
using Shape = std::vector<int64_t>;

// A pool that `starts` nothing until the call is over would hang a handler that waited for it.
struct Pool {
  int64_t size;
  bool starts;
  std::vector<std::thread> threads = {};
  std::vector<std::function<void()>> late = {};

  int64_t num_threads() const { return size; }
  void Schedule(std::function<void()> task) {
    if (threads.size() == 3) throw std::bad_alloc();  // a handler must outlive its helpers
    starts ? (void)threads.emplace_back(task) : late.push_back(task);
  }
  ~Pool() {
    for (auto& task : late) task();
    for (auto& thread : threads) thread.join();
  }
};

template <typename T = float>
struct Array {
  Shape shape;
  std::vector<T> data;
  XLA_FFI_Buffer raw{};

  explicit Array(Shape sizes) : shape(sizes) {
    data.resize(std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies<>()));
    raw.dtype = sizeof(T) == 1 ? XLA_FFI_DataType_U8 : XLA_FFI_DataType_F32;
    raw.data = data.data(), raw.rank = shape.size(), raw.dims = shape.data();
  }
  Buffer buffer() const { return Buffer(&raw); }
};

struct Case {
  Shape hidden, heads;
  bool shared, relu;
  int64_t inputs, batch;
};

// Adds one row's gradient, and returns its outputs. With null `params` it only counts them.
std::vector<double> scalar_row(const Case& c, const float* params, const float* x,
                               const float* cotangents, double* gradient, int64_t& count) {
  struct Layer {
    int64_t first, source;
    bool is_head;
    std::vector<double> out, delta;
  };
  std::vector<Layer> layers{{0, 0, false, std::vector<double>(c.inputs), {}}};
  if (params) layers[0].out.assign(x, x + c.inputs);
  std::vector<double> outputs;
  const auto add_layer = [&](int64_t source, int64_t size, bool is_head) {
    const std::vector<double> in = layers[source].out;
    Layer layer{count, source, is_head, std::vector<double>(size), std::vector<double>(size)};
    for (int64_t o = 0; params && o < size; ++o) {
      double sum = params[count + o];
      for (size_t i = 0; i < in.size(); ++i) sum += in[i] * params[count + (1 + i) * size + o];
      layer.out[o] = is_head ? sum : c.relu ? std::max(sum, 0.0) : std::tanh(sum);
      if (is_head) layer.delta[o] = cotangents[outputs.size() * c.batch], outputs.push_back(sum);
    }
    count += (1 + in.size()) * size;
    layers.push_back(layer);
    return layers.size() - 1;
  };
  count = 0;
  for (size_t h = 0, top = 0; h < c.heads.size(); ++h) {
    if (h == 0 || !c.shared) {
      top = 0;
      for (int64_t size : c.hidden) top = add_layer(top, size, false);
    }
    add_layer(top, c.heads[h], true);
  }
  for (size_t l = layers.size(); params && --l;) {
    Layer &layer = layers[l], &source = layers[layer.source];
    for (size_t o = 0; o < layer.out.size(); ++o) {
      const double out = layer.out[o];
      const double delta = layer.delta[o] * (layer.is_head ? 1 : c.relu ? out > 0 : 1 - out * out);
      gradient[layer.first + o] += delta;
      for (size_t i = 0; i < source.out.size(); ++i) {
        const int64_t at = layer.first + (1 + i) * layer.out.size() + o;
        gradient[at] += source.out[i] * delta;
        if (layer.source) source.delta[i] += params[at] * delta;
      }
    }
  }
  return outputs;
}

void expect(bool condition, const char* what, int seed) {
  if (!condition) std::printf("FAILED: %s, seed %d\n", what, seed), std::exit(1);
}

void check(int seed) {
  std::mt19937 random(seed);
  const auto pick = [&](Shape choices) { return choices[random() % choices.size()]; };
  // Fine enough that no relu sits on its kink, where float and double would disagree.
  const auto number = [&] { return (int(random() % 2000001) - 1000000) / 5e6f; };
  const Shape sizes{1, 3, 15, 16, 17, 33, 48, 64, 70};
  Case c{{}, {pick({1, 2, 19})}, bool(random() % 2), bool(random() % 2), pick(sizes),
         pick({1, 2, 5, 7, 49, 200, 401})};
  if (random() % 2) c.heads.push_back(1);
  int64_t saved_width = 0, size = 0, counted = 0;
  for (int l = 0; l < seed % 4; ++l) {
    c.hidden.push_back(pick(sizes));
    saved_width += (c.hidden[l] + kPadding - 1) / kPadding * kPadding;
  }
  scalar_row(c, nullptr, nullptr, nullptr, nullptr, size);
  const int64_t items = 3, outputs = c.heads[0] + c.heads.size() - 1, shares = pick({0, 1, 4});
  const int64_t towers = c.shared ? 1 : c.heads.size();

  // All items share the parameters and the inputs, and differ in their cotangents.
  Array params({1, size}), x({1, c.batch, c.inputs}), cotangents({items, outputs, c.batch});
  Array<uint8_t> bytes(x.shape);
  for (float& value : params.data) value = number();
  for (float& value : cotangents.data) value = number();
  for (size_t i = 0; i < x.data.size(); ++i) x.data[i] = bytes.data[i] = random() % 9 ? 0 : 1 + i % 3;
  std::vector<double> wanted_outputs(outputs * c.batch), wanted_gradient(items * size);
  for (int64_t item = 0; item < items; ++item) {
    for (int64_t r = 0; r < c.batch; ++r) {
      const auto row = scalar_row(c, params.data.data(), &x.data[r * c.inputs],
                                  &cotangents.data[item * outputs * c.batch + r],
                                  &wanted_gradient[item * size], counted);
      for (int64_t o = 0; o < outputs; ++o) wanted_outputs[o * c.batch + r] = row[o];
    }
  }

  const auto run = [&](const char* set, Pool&& pool, const XLA_FFI_Buffer* input) {
    Array out({items, outputs, c.batch}), saved({items, towers, c.batch * saved_width});
    Array gradient({items, size}), spare({items, shares, size});
    const char* activation = c.relu ? "relu" : "tanh";
    expect(forward<Pool&>(pool, c.hidden, c.heads, c.shared, activation, set, params.buffer(),
                          ffi::AnyBuffer(input), out.buffer(), saved.buffer())
                   .success() &&
               backward<Pool&>(pool, c.hidden, c.heads, c.shared, activation, set, params.buffer(),
                               ffi::AnyBuffer(input), saved.buffer(), cotangents.buffer(),
                               gradient.buffer(), spare.buffer())
                   .success(),
           "the call", seed);
    return std::pair(out.data, gradient.data);
  };
  const auto close = [](const Floats& got, const std::vector<double>& wanted) {
    for (size_t i = 0; i < got.size(); ++i) {
      if (!(std::abs(got[i] - wanted[i % wanted.size()]) < 1e-4)) return false;
    }
    return true;
  };
  for (const char* set : {"avx512", "avx2", "baseline"}) {
    if (!purejaxppo_supports(set)) continue;
    const auto alone = run(set, Pool{1, true}, &x.raw);
    expect(close(alone.first, wanted_outputs), "outputs", seed);
    expect(close(alone.second, wanted_gradient), "gradient", seed);
    expect(run(set, Pool{5, true}, &x.raw) == alone, "five threads", seed);
    expect(run(set, Pool{3, true}, &bytes.raw) == alone, "bytes", seed);
    expect(run(set, Pool{4, false}, &x.raw) == alone, "a pool that never starts", seed);
  }
}

void check_adam(int seed) {
  const int64_t size = 1 + seed * 7919 % 50000;
  Array grads({2, size}), steps({2, 6}), start({2, size});
  std::fill(grads.data.begin(), grads.data.end(), 4);
  const float dropped_then_taken[] = {0, 1, 1, 1, 1, 1, 1, 0.5, 0.5, 0.25, 3, 1};
  std::copy_n(dropped_then_taken, 12, steps.data.begin());
  for (const char* set : {"avx512", "avx2", "baseline"}) {
    if (!purejaxppo_supports(set)) continue;
    Array params({2, size}), mean({2, size}), square({2, size});
    Pool pool{4, true};
    expect(adam<Pool&>(pool, set, start.buffer(), mean.buffer(), square.buffer(), grads.buffer(),
                       steps.buffer(), params.buffer(), mean.buffer(), square.buffer())
               .success(),
           "the Adam call", seed);
    Floats wanted(size, 0);
    wanted.resize(2 * size, -1.5);  // both moments become 1
    expect(params.data == wanted, "Adam", seed);
  }
}

int main(int argc, char** argv) {
  const int count = argc > 1 ? std::atoi(argv[1]) : 100;
  // A fresh thread has fresh scratch memory, of exactly the size that was asked for.
  for (int seed = 0; seed < count; ++seed) std::thread(check, seed).join(), check_adam(seed);
  std::printf("%d shapes passed on", count);
  for (const char* set : {"avx512", "avx2", "baseline"}) {
    if (purejaxppo_supports(set)) std::printf(" %s", set);
  }
  std::printf("\n");
}
