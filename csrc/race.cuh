// The Gumbel draw from more tokens than can be ranked. It reads only the groups that could hold the winner.
//
// Bounds are in octaves: halvings of the probability, counted from the best logit. The winner scores about
// the logarithm of the row's weight, so a bar is set a little under that. Only a group whose bound clears the
// bar is read, and only a token whose own bound clears it is scored. If no score does, the bar is lowered.
//
// All threads call each function, and each ends in a barrier.
#pragma once

#include "draw.cuh"

namespace logitguard {

// At this depth under the logarithm of the weight, the bar is too high for one row in 150.
constexpr float kBarDepth = 2.33f, kBarStep = 2.0f;
// No exponential reaches 2^5, so the best logit scores more than this.
constexpr float kLeastWinner = -5.0f;

// From the best logit that each thread looks after. Those weigh less than the row, so the bar errs low,
// unless a filter has dropped them.
template <class Block>
DEVICE float first_bar(Block& block, const Top& top, Key low, float scale) {
  const float octaves =
      __fmul_rn(__fsub_rn(value_at(min(top.own_level, top.level)), value_at(top.level)), scale);
  const float bits = __fmaf_rn(fmaxf(octaves, -32.0f), 0x1p23f, (127.0f + 16.0f) * 0x1p23f);
  const uint32_t weight =
      top.own_level < key_level(low) ? 0 : __float2uint_rz(__uint_as_float(__float2uint_rz(bits)));
  return __fsub_rn(rough_log2(__uint2float_rn(block_count(block.partials, weight))), 16.0f + kBarDepth);
}

// The winner among the keys from `low` up to the top. It is kNoKey if an invariant broke.
template <class Block>
OUT_OF_LINE Key race(Block& block, const Top top, Key low) {
  const Request& request = block.view.request;
  const Noise noise(draw_word(request));
  const auto row = block.view.row;
  const float most = value_at(top.level), scale = request.filter.scale;
  const auto bound = [&](float value, float lead) { return __fmaf_rn(__fsub_rn(value, most), scale, lead); };
  Entrant own;
#pragma unroll 1
  for (float bar = first_bar(block, top, low, scale); bar > kLeastWinner - kBarStep; bar -= kBarStep) {
    // It rises with the scores that this thread finds.
    float own_bar = bar;
    const auto consider = [&](uint32_t position, float value) {
      const Key key = block.keys()(position, value);
      const uint32_t id = position - row.begin;
      if (key < low || key > top.last_key() || !(bound(value, noise.token_lead(id)) >= own_bar)) return;
      const float log = noise.log(id);
      const Entrant entrant = Entrant::of(key, request.filter.temperature, log);
      if (entrant.beats(own)) own = entrant;
      own_bar = fmaxf(own_bar, bound(value, __fmul_rn(log, -kLog2E)));
    };
    const auto visit = [&](uint32_t position, Logits& logits, uint32_t shown) {
      // Before the row's start, this wraps.
      const uint32_t first = position - row.begin;
      uint32_t hits = 0;
#pragma unroll
      for (uint32_t i = 0; i < Logits::kCount; i++)
        hits |= uint32_t(bound(logits.at[i], noise.lead(first + i)) >= own_bar) << i;
#pragma unroll
      for (const uint32_t end : {first, first + Logits::kCount - 1}) {
        const uint32_t lucky = noise.lucky_beside(end) - first;
        if (lucky < Logits::kCount && row.holds(position + lucky)) hits |= 1u << lucky;
      }
      for_bits(hits & shown, [&](uint32_t i) { consider(position + i, row.at_position(position + i)); });
    };
    // Where the row does not begin at position 0, a group of positions overlaps two of ids.
    const auto can_win = [&](uint32_t group, uint32_t level) {
      float lead = noise.group_lead(group * kGroup);
      if (row.begin != 0) lead = fmaxf(lead, noise.group_lead(group * kGroup - 1));
      return bound(value_at(level), lead) >= bar;
    };
    for_logits(block, row.groups(), key_level(low), consider, visit, can_win);
    if (__syncthreads_or(own_bar > bar)) return winner_of(block.partials, own);
  }
  return kNoKey;
}

// The winner among the nucleus of all from `floor` up, given the bins of its weight by band. They mostly show
// that the winner of a few more tokens lies in the nucleus. If they do not, it gives kNoKey.
template <class Block>
DEVICE Key race_in_nucleus(Block& block, const Top& top, const Softmax& softmax, uint32_t floor) {
  const uint64_t share = block.view.request.filter.share;
  const auto by_band = block.bins.template own<Block::kThreads>();
  const Prefix prefix = block_prefix(block.partials, by_band.sum());
  const Crossing last = find_crossing(block.partials, by_band, prefix.before, share_of(share, prefix.total));
  const Bands bands(softmax, share, block.view.row.length());
  const Key winner = race(block, top, first_key_at(max(floor, bands.edge(softmax, last.bin, -1.0f))));
  const uint32_t band = bands.band_at(softmax.distance(key_value(winner)));
  // In the last band, it is needed if the others there are not enough.
  const bool is_needed = block.bins.worth(last.bin) - Weighs{softmax}(winner) < last.need;
  // All threads agree. The vote keeps the bins from being cleared while they are read.
  return __syncthreads_or(band < last.bin || (band == last.bin && is_needed)) ? winner : kNoKey;
}

}  // namespace logitguard
