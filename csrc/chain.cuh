// A chain of filters, link by link, and the draw after it: the device's copy of src/rules/filters.rs.
//
// If the first link needs sums over the whole row, several blocks have shared those before this begins. All
// threads call each function.
#pragma once

#include "left.cuh"

namespace logitguard {

DEVICE const logitguard_link& link_of(const Request& request, uint32_t index) {
  return request.items<logitguard_link>(request.filter.chain)[index];
}

DEVICE Softmax softmax_of(const logitguard_link& link, float max) {
  return {max, 0.0f, link.scale, link.reach};
}

DEVICE bool xtc_acts(const Request& request, const logitguard_link& link) {
  return random_word(request.seed, request.skipped + request.generated(), 0, request.child_index, 1) >> 32 <
         link.chance;
}

// The best `k` of what is left. `own_level` is as in Top.
template <class Block>
OUT_OF_LINE Left keep_best(Block& block, uint32_t own_level, const Left left, uint32_t k) {
  if (!left.is_listed()) {
    const Kept kept = best(block, Top{0, own_level}.from(left.high), k, key_level(left.low));
    return Left{left.low, left.high, kept.listed}.from(kept.cut);
  }
  // If fewer are left, there is no such key, and no cut.
  return left.from(select_in_list(block, {left.low, left.high, left.listed, k}, CountsOne()));
}

// The band that grows outward from the centre until it weighs `need`. What is left holds at least that much
// of it.
template <class Block>
DEVICE Left keep_typical(Block& block, const Left& left, Order order, const Softmax& softmax, uint64_t need) {
  Key last = select_left(block, left, order, softmax, need);
  if (last == kNoKey) return {};
  const uint32_t level = key_level(last);
  order.kind = Order::kWithinRing, order.ring = order.ring_of(level);
  if (order.ring_of(level - 1) == order.ring || order.ring_of(level + 1) == order.ring)
    last = select_left(block, left, order, softmax, need);
  return last == kNoKey ? Left{} : ends_of(block, left, order, order(last), softmax, 0);
}

// In place of a moment that several blocks have summed.
constexpr uint64_t kInTask = UINT64_MAX;

// What link `index` leaves, given its `sums`.
template <class Block>
OUT_OF_LINE Left cut_by_sums(Block& block, Left left, uint32_t index, const Sums<Block> sums) {
  const logitguard_link& link = link_of(block.view.request, index);
  const uint32_t rule = link.rule;
  const uint64_t amount = link.amount;
  const Softmax softmax = softmax_of(link, left.best());
  if (rule == LOGITGUARD_RULE_TOP_N_SIGMA)
    return left.from_level(
        level_of(__fmaf_rn(-link.number, sums.spread(block.partials).deviation(), softmax.max)));

  const Prefix prefix = block_prefix(block.partials, sums.bins.sum());
  const uint64_t need = share_of(amount, prefix.total);
  if (rule == LOGITGUARD_RULE_XTC) {
    const uint64_t least = amount == 0 ? 0 : need;
    const Left choices =
        ends_of(block, left.from_level(softmax.lighter_than(least)), {Order::kByRank}, 0, softmax, least);
    return {left.low, choices.low < choices.high ? choices.low : left.high, left.listed};
  }

  const uint64_t moment = sums.moment == kInTask ? block.task.chain_moment : sums.moment;
  const Order typical = {
      Order::kByRing, softmax.max,
      __fdiv_rn(__fdiv_rn(__ull2float_rn(moment), __ull2float_rn(prefix.total)), softmax.scale)};
  if (!left.is_listed()) {
    // The bands show how far down the nucleus reaches at most. typical_p needs nothing that is further from
    // its centre than all of that.
    const uint32_t bin = find_crossing(block.partials, sums.bins, prefix.before, need).bin;
    uint32_t level = Bands(softmax, amount, block.view.row.length()).edge(softmax, bin, -1.0f);
    if (rule == LOGITGUARD_RULE_TYPICAL) {
      const float radius = fmaxf(typical.distance, -typical.offset(value_at(level)));
      level = level_of(__fsub_rn(softmax.max, __fmul_rn(__fadd_rn(typical.distance, radius), 1.001f))) - 1;
    }
    left = try_to_list(block, left.from_level(level));
  }
  if (rule == LOGITGUARD_RULE_TYPICAL) return keep_typical(block, left, typical, softmax, need);
  const Key cut = select_left(block, left, {Order::kByRank}, softmax, need);
  return cut == kNoKey ? Left{} : left.from(cut);
}

// What link `index` leaves. Its `high` is kNoKey if an invariant broke.
template <class Block>
OUT_OF_LINE Left apply_link(Block& block, uint32_t own_level, Left left, uint32_t index) {
  const Request& request = block.view.request;
  const logitguard_link& link = link_of(request, index);
  if (link.rule == LOGITGUARD_RULE_MIN_P)
    return left.from_level(level_of(__fadd_rn(left.best(), link.number)));
  if (link.rule == LOGITGUARD_RULE_TOP_K) return keep_best(block, own_level, left, uint32_t(link.amount));
  if (link.rule == LOGITGUARD_RULE_XTC && !xtc_acts(request, link)) return left;

  left = try_to_list(block, left);
  const Softmax softmax = softmax_of(link, left.best());
  Sums<Block> sums;
  if (index == 0) {
    sums = {block.bins.template own<Block::kThreads>(), kInTask};
  } else if (left.is_listed()) {
    sums = sum_listed(block, left, softmax, link.rule);
  } else {
    // This call needs every register, so `left` waits in the task. There are barriers in it and after it.
    if (threadIdx.x == 0) block.task.left = left;
    sums = sum_groups(block, block.view.row.groups(), left.low, left.high, softmax, link.rule, link.amount);
    left = block.task.left;
  }
  return cut_by_sums(block, left, index, sums);
}

// The draw after XTC on a whole row, from the strips that XTC's own sums left in the bins.
//
// Where XTC has dropped the best token, the true weights are relative to another. They would be in proportion
// to these but for rounding, which moves a running sum by under 2^-17 of the total, and 1 for each token. So
// if the point lies further than that inside a token's share, this is the true token. If not, there is none
// here, and one block must weigh the row again.
template <class Block>
DEVICE Draw draw_as_summed(Block& block, const Top& top, const Left& left, const Softmax& softmax) {
  Strips<Block> kept = {left.low, block.bins.template own<Block::kThreads>()};
  if (left.high != top.last_key()) {
    const auto dropped = weigh_strips(block, softmax, [&](auto take) {
      for_keys(block, block.view.row.groups(), left.high + 1, top.last_key(), take);
    });
#pragma unroll
    for (uint32_t i = 0; i < dropped.kCount; i++) kept.weights.worth[i] -= dropped.worth[i];
  }
  uint64_t clearance = 0;
  const Draw drawn = draw_from_strips(block, top.from(left.high), softmax, kept, &clearance);
  const bool is_exact = left.best() == softmax.max;
  return is_exact || clearance > (drawn.total >> 17) + block.view.row.length() + 2 ? drawn : Draw{};
}

// The cumulative draw that ends a chain.
template <class Block>
OUT_OF_LINE Draw draw_left(Block& block, const Top top, const Left left) {
  const Request& request = block.view.request;
  const logitguard_filter& filter = request.filter;
  const bool needs_total =
      !request.raw_logprobs && (request.logprobs != kNone || request.logprob_ids.count != 0);
  const logitguard_link& first = link_of(request, 0);
  if (filter.chain.count == 1 && first.rule == LOGITGUARD_RULE_XTC && first.scale == filter.scale &&
      (!needs_total || key_level(left.high) == top.level)) {
    const Draw drawn = draw_as_summed(block, top, left, softmax_of(first, value_at(top.level)));
    if (drawn.token != kNoKey) return drawn;
  }

  const Softmax softmax = {left.best(), filter.temperature, filter.scale, filter.reach};
  // Among more than a few keys, strips find the token sooner than a selection does.
  if (left.listed > kFew) {
    const auto for_kept = [&](auto take) { for_listed(block, left.listed, left.low, left.high, take); };
    const auto strips =
        left.is_listed()
            ? weigh_strips(block, softmax, for_kept)
            : sum_groups(block, block.view.row.groups(), left.low, left.high, softmax, kDrawRule, 0).bins;
    return draw_from_strips(block, top.from(left.high), softmax, {left.low, strips});
  }
  const uint64_t total = block_sum(block.partials, sum_listed(block, left, softmax, kDrawRule).bins.sum());
  return {select_left(block, left, {Order::kById}, softmax, draw_point(request, total) + 1), left.low, total,
          0};
}

// Applies the links, and leaves the result in the task. Its `high` is kNoKey if an invariant broke.
template <class Block>
DEVICE void apply_chain(Block& block, const Top top) {
  Left left = {first_key_at(kLowestFiniteLevel), top.last_key(), kNotListed};
#pragma unroll 1
  for (uint32_t i = 0; i < block.view.request.filter.chain.count && left.high != kNoKey; i++)
    left = apply_link(block, top.own_level, left, i);
  if (threadIdx.x == 0) block.task.left = left;
  __syncthreads();
}

}  // namespace logitguard
