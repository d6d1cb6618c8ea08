// All of a PPO update's gradient steps. `descend` in core/sgd.py is the reference.
#pragma once

#include <cmath>
#include <numeric>

#include "sparse_batch.h"
#include "steps.h"

namespace purejaxppo {
namespace {

// `Hparams` and `Row` are in the order of `HPARAMS` and `Results.rows` in backends/arrays.py.
struct Hparams {
  float clip_eps, vf_coef, ent_coef, max_grad_norm, target_kl;
};

struct Row {
  Metrics means;
  float grad_norm, taken, skipped;
};

struct UpdateArguments {
  Family family;
  Sizes parts;
  Sizes arrays;  // every `ArraySpec` for Muon, and none for Adam
  int64_t log_std;
  bool clip_value;
  float mean_weight, square_weight;  // Adam's
  ffi::AnyBuffer actions;
  Flags legal, squashed;
  Buffer log_probs, advantages, targets, values;
  ffi::Buffer<ffi::S32> minibatches;
  Buffer hparams, schedule, rows;
};

class Update {
 public:
  Update(const NetworkArguments& network, const AdamArguments& adam, const UpdateArguments& given)
      : given_(given),
        state_(adam),
        axes_(state_.leading),
        net_(network, axes_),
        steps_(side(given.minibatches, -2)),
        samples_(side(given.minibatches, -1)),
        chunks_(net_.gradient_chunks(samples_)),
        // An even number, since each of two threads then mostly keeps to its own tower.
        slices_(2 * (1 + state_.size / kAdamChunk / 2)),
        outputs_(net_.outputs - 1),
        parts_(given.parts.size()),
        arrays_(given.arrays.size() / kArrayFields),
        actions_(given.actions, axes_, {net_.rows, action_size()}, "actions"),
        legal_(given.legal, axes_, {net_.rows, side(given.legal, -1) ? outputs_ : 0}, "legal"),
        squashed_(given.squashed, axes_, {side(given.squashed, -1) ? action_size() : 0},
                  "squashed"),
        log_probs_(given.log_probs, axes_, {net_.rows}, "log_probs"),
        advantages_(given.advantages, axes_, {net_.rows}, "advantages"),
        targets_(given.targets, axes_, {net_.rows}, "targets"),
        values_(given.values, axes_, {net_.rows}, "values"),
        hparams_(given.hparams, axes_, {sizeof(Hparams) / sizeof(float)}, "hparams"),
        schedule_(given.schedule, axes_, {steps_, arrays_ ? kMuonNumbers : kAdamNumbers},
                  "schedule"),
        minibatches_(given.minibatches, axes_, {steps_, samples_}, "minibatches"),
        rows_(given.rows, axes_, {steps_, sizeof(Row) / sizeof(float)}, "rows", false) {
    check();
  }

  // Each thread updates whole agents while there are enough to go round. The remaining agents are
  // updated one after another, each split across all threads.
  template <typename Pool>
  void run(Pool& pool) const {
    const double work = 3 * net_.work(samples_) * steps_ * net_.agents;
    const int64_t tasks = net_.towers * chunks_,
                  workers = workers_for(pool, work, net_.agents * tasks);
    const int64_t rest = net_.agents % workers, sharing = std::min(tasks, workers);
    // One agent can occupy only `sharing` threads, so if that many remain, they get a thread each.
    const int64_t whole = rest < sharing ? net_.agents - rest : net_.agents;
    Team team(pool, workers);
    team.run(whole, [&](int64_t agent) {
      Team alone;
      update(agent, alone);
    });
    for (int64_t agent = whole; agent < net_.agents; ++agent) update(agent, team);
  }

 private:
  // A row of the schedule is Adam's learning rate and epsilon, or a `MuonStep`.
  static constexpr int64_t kAdamNumbers = 2, kMuonNumbers = sizeof(MuonStep) / sizeof(float);
  static constexpr int64_t kArrayFields = sizeof(ArraySpec) / sizeof(int64_t);

  void update(int64_t agent, Team& team) const {
    Hparams hparams;
    std::memcpy(&hparams, hparams_[agent], sizeof hparams);
    const int64_t size = state_.size;
    const float* schedule = schedule_[agent];  // a row for each step taken
    std::vector<float> gradient(chunks_ * size), squares(slices_);
    const bool x_is_finite = net_.x_is_finite(agent);
    const SparseBatch sparse(net_, agent, team);
    std::vector<Metrics> shares(net_.towers * chunks_);
    std::fill_n(rows_[agent], steps_ * sizeof(Row) / sizeof(float), 0.f);
    const auto on_slices = [&](auto use) {
      team.run(slices_, [&](int64_t i) {
        use(i, size * i / slices_, size * (i + 1) / slices_ - size * i / slices_);
      });
    };

    for (int64_t step = 0; step < steps_; ++step) {
      team.run(shares.size(), [&](int64_t task) {
        const int64_t tower = task / chunks_, chunk = task % chunks_;
        Pass pass = net_.pass(agent, tower, samples_, chunk, chunks_, false);
        pass.sparse = sparse.rows(pass);
        pass.params = state_.params[agent], pass.order = minibatches_[agent] + step * samples_;
        shares[task] = net_.code->ppo_gradient(pass, objective(agent, tower, hparams, x_is_finite),
                                               &gradient[chunk * size]);
      });
      on_slices([&](int64_t slice, int64_t first, int64_t count) {
        squares[slice] = net_.code->add_up(&gradient[first], count, chunks_, size);
      });

      const Metrics m = total(shares);
      const float norm = std::sqrt(std::accumulate(squares.begin(), squares.end(), 0.f));
      const float excess = norm / hparams.max_grad_norm, scale = excess < 1 ? 1 : 1 / excess;
      const bool finite = std::isfinite(m.policy_loss + m.value_loss + m.entropy + m.approx_kl) &&
                          std::isfinite(norm) && std::isfinite(scale) && std::isfinite(schedule[0]);
      const Row row{m, norm, float(finite), float(!finite)};
      std::memcpy(rows_[agent] + step * sizeof row / sizeof(float), &row, sizeof row);
      if (!finite) continue;
      if (m.approx_kl > hparams.target_kl) return;

      if (arrays_) {
        step_muon(agent, team, schedule, scale, gradient.data());
        schedule += kMuonNumbers;
        continue;
      }
      const AdamStep adam{1,           scale,      given_.mean_weight, given_.square_weight,
                          schedule[0], schedule[1]};
      schedule += kAdamNumbers;
      on_slices([&](int64_t, int64_t first, int64_t count) {
        net_.code->adam(adam, &gradient[first], state_.params[agent] + first,
                        state_.mean[agent] + first, state_.square[agent] + first, count);
      });
    }
  }

