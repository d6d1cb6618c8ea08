// Vectors as wide as the target allows, in the vector extension that GCC and Clang share.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

namespace {

// A tile of kTileRows by kTileVectors, with its operands, just fills the vector registers.
constexpr int kTileRows = 6;
#if defined(__AVX512F__)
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

// Both let a NaN in `v` through.
INLINE Vec at_most(Vec v, Vec limit) { return limit < v ? limit : v; }
INLINE Vec at_least(Vec v, Vec limit) { return limit > v ? limit : v; }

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

INLINE void transpose_square(const float* from, int64_t from_stride, float* to, int64_t to_stride) {
  Vec rows[kLanes], mixed[kLanes];
  UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = load(from + i * from_stride);
  UNROLL for (int round = 0; round < __builtin_ctz(kLanes); ++round) {
    UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      mixed[2 * i] = shuffle<Interleave<0>>(rows[i], rows[i + kLanes / 2]);
      mixed[2 * i + 1] = shuffle<Interleave<1>>(rows[i], rows[i + kLanes / 2]);
    }
    UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = mixed[i];
  }
  UNROLL for (int i = 0; i < kLanes; ++i) store(to + i * to_stride, rows[i]);
}

// A bit for each lane that is not zero.
INLINE uint64_t nonzero_lanes(Bits v) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask((__m512i)v, (__m512i)v);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)(v != 0));
#else
  const Bits bits = (v != 0) & Bits{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}

INLINE void widen(const uint8_t* __restrict from, float* __restrict to, int64_t size) {
  int64_t i = 0;
#if defined(__AVX512F__)
  for (; i + kLanes <= size; i += kLanes) {
    const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i));
    store(to + i, _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(bytes)));
  }
#endif
  for (; i < size; ++i) to[i] = from[i];
}

// `size` is a multiple of kLanes.
inline bool all_finite(const float* values, int64_t size) {
  Bits any{};
  for (int64_t i = 0; i < size; i += kLanes) any |= (Bits)(load(values + i) - load(values + i));
  return !nonzero_lanes(any);
}

// A minimax fit of x P(x^2) / Q(x^2). Its relative error in float32 is below 5e-7.
INLINE Vec tanh(Vec x) {
  // Past the fitted range the quotient grows with x, and is then clipped to exactly 1.
  const Vec y = at_most(x * x, splat(8.7f * 8.7f));
  const Vec p = (((1.39620804e-08f * y + 2.10437611e-05f) * y + 3.52193858e-03f) * y + 1.34032145e-01f) * y + 1;
  const Vec q = (((8.02389422e-07f * y + 3.32875672e-04f) * y + 2.59772260e-02f) * y + 4.67365384e-01f) * y + 1;
  return at_least(at_most(x * p / q, splat(1)), splat(-1));
}

}  // namespace
