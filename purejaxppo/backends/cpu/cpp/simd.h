// Vectors as wide as the target allows, in the vector extension that GCC and Clang share.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

namespace {

// A tile of kTileRows by kTileVectors, with its operands, just fills the vector registers.
constexpr int kTileRows = 6;
#if defined(__AVX512F__) || defined(EMULATE_WIDE_LANES)
constexpr int kLanes = 16, kTileVectors = 4;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kTileVectors = 2;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kTileVectors = 4;
#else
constexpr int kLanes = 4, kTileVectors = 2;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef float UnalignedVec __attribute__((vector_size(4 * kLanes), aligned(4)));

INLINE Vec load(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
INLINE void store(float* to, Vec v) { *reinterpret_cast<UnalignedVec*>(to) = v; }
INLINE Vec splat(float value) { return value - Vec{}; }

// Both propagate a NaN in `v`. Left to itself, GCC takes two instructions for each.
#if defined(__AVX512F__)
INLINE Vec at_most(Vec v, Vec limit) { return _mm512_min_ps(limit, v); }
INLINE Vec at_least(Vec v, Vec limit) { return _mm512_max_ps(limit, v); }
#elif defined(__AVX2__) && !defined(EMULATE_WIDE_LANES)
INLINE Vec at_most(Vec v, Vec limit) { return _mm256_min_ps(limit, v); }
INLINE Vec at_least(Vec v, Vec limit) { return _mm256_max_ps(limit, v); }
#else
INLINE Vec at_most(Vec v, Vec limit) { return limit < v ? limit : v; }
INLINE Vec at_least(Vec v, Vec limit) { return limit > v ? limit : v; }
#endif

// Lane i of the result is lane `Source::of(i)` of `a` and `b` laid end to end.
template <typename Source, int... Lane>
INLINE Vec shuffle(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Source::of(Lane)...);
#else
  return __builtin_shuffle(a, b, Bits{Source::of(Lane)...});
#endif
}

template <typename Source>
INLINE Vec shuffle(Vec a, Vec b) {
  return shuffle<Source>(a, b, std::make_integer_sequence<int, kLanes>{});
}

template <int Distance>
struct Partner {
  static constexpr int of(int lane) { return lane ^ Distance; }
};

template <int Half>
struct Interleave {
  static constexpr int of(int lane) { return lane / 2 + Half * kLanes / 2 + lane % 2 * kLanes; }
};

template <int Distance = kLanes / 2>
INLINE float sum_lanes(Vec v) {
  v += shuffle<Partner<Distance>>(v, v);
  if constexpr (Distance > 1) return sum_lanes<Distance / 2>(v);
  return v[0];
}

// Within each group of four lanes: `Run` lanes of `a`, then as many of `b`, from the `Half` given.
template <int Run, int Half>
struct Alternate {
  static constexpr int of(int lane) {
    return lane / 4 * 4 + 2 * Half + (Run == 1 ? lane % 4 / 2 : lane % 2) + lane / Run % 2 * kLanes;
  }
};

// The first four lanes are the sums of the four vectors' lanes.
INLINE Vec sum_lanes_of_four(const Vec (&v)[4]) {
  const Vec first = shuffle<Alternate<1, 0>>(v[0], v[1]) + shuffle<Alternate<1, 1>>(v[0], v[1]);
  const Vec second = shuffle<Alternate<1, 0>>(v[2], v[3]) + shuffle<Alternate<1, 1>>(v[2], v[3]);
  Vec sums = shuffle<Alternate<2, 0>>(first, second) + shuffle<Alternate<2, 1>>(first, second);
  if constexpr (kLanes > 4) sums += shuffle<Partner<4>>(sums, sums);
  if constexpr (kLanes > 8) sums += shuffle<Partner<8>>(sums, sums);
  return sums;
}

INLINE void transpose_square(const float* from, int64_t from_stride, float* to, int64_t to_stride) {
  Vec rows[kLanes], mixed[kLanes];
  UNROLL for (int i = 0; i < kLanes; ++i)
    rows[i] = load(from + i * from_stride);
  UNROLL for (int round = 0; round < __builtin_ctz(kLanes); ++round) {
    UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      mixed[2 * i] = shuffle<Interleave<0>>(rows[i], rows[i + kLanes / 2]);
      mixed[2 * i + 1] = shuffle<Interleave<1>>(rows[i], rows[i + kLanes / 2]);
    }
    UNROLL for (int i = 0; i < kLanes; ++i)
      rows[i] = mixed[i];
  }
  UNROLL for (int i = 0; i < kLanes; ++i)
    store(to + i * to_stride, rows[i]);
}

// A mask of the first `count` lanes.
INLINE Bits first_lanes(int64_t count) {
  Bits lanes;
  UNROLL for (int lane = 0; lane < kLanes; ++lane)
    lanes[lane] = lane;
  return lanes < int32_t(count);
}

// A bit for each lane that is not zero.
INLINE uint64_t nonzero_lanes(Bits v) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask((__m512i)v, (__m512i)v);
#elif defined(__AVX2__) && !defined(EMULATE_WIDE_LANES)
  return _mm256_movemask_ps((__m256)(v != 0));
#else
  uint64_t mask = 0;
  UNROLL for (int lane = 0; lane < kLanes; ++lane)
    mask |= uint64_t{v[lane] != 0} << lane;
  return mask;
#endif
}

// A bit for each of 16 numbers that is not zero.
INLINE uint64_t nonzeros_of_16(const float* x) {
  uint64_t mask = 0;
  UNROLL for (int i = 0; i < 16; i += kLanes)
    mask |= nonzero_lanes((Bits)load(x + i)) << i;
  return mask;
}

INLINE uint64_t nonzeros_of_16(const uint8_t* x) {
#if defined(__x86_64__)
  const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(x));
  return _mm_movemask_epi8(_mm_cmpeq_epi8(bytes, __m128i{})) ^ 0xffff;
#else
  uint64_t mask = 0;
  UNROLL for (int i = 0; i < 16; ++i)
    mask |= uint64_t{x[i] != 0} << i;
  return mask;
#endif
}

}  // namespace