  void step_muon(int64_t agent, Team& team, const float* numbers, float grad_scale,
                 const float* gradient) const {
    MuonStep step;
    std::memcpy(&step, numbers, sizeof step);
    team.run(arrays_, [&](int64_t index) {
      reuse_scratch();
      net_.code->muon(step, grad_scale, array(index), gradient, state_.params[agent],
                      state_.mean[agent], state_.square[agent]);
    });
  }

  ArraySpec array(int64_t index) const {
    const int64_t* const fields = given_.arrays.begin() + index * kArrayFields;
    return {fields[0], fields[1], fields[2]};
  }

  bool has_two_outputs_each() const {
    return given_.family == Family::kBeta || given_.family == Family::kGaussianByState;
  }

  int64_t action_size() const {
    if (given_.family == Family::kCategorical) return parts_;
    return has_two_outputs_each() ? outputs_ / 2 : outputs_;
  }

  Objective objective(int64_t agent, int64_t tower, const Hparams& hparams,
                      bool x_is_finite) const {
    return {given_.family,
            actions_[agent],
            action_size(),
            given_.legal.element_count() ? legal_[agent] : nullptr,
            given_.squashed.element_count() ? squashed_[agent] : nullptr,
            log_probs_[agent],
            advantages_[agent],
            targets_[agent],
            values_[agent],
            given_.parts.begin(),
            parts_,
            outputs_,
            given_.log_std,
            tower == 0,
            tower == net_.towers - 1,
            given_.clip_value,
            x_is_finite,
            hparams.clip_eps,
            hparams.vf_coef,
            hparams.ent_coef,
            1.f / (samples_ * net_.steps)};
  }

  static Metrics total(const std::vector<Metrics>& shares) {
    Metrics all{};
    for (const Metrics& share : shares) {
      all.policy_loss += share.policy_loss, all.value_loss += share.value_loss;
      all.entropy += share.entropy, all.approx_kl += share.approx_kl;
      all.clip_fraction += share.clip_fraction;
    }
    return all;
  }

  void check() const {
    require(outputs_ > 0 && (net_.towers == 1 || net_.outputs_before(1) == outputs_),
            "the towers must be an actor and a critic");
    require(given_.actions.element_type() == (parts_ ? ffi::S32 : ffi::F32),
            "actions have the wrong type");
    int64_t logits = 0;
    for (int64_t part : given_.parts)
      require(0 < part && part <= outputs_, "a part is out of range"), logits += part;
    const bool has_log_std = 0 <= given_.log_std && given_.log_std <= state_.size - outputs_;
    require((given_.family == Family::kCategorical && logits == outputs_) ||
                (given_.family == Family::kGaussian && !parts_ && has_log_std) ||
                (has_two_outputs_each() && !parts_ && outputs_ % 2 == 0),
            "the distribution doesn't fit the actor");
    int64_t end = 0;
    for (int64_t index = 0; index < arrays_; ++index) {
      const auto [start, rows, columns] = array(index);
      require(start == end && rows >= 0 && columns > 0 &&
                  std::max<int64_t>(rows, 1) <= (state_.size - end) / columns,
              "the arrays must lie end to end in params");
      end += std::max<int64_t>(rows, 1) * columns;
    }
    const int32_t* const indices = given_.minibatches.typed_data();
    uint32_t largest = 0;
    for (size_t i = given_.minibatches.element_count(); i-- > 0;)
      largest = std::max<uint32_t>(largest, indices[i]);
    require(largest < net_.batch, "a minibatch has a sample that the batch lacks");
  }

  const UpdateArguments& given_;
  const AdamVectors state_;
  const Sizes axes_;
  const Network net_;
  const int64_t steps_, samples_, chunks_, slices_, outputs_, parts_, arrays_;
  const Stack<const char> actions_;
  const Stack<const uint8_t> legal_, squashed_;
  const Stack<> log_probs_, advantages_, targets_, values_, hparams_, schedule_;
  const Stack<const int32_t> minibatches_;
  const Stack<float> rows_;
};

}  // namespace
}  // namespace purejaxppo
