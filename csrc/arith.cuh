// The device's copy of src/base/arith, with the same bits.
//
// Every float operation names its rounding, which also keeps the compiler from contracting it.
#pragma once

#include "keys.cuh"

namespace logitguard {

// The weight of a row's best token.
constexpr uint64_t kUnit = uint64_t(1) << 40;
constexpr float kLowestFloat = -0x1.fffffep127f;
constexpr float kLog2E = 0x1.715476p0f, kLn2 = 0x1.62e430p-1f;

DEVICE float saturate(float x) { return fminf(fmaxf(x, kLowestFloat), -kLowestFloat); }

// A positive normal number as `mantissa * 2^exponent`, with the mantissa nearest to 1.
struct Octaves {
  float mantissa, exponent;
};

DEVICE Octaves split_octaves(float x) {
  const float mantissa = __uint_as_float((__float_as_uint(x) & 0x007fffffu) | 0x3f800000u);
  const bool is_high = mantissa > 0x1.6a09e6p0f;
  return {is_high ? __fmul_rn(mantissa, 0.5f) : mantissa,
          __int2float_rn(int(__float_as_uint(x) >> 23) - 127 + is_high)};
}

// Of `above / below`.
DEVICE float twice_atanh(float above, float below) {
  const float s = __fdiv_rn(above, below), square = __fmul_rn(s, s);
  float series = __fmaf_rn(2.0f / 9.0f, square, 2.0f / 7.0f);
  series = __fmaf_rn(series, square, 2.0f / 5.0f);
  series = __fmaf_rn(series, square, 2.0f / 3.0f);
  return __fmul_rn(s, __fmaf_rn(series, square, 2.0f));
}

// For a positive normal x.
DEVICE float natural_log(float x) {
  const Octaves split = split_octaves(x);
  return __fmaf_rn(split.exponent, kLn2,
                   twice_atanh(__fsub_rn(split.mantissa, 1.0f), __fadd_rn(split.mantissa, 1.0f)));
}

DEVICE float log_of_total(uint64_t total) { return natural_log(__fmul_rn(__ull2float_rn(total), 0x1p-40f)); }

// A weight, or the sum of up to 2,048, as `high * 2^20 + low`. Two 32-bit words add and cross a warp
// faster than one of 64 bits.
struct Weight {
  uint32_t high = 0;
  int32_t low = 0;

  DEVICE void operator+=(const Weight& other) {
    high += other.high;
    low += other.low;
  }
  DEVICE uint64_t value() const { return (uint64_t(high) << 20) + uint64_t(int64_t(low)); }
};

// The halvings below the best token's weight at which Softmax::reach lies, and a weight rounds to zero.
constexpr uint32_t kOctavesInReach = 42;

struct Softmax {
  float max, temperature, scale, reach;

  DEVICE static Softmax at_temperature_one(float max) {
    return {max, 1.0f, kLog2E, -float(kOctavesInReach) / kLog2E};
  }

  // From `reach` to zero, for a value that is at most `max` or is absent.
  DEVICE float distance(float value) const { return fmaxf(__fsub_rn(value, max), reach); }

  DEVICE Weight weight_at(float distance) const {
    constexpr float kRound = 12582912.0f + 127.0f + 40.0f;
    const float rounded = __fmaf_rn(distance, scale, kRound);
    const float fraction = __fmaf_rn(distance, scale, __fsub_rn(kRound, rounded));
    float power = __fmaf_rn(0.0013264727f, fraction, 0.009671513f);
    power = __fmaf_rn(power, fraction, 0.055507336f);
    power = __fmaf_rn(power, fraction, 0.24022242f);
    power = __fmaf_rn(power, fraction, 0.693147f);
    power = __fmaf_rn(power, fraction, 1.0f);
    const float octave = __uint_as_float(__float_as_uint(rounded) << 23);
    // Rounds `power * octave` to an integer without a conversion to 64 bits, which is slow on most
    // cards. Floats near kCoarse are 2^20 apart, so adding it rounds to a multiple of that. Floats near
    // kFine are 1 apart, so adding it rounds what is left.
    constexpr float kCoarse = 0x1p43f, kFine = 0x1.8p23f;
    const float coarse = __fmaf_rn(power, octave, kCoarse);
    const float fine = __fmaf_rn(power, octave, __fsub_rn(kCoarse + kFine, coarse));
    return {__float_as_uint(coarse) - __float_as_uint(kCoarse), __float_as_int(fine) - __float_as_int(kFine)};
  }

