// `PPO.loss` and its gradient, for one SIMD vector of rows at a time. `PPO.loss` is the reference.
#pragma once

#include "functions.h"
#include "layer.h"

namespace purejaxppo {
namespace {

// What tanh adds to a Gaussian's entropy: the expected logarithm of its derivative.
struct Squashing {
  Vec value{}, by_mean{}, by_log_std{};
};

Squashing entropy_of_squashing(Vec mean, Vec std) {
  // The positive half of 16-point Gauss-Hermite quadrature, for a standard normal.
  constexpr float kPoints[] = {0.386760605f, 1.1638291f, 1.95198035f, 2.76024505f,
                               3.60087362f,  4.4929553f, 5.47222571f, 6.6308782f};
  constexpr float kWeights[] = {0.286568521f,    0.158338373f,    0.0472847524f,   0.0072669376f,
                                0.000525984927f, 1.53000322e-05f, 1.30947322e-07f, 1.49781472e-10f};
  Squashing sums;
  for (int k = 0; k < 8; ++k) {
    const Vec offset = std * kPoints[k], above = mean + offset, below = mean - offset;
    // The derivative of tanh(x) is 4 exp(-2 |x|) / (1 + exp(-2 |x|))^2.
    const Vec up = 1 + exp(-2 * abs(above)), down = 1 + exp(-2 * abs(below));
    sums.value += 2 * kWeights[k] * (2 * kLn2 - abs(above) - abs(below) - log(up * down));
    const Vec tanh_above = tanh(above), tanh_below = tanh(below);
    sums.by_mean -= 2 * kWeights[k] * (tanh_above + tanh_below);
    sums.by_log_std -= 2 * kWeights[k] * offset * (tanh_above - tanh_below);
  }
  return sums;
}

struct Softplus {
  Vec value, slope;
};

INLINE Softplus softplus(Vec x) {
  const Vec small = exp(-abs(x));
  return {at_least(x, Vec{}) + log1p(small), (x > 0 ? splat(1) : small) / (1 + small)};
}

class Loss {
 public:
  Loss(const Objective& objective, const float* params)
      : o_(objective),
        log_std_(params + o_.log_std),
        log_probs_(allocate<Vec>(o_.outputs)),
        entropies_(allocate<Vec>(o_.num_parts)),
        by_log_std_(allocate<Vec>(o_.outputs)),
        by_entropy_(allocate<Vec>(o_.outputs)) {
    for (int64_t i = 0; i < o_.outputs; ++i) by_log_std_[i] = Vec{};
  }

  // Writes the loss's gradient to `by_outputs`. The value is the last row of `outputs`.
  void differentiate(const Tile& tile, ConstMatrix outputs, Matrix by_outputs) {
    for (int64_t r = 0; r < tile.size; r += kLanes) {
      // Lanes past the last row repeat it, and `real_` keeps them out of every sum.
      for (int lane = 0; lane < kLanes; ++lane)
        rows_[lane] = tile.rows[least(r + lane, tile.size - 1)];
      real_ = first_lanes(tile.size - r);
      const ConstMatrix from{outputs.data + r, o_.outputs, kLanes, outputs.stride};
      const Matrix to{by_outputs.data + r, o_.outputs, kLanes, by_outputs.stride};
      if (o_.has_actor && o_.family == Family::kCategorical) categorical(from, to);
      if (o_.has_actor && o_.family == Family::kGaussian) gaussian(from, to);
      if (o_.has_actor && o_.family == Family::kBeta) beta(from, to);
      if (o_.has_actor && o_.family == Family::kGaussianByState) gaussian_by_state(from, to);
      if (o_.has_critic) store(to[outputs.rows - 1], by_value(load(from[outputs.rows - 1])));
    }
  }

  Metrics finish(float* gradient) const {
    for (int64_t i = 0; o_.has_actor && o_.family == Family::kGaussian && i < o_.outputs; ++i) {
      gradient[o_.log_std + i] = sum_lanes(by_log_std_[i]);
    }
    const auto mean = [&](Vec sums) { return o_.share * sum_lanes(sums); };
    return {mean(policy_loss_), mean(value_loss_), mean(entropy_), mean(approx_kl_),
            mean(clipped_)};
  }

 private:
  // Accumulates the clipped objective, and returns its gradient for the new log-probability.
  Vec by_log_prob(Vec log_prob, Vec entropy) {
    const Vec log_ratio = log_prob - gather(o_.log_probs), ratio = exp(log_ratio);
    const Vec held = at_most(at_least(ratio, splat(1 - o_.clip_eps)), splat(1 + o_.clip_eps));
    const Vec advantage = gather(o_.advantages), gain = ratio * advantage;
    const Bits is_held = held * advantage < gain;
    add(policy_loss_, -(is_held ? held * advantage : gain));
    add(entropy_, entropy);
    add(approx_kl_, expm1(log_ratio) - log_ratio);
    add(clipped_, at_least(ratio - 1, 1 - ratio) > o_.clip_eps ? splat(1) : 0);
    return is_held ? 0 : -o_.share * gain;
  }

