// A parallel loop on a borrowed thread pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <cstdint>
#include <memory>
#include <new>
#include <thread>
#include <vector>

namespace purejaxppo {

// Runs `task(0)` to `task(count - 1)` on up to `workers` threads, this one among them. Returns
// false if a task ran out of memory.
//
// This thread takes every task that no helper has claimed, so it only ever waits for tasks that
// are running. A helper that starts late finds nothing to do, and touches only `Shared`.
template <typename Pool, typename Task>
bool parallel_for(Pool& pool, int64_t workers, int64_t count, const Task& task) {
  const auto attempt = [&task](int64_t index) {
    try {
      return task(index), true;
    } catch (const std::bad_alloc&) {
      return false;
    }
  };
  workers = std::min(workers, count);
  if (workers <= 1) {
    for (int64_t index = 0; index < count; ++index) {
      if (!attempt(index)) return false;
    }
    return true;
  }

  // Each worker starts on its own range, so from call to call it meets data that it has cached.
  struct alignas(64) Range {
    std::atomic<int64_t> next;
    int64_t end;
  };
  struct Shared {
    std::vector<Range> ranges;
    std::atomic<int64_t> finished{0};
    std::atomic<bool> ok{true};
    std::fenv_t float_modes;
  };
  const auto shared = std::make_shared<Shared>();
  shared->ranges = std::vector<Range>(workers);
  for (int64_t worker = 0; worker < workers; ++worker) {
    shared->ranges[worker].next = count * worker / workers;
    shared->ranges[worker].end = count * (worker + 1) / workers;
  }
  std::fegetenv(&shared->float_modes);

  const auto work = [shared, workers, attempt](int64_t worker) {
    for (int64_t offset = 0; offset < workers; ++offset) {
      Range& range = shared->ranges[(worker + offset) % workers];
      for (int64_t index; (index = range.next++) < range.end; ++shared->finished) {
        if (!attempt(index)) shared->ok = false;
      }
    }
  };
  try {
    for (int64_t worker = 1; worker < workers; ++worker) {
      pool.Schedule([shared, work, worker] {
        // Were denormals flushed on some threads only, the bits would depend on the schedule.
        std::fenv_t own_modes;
        std::fegetenv(&own_modes);
        std::fesetenv(&shared->float_modes);
        work(worker);
        std::fesetenv(&own_modes);
      });
    }
  } catch (const std::bad_alloc&) {
    // Go on with fewer helpers: those already started are using this frame.
  }
  work(0);
  for (int spins = 0; shared->finished < count;) {
    if (++spins == 1 << 16) spins = 0, std::this_thread::yield();
  }
  return shared->ok;
}

}  // namespace purejaxppo
