// Runs a series of parallel loops on threads that are borrowed from XLA's pool just once.
#pragma once

#include <atomic>
#include <cfenv>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

namespace purejaxppo {

// The calling thread takes every task that no helper has claimed, so it only ever waits for tasks
// that are running. A helper that starts late finds nothing to do, and touches only `Shared`.
class Team {
 public:
  Team() = default;  // this thread alone
  Team(const Team&) = delete;

  template <typename Pool>
  Team(Pool& pool, int64_t workers) {
    if (workers <= 1) return;
    shared_ = std::make_shared<Shared>(workers);
    try {
      for (int64_t worker = 1; worker < workers; ++worker) {
        pool.Schedule([shared = shared_, worker] { shared->help(worker); });
      }
    } catch (const std::bad_alloc&) {
      // Go on with fewer helpers.
    }
  }

  ~Team() {
    if (shared_) shared_->dismissed = true;
  }

  // Runs `task(0)` to `task(count - 1)`, and then throws what any of them threw.
  template <typename Task>
  void run(int64_t count, const Task& task) {
    if (shared_) return shared_->lead(count, std::cref(task));
    for (int64_t index = 0; index < count; ++index) task(index);
  }

 private:
  // Each worker starts on the same range in every loop, whose data is still in its cache.
  struct alignas(64) Range {
    std::atomic<int64_t> left{0};
    int64_t end = 0;
  };

  struct Shared {
    std::vector<Range> ranges;
    std::function<void(int64_t)> task;
    std::exception_ptr error;
    const std::thread::id leader = std::this_thread::get_id();
    std::fenv_t float_modes;
    std::atomic<bool> dismissed{false}, failed{false};
    alignas(64) std::atomic<int64_t> unfinished{0};

    explicit Shared(int64_t workers) : ranges(workers) { std::fegetenv(&float_modes); }

    void lead(int64_t count, std::function<void(int64_t)> next) {
      task = std::move(next), unfinished = count;
      const int64_t workers = ranges.size();
      for (int64_t worker = workers; worker-- > 0;) {
        ranges[worker].end = count * (worker + 1) / workers;
        ranges[worker].left = ranges[worker].end - count * worker / workers;
      }
      work(0);
      for (int spins = 0; unfinished;) wait(spins);
      if (error) std::rethrow_exception(error);
    }

    void help(int64_t worker) {
      // A pool whose queue is full runs a task at once, and the leader can't wait for itself.
      if (std::this_thread::get_id() == leader) return;
      // Take the leader's floating-point modes. If only some threads flushed denormals, results
      // would depend on the schedule.
      std::fenv_t own_modes;
      std::fegetenv(&own_modes);
      std::fesetenv(&float_modes);
      for (int spins = 0; !dismissed; wait(spins)) work(worker);
      std::fesetenv(&own_modes);
    }

    // A claim succeeds only while its loop is unfinished, so `end` and `task` are then that loop's.
    void work(size_t worker) {
      for (size_t offset = 0; offset < ranges.size(); ++offset) {
        Range& range = ranges[(worker + offset) % ranges.size()];
        for (int64_t left; (left = range.left) > 0;) {
          if (!range.left.compare_exchange_weak(left, left - 1)) continue;
          try {
            task(range.end - left);
          } catch (...) {
            if (!failed.exchange(true)) error = std::current_exception();
          }
          --unfinished;
        }
      }
    }

    // Waits are mostly microseconds long. A longer one may be for a thread that needs this core.
    static void wait(int& spins) {
#if defined(__x86_64__)
      __builtin_ia32_pause();
#endif
      if (++spins == 512) spins = 0, std::this_thread::yield();
    }
  };

  std::shared_ptr<Shared> shared_;
};

}  // namespace purejaxppo