  DEVICE uint64_t weight(float value) const { return weight_at(distance(value)).value(); }

  // The weight times the halvings below the maximum. A weight has no more digits than a float, so the first
  // conversion is exact.
  DEVICE uint64_t moment(float value) const {
    return __float2ull_rn(__fmul_rn(__ull2float_rn(weight(value)), -__fmul_rn(distance(value), scale)));
  }

  // No value under this level has any weight. It is one level down, to allow for rounding.
  DEVICE uint32_t lowest_level() const { return level_of(__fadd_rn(max, reach)) - 1; }

  // No value under this level weighs `weight` or more.
  DEVICE uint32_t lighter_than(uint64_t weight) const {
    if (weight == 0) return kLowestFiniteLevel;
    const uint32_t bits = min(63 - __clzll(weight), 40);
    return level_of(__fsub_rn(max, __fdiv_rn(__uint2float_rn(kOctavesInReach - bits), scale))) - 1;
  }

  DEVICE float logprob(float value, uint64_t total) const {
    return fmaxf(__fsub_rn(__fdiv_rn(__fsub_rn(value, max), temperature), log_of_total(total)), kLowestFloat);
  }
};

DEVICE float entropy_of(uint64_t total, uint64_t moment) {
  return __fadd_rn(log_of_total(total),
                   __fmul_rn(__fdiv_rn(__ull2float_rn(moment), __ull2float_rn(total)), kLn2));
}

// The sums behind a standard deviation. The sum of the squares is `high * 2^32 + low`.
struct Spread {
  static constexpr float kFurthest = 1e4f, kSteps = 1 << 17;
  uint64_t count, sum, low, high;

  // For a value that is at most `max` or is absent.
  DEVICE void add(float max, float value) {
    const float distance = __fsub_rn(max, value);
    const uint64_t steps = __float2uint_rz(distance <= kFurthest ? __fmul_rn(distance, kSteps) : 0.0f);
    count += distance <= kFurthest;
    sum += steps;
    low += uint32_t(steps * steps);
    high += steps * steps >> 32;
  }

  DEVICE float deviation() const {
    // The count times the squares, less the square of the sum, in two words. No count exceeds 2^20.
    const uint64_t upper = high + (low >> 32), from_upper = count * upper << 32;
    const uint64_t product = from_upper + count * uint32_t(low), square = sum * sum;
    const uint64_t top =
        __umul64hi(count << 32, upper) + (product < from_upper) - __umul64hi(sum, sum) - (product < square);
    const float scaled = __fmaf_rn(__ull2float_rn(top), 0x1p64f, __ull2float_rn(product - square));
    return __fdiv_rn(__fsqrt_rn(scaled), __fmul_rn(__ull2float_rn(count), kSteps));
  }
};

// The least weight that is at least a 64-bit `share` of `total`, and at least 1.
DEVICE uint64_t share_of(uint64_t share, uint64_t total) {
  const uint64_t need = __umul64hi(share, total) + (share * total != 0);
  return need > 0 ? need : 1;
}

// Philox4x32-10. The `stream` is 0 for a draw, and 1 for XTC's coin.
DEVICE uint64_t random_word(uint64_t seed, uint32_t position, uint32_t redraws, uint32_t child_index,
                            uint32_t stream = 0) {
  uint32_t a = position, b = redraws, c = child_index, d = stream;
  uint32_t key_low = uint32_t(seed), key_high = uint32_t(seed >> 32);
#pragma unroll 2
  for (uint32_t round = 0; round < 10; round++) {
    const uint64_t first = uint64_t(0xd2511f53u) * a, second = uint64_t(0xcd9e8d57u) * c;
    a = uint32_t(second >> 32) ^ b ^ key_low;
    b = uint32_t(second);
    c = uint32_t(first >> 32) ^ d ^ key_high;
    d = uint32_t(first);
    key_low += 0x9e3779b9u;
    key_high += 0xbb67ae85u;
  }
  return uint64_t(b) << 32 | a;
}

}  // namespace logitguard
