// A sparse x, compressed once for a whole update, which reads each row in every epoch.
#pragma once

#include "network.h"

namespace purejaxppo {
namespace {

class SparseBatch {
 public:
  SparseBatch(const Network& net, int64_t agent, Team& team)
      : first_(net.pass(agent, 0, 0, 0, 1, false)) {
    const int64_t columns = first_.tower.inputs,
                  blocks = (net.rows + kRowsToATask - 1) / kRowsToATask;
    if (columns < kMinSparseColumns || first_.tower.layers[1].kind != Kind::kDense) return;
    rows_.resize(net.rows), rooms_.resize(blocks);
    std::atomic<bool> is_sparse{true};
    team.run(blocks, [&](int64_t block) {
      if (!is_sparse) return;
      Pass pass = first_;
      pass.begin = block * kRowsToATask, pass.end = std::min(pass.begin + kRowsToATask, net.rows);
      rooms_[block].reset(new Nonzero[room_to_compress(kRowsToATask, columns)]);
      if (!net.code->compress(pass, rooms_[block].get(), rows_.data())) is_sparse = false;
    });
    if (!is_sparse) rows_ = {}, rooms_.clear();
  }

  // Returns null if x is not sparse, or if the pass is of a critic that reads another x.
  const SparseRow* rows(const Pass& pass) const {
    return rows_.size() && pass.x == first_.x && pass.tower.inputs == first_.tower.inputs
               ? rows_.data()
               : nullptr;
  }

 private:
  static constexpr int64_t kRowsToATask = 128;
  const Pass first_;
  std::vector<SparseRow> rows_;
  std::vector<std::unique_ptr<Nonzero[]>> rooms_;
};

}  // namespace
}  // namespace purejaxppo
