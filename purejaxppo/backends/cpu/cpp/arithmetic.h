// The interface between the handlers and the code that is compiled once for each instruction set.
//
// That code has internal linkage, as has every function with a body here. So the linker can never
// put wide instructions into a function that every CPU runs.
#pragma once

#include <cstdint>

namespace purejaxppo {

// `Kind` and `LayerSpec` mirror network.py, which documents what each field means for each kind.
enum class Kind : int64_t {
  kInput,
  kPatches,
  kJoin,
  kDense,
  kNorm,
  kGru,
  kLstm,
  kHead,
  kTanh,
  kRelu,
  kLeakyRelu,
  kElu,
  kSwish,
  kGelu
};

struct LayerSpec {
  Kind kind;
  int64_t size, start, height, width, stride;
};

struct TowerSpec {
  const LayerSpec* layers;
  int64_t depth;
  int64_t inputs, parameters;  // the lengths of a row of x, and of all towers' parameters
};

struct TowerSizes {
  int64_t outputs;  // the total over the tower's heads
  int64_t memory;   // the size of its carry, or 0
  int64_t kept;     // floats that the backward pass needs for each row
  int64_t start;    // the offset of its first parameter
};

// One entry of a row of x, the input matrix. A `SparseRow` lists those that aren't zero.
struct Nonzero {
  int32_t column;
  float value;
};

struct SparseRow {
  const Nonzero *begin, *end;
};

// With fewer columns, or a larger share that isn't zero, skipping zeros costs more than it saves.
constexpr int64_t kMinSparseColumns = 32, kColumnsForEachNonzero = 4;

// The most entries that `compress` may write before it gives up.
static inline int64_t room_to_compress(int64_t rows, int64_t columns) {
  return rows * columns / kColumnsForEachNonzero + columns;
}

// One tower's pass over some samples of a batch. For a recurrent network a sample is a sequence:
// `steps` rows of x, each `batch` rows after the last. Otherwise `steps` is 1.
struct Pass {
  TowerSpec tower;
  const float* params;
  const void* x;  // [steps * batch, inputs], of uint8 if `x_is_bytes` and otherwise of float
  bool x_is_bytes;
  const float* carry;    // [batch, memory]
  const uint8_t* ended;  // [steps * batch], which only a recurrent layer reads
  int64_t steps, batch;
  const int32_t* order;  // sample i is `order[i]`, or i if this is null, for i in [begin, end)
  int64_t begin, end;
  int64_t tile;             // the number of samples that go through the layers together
  const SparseRow* sparse;  // all rows of x, if they have been compressed already
};

// In the order of `_FAMILIES` in update.py.
enum class Family : int64_t { kCategorical, kGaussian, kBeta, kGaussianByState };

// All that PPO's loss reads. The arrays have a row for each row of x.
struct Objective {
  Family family;
  const void* actions;  // [rows, action_size], of int32 if categorical and otherwise of float
  int64_t action_size;
  const uint8_t* legal;     // [rows, outputs], or null
  const uint8_t* squashed;  // whether each dimension of a Gaussian goes through tanh, or null
  const float *log_probs, *advantages, *targets, *values;
  const int64_t* parts;                 // the size of each categorical distribution
  int64_t num_parts, outputs, log_std;  // `log_std` is its offset in the parameters
  bool has_actor, has_critic, clip_value;
  bool x_is_finite;  // if not, a row's gradient may be NaN even where its delta is 0
  float clip_eps, vf_coef, ent_coef;
  float share;  // the weight of one row in the minibatch's mean
};

struct Metrics {
  float policy_loss, value_loss, entropy, approx_kl, clip_fraction;
};

struct AdamStep {
  float taken, grad_scale, mean_weight, square_weight, rate, eps;
};

// One array of the parameters. A vector has 0 rows.
struct ArraySpec {
  int64_t start, rows, columns;
};

// The learning rate, and the weights that correct the bias of the moments and of the gradient.
struct MuonStep {
  float rate, matrix_mean, matrix_grad, vector_mean, vector_grad, vector_square;
  float constant, linear, square;  // the coefficients of a Newton-Schulz iteration
};

// The functions of one instruction set. A `gradient` is laid out as the parameters are, and a
// function writes only its tower's part. A name `by_x` is the loss's gradient with respect to x.
struct InstructionSet {
  // `outputs` is [outputs, rows]. `kept` is null, or has `TowerSizes::kept` floats for each row.
  void (*forward)(const Pass&, float* outputs, float* last_carry, float* kept);
  void (*backward)(const Pass&, const float* by_outputs, const float* by_last_carry,
                   const float* kept, float* gradient);
  // Forward pass, loss and backward pass, a tile at a time. Returns these samples' part of the
  // minibatch's mean metrics.
  Metrics (*ppo_gradient)(const Pass&, const Objective&, float* gradient);
  // Lists the nonzeros of the rows of x from `begin` to `end`. Returns false if there are too many.
  bool (*compress)(const Pass&, Nonzero* room, SparseRow* rows);
  // Sums `count` vectors that lie `stride` apart into the first. Returns the sum's squared norm.
  float (*add_up)(float* vectors, int64_t size, int64_t count, int64_t stride);
  void (*adam)(const AdamStep&, const float* grads, float* params, float* mean, float* mean_square,
               int64_t size);
  void (*muon)(const MuonStep&, float grad_scale, const ArraySpec&, const float* grads,
               float* params, float* mean, float* mean_square);
  TowerSizes (*measure)(const TowerSpec&);
};

extern const InstructionSet baseline, avx2, avx512;

// Thread-local memory, aligned to a cache line and valid until the thread calls `reuse_scratch`.
void* scratch(int64_t bytes);
void reuse_scratch();

// Throws `std::invalid_argument`, which reaches Python as an error.
[[noreturn]] void refuse(const char* problem);

static inline void require(bool condition, const char* problem) {
  if (!condition) refuse(problem);
}

}  // namespace purejaxppo
