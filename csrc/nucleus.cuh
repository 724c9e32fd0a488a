// top_p without top_k, however wide the nucleus is.
//
// The weighing's bins show in which narrow band of values the cut lies. One pass, over the groups that
// reach the band, weighs what lies above it by strip, and counts what lies in it. If the band's tokens
// all tie, as they mostly do in a row of 16-bit values, those counts show where the cut falls among them.
// Otherwise they are listed. All threads call each function.
#pragma once

#include "draw.cuh"

namespace logitguard {

// The levels from `low` to `high`.
struct Levels {
  uint32_t low, high;
};

// Fills the bins, by strip, with the weight above `band` and the count within it, and if it `lists`, gathers
// those within. Returns the levels that they really span.
template <class Block>
DEVICE Levels split_at(Block& block, const Softmax& softmax, Levels band, bool lists) {
  const float least = value_at(band.low), most = value_at(band.high);
  const bool has_inf = block.view.has_inf;
  const auto row = block.view.row;
  const auto key_at = block.keys();
  float lowest = absent(), highest = absent();
  // Adds a value's weight to `above`, or says that it lies within.
  const auto is_within = [&](float value, Weight& above) {
    // What lies above the band is in reach, as the band has some weight.
    above += softmax.weight_at(value > most ? __fsub_rn(value, softmax.max) : softmax.reach);
    const bool within = value >= least && !(value > most);
    if (within) lowest = fminf(lowest, value), highest = fmaxf(highest, value);
    return within;
  };
  const auto note = [&](uint32_t position, uint32_t within, auto key_of) {
    if (within != 0) atomicAdd(&block.bins.count[position / kStrip], uint32_t(__popc(within)));
    if (lists) append(block, within, key_of);
  };
  // for_logits has a barrier before anything is added.
  block.bins.template clear<Block::kThreads>();
  if (threadIdx.x == 0) block.listed = 0;
  for_logits(
      block, row.groups(), band.low,
      [&](uint32_t position, float value) {
        Weight above;
        note(position, is_within(value, above), [&](uint32_t) { return key_at(position, value); });
        if (value > most) block.bins.add(position / kStrip, above.value());
      },
      [&](uint32_t position, Logits& logits, uint32_t shown) {
        if (has_inf) logits.keep_between(kLowestFloat, -kLowestFloat);
        logits.keep(shown);
        Weight above;
        uint32_t within = 0;
#pragma unroll
        for (uint32_t i = 0; i < Logits::kCount; i++) {
          if (is_within(logits.at[i], above)) within |= 1u << i;
        }
        add_to_strip(block.bins, position, above);
        note(position, within,
             [&](uint32_t i) { return key_at(position + i, row.at_position(position + i)); });
      });
  // Negated, the lowest is the greatest, and a thread that found none still has the absent level.
  return {level_of(-value_at(block_max(block.partials, level_of(-lowest)))),
          block_max(block.partials, level_of(highest))};
}

// Keeps what lies above `level`, and the first ties at it, in id order, that weigh `need`. The bins hold the
// weights of the former and the counts of the latter.
template <class Block>
DEVICE Strips<Block> keep_ties(Block& block, const Softmax& softmax, uint32_t level, uint64_t need) {
  const uint64_t each = softmax.weight(value_at(level));
  typename Block::Own ties;
#pragma unroll
  for (uint32_t i = 0; i < ties.kCount; i++) ties.worth[i] = block.bins.count[ties.bin(i)] * each;
  const Prefix prefix = block_prefix(block.partials, ties.sum());
  // The strip that the cut falls in, if it falls among the ties.
  Crossing strip = {kBins, 0};
  Reached last = {need <= prefix.total ? first_key_at(level) : kNoKey, 0};
  if (need + each <= prefix.total) {
    strip = find_crossing(block.partials, ties, prefix.before, need);
    last = walk(block, softmax, strip, first_key_at(level), last_key_at(level));
  }
  Strips<Block> kept = {last.key, block.bins.template own<Block::kThreads>()};
#pragma unroll
  for (uint32_t i = 0; i < ties.kCount; i++) {
    const uint32_t bin = ties.bin(i);
    kept.weights.worth[i] += bin < strip.bin ? block.bins.count[bin] * each : bin == strip.bin ? last.sum : 0;
  }
  return kept;
}

// The shortest ranked prefix from `floor` up that has the request's share of the weight, given that weight
// `by_band`. Its cut is kNoKey if an invariant broke.
template <class Block>
DEVICE Strips<Block> nucleus(Block& block, const Top& top, const Softmax& softmax, uint32_t floor,
                             const typename Block::Own& by_band) {
  const uint64_t share = block.view.request.filter.share;
  const Prefix prefix = block_prefix(block.partials, by_band.sum());
  const uint64_t need = share_of(share, prefix.total);
  const uint32_t bin = find_crossing(block.partials, by_band, prefix.before, need).bin;
  const Bands bands(softmax, share, block.view.row.length());
  Levels band = {max(floor, bands.edge(softmax, bin, -1.0f)), min(top.level, bands.edge(softmax, bin, 1.0f))};
  // The second round, if there is one, has a band of one level.
#pragma unroll 1
  for (uint32_t round = 0; round < 2; round++) {
    // A band that is narrower than the row's type can tell apart holds only ties, and changed values.
    const bool lists = band.high - band.low >= decltype(block.view.row)::Values::kLevelsApart;
    band = split_at(block, softmax, band, lists);
    const uint32_t listed = block.listed;
    const uint64_t above = block_sum(block.partials, block.bins.template own<Block::kThreads>().sum());
    if (band.high == kAbsentLevel || above >= need) break;
    if (band.low == band.high) return keep_ties(block, softmax, band.low, need - above);

    Band keys = {first_key_at(band.low), last_key_at(band.high), 0, need - above};
    keys.count = lists ? listed : gather(block, block.view.row.groups(), keys.low, keys.high);
    if (keys.count > block.capacity()) {
      note_path(block, kBuffered | kOverflowed);
      const Key cut = search(block, keys, Weighs{softmax});
      if (cut == kNoKey) break;
      band = {key_level(cut), key_level(cut)};
      continue;
    }
    note_path(block, kBuffered);
    Strips<Block> kept = {kNoKey, block.bins.template own<Block::kThreads>()};
    kept.cut = select_in_list(block, keys, Weighs{softmax});
    const auto within = weigh_strips(
        block, softmax, [&](auto take) { for_listed(block, keys.count, kept.cut, keys.high, take); });
#pragma unroll
    for (uint32_t i = 0; i < within.kCount; i++) kept.weights.worth[i] += within.worth[i];
    return kept;
  }
  return {};
}

}  // namespace logitguard