  Vec by_value(Vec value) {
    const Vec target = gather(o_.targets), error = value - target;
    Vec squared = error * error, slope = 2 * error;
    if (o_.clip_value) {
      const Vec old = gather(o_.values), change = value - old;
      const Vec held = at_most(at_least(change, splat(-o_.clip_eps)), splat(o_.clip_eps));
      const Vec held_squared = (old + held - target) * (old + held - target);
      const Bits is_held = (held != change) & ~(held_squared <= squared);
      squared = is_held ? held_squared : squared;
      slope = is_held ? 0 : slope;
    }
    add(value_loss_, squared);
    return o_.share * o_.vf_coef * slope;
  }

  void categorical(ConstMatrix logits, Matrix by_logits) {
    Vec log_prob{}, entropy{};
    for (int64_t part = 0, first = 0; part < o_.num_parts; first += o_.parts[part++]) {
      const int64_t end = first + o_.parts[part];
      Vec most = splat(-__builtin_inff()), total{}, of_part{};
      for (int64_t i = first; i < end; ++i) {
        log_probs_[i] = is_legal(i) ? load(logits[i]) : kIllegalLogit;
        most = at_least(log_probs_[i], most);
      }
      // Until the second loop, `by_logits` holds the probabilities.
      for (int64_t i = first; i < end; ++i) {
        store(by_logits[i], exp(log_probs_[i] -= most));
        total += load(by_logits[i]);
      }
      const Vec log_total = log(total), scale = 1 / total;
      const Bits chosen = action(part) + int32_t(first);
      for (int64_t i = first; i < end; ++i) {
        store(by_logits[i], load(by_logits[i]) * scale);
        log_probs_[i] -= log_total;
        of_part -= load(by_logits[i]) * log_probs_[i];
        log_prob += chosen == int32_t(i) ? log_probs_[i] : 0;
      }
      entropy += entropies_[part] = of_part;
    }
    const Vec slope = by_log_prob(log_prob, entropy);
    for (int64_t part = 0, first = 0; part < o_.num_parts; first += o_.parts[part++]) {
      const Bits chosen = action(part) + int32_t(first);
      for (int64_t i = first; i < first + o_.parts[part]; ++i) {
        const Vec p = load(by_logits[i]), by_entropy = -p * (log_probs_[i] + entropies_[part]);
        const Vec by_logit = slope * ((chosen == int32_t(i) ? splat(1) : 0) - p) -
                             o_.share * o_.ent_coef * by_entropy;
        store(by_logits[i], is_legal(i) ? by_logit : 0);
      }
    }
  }

  // Tanh's Jacobian at an action is a constant, which the caller has taken out of `log_probs`.
  void gaussian(ConstMatrix means, Matrix by_means) {
    const float* const actions = static_cast<const float*>(o_.actions);
    Vec log_prob{}, entropy{};
    for (int64_t i = 0; i < o_.outputs; ++i) {
      const Vec z = (gather(actions + i, o_.outputs) - load(means[i])) * exp(splat(-log_std_[i]));
      store(by_means[i], z);  // until the second loop
      log_prob -= 0.5f * z * z + (log_std_[i] + kLogRootTwoPi);
      entropy += 0.5f + log_std_[i] + kLogRootTwoPi;
      if (!o_.squashed || !o_.squashed[i]) continue;
      const Squashing squashing = entropy_of_squashing(load(means[i]), exp(splat(log_std_[i])));
      entropy += squashing.value, by_entropy_[i] = squashing.by_mean;
      add(by_log_std_[i], -o_.share * o_.ent_coef * squashing.by_log_std);
    }
    const Vec slope = by_log_prob(log_prob, entropy);
    for (int64_t i = 0; i < o_.outputs; ++i) {
      const Vec z = load(by_means[i]);
      Vec by_mean = slope * z * exp(splat(-log_std_[i]));
      if (o_.squashed && o_.squashed[i]) by_mean -= o_.share * o_.ent_coef * by_entropy_[i];
      store(by_means[i], by_mean);
      add(by_log_std_[i], slope * (z * z - 1) - o_.share * o_.ent_coef);
    }
  }

