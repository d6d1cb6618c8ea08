// The kernel without XLA, for sanitizers, emulators and other compilers: see .ci/check-kernel.
//
// Random networks run in buffers of exactly the right size. Every thread pool must give the same
// bits, and every instruction set must agree with the results in a file. The first run writes that
// file from the portable code, which the Python tests compare with plain JAX.
#include <cstdio>
#include <cstdlib>
#include <random>

#include "update.h"

using namespace purejaxppo;
using Floats = std::vector<float>;
using Shape = std::vector<int64_t>;

// A pool that `starts` nothing until the call is over would hang a handler that waited for it.
struct Pool {
  int64_t size;
  bool starts;
  bool is_full = false;  // and so runs each task in the caller's thread
  int64_t asked = 0;
  std::vector<std::thread> threads = {};
  std::vector<std::function<void()>> late = {};

  int64_t num_threads() const { return size; }
  void Schedule(std::function<void()> task) {
    if (++asked % 4 == 0) throw std::bad_alloc();  // a handler must outlive its helpers
    if (is_full) return task();
    starts ? (void)threads.emplace_back(task) : late.push_back(task);
  }
  ~Pool() {
    for (auto& task : late) task();
    for (auto& thread : threads) thread.join();
  }
};

template <typename T = float, XLA_FFI_DataType Type = XLA_FFI_DataType_F32>
struct Array {
  Shape shape;
  std::vector<T> data;
  XLA_FFI_Buffer raw{};

  explicit Array(Shape sizes) : shape(sizes), data(product(shape)) {
    raw.dtype = Type, raw.data = data.data(), raw.rank = shape.size(), raw.dims = shape.data();
  }
  Array(Shape sizes, std::function<T()> draw) : Array(sizes) {
    std::generate(data.begin(), data.end(), draw);
  }
  template <ffi::DataType Element>
  operator ffi::Buffer<Element>() const {
    return ffi::Buffer<Element>(&raw);
  }
  operator ffi::AnyBuffer() const { return ffi::AnyBuffer(&raw); }
};
using Bools = Array<uint8_t, XLA_FFI_DataType_PRED>;
using Integers = Array<int32_t, XLA_FFI_DataType_S32>;

struct Case {
  std::mt19937 random;
  Shape layers[2];
  int64_t inputs = 0, parameters = 0, memory = 0, outputs, towers;

  int64_t pick(Shape choices) { return choices[random() % choices.size()]; }
  float number() { return (int(random() % 2000001) - 1000000) / 5e6f; }
  int64_t size() { return pick({1, 3, 15, 16, 17, 33, 48, 64, 70, 128}); }

  explicit Case(int seed) : random(seed) {
    towers = pick({1, 2}), outputs = pick({1, 2, 19});
    const bool is_lstm = seed % 2;
    if (seed % 3 == 1) memory = (is_lstm ? 2 : 1) * size();
    const int64_t channels = seed % 3 == 2 ? pick({1, 4, 5}) : 0, vector = size();
    inputs = 7 * 6 * channels + vector, parameters = outputs;  // log_std comes first
    for (int64_t t = 0; t < towers; ++t) {
      const auto add = [&](Kind kind, Shape rest) {
        layers[t].push_back(int64_t(kind));
        rest.resize(5, 1);
        layers[t].insert(layers[t].end(), rest.begin(), rest.end());
      };
      int64_t width = channels, height = 7, across = 6;
      const auto learned = [&](Kind kind, int64_t size, int64_t count) {
        add(kind, {size, parameters, width}), parameters += count;
      };
      const auto dense = [&](int64_t size) {
        learned(Kind::kDense, size, (1 + width) * size), width = size;
        if (size > 3 && random() % 2) learned(Kind::kNorm, 0, 2 * size);
        add(Kind(int(Kind::kTanh) + random() % 6), {});
      };
      if (channels) add(Kind::kInput, {channels, 0, height, across});
      for (int64_t left = channels ? pick({1, 2}) : 0; left; --left) {
        const int64_t side = pick({1, 2}), stride = pick({1, 2});
        add(Kind::kPatches, {side, 0, 1, 1, stride});
        height = (height - side) / stride + 1, across = (across - side) / stride + 1,
        width *= side * side;
        dense(pick({3, 16, 19}));
      }
      add(Kind::kInput, {vector, inputs - vector});
      if (channels) add(Kind::kJoin, {});
      width = height * across * width + vector;
      for (int l = 0; l < seed % 4; ++l) dense(size());
      const int64_t cells = is_lstm ? memory / 2 : memory, gates = is_lstm ? 4 : 3;
      if (memory) {
        learned(is_lstm ? Kind::kLstm : Kind::kGru, cells, (1 + width + cells) * gates * cells);
        width = cells;
      }
      if (t == 0) learned(Kind::kHead, outputs, (1 + width) * outputs);
      if (t == towers - 1) learned(Kind::kHead, 1, 1 + width);
    }
  }
};

