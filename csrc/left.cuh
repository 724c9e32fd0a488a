// What the filters of a chain have left of a row so far, and the three things that they ask of it: sums, a
// selection, and its ends.
//
// Once it is short enough, it is listed, and no more of the row is read. Until then each answer takes passes
// over the groups that reach it. All threads call each function, and each ends in a barrier.
#pragma once

#include "draw.cuh"

namespace logitguard {

// The keys from `low` to `high`. The level of `high` is that of the best of them. Unless `listed` is
// kNotListed, that many keys of the list include them all.
struct Left {
  Key low, high;
  uint32_t listed;

  DEVICE float best() const { return key_value(high); }
  DEVICE bool is_listed() const { return listed != kNotListed; }
  DEVICE Left from(Key cut) const { return {cut > low ? cut : low, high, listed}; }
  DEVICE Left from_level(uint32_t level) const { return from(first_key_at(level)); }
};

template <class Block, class Take>
DEVICE void for_left(Block& block, const Left& left, Take take) {
  if (left.is_listed()) return for_listed(block, left.listed, left.low, left.high, take);
  for_keys(block, block.view.row.groups(), left.low, left.high, take);
}

// Lists what is left, if a filter has cut it and it fits.
template <class Block>
DEVICE Left try_to_list(Block& block, const Left& left) {
  if (left.is_listed() || left.low <= first_key_at(kLowestFiniteLevel)) return left;
  const uint32_t count = gather(block, block.view.row.groups(), left.low, left.high);
  note_path(block, count > block.capacity() ? kBuffered | kOverflowed : kBuffered);
  return {left.low, left.high, count > block.capacity() ? kNotListed : count};
}

// The sums that a filter needs. For top_n_sigma, the threads' bins add up to a Spread. For the others they
// hold the weight. If that is not of a list, it is by band for top_p and typical_p, and otherwise by strip.
template <class Block>
struct Sums {
  typename Block::Own bins;
  // For typical_p. All threads have it.
  uint64_t moment;

  DEVICE Spread spread(Partials& partials) const {
    return {block_sum(partials, bins.worth[0]), block_sum(partials, bins.worth[1]),
            block_sum(partials, bins.worth[2]), block_sum(partials, bins.worth[3])};
  }
};

// The rule of the draw that ends a chain. It needs what XTC does.
constexpr uint32_t kDrawRule = LOGITGUARD_RULE_XTC;

// Unlike the others, it has no barrier unless the rule needs the moment.
template <class Block>
DEVICE Sums<Block> sum_listed(Block& block, const Left& left, const Softmax& softmax, uint32_t rule) {
  Spread spread = {};
  uint64_t weight = 0, moment = 0;
  for_listed(block, left.listed, left.low, left.high, [&](Key key) {
    if (rule == LOGITGUARD_RULE_TOP_N_SIGMA) return spread.add(softmax.max, key_value(key));
    weight += softmax.weight(key_value(key));
    if (rule == LOGITGUARD_RULE_TYPICAL) moment += softmax.moment(key_value(key));
  });
  if (rule == LOGITGUARD_RULE_TYPICAL) moment = block_sum(block.partials, moment);
  return {{{spread.count + weight, spread.sum, spread.low, spread.high}}, moment};
}

// Each kind of sum is compiled apart, since together they need too many registers. top_p takes typical_p's.
// The value of `high` is the softmax's maximum.
template <uint32_t kRule, class Block>
OUT_OF_LINE Sums<Block> sum_groups_for(Block& block, Groups groups, Key low, Key high, const Softmax softmax,
                                       uint64_t share) {
  constexpr bool spreads = kRule == LOGITGUARD_RULE_TOP_N_SIGMA, by_strip = kRule == kDrawRule;
  const float least = key_value(low), most = softmax.max;
  const bool splits_ties = key_tie_breaker(low) != 0 || key_tie_breaker(high) != kIdMask;
  if (threadIdx.x == 0) {
    block.task.last_of_least = block.id_of(low) + block.view.row.begin;
    block.task.first_of_most = block.id_of(high) + block.view.row.begin;
  }
  const auto splits_off = [&](uint32_t position, float value) {
    return (value == least && position > block.task.last_of_least) ||
           (value == most && position < block.task.first_of_most);
  };
  BandTally tally = {Bands(softmax, share, block.view.row.length())};
  Spread spread = {};
  uint64_t moment = 0;
  // for_logits has a barrier before anything is added, or the task is read.
  block.bins.template clear<Block::kThreads>();
  for_logits(
      block, groups, spreads ? key_level(low) : max(key_level(low), softmax.lowest_level()),
      [&](uint32_t position, float value) {
        if (value < least || value > most || splits_off(position, value)) return;
        if (spreads) return spread.add(most, value);
        if (by_strip) return block.bins.add(position / kStrip, softmax.weight(value));
        tally.add(block.bins, softmax, value);
        moment += softmax.moment(value);
      },
      [&](uint32_t position, Logits& logits, uint32_t shown) {
        if (splits_ties) {
#pragma unroll
          for (uint32_t i = 0; i < Logits::kCount; i++)
            shown &= ~(uint32_t(splits_off(position + i, logits.at[i])) << i);
        }
        logits.keep_between(least, most);
        logits.keep(shown);
        if (by_strip) add_to_strip(block.bins, position, weight_of(logits, softmax));
#pragma unroll
        for (const float value : logits.at) {
          if (spreads) spread.add(most, value);
          if (!spreads && !by_strip) tally.add(block.bins, softmax, value), moment += softmax.moment(value);
        }
      });
  if (spreads) {
    // Only one lane of a warp keeps any, so that a pool has little to add.
    const auto of_warp = [](uint64_t own) { return warp_sum(own) * (lane_index() == 0); };
    return {{{of_warp(spread.count), of_warp(spread.sum), of_warp(spread.low), of_warp(spread.high)}}, 0};
  }
  Sums<Block> sums = {block.bins.template own<Block::kThreads>(), 0};
  if (by_strip) return sums;
  tally.finish(block.partials, sums.bins);
  sums.moment = block_sum(block.partials, moment);
  return sums;
}

// The sums over `groups`, in one read of them. `share` is that of the rule.
template <class Block>
DEVICE Sums<Block> sum_groups(Block& block, Groups groups, Key low, Key high, const Softmax& softmax,
                              uint32_t rule, uint64_t share) {
  if (rule == kDrawRule) return sum_groups_for<kDrawRule>(block, groups, low, high, softmax, 0);
  if (rule == LOGITGUARD_RULE_TOP_N_SIGMA)
    return sum_groups_for<LOGITGUARD_RULE_TOP_N_SIGMA>(block, groups, low, high, softmax, 0);
  return sum_groups_for<LOGITGUARD_RULE_TYPICAL>(block, groups, low, high, softmax, share);
}

// An order of the tokens. One type serves for all, so that the passes over the row are compiled once.
struct Order {
  // typical_p goes by rising distance from its centre, the side above it first, and then outward along the
  // ranking. That is too much for one key. So kByRing tells the tokens of a ring (one distance, on one side)
  // apart only by id. That is right unless the ring has several values, and then kWithinRing settles it.
  enum Kind : uint32_t { kByRank, kById, kByRing, kWithinRing } kind;
  // As the host's Centre.
  float max = 0.0f, distance = 0.0f;
  // For kWithinRing. The rings before it come first, in any order, and those after it have no key.
  uint32_t ring = 0;