  // The outputs are every dimension's mean, and then every deviation before its softplus.
  void gaussian_by_state(ConstMatrix outputs, Matrix by_outputs) {
    constexpr float kLeastStd = 1e-3f;
    const float* const actions = static_cast<const float*>(o_.actions);
    const int64_t dimensions = o_.action_size;
    Vec log_prob{}, entropy{};
    for (int64_t i = 0; i < dimensions; ++i) {
      const Softplus spread = softplus(load(outputs[dimensions + i]));
      const Vec mean = load(outputs[i]), std = spread.value + kLeastStd, log_std = log(std);
      const Vec z = (gather(actions + i, dimensions) - mean) / std;
      const Squashing squashing =
          o_.squashed && o_.squashed[i] ? entropy_of_squashing(mean, std) : Squashing{};
      log_prob -= 0.5f * z * z + (log_std + kLogRootTwoPi);
      entropy += 0.5f + log_std + kLogRootTwoPi + squashing.value;
      // Until `chain`, `by_outputs` holds the log-probability's gradient.
      const Vec slope_of_log_std = spread.slope / std;
      store(by_outputs[i], z / std);
      store(by_outputs[dimensions + i], (z * z - 1) * slope_of_log_std);
      by_entropy_[i] = squashing.by_mean;
      by_entropy_[dimensions + i] = (1 + squashing.by_log_std) * slope_of_log_std;
    }
    chain(by_log_prob(log_prob, entropy), by_outputs);
  }

  // The outputs are every dimension's alpha and then every beta, each before `1 + softplus`.
  void beta(ConstMatrix outputs, Matrix by_outputs) {
    constexpr float kEdge = 1e-6f;
    const float* const actions = static_cast<const float*>(o_.actions);
    const int64_t dimensions = o_.action_size;
    Vec log_prob{}, entropy{};
    for (int64_t i = 0; i < dimensions; ++i) {
      const Vec fraction = (gather(actions + i, dimensions) + 1) / 2;
      const Vec x = at_most(at_least(fraction, splat(kEdge)), splat(1 - kEdge));
      const Vec logs[2] = {log(x), log(1 - x)};
      Vec excess[2], by_output[2];  // alpha - 1 and beta - 1, and their derivatives
      for (int half = 0; half < 2; ++half) {
        const Softplus output = softplus(load(outputs[i + half * dimensions]));
        excess[half] = output.value, by_output[half] = output.slope;
      }
      const Vec both = excess[0] + excess[1];
      const LogGamma of_sum = log_gamma(2 + both);
      log_prob += of_sum.value - kLn2;
      entropy += both * of_sum.digamma - of_sum.value + kLn2;
      for (int half = 0; half < 2; ++half) {
        const int64_t o = i + half * dimensions;
        const LogGamma own = log_gamma(1 + excess[half]);
        log_prob += excess[half] * logs[half] - own.value;
        entropy += own.value - excess[half] * own.digamma;
        // Until `chain`, `by_outputs` holds the log-probability's gradient.
        store(by_outputs[o], by_output[half] * (logs[half] - own.digamma + of_sum.digamma));
        by_entropy_[o] = by_output[half] * (both * of_sum.trigamma - excess[half] * own.trigamma);
      }
    }
    chain(by_log_prob(log_prob, entropy), by_outputs);
  }

  // Turns the log-probability's gradient into the loss's, given its `slope` and `by_entropy_`.
  void chain(Vec slope, Matrix by_outputs) const {
    for (int64_t o = 0; o < o_.outputs; ++o) {
      store(by_outputs[o], slope * load(by_outputs[o]) - o_.share * o_.ent_coef * by_entropy_[o]);
    }
  }

  template <typename Lanes = Vec, typename T>
  INLINE Lanes gather(const T* array, int64_t stride = 1) const {
    Lanes lanes;
    UNROLL for (int lane = 0; lane < kLanes; ++lane)
      lanes[lane] = array[rows_[lane] * stride];
    return lanes;
  }

  Bits action(int64_t part) const {
    return gather<Bits>(static_cast<const int32_t*>(o_.actions) + part, o_.num_parts);
  }

  Bits is_legal(int64_t i) const {
    return o_.legal ? gather<Bits>(o_.legal + i, o_.outputs) != 0 : ~Bits{};
  }

  INLINE void add(Vec& sums, Vec terms) const { sums += real_ ? terms : 0; }

  static constexpr float kIllegalLogit = -1e30f;
  const Objective o_;
  const float* const log_std_;
  Vec *const log_probs_, *const entropies_, *const by_log_std_;
  Vec* const by_entropy_;  // the entropy's gradient for each output
  int64_t rows_[kLanes];
  Bits real_;
  Vec policy_loss_{}, value_loss_{}, entropy_{}, approx_kl_{}, clipped_{};
};

}  // namespace
}  // namespace purejaxppo
