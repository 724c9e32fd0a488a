// The draw from more tokens than can be ranked. Given the weight that each strip keeps, it finds the strip
// in which the random point falls, and reads only that one again.
//
// All threads call each function.
#pragma once

#include "ranking.cuh"
#include "weigh.cuh"

namespace logitguard {

struct Weighs {
  Softmax softmax;

  DEVICE uint64_t operator()(Key key) const { return softmax.weight(key_value(key)); }
};

// A key, and the running sum with it. The key is kNoKey if the sum never reached what was needed.
struct Reached {
  Key key;
  uint64_t sum;
};

// The first key from `low` to `high` in a strip, in id order, at which the running weight reaches `need`.
// It uses the list.
template <class Block>
OUT_OF_LINE Reached walk(Block& block, const Softmax softmax, const Crossing strip, Key low, Key high) {
  constexpr uint32_t kEach = kStrip / Block::kThreads, kGroups = kStrip / kGroup;
  static_assert(kStrip <= kCapacity / 2, "the list has room for a strip");
  // The list gets a place for each position, laid out so that a thread's neighbouring positions lie in
  // one bank. Those that get no key weigh nothing. for_keys has a barrier before it takes a key.
  const auto place = [](uint32_t offset) { return offset % kEach * Block::kThreads + offset / kEach; };
#pragma unroll
  for (uint32_t i = 0; i < kEach; i++)
    block.list[place(threadIdx.x * kEach + i)] = first_key_at(kLevelOfMinusInf);
  const uint32_t begin = block.view.row.begin, first = strip.bin * kGroups;
  for_keys(block, {first, min(block.view.row.groups().last, first + kGroups)}, low, high,
           [&](Key key) { block.list[place((block.id_of(key) + begin) % kStrip)] = key; });
  uint64_t weights[kEach], own = 0;
#pragma unroll
  for (uint32_t i = 0; i < kEach; i++) {
    weights[i] = Weighs{softmax}(block.list[place(threadIdx.x * kEach + i)]);
    own += weights[i];
  }
  uint64_t sum = block_prefix(block.partials, own).before;
  const bool has_it = sum < strip.need && strip.need <= sum + own;
  uint32_t last = 0;
#pragma unroll
  for (uint32_t i = 0; i < kEach; i++) {
    if (sum < strip.need) last = i, sum += weights[i];
  }
  return from_one(block.partials, has_it,
                  has_it ? Reached{block.list[place(threadIdx.x * kEach + last)], sum} : Reached{kNoKey, 0});
}

// The keys from `cut` up, and their weight in this thread's strips.
template <class Block>
struct Strips {
  Key cut;
  typename Block::Own weights;
};

// Weighs the keys that `for_kept(take)` passes on, by strip.
template <class Block, class ForKept>
DEVICE typename Block::Own weigh_strips(Block& block, const Softmax& softmax, ForKept for_kept) {
  return fill_bins(block, [&](Tally& tally) {
    for_kept([&](Key key) {
      tally.add(block.bins, (block.id_of(key) + block.view.row.begin) / kStrip, Weighs{softmax}(key));
    });
  });
}

// Applies top_k and top_p where k is too large to be ranked, or too many tie.
template <class Block>
DEVICE Strips<Block> cut_to_many(Block& block, const Top top, const Softmax softmax, uint32_t floor) {
  const Request& request = block.view.request;
  Kept kept = best(block, top, request.filter.top_k, floor);
#pragma unroll 1
  for (bool to_cut = request.filter.has_top_p; kept.cut != kNoKey; to_cut = false) {
    const auto strips = weigh_strips(block, softmax, [&](auto take) {
      if (kept.listed != kNotListed) return for_listed(block, kept.listed, kept.cut, top.last_key(), take);
      for_keys(block, block.view.row.groups(), kept.cut, top.last_key(), take);
    });
    if (!to_cut) return {kept.cut, strips};
    const Band band = {kept.cut, top.last_key(), kept.listed,
                       share_of(request.filter.share, block_sum(block.partials, strips.sum()))};
    kept.cut = kept.listed == kNotListed ? search(block, band, Weighs{softmax})
                                         : select_in_list(block, band, Weighs{softmax});
  }
  return {};
}

// Draws one of the `kept`. The `clearance` is how far the point lies from the nearer end of its share.
template <class Block>
DEVICE Draw draw_from_strips(Block& block, const Top& top, const Softmax& softmax, const Strips<Block>& kept,
                             uint64_t* clearance = nullptr) {
  const Prefix prefix = block_prefix(block.partials, kept.weights.sum());
  const Crossing strip = find_crossing(block.partials, kept.weights, prefix.before,
                                       draw_point(block.view.request, prefix.total) + 1);
  if (strip.need == 0) return {};
  const Reached drawn = walk(block, softmax, strip, kept.cut, top.last_key());
  if (clearance) {
    const uint64_t after = drawn.sum - strip.need, before = Weighs{softmax}(drawn.key) - after - 1;
    *clearance = before < after ? before : after;
  }
  return {drawn.key, kept.cut, prefix.total, 0};
}

}  // namespace logitguard
