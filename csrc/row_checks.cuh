// The checks for rows that are corrupt but finite, and a row's witness: the device's copy of
// src/backend/row_checks.rs and witness.rs, which explain them.
//
// Each warp works out the same answer by itself, so there is no barrier. Whole warps call each function.
#pragma once

#include "request.cuh"
#include "row.cuh"

namespace logitguard {

constexpr uint32_t kProbes = 2 * kWarp, kDeadParts = 16, kTelling = 16;
constexpr float kMasked = 1024.0f, kSteps = 1024.0f;

DEVICE uint32_t probe_id(uint32_t probe, uint32_t width) { return (2 * probe + 1) * width / (2 * kProbes); }

// A bit for each probe, where a lane has the probe with its number and the one a warp further.
DEVICE uint64_t probes_where(bool lower, bool upper) {
  return uint64_t(__ballot_sync(kAllLanes, upper)) << kWarp | __ballot_sync(kAllLanes, lower);
}

DEVICE float sound(float value) { return value < plus_inf() ? __fadd_rn(value, 0.0f) : minus_inf(); }

DEVICE uint64_t mix_probe(uint32_t probe, float value) {
  const uint32_t key = (2 * probe + 1) * 0x9e3779b9u, bits = __float_as_uint(value);
  return uint64_t(bits ^ key) * (__funnelshift_r(bits, bits, 16) + __funnelshift_r(key, key, 19));
}

// The two probes of a lane. Each is sound.
struct Probes {
  float lower, upper;

  // A bit for each probe that is unlike the one before it. The first is compared with itself.
  DEVICE uint64_t changes() const {
    const float before_lower = __shfl_up_sync(kAllLanes, lower, 1);
    const float before_upper =
        __shfl_sync(kAllLanes, lane_index() == kWarp - 1 ? lower : upper, lane_index() + kWarp - 1);
    return probes_where(lower != before_lower, upper != before_upper);
  }

  DEVICE logitguard_witness witness(float logit) const {
    const auto is_plain = [](float value) { return value > -kMasked && value < kMasked; };
    const auto steps = [&](float value) { return is_plain(value) ? int32_t(__fmul_rn(value, kSteps)) : 0; };
    const uint64_t plain = probes_where(is_plain(lower), is_plain(upper));
    const bool is_telling = uint32_t(__popcll(changes() & plain)) >= kTelling;
    const uint64_t hash = warp_sum(mix_probe(lane_index(), lower) + mix_probe(lane_index() + kWarp, upper));
    const int32_t sum = int32_t(__reduce_add_sync(kAllLanes, uint32_t(steps(lower) + steps(upper))));
    return {{uint32_t(hash) << 1 | is_telling, uint32_t(hash >> 31)}, logit, sum, LOGITGUARD_SOUND};
  }
};

// The ids that are declared to be zero, by their place in a row that begins at id `first`.
struct Declared {
  const uint32_t* bits;
  uint32_t first;

  DEVICE bool has(uint32_t place) const {
    return bits && bits[(first + place) / 32] >> (first + place) % 32 & 1;
  }
};

template <uint32_t kDtype>
OUT_OF_LINE bool is_all(const Row<kDtype> row, float level) {
  bool differs = false;
#pragma unroll 8
  for (uint32_t id = lane_index(); id < row.length(); id += kWarp) differs |= row.at_id(id) != level;
  return !__any_sync(kAllLanes, differs);
}

// Counts the undeclared zeros from `id` on, in steps of 1 or -1, until they end or are `enough`.
template <class Values>
DEVICE uint32_t count_zeros(const Values& row, const Declared& declared, uint32_t id, int32_t step,
                            uint32_t enough) {
  uint32_t count = 0, others = 0;
#pragma unroll 1
  for (id += step * lane_index(); others == 0 && count < enough; id += step * kWarp) {
    // An id below 0 has wrapped, and lies past the row too.
    const bool is_zero = id < row.length() && row.at_id(id) == 0.0f;
    others = __ballot_sync(kAllLanes, !is_zero);
    count += __popc(__ballot_sync(kAllLanes, is_zero && !declared.has(id)) & (others - 1) & ~others);
  }
  return count;
}

// `zeros` has a bit for each probe that is zero.
template <uint32_t kDtype>
OUT_OF_LINE bool is_dead(const Row<kDtype> row, const Declared declared, uint64_t zeros) {
  static_assert(kProbes / kDeadParts == 4, "a dead run holds four probes");
  const uint32_t width = row.length(), needed = divide_up(width, kDeadParts);
  const uint64_t counted = probes_where(!declared.has(probe_id(lane_index(), width)),
                                        !declared.has(probe_id(lane_index() + kWarp, width)));
  uint64_t firsts = zeros & zeros >> 1 & zeros >> 2 & zeros >> 3;
  firsts &= counted | counted >> 1 | counted >> 2 | counted >> 3;
#pragma unroll 1
  for (; firsts != 0; firsts &= firsts - 1) {
    const uint32_t from = probe_id(__ffsll(firsts) - 1, width);
    if (count_zeros(row, declared, from - 1, -1, needed) + count_zeros(row, declared, from, 1, needed) >=
        needed)
      return true;
  }
  return false;
}

// The witness of a row that has given `token`, or kNone. If the step `checks`, it says whether the row is
// flat or dead.
template <uint32_t kDtype>
DEVICE logitguard_witness probe_row(const Row<kDtype>& row, uint32_t token, bool checks,
                                    const uint32_t* zero_ids) {
  const uint32_t width = row.length(), lane = lane_index();
  const float lower = sound(row.at_id(probe_id(lane, width))),
              upper = sound(row.at_id(probe_id(lane + kWarp, width))),
              logit = sound(row.at_id(token == kNone ? probe_id(0, width) : token));
  logitguard_witness witness = Probes{lower, upper}.witness(logit);
  const uint64_t zeros = probes_where(lower == 0.0f, upper == 0.0f);
  const bool looks_flat = __all_sync(kAllLanes, lower == logit && upper == logit && logit > minus_inf());
  if (__builtin_expect(checks && (looks_flat || zeros != 0), false)) {
    if (looks_flat && is_all(row, logit))
      witness.flaw = LOGITGUARD_FLAT;
    else if (is_dead(row, {zero_ids, 0}, zeros))
      witness.flaw = LOGITGUARD_DEAD;
  }
  return witness;
}

// Whether a row with `witness`, which follows a history of `length` tokens, repeats the one with `last`.
DEVICE bool is_stale(const logitguard_witness& witness, const logitguard_fingerprint& last,
                     const uint32_t* history, uint32_t length) {
  return witness.fingerprint.low % 2 == 1 && witness.fingerprint.low == last.low &&
         witness.fingerprint.high == last.high && (length < 2 || history[length - 1] != history[length - 2]);
}

}  // namespace logitguard
