// The short path, for greedy and for a small top_k: the few best tokens of a row are put in order, one
// to a thread, and the filters and the draw work on those alone.
//
// All threads call each function, and each ends in a barrier.
#pragma once

#include "gumbel.cuh"
#include "request.cuh"
#include "select.cuh"

namespace logitguard {

// The largest k that is ranked. The rest of the few is room for a loose bound, and for ties.
constexpr uint32_t kMaxRanked = kFew / 2;

// A token, and the distribution that it came from: the keys from `cut` up, which weigh `total`. The token
// is kNoKey if an invariant broke.
struct Draw {
  Key token, cut;
  uint64_t total;
  // How many of the best keys the draw has left in order at the head of the list.
  uint32_t ranked;
};

DEVICE uint64_t draw_word(const Request& request) {
  return random_word(request.seed, request.skipped + request.generated(), request.redraws,
                     request.child_index);
}

// The cumulative draw takes the first token, in id order, whose running weight exceeds this.
DEVICE uint64_t draw_point(const Request& request, uint64_t total) {
  return __umul64hi(draw_word(request), total);
}

// The best token of the row. The row has a candidate.
template <class Block>
DEVICE Key best_token(Block& block, const Top& top) {
  using Maxima = Batch<Block::kThreads>;
  const uint32_t groups = top.own_level == top.level ? block.view.row.groups().last : 0;
  uint32_t own_first = kNone;
#pragma unroll 1
  for (uint32_t first = threadIdx.x; first < groups && own_first == kNone; first += Maxima::kSize) {
    const uint32_t at_top = Maxima(block.view.maxima, first, groups, kAbsentLevel).where([&](uint32_t level) {
      return level == top.level;
    });
    if (at_top != 0) own_first = first + (__ffs(at_top) - 1) * Block::kThreads;
  }
  const uint32_t group = ~block_max(block.partials, ~own_first);
  const uint32_t ties = gather(block, {group, group + 1}, first_key_at(top.level), top.last_key());
  const uint32_t found =
      block_max(block.partials, threadIdx.x < ties ? 1 + key_tie_breaker(block.list[threadIdx.x]) : 0);
  return found == 0 ? kNoKey : make_key(top.level, found - 1);
}

// Puts the `few` that take_few has found in order at the head of the list, and returns how many they are. It
// gives up, with kNotListed, if some are missing.
template <class Block>
DEVICE uint32_t rank_few(Block& block, uint32_t few) {
  const Key own = block.few[threadIdx.x];
  uint32_t rank = 0;
  for_few(few <= kFew ? few : 0, [&](uint32_t i) { rank += block.few[i] > own; });
  if (few <= kFew && threadIdx.x < few) block.list[rank] = own;
  __syncthreads();
  return few <= kFew ? few : kNotListed;
}

// Puts at least the best k values from `floor` up, or all of them, in order at the head of the list, and
// returns how many it has put there. It gives up, with kNotListed, if too many tie, or the shortlist
// overflows or falls short.
template <class Block>
DEVICE uint32_t rank_best(Block& block, const Top& top, uint32_t k, uint32_t floor) {
  static_assert(Block::kThreads == kFew, "a thread for each of the few");
  Shortlist near = shortlist(block, top, k, floor);
  if (!near.suffices || near.count > block.capacity()) return kNotListed;
  // The best tokens crowd into few groups, so the maxima's bound may let hundreds through. The list gives
  // a closer one in the same way: if the best of k threads reach a level, so do k values.
  if (near.count > k + kMaxRanked / 2) {
    uint32_t own_level = kAbsentLevel;
    for_listed(block, near.count, near.low, top.last_key(),
               [&](Key key) { own_level = max(own_level, key_level(key)); });
    near.low = first_key_at(bisect_threads(key_level(near.low), top.level, k, own_level));
  }
  return rank_few(block, take_few(block, [&](auto take) {
                    for_listed(block, near.count, near.low, top.last_key(), take);
                  }));
}

// Applies top_k and top_p to the `ranked` keys at the head of the list, and draws one.
template <class Block>
DEVICE Draw draw_ranked(Block& block, const Softmax& softmax, uint32_t ranked) {
  const Request& request = block.view.request;
  const uint32_t count = min(ranked, request.filter.top_k);
  const Key own = threadIdx.x < count ? block.list[threadIdx.x] : kNoKey;
  const uint64_t weight = threadIdx.x < count ? softmax.weight(key_value(own)) : 0;
  const Prefix by_rank = block_prefix(block.partials, weight);
  const uint64_t need = request.filter.has_top_p ? share_of(request.filter.share, by_rank.total) : UINT64_MAX;
  const bool is_kept = threadIdx.x < count && by_rank.before < need;
  const uint32_t id = block.id_of(own);
  block.few[threadIdx.x] = by_rank.before + weight;
  // A weight takes 41 bits, which leaves room for the id.
  block.few_worth[threadIdx.x] = is_kept ? weight << kIdBits | id : 0;
  const uint32_t kept = __syncthreads_count(is_kept);
  if (kept == 0) return {};

  const Key cut = block.list[kept - 1];
  const uint64_t total = block.few[kept - 1];
  if (request.filter.draw != LOGITGUARD_DRAW_CUMULATIVE) {
    const Entrant entrant = Entrant::of(own, softmax.temperature, Noise(draw_word(request)).log(id));
    return {winner_of(block.partials, is_kept ? entrant : Entrant{}), cut, total, ranked};
  }
  const uint64_t point = draw_point(request, total);
  uint64_t before = 0;
  for_few(kept, [&](uint32_t i) {
    const uint64_t other = block.few_worth[i];
    if ((uint32_t(other) & kIdMask) < id) before += other >> kIdBits;
  });
  const bool is_drawn = is_kept && before <= point && point < before + weight;
  return {from_one(block.partials, is_drawn, is_drawn ? own : kNoKey), cut, total, ranked};
}

}  // namespace logitguard