// Every call's results for three agents, which share all but their slopes and minibatches.
std::vector<Floats> results(int seed, const char* set, Pool&& pool, bool as_bytes) {
  Case c(seed);
  const int64_t agents = 3, steps = c.memory ? c.pick({1, 2, 45}) : 1, size = c.parameters;
  const int64_t batch = steps > 2 ? c.pick({1, 7, 25}) : c.pick({1, 2, 5, 7, 49, 200, 1100});
  const int64_t rows = steps * batch, rarity = c.pick({2, 9});
  const auto number = [&] { return c.number(); };
  const auto rare = [&] { return c.random() % rarity == 0; };
  const Array<> start({1, size}, number), carry({1, c.towers, batch, c.memory}, number);
  const Bools bytes({1, rows, c.inputs}, rare), ended({1, steps, c.memory ? batch : 0}, rare);
  Array floats(bytes.shape);
  std::copy(bytes.data.begin(), bytes.data.end(), floats.data.begin());
  const ffi::AnyBuffer x(as_bytes ? &bytes.raw : &floats.raw);
  const NetworkArguments network{set, {c.layers[0], c.layers[1]}, start, {x, x}, carry, ended};

  const Shape one{1};
  const Array outputs({agents, c.outputs + 1, rows}), last({agents, c.towers, batch, c.memory});
  const Array kept({agents, Network(network, one).kept * rows}), gradient({agents, size});
  const Array<> by_outputs(outputs.shape, number), by_last(last.shape, number);
  forward(pool, network, outputs, last, kept);
  backward(pool, network, kept, by_outputs, by_last, gradient);

  const Array<> params({agents, size}, number), square(params.shape, [] { return 1.f; });
  const Array<> mean(params.shape), step({1, 6}, [] { return 0.01f; }), metrics({agents, 2, 8});
  const AdamArguments state{{params, mean, square}, {params, mean, square}};
  const Shape parts = c.pick({0, 1})  ? Shape{}
                      : c.outputs > 2 ? Shape{4, c.outputs - 4}
                                      : Shape{c.outputs};
  const Integers chosen({1, rows, int64_t(parts.size())}, [&] { return c.random() % parts[0]; });
  const Integers order({agents, 2, batch}, [&] { return c.random() % batch; });
  const Bools legal({1, rows, c.pick({0, c.outputs})},
                    [&, i = 0]() mutable { return i++ % c.outputs < 8 || rare(); });
  const bool in_pairs = c.outputs == 2 && seed % 2;
  const Family of_pairs = seed % 4 == 1 ? Family::kBeta : Family::kGaussianByState;
  Family family = in_pairs ? of_pairs : Family::kGaussian;
  if (!parts.empty()) family = Family::kCategorical;
  const int64_t dimensions = in_pairs ? 1 : c.outputs;
  const Bools squashed({1, c.pick({0, parts.empty() ? dimensions : 0})}, rare);
  const Array<> actions({1, rows, dimensions}, number), numbers({1, rows}, number);
  const Array<> old({1, rows},
                    [&] { return number() - c.outputs * (parts.empty() ? 0.92f : 0.2f); });
  const Array<> hparams({1, 5}, [seed, i = 0]() mutable {
    return i++ == 2 ? 0.1f * (seed % 4 > 0) : i < 5 ? 0.1f : 1e9f;
  });
  // For Muon, the parameters are cut into a matrix of any shape and a vector.
  const int64_t columns = std::min(c.size(), size - 1);
  const int64_t height = std::min(c.size(), (size - 1) / columns), cut = height * columns;
  const Shape arrays = seed % 5 < 2 ? Shape{0, height, columns, cut, 0, size - cut} : Shape{};
  const Floats of_muon{0.01f, 1, 0.1f, 1, 0.1f, 1, 3.4f, -4.7f, 2};
  const Array<> schedule({1, 2, arrays.empty() ? 2 : 9},
                         [&, i = 0]() mutable { return arrays.empty() ? 0.1f : of_muon[i++ % 9]; });
  const UpdateArguments rest{
      family,        parts,    arrays, 0,
      seed % 2 == 0, 0.1f,     0.001f, ffi::AnyBuffer(parts.empty() ? &actions.raw : &chosen.raw),
      legal,         squashed, old,    numbers,
      numbers,       numbers,  order,  hparams,
      schedule,      metrics};
  Update(network, state, rest).run(pool);
  const Floats of_update = mean.data;
  adam(pool, set, state, gradient, step);
  return {outputs.data, last.data, gradient.data, metrics.data, of_update, params.data};
}

