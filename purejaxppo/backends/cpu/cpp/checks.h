// Access to XLA's buffers that checks their shapes, so that a mistake is an error and not a crash.
#pragma once

#include <algorithm>
#include <cstring>
#include <new>
#include <stdexcept>
#include <string>
#include <string_view>

#include "arithmetic.h"
#include "xla/ffi/api/ffi.h"

namespace purejaxppo {

void refuse(const char* problem) { throw std::invalid_argument(problem); }

namespace {

namespace ffi = xla::ffi;
using Buffer = ffi::Buffer<ffi::F32>;
using Flags = ffi::Buffer<ffi::PRED>;
using Result = ffi::ResultBuffer<ffi::F32>;
using Sizes = ffi::Span<const int64_t>;

const InstructionSet* find_instruction_set(std::string_view name) {
#if defined(__x86_64__)
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (name == "avx512" && has_avx2 && __builtin_cpu_supports("avx512f")) return &avx512;
  if (name == "avx2" && has_avx2) return &avx2;
#endif
  return name == "baseline" ? &baseline : nullptr;
}

// A buffer as one item for each agent. Its leading axes come from `vmap`, and an input may have
// size 1 along any of them, to be broadcast.
template <typename Element = const float>
class Stack {
 public:
  template <typename Array>
  Stack(const Array& buffer, Sizes leading, std::initializer_list<int64_t> shape, const char* name,
        bool may_broadcast = true)
      : data_(static_cast<Element*>(buffer.untyped_data())),
        leading_(leading),
        sizes_(buffer.dimensions().begin()) {
    bool fits = buffer.dimensions().size() == leading.size() + shape.size();
    for (size_t axis = 0; fits && axis < leading.size(); ++axis) {
      fits = sizes_[axis] == leading[axis] || (may_broadcast && sizes_[axis] == 1);
    }
    fits = fits && std::equal(shape.begin(), shape.end(), sizes_ + leading.size());
    if (!fits) throw std::invalid_argument(std::string(name) + " has the wrong shape");
    item_size_ = buffer.element_count() ? buffer.size_bytes() / buffer.element_count() : 0;
    item_size_ /= sizeof(Element);
    for (int64_t size : shape) item_size_ *= size;
  }

  Element* operator[](int64_t item) const {
    int64_t offset = 0, stride = item_size_;
    for (size_t axis = leading_.size(); axis-- > 0; item /= leading_[axis]) {
      offset += item % leading_[axis] % sizes_[axis] * stride;
      stride *= sizes_[axis];
    }
    return data_ + offset;
  }

 private:
  Element* data_;
  Sizes leading_;
  const int64_t* sizes_;
  int64_t item_size_;
};

// The size of `buffer` along an axis that is counted from its end, so -1 is the last.
template <typename Array>
int64_t side(const Array& buffer, int64_t axis) {
  require(int64_t(buffer.dimensions().size()) >= -axis, "an array has too few axes");
  return buffer.dimensions().end()[axis];
}

// The axes of `buffer` before its last `rank`.
Sizes leading_axes(const Buffer& buffer, int64_t rank) {
  side(buffer, -rank);
  return {buffer.dimensions().begin(), buffer.dimensions().size() - rank};
}

int64_t product(Sizes sizes) {
  int64_t all = 1;
  for (int64_t size : sizes) all *= size;
  return all;
}

// A result that starts as a copy of an argument. XLA usually gives both the same memory.
Stack<float> in_place(const Buffer& before, const Buffer& after, Sizes leading, int64_t size,
                      const char* name) {
  const Stack checked(before, leading, {size}, name, false);
  const Stack<float> stack(after, leading, {size}, name, false);
  if (after.element_count() && after.untyped_data() != before.untyped_data()) {
    std::memcpy(after.untyped_data(), before.untyped_data(), after.size_bytes());
  }
  return stack;
}

template <typename Body>
ffi::Error guarded(const Body& body) {
  try {
    return body(), ffi::Error::Success();
  } catch (const std::invalid_argument& invalid) {
    return ffi::Error::InvalidArgument(std::string("fused kernel: ") + invalid.what());
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "fused kernel: out of memory");
  }
}

}  // namespace
}  // namespace purejaxppo
