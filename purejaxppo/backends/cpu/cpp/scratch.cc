// Scratch memory. Each thread keeps its blocks, and reuses them in the same order for every task.
#include <algorithm>
#include <cstddef>
#include <vector>

#include "arithmetic.h"

namespace purejaxppo {
namespace {

struct alignas(64) Line {
  char bytes[64];
};

struct Blocks {
  std::vector<std::vector<Line>> blocks;
  std::size_t used = 0;
};

thread_local Blocks of_this_thread;

}  // namespace

void* scratch(int64_t bytes) {
  Blocks& mine = of_this_thread;
  if (mine.used == mine.blocks.size()) mine.blocks.emplace_back();
  std::vector<Line>& block = mine.blocks[mine.used++];
  const std::size_t lines = std::max<std::size_t>((bytes + sizeof(Line) - 1) / sizeof(Line), 1);
  if (block.size() < lines) block = std::vector<Line>(lines);
  return block.data();
}

void reuse_scratch() { of_this_thread.used = 0; }

}  // namespace purejaxppo