void expect(bool condition, const char* what, int seed, const char* set) {
  if (!condition) std::printf("FAILED: %s, seed %d, %s\n", what, seed, set), std::exit(1);
}

bool agree(const Floats& found, const Floats& wanted) {
  double error = 0, size = 0;
  for (size_t i = 0; i < found.size(); ++i) {
    error += std::pow(found[i] - wanted[i], 2), size += std::pow(wanted[i], 2);
  }
  return error <= 1e-5 * size;  // a relu at its kink may switch
}

void check(int seed, std::FILE* file, bool writes) {
  std::vector<Floats> wanted = results(seed, "baseline", Pool{1, true}, false);
  for (Floats& array : wanted) {
    if (array.empty()) continue;
    const size_t done = writes ? std::fwrite(array.data(), 4, array.size(), file)
                               : std::fread(array.data(), 4, array.size(), file);
    expect(done == array.size(), "the file", seed, "");
  }
  for (const char* set : {"avx512", "avx2", "baseline"}) {
    if (!find_instruction_set(set)) continue;
    const auto alone = results(seed, set, Pool{1, true}, false);
    expect(std::equal(alone.begin(), alone.end(), wanted.begin(), agree), "agreement", seed, set);
    expect(results(seed, set, Pool{2, true}, true) == alone, "two threads and bytes", seed, set);
    expect(results(seed, set, Pool{3, true, true}, false) == alone, "a full pool", seed, set);
    expect(results(seed, set, Pool{5, true}, false) == alone, "five threads", seed, set);
    expect(results(seed, set, Pool{4, false}, false) == alone, "a pool that never starts", seed,
           set);
  }
}

int main(int argc, char** argv) {
  expect(argc == 3, "the arguments are a file and a count of shapes", 0, "");
  std::FILE* const stored = std::fopen(argv[1], "rb");
  std::FILE* const file = stored ? stored : std::fopen(argv[1], "wb");
  // A fresh thread has fresh scratch memory, of exactly the size that was asked for.
  for (int seed = 0; seed < std::atoi(argv[2]); ++seed)
    std::thread(check, seed, file, !stored).join();
  std::fclose(file);
  std::printf("%s shapes passed on", argv[2]);
  for (const char* set : {"avx512", "avx2", "baseline"}) {
    if (find_instruction_set(set)) std::printf(" %s", set);
  }
  std::printf("\n");
}
