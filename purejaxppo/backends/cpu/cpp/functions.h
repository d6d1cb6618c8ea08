// Elementary functions of a vector, to about float32's precision. Each propagates a NaN.
#pragma once

#include "simd.h"

namespace {

constexpr float kLn2 = 0.693147181f, kLogRootTwoPi = 0.918938533f;

// A minimax fit of x P(x^2) / Q(x^2). Its relative error in float32 is below 5e-7.
INLINE Vec tanh(Vec x) {
  // Past the fitted range the quotient grows with x, and is then clipped to exactly 1.
  const Vec y = at_most(x * x, splat(8.7f * 8.7f));
  const Vec p =
      (((1.39620804e-08f * y + 2.10437611e-05f) * y + 3.52193858e-03f) * y + 1.34032145e-01f) * y +
      1;
  const Vec q =
      (((8.02389422e-07f * y + 3.32875672e-04f) * y + 2.59772260e-02f) * y + 4.67365384e-01f) * y +
      1;
  return at_least(at_most(x * p / q, splat(1)), splat(-1));
}

// e^r - 1 by its Taylor series, for |r| up to ln(2) / 2.
INLINE Vec small_expm1(Vec r) {
  const Vec tail = (((r * (1.f / 5040) + 1.f / 720) * r + 1.f / 120) * r + 1.f / 24) * r + 1.f / 6;
  return r + r * r * (tail * r + 0.5f);
}

// e^x = 2^n e^r, where n is x / ln(2) rounded. A subnormal result is flushed to 0.
INLINE Vec exp(Vec x) {
  constexpr float kRounder = 1.5f * (1 << 23);  // adding it leaves an integer in the low bits
  constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;  // n * high is exact
  const Vec bounded = at_most(at_least(x, splat(-88)), splat(89));
  const Vec shifted = bounded * (1 / kLn2) + kRounder, n = shifted - kRounder;
  const Vec power = (Vec)((((Bits)shifted + 127) & 0xff) << 23);
  return power * (1 + small_expm1(bounded - n * kLn2High - n * kLn2Low));
}

INLINE Vec expm1(Vec x) { return x * x < kLn2 * kLn2 / 4 ? small_expm1(x) : exp(x) - 1; }

// For a positive normal x = 2^n m with m near 1, by the series of 2 atanh((m - 1) / (m + 1)).
INLINE Vec log(Vec x) {
  const Bits n = (((Bits)x & 0x7fffffff) - (Bits)splat(0.70710678f)) >> 23;
  const Vec m = (Vec)((Bits)x - n * (1 << 23)), s = (m - 1) / (m + 1), y = s * s;
  const Vec series = (((y * (2.f / 9) + 2.f / 7) * y + 2.f / 5) * y + 2.f / 3) * y + 2;
  return __builtin_convertvector(n, Vec) * kLn2 + s * series + (x - x);
}

INLINE Vec sigmoid(Vec x) { return 0.5f + 0.5f * tanh(0.5f * x); }

// log(1 + x) for x from 0 to 1. The quotient makes up for the rounding of the sum.
INLINE Vec log1p(Vec x) {
  const Vec sum = 1 + x;
  return sum == 1 ? x : log(sum) * x / (sum - 1);
}

INLINE Vec abs(Vec x) { return (Vec)((Bits)x & 0x7fffffff); }

// The logarithm of the gamma function, and its first two derivatives.
struct LogGamma {
  Vec value, digamma, trigamma;
};

// For x of 1 or more: Stirling's series at x + 4, and then four steps of the recurrence back.
INLINE LogGamma log_gamma(Vec x) {
  const Vec z = x + 4, log_z = log(z), r = 1 / z, r2 = r * r;
  Vec product = splat(1), inverses{}, squares{};
  UNROLL for (int k = 0; k < 4; ++k) {
    const Vec factor = x + float(k), inverse = 1 / factor;
    product *= factor * r, inverses += inverse, squares += inverse * inverse;
  }
  const Vec series = r * (1.f / 12 - r2 * (1.f / 360 - r2 * (1.f / 1260)));
  return {(x - 0.5f) * log_z - z + kLogRootTwoPi + series - log(product),
          log_z - 0.5f * r - r2 * (1.f / 12 - r2 * (1.f / 120 - r2 * (1.f / 252))) - inverses,
          r + r2 * (0.5f + r * (1.f / 6 - r2 * (1.f / 30 - r2 * (1.f / 42)))) + squares};
}

}  // namespace
