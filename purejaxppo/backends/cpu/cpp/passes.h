// A tower's passes over a task's samples, one tile after another.
#pragma once

#include "loss.h"
#include "tower.h"

namespace purejaxppo {
namespace {

// Calls `use(tile)` with the inputs read. `kept` is for the whole batch, or null to keep nothing.
template <typename Use>
void for_tiles(const Pass& pass, Tower& tower, bool training, float* kept, Use use) {
  const int64_t most = least(pass.tile, pass.end - pass.begin);
  const int64_t for_a_sample = pass.steps * tower.sizes().kept;
  tower.prepare({pass.params, most, most * pass.steps, training});
  float* const own = kept ? nullptr : allocate<float>(most * for_a_sample);
  int64_t* const rows = allocate<int64_t>(most * pass.steps);
  for (int64_t first = pass.begin; first < pass.end; first += pass.tile) {
    const int64_t samples = least(pass.tile, pass.end - first);
    for (int64_t step = 0, r = 0; step < pass.steps; ++step) {
      for (int64_t s = first; s < first + samples; ++s) {
        rows[r++] = step * pass.batch + (pass.order ? pass.order[s] : s);
      }
    }
    Tile tile{pass, rows, samples, samples * pass.steps, nullptr, nullptr};
    tower.read(tile, kept ? kept + first * for_a_sample : own);
    use(tile);
  }
}

void forward(const Pass& pass, float* outputs, float* last_carry, float* kept) {
  Tower tower(pass.tower);
  for_tiles(pass, tower, false, kept, [&](Tile& tile) {
    tile.last_carry = last_carry;
    tower.forward(tile);
    for (int64_t o = 0; o < tower.outputs.rows; ++o) {
      for (int64_t r = 0; r < tile.size; r += tile.samples) {
        copy(tower.outputs[o] + r, outputs + o * pass.steps * pass.batch + tile.rows[r],
             tile.samples);
      }
    }
  });
}

void backward(const Pass& pass, const float* by_outputs, const float* by_last_carry,
              const float* kept, float* gradient) {
  Tower tower(pass.tower);
  for_tiles(pass, tower, true, const_cast<float*>(kept), [&](Tile& tile) {
    for (int64_t o = 0; o < tower.outputs.rows; ++o) {
      for (int64_t r = 0; r < tile.size; r += tile.samples) {
        copy(by_outputs + o * pass.steps * pass.batch + tile.rows[r], tower.by_outputs[o] + r,
             tile.samples);
      }
    }
    tile.by_last_carry = by_last_carry;
    tower.backward(tile);
  });
  tower.write(gradient);
}

Metrics ppo_gradient(const Pass& pass, const Objective& objective, float* gradient) {
  Tower tower(pass.tower);
  Loss loss(objective, pass.params);
  for_tiles(pass, tower, true, nullptr, [&](Tile& tile) {
    tower.forward(tile);
    loss.differentiate(tile, tower.outputs, tower.by_outputs);
    if (objective.x_is_finite) tower.drop_rows_without_gradient(tile);
    tower.backward(tile);
  });
  tower.write(gradient);
  return loss.finish(gradient);
}

TowerSizes measure(const TowerSpec& spec) { return Tower(spec).sizes(); }

}  // namespace
}  // namespace purejaxppo
