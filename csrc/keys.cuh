// The order of values: the device's copy of src/base/arith/key.rs, packed into 52 bits.
#pragma once

#include "block.cuh"

namespace logitguard {

// A level numbers the floats in ascending order without gaps, with one number for both zeros.
constexpr uint32_t kZeroLevel = 0x80000000u;
constexpr uint32_t kLevelOfMinusInf = kZeroLevel - 0x7f800000u;
constexpr uint32_t kLowestFiniteLevel = kLevelOfMinusInf + 1;
// Below every value: the level of NaN, which stands for all that can never be picked.
constexpr uint32_t kAbsentLevel = 0;

DEVICE float absent() { return __uint_as_float(0x7fc00000u); }
DEVICE float plus_inf() { return __uint_as_float(0x7f800000u); }
DEVICE float minus_inf() { return __uint_as_float(0xff800000u); }

DEVICE uint32_t level_of(float value) {
  const uint32_t bits = __float_as_uint(value), magnitude = bits & ~kZeroLevel;
  if (magnitude > 0x7f800000u) return kAbsentLevel;
  return bits == magnitude ? kZeroLevel + magnitude : kZeroLevel - magnitude;
}

DEVICE float value_at(uint32_t level) {
  return __uint_as_float(level >= kZeroLevel ? level - kZeroLevel : (kZeroLevel - level) | kZeroLevel);
}

// A level, then 20 bits that break ties. The greater key ranks first, and no two are equal.
using Key = uint64_t;
constexpr uint32_t kIdBits = 20;
constexpr uint32_t kIdMask = (1u << kIdBits) - 1;

// No value has this key.
constexpr Key kNoKey = 0;

DEVICE Key make_key(uint32_t level, uint32_t tie_breaker) { return Key(level) << kIdBits | tie_breaker; }
DEVICE Key first_key_at(uint32_t level) { return make_key(level, 0); }
DEVICE Key last_key_at(uint32_t level) { return make_key(level, kIdMask); }
DEVICE uint32_t key_level(Key key) { return uint32_t(key >> kIdBits); }
DEVICE float key_value(Key key) { return value_at(key_level(key)); }
DEVICE uint32_t key_tie_breaker(Key key) { return uint32_t(key) & kIdMask; }

// The same token under a key by which the lower id ranks first.
DEVICE Key by_id(uint32_t id, uint32_t level) { return Key(id ^ kIdMask) << 32 | level; }
DEVICE uint32_t by_id_id(Key key) { return uint32_t(key >> 32) ^ kIdMask; }
DEVICE uint32_t by_id_level(Key key) { return uint32_t(key); }

}  // namespace logitguard
