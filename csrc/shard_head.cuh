// The verdict on a sharded row: the device's copy of src/backend/shards/head.rs. All threads call each
// function.
#pragma once

#include "row_checks.cuh"
#include "shard_row.cuh"

namespace logitguard {

// What a rank finds in its part of a raw row. Its probes follow it.
struct Head {
  logitguard_verdict verdict;
  // The level of its greatest finite value, or that of -inf.
  uint32_t top;
  // The last five are set only under row checks.
  uint8_t is_flat, is_all_zeros, is_dead, unused;
  uint32_t leading, trailing;
};
static_assert(sizeof(Head) == 8 * kVerdictWords, "the host plans that much");

DEVICE uint32_t probes_before(uint32_t id, uint32_t vocabulary) {
  return (2 * kProbes * id + vocabulary - 1) / (2 * vocabulary);
}

// Writes all of this rank's head but its keys. On the way it passes each value to `take(place, value)`.
template <class Take>
DEVICE void write_head(Partials& partials, const Shard& shard, bool checks, Take take) {
  const uint32_t width = shard.width(), vocabulary = shard.vocabulary();
  uint32_t nans = 0, has_inf = 0, top = kLevelOfMinusInf, least = UINT32_MAX;
#pragma unroll 8
  for (uint32_t i = threadIdx.x; i < width; i += kStepThreads) {
    const float value = shard.raw.at_id(i);
    nans += value != value, has_inf |= value == plus_inf();
    top = max(top, level_of(sound(value))), least = min(least, level_of(sound(value)));
    take(i, sound(value));
  }
  Head head = {{block_count(partials, nans), block_max(partials, has_inf)},
               block_max(partials, top),
               0,
               0,
               0,
               0,
               0,
               0};
  const uint32_t from = probes_before(shard.first, vocabulary),
                 to = probes_before(shard.first + width, vocabulary);
  if (checks) {
    head.is_flat = ~block_max(partials, ~least) == head.top && head.top != kLevelOfMinusInf;
    head.is_all_zeros = head.is_flat && head.top == kZeroLevel;
    const Declared declared = {shard.args.sample.zero_ids, shard.first};
    const auto zeros = [&](uint32_t place, int32_t step) {
      return count_zeros(shard.raw, declared, place, step, width);
    };
    head.leading = zeros(0, 1), head.trailing = zeros(width - 1, -1);
#pragma unroll 1
    for (uint32_t probe = from; probe < to && !head.is_dead; probe++) {
      const uint32_t place = probe_id(probe, vocabulary) - shard.first;
      head.is_dead = shard.raw.at_id(place) == 0.0f && !declared.has(place) &&
                     zeros(place - 1, -1) + zeros(place, 1) >= divide_up(vocabulary, kDeadParts);
    }
  }
  if (threadIdx.x == 0) *reinterpret_cast<Head*>(shard.sent(kHeads)) = head;
  if (threadIdx.x < to - from) {
    reinterpret_cast<float*>(shard.sent(kHeads) + kVerdictWords)[threadIdx.x] =
        sound(shard.raw.at_id(probe_id(from + threadIdx.x, vocabulary) - shard.first));
  }
}

// A set of ranks.
struct Ranks {
  uint64_t low = 0, high = 0;

  DEVICE void add(uint32_t rank, bool is_in) { (rank < 64 ? low : high) |= uint64_t(is_in) << rank % 64; }
  DEVICE void add(const Ranks& more) { low |= more.low, high |= more.high; }
};

// Merges the heads into the row's verdict, raw maximum and witness, less its logit. Returns who is to blame.
DEVICE Ranks read_heads(const Shard& shard, bool checks, ShardRow& row) {
  const uint32_t vocabulary = shard.vocabulary(), needed = divide_up(vocabulary, kDeadParts);
  Ranks all, corrupt, dead, in_run;
  uint32_t top = kLevelOfMinusInf, least = UINT32_MAX, run = 0;
  bool is_flat = checks;
  row.verdict = {0, 0};
#pragma unroll 1
  for (uint32_t rank = 0; rank < shard.args.ranks; rank++) {
    all.add(rank, true);
    if (shard.args.starts[rank] == shard.args.starts[rank + 1]) continue;
    const Head head = *reinterpret_cast<const Head*>(shard.received(kHeads, rank));
    row.verdict.nan_count += head.verdict.nan_count, row.verdict.has_inf |= head.verdict.has_inf;
    corrupt.add(rank, head.verdict.nan_count | head.verdict.has_inf);
    top = max(top, head.top), least = min(least, head.top), is_flat &= head.is_flat;
    run += head.leading;
    in_run.add(rank, head.leading > 0);
    dead.add(rank, head.is_dead || head.trailing >= needed);
    if (run >= needed) dead.add(in_run);
    if (!head.is_all_zeros) run = head.trailing, in_run = {}, in_run.add(rank, run > 0);
  }
  const auto probe = [&](uint32_t number) {
    const uint32_t rank = shard.owner(probe_id(number, vocabulary));
    const float* values = reinterpret_cast<const float*>(shard.received(kHeads, rank) + kVerdictWords);
    return values[number - probes_before(shard.args.starts[rank], vocabulary)];
  };
  row.raw_max = value_at(top);
  row.witness = Probes{probe(lane_index()), probe(lane_index() + kWarp)}.witness(0.0f);
  if (row.verdict.nan_count | row.verdict.has_inf) return corrupt;
  is_flat &= least == top;
  row.witness.flaw = is_flat ? LOGITGUARD_FLAT : dead.low | dead.high ? LOGITGUARD_DEAD : LOGITGUARD_SOUND;
  return is_flat ? all : dead;
}

}  // namespace logitguard
