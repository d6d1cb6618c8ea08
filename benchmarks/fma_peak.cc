// Prints the float32 GFLOP/s of nothing but multiply-adds, on the number of threads given.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#include "../purejaxppo/backends/cpu/cpp/simd.h"

constexpr int kChains = 12;  // enough independent sums to hide the latency
constexpr long kRounds = 20'000'000;

void spin() {
  volatile float opaque = 0.5f;
  const Vec factor = splat(opaque), term = splat(opaque);
  Vec sums[kChains];
  UNROLL for (int i = 0; i < kChains; ++i) sums[i] = splat(opaque);
  for (long round = 0; round < kRounds; ++round) {
    UNROLL for (int i = 0; i < kChains; ++i) sums[i] = sums[i] * factor + term;
  }
  UNROLL for (int i = 0; i < kChains; ++i) opaque = sum_lanes(sums[i]);
}

int main(int argc, char** argv) {
  const int count = argc > 1 ? std::atoi(argv[1]) : 1;
  double best = 0;
  for (int attempt = 0; attempt < 10; ++attempt) {
    const auto started = std::chrono::steady_clock::now();
    std::vector<std::thread> threads;
    for (int i = 0; i < count; ++i) threads.emplace_back(spin);
    for (std::thread& thread : threads) thread.join();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - started;
    best = std::max(best, 2e-9 * count * kRounds * kChains * kLanes / taken.count());
  }
  std::printf("%.1f\n", best);
}
