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
  tower.prepare(
      {pass.params, most, most * pass.steps, (pass.end - pass.begin) * pass.steps, training});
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

// A minibatch's samples are scattered, so in a large batch each read of one would wait for memory.
// GCC would drop this function if it weren't inlined, as a prefetch counts as no effect.
INLINE void prefetch_next_tile(const Tile& tile, const Objective& o, int64_t first) {
  const Pass& pass = tile.pass;
  if (pass.steps > 1) return;  // a sequence's arithmetic dwarfs its reads
  const int64_t row_bytes = pass.tower.inputs * (pass.x_is_bytes ? 1 : sizeof(float));
  for (int64_t s = first; s < least(first + pass.tile, pass.end); ++s) {
    const int64_t row = pass.order[s];
    if (pass.sparse)
      __builtin_prefetch(pass.sparse + row);
    else
      __builtin_prefetch(static_cast<const char*>(pass.x) + row * row_bytes);
    if (o.has_critic) __builtin_prefetch(o.targets + row);
    if (!o.has_actor) continue;
    __builtin_prefetch(o.log_probs + row), __builtin_prefetch(o.advantages + row);
    __builtin_prefetch(static_cast<const float*>(o.actions) + row * o.action_size);
  }
}

Metrics ppo_gradient(const Pass& pass, const Objective& objective, float* gradient) {
  Tower tower(pass.tower);
  Loss loss(objective, pass.params);
  int64_t done = pass.begin;
  for_tiles(pass, tower, true, nullptr, [&](Tile& tile) {
    prefetch_next_tile(tile, objective, done += tile.samples);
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
