// The device's copy of src/base/arith/gumbel.rs, with the same bits, and a block's choice of the winner.
#pragma once

#include "arith.cuh"

namespace logitguard {

// Read as a number, a float's bits are a logarithm in base 2 that is at most 0.09 too low.
DEVICE float rough_log2(float x) { return __fmaf_rn(__uint2float_rn(__float_as_uint(x)), 0x1p-23f, -127.0f); }

struct Noise {
  static constexpr uint32_t kLaneBits = 6, kLanes = 1u << kLaneBits, kGroupsAt = 1u << 20,
                            kLuckyAt = 2u << 20;
  uint32_t offset, flips;

  DEVICE explicit Noise(uint64_t random) : offset(uint32_t(random)), flips(uint32_t(random >> 32)) {}

  DEVICE uint32_t bits(uint32_t index) const {
    uint32_t x = index + offset;
    x = ((x ^ x >> 17) * 0xed5ad4bbu) ^ flips;
    x = (x ^ x >> 11) * 0xac4c1b51u;
    return (x ^ x >> 15) * 0x31848babu;
  }

  // The token with the least exponential in the group of `id`.
  DEVICE uint32_t lucky_beside(uint32_t id) const {
    return id / kLanes * kLanes + (bits(kLuckyAt + id / kLanes) >> (32 - kLaneBits));
  }

  // Upper bounds on -log2 E: for a token that is not lucky, for all in the group of `id`, and for any token.
  DEVICE float lead(uint32_t index) const {
    return __fmaf_rn(__uint2float_rn(__float_as_uint(__uint2float_rn(bits(index) >> 1))), -0x1p-23f, 158.01f);
  }
  DEVICE float group_lead(uint32_t id) const { return __fadd_rn(lead(kGroupsAt + id / kLanes), kLaneBits); }
  DEVICE float token_lead(uint32_t id) const { return id == lucky_beside(id) ? group_lead(id) : lead(id); }

  DEVICE static float exponential(uint32_t bits) {
    const bool is_small = bits < 1u << 30;
    const float unit = __fmaf_rn(__uint2float_rn(is_small ? bits : ~bits), 0x1p-32f, 0x1p-33f);
    // Both ways share the division and the series, so that a warp does not part.
    const Octaves split = split_octaves(unit);
    const float series = twice_atanh(is_small ? unit : __fsub_rn(split.mantissa, 1.0f),
                                     is_small ? __fsub_rn(2.0f, unit) : __fadd_rn(split.mantissa, 1.0f));
    return is_small ? series : -__fmaf_rn(split.exponent, kLn2, series);
  }

  // ln E.
  DEVICE float log(uint32_t id) const {
    const float least = __fmul_rn(exponential(bits(kGroupsAt + id / kLanes)), 1.0f / kLanes);
    const float own = exponential(bits(id));
    return natural_log(id == lucky_beside(id) ? least : __fadd_rn(least, own));
  }
};

// A token in the race. The score is the levels of x - T ln E and of its rounding error; 0 stands for no
// token.
struct Entrant {
  uint64_t score = 0;
  Key key = kNoKey;

  DEVICE static Entrant of(Key key, float temperature, float log) {
    const float value = key_value(key), noise = -__fmul_rn(temperature, log);
    const float sum = __fadd_rn(value, noise), part = __fsub_rn(sum, value);
    const float error = __fadd_rn(__fsub_rn(value, __fsub_rn(sum, part)), __fsub_rn(noise, part));
    return {uint64_t(level_of(sum)) << 32 | level_of(error), key};
  }

  DEVICE bool beats(const Entrant& other) const {
    return score != other.score ? score > other.score : key_tie_breaker(key) > key_tie_breaker(other.key);
  }
};

// The key of the best of the threads' entrants. All threads call it, and it ends in a barrier.
DEVICE Key winner_of(Partials& partials, const Entrant& own) {
  const bool is_best = block_max_wide(partials, own.score) == own.score;
  const uint64_t by_tie =
      block_max_wide(partials, is_best ? uint64_t(key_tie_breaker(own.key)) << 32 | key_level(own.key) : 0);
  return make_key(uint32_t(by_tie), uint32_t(by_tie >> 32));
}

}  // namespace logitguard
