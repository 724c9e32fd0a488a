// Integer and floating-point intrinsics, with the device's results where the host's differ.
#pragma once

#include <math.h>

#include <cstdint>
#include <type_traits>

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __popcll(unsigned long long bits) { return __builtin_popcountll(bits); }
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
inline int __clzll(long long bits) { return bits ? __builtin_clzll(bits) : 64; }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __ffsll(long long bits) { return __builtin_ffsll(bits); }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t{a} * b >> 32; }

inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return (uint64_t{high} << 32 | low) >> (shift & 31);
}

inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }

namespace simt {

// As in CUDA, a signed and an unsigned operand are compared as unsigned.
template <typename A, typename B>
using CommonInteger = std::enable_if_t<std::is_integral_v<decltype(A{} + B{})>, decltype(A{} + B{})>;

// The device has one NaN for results, where x86 keeps payloads and makes negative ones.
inline float canonical_nan() { return __uint_as_float(0x7fffffff); }
inline float canonical(float value) { return __builtin_expect(value != value, 0) ? canonical_nan() : value; }

// libm's versions are calls, and may return either zero. The device puts -0 below +0.
inline float max_number(float a, float b) {
  if (__builtin_expect(__builtin_islessgreater(a, b), 1)) return a > b ? a : b;
  if (a == b) return __uint_as_float(__float_as_uint(a) & __float_as_uint(b));
  return canonical(a == a ? a : b);
}

// PTX's max.NaN.
inline float max_or_nan(float a, float b) { return a != a || b != b ? canonical_nan() : max_number(a, b); }

inline float min_number(float a, float b) {
  if (__builtin_expect(__builtin_islessgreater(a, b), 1)) return a < b ? a : b;
  if (a == b) return __uint_as_float(__float_as_uint(a) | __float_as_uint(b));
  return canonical(a == a ? a : b);
}

}  // namespace simt

#define fmaxf simt::max_number
#define fminf simt::min_number

template <typename A, typename B, typename T = simt::CommonInteger<A, B>>
T min(A a, B b) {
  return T(a) < T(b) ? T(a) : T(b);
}

template <typename A, typename B, typename T = simt::CommonInteger<A, B>>
T max(A a, B b) {
  return T(a) > T(b) ? T(a) : T(b);
}

inline float __fadd_rn(float a, float b) { return simt::canonical(a + b); }
inline float __fsub_rn(float a, float b) { return simt::canonical(a - b); }
inline float __fmul_rn(float a, float b) { return simt::canonical(a * b); }
inline float __fdiv_rn(float a, float b) { return simt::canonical(a / b); }
inline float __fsqrt_rn(float a) { return simt::canonical(__builtin_sqrtf(a)); }
inline float __fmaf_rn(float a, float b, float c) { return simt::canonical(__builtin_fmaf(a, b, c)); }

inline float __int2float_rn(int value) { return value; }
inline float __uint2float_rn(unsigned value) { return value; }
inline float __ull2float_rn(unsigned long long value) { return value; }

// These saturate, where a C++ cast is undefined.
inline unsigned __float2uint_rz(float value) {
  if (!(value > 0)) return 0;
  return value >= 0x1p32f ? ~0u : static_cast<unsigned>(value);
}

inline unsigned long long __float2ull_rn(float value) {
  if (value != value) return 1ull << 63;
  if (value <= 0) return 0;
  if (value >= 0x1p64f) return ~0ull;
  return __builtin_rintf(value);
}