  static constexpr Key kLast = (Key(1) << (32 + kIdBits)) - 1;

  DEVICE float offset(float value) const { return __fadd_rn(__fsub_rn(value, max), distance); }
  // The greater comes first. It is odd above the centre.
  DEVICE uint32_t ring_of(uint32_t level) const {
    const float from_centre = offset(value_at(level));
    return ~__float_as_uint(from_centre) << 1 | (from_centre > 0.0f);
  }

  DEVICE Key operator()(Key key) const {
    if (kind == kByRank) return key;
    if (kind == kById) return Key(key_tie_breaker(key)) << 32 | key_level(key);
    const uint32_t own = ring_of(key_level(key));
    const Key outward = own % 2 == 1 ? key ^ kLast : key;
    if (kind == kByRing) return make_key(own, key_tie_breaker(outward));
    return own > ring ? kLast + key : own == ring ? outward : kNoKey;
  }
};

// The key at which what is left, taken in `order`, comes to weigh `need`. It is kNoKey if it never does.
template <class Block>
OUT_OF_LINE Key select_left(Block& block, const Left left, const Order order, const Softmax softmax,
                            uint64_t need) {
  if (!left.is_listed()) note_path(block, kRestarted);
  const Key last = order.kind == Order::kWithinRing ? 2 * Order::kLast : Order::kLast;
  const Band band = order.kind == Order::kByRank ? Band{left.low, left.high, left.listed, need}
                                                 : Band{1, last, left.listed, need};
  const auto for_band = [&](const Band& within, auto take) {
    for_left(block, left, [&](Key key) {
      if (within.holds(order(key))) take(key);
    });
  };
  return select_among(block, band, for_band, Weighs{softmax}, order);
}

// The ends of the keys left that `order` puts at `first` or before, and that weigh `least` or more. If there
// is none, `high` is kNoKey.
template <class Block>
OUT_OF_LINE Left ends_of(Block& block, const Left left, const Order order, Key first, const Softmax softmax,
                         uint64_t least) {
  Key high = kNoKey, inverse_low = 0;
  for_left(block, left, [&](Key key) {
    if (order(key) < first || Weighs{softmax}(key) < least) return;
    high = key > high ? key : high;
    inverse_low = ~key > inverse_low ? ~key : inverse_low;
  });
  return {~block_max_wide(block.partials, inverse_low), block_max_wide(block.partials, high), left.listed};
}

}  // namespace logitguard
