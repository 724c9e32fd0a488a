// One row's way through the exchanges: the device's copy of src/backend/shards/stages.rs.
//
// A rank's part of a row is short, so it is read plainly, a value to a thread, and its adjusted values are
// stored. All threads call each function.
#pragma once

#include "sample_draw.cuh"
#include "shard_head.cuh"

namespace logitguard {

constexpr Key kLeastFinite = Key(kLowestFiniteLevel) << kIdBits;

DEVICE uint32_t id_of(Key key) { return key_tie_breaker(key) ^ kIdMask; }
DEVICE Key key_of(uint32_t id, float value) { return make_key(level_of(value), id ^ kIdMask); }

// Keys by their place in a list. Those below kLeastFinite stand for no token.
struct Keys {
  uint32_t count;
  // A part of a row: `adjusted`, or else `raw`.
  uint32_t first;
  AnyRow raw;
  const float* adjusted;
  // Or so many keys of each rank's message, which lie so many words apart.
  const uint64_t* words;
  uint32_t each;
  uint64_t apart;

  DEVICE static Keys of(const Shard& shard, bool is_raw) {
    return {shard.width(), shard.first, shard.raw, is_raw ? nullptr : shard.adjusted(), nullptr, 0, 0};
  }
  DEVICE static Keys of(const Shard& shard, Exchange exchange, uint32_t word, uint32_t each) {
    return {shard.args.ranks * each,   0, shard.raw, nullptr, shard.received(exchange, 0) + word, each,
            shard.args.words[exchange]};
  }

  DEVICE Key operator[](uint32_t i) const {
    if (words) return words[i / each * apart + i % each];
    return key_of(first + i, adjusted ? adjusted[i] : sound(raw.at_id(i)));
  }
  // The key of `id` if it lies in this part, or else kNoKey.
  DEVICE Key of_id(uint32_t id) const { return id - first < count ? (*this)[id - first] : kNoKey; }

  // Passes each key from `low` up to `take`, in some thread. It has no barrier.
  template <class Take>
  DEVICE void from(Key low, Take take) const {
#pragma unroll 4
    for (uint32_t i = threadIdx.x; i < count; i += kStepThreads) {
      const Key key = (*this)[i];
      if (key >= low) take(key);
    }
  }
};

// Puts the best k of `keys` from `low` up in order at the head of the list, and returns how many there are.
template <class Block>
OUT_OF_LINE uint32_t list_best(Block& block, const Keys keys, uint32_t k, Key low) {
  Key own = kNoKey;
  keys.from(low, [&](Key key) { own = key > own ? key : own; });
  const Key best = block_max_wide(block.partials, own);
  if (best == kNoKey || k == 0) return 0;
  // If the best of k threads reach a level, so do k keys.
  const Key bound =
      k == 1 ? best : first_key_at(bisect_threads(key_level(low), key_level(best), k, key_level(own)));
  low = bound > low ? bound : low;
  const auto from_low = [&](auto take) { keys.from(low, take); };
  uint32_t few = take_few(block, from_low);
  if (few > kFew) {
    low = select_among(
        block, {low, best, few, k},
        [&](const Band& band, auto take) {
          keys.from(band.low, [&](Key key) {
            if (key <= band.high) take(key);
          });
        },
        CountsOne());
    few = take_few(block, from_low);
  }
  const uint32_t ranked = rank_few(block, few);
  return ranked == kNotListed ? 0 : min(ranked, k);
}

// Writes the best k of `keys` to `out`, padded with kNoKey.
template <class Block>
DEVICE void send_best(Block& block, const Keys& keys, uint32_t k, uint64_t* out) {
  const uint32_t count = list_best(block, keys, k, kLeastFinite);
  if (threadIdx.x < k) out[threadIdx.x] = threadIdx.x < count ? block.list[threadIdx.x] : kNoKey;
}

// The winner of the Gumbel draw among `keys` from `low` up, or kNoKey.
template <class Block>
OUT_OF_LINE Key race_among(Block& block, const Keys keys, Key low) {
  const Request& request = block.view.request;
  const Noise noise(draw_word(request));
  uint32_t top = kAbsentLevel;
  keys.from(low, [&](Key key) { top = max(top, key_level(key)); });
  const float best = value_at(block_max(block.partials, top));
  Entrant own;
  keys.from(low, [&](Key key) {
    // No exponential reaches 2^5, so the best logit beats any token whose bound lies below that.
    if (__fmaf_rn(__fsub_rn(key_value(key), best), request.filter.scale, noise.token_lead(id_of(key))) <
        -5.0f)
      return;
    const Entrant entrant = Entrant::of(key, request.filter.temperature, noise.log(id_of(key)));
    if (entrant.beats(own)) own = entrant;
  });
  return winner_of(block.partials, own);
}

// The first of `keys` from `low` up at which their running weight exceeds `point`, or kNoKey.
template <class Block>
DEVICE Key walk_among(Block& block, const Keys& keys, const Softmax& softmax, Key low, uint64_t point) {
  const uint32_t each = divide_up(keys.count, kStepThreads), end = min(keys.count, (threadIdx.x + 1) * each);
  const auto weight = [&](uint32_t i) { return keys[i] >= low ? softmax.weight(key_value(keys[i])) : 0; };
  uint64_t own = 0;
#pragma unroll 4
  for (uint32_t i = threadIdx.x * each; i < end; i++) own += weight(i);
  uint64_t sum = block_prefix(block.partials, own).before;
  const bool has_it = sum <= point && point < sum + own;
  uint32_t place = threadIdx.x * each;
  while (has_it && (sum += weight(place)) <= point) place++;
  return from_one(block.partials, has_it, has_it ? keys[place] : kNoKey);
}

// The stages of a row that is read, and is not gathered. Each reads the last exchange, and writes the next.
template <class Block>
struct Stages {
  Block& block;
  const Shard& shard;
  const Request& request;
  ShardRow& row;
  // How many of the best tokens its logprobs list, or kNone.
  uint32_t top;

  DEVICE bool is_raced() const {
    return is_bare_race(request.filter) && request.filter.min_p_offset == minus_inf();
  }
  DEVICE bool is_weighed() const {
    return row.is_drawn && row.given == kNone && request.filter.top_k == 0 && !is_raced();
  }
  DEVICE bool has_logprobs() const {
    return row.is_drawn && (top != kNone || request.logprob_ids.count != 0);
  }
  DEVICE uint32_t pairs() const { return top == kNone ? 0 : top; }
  DEVICE Softmax softmax() const {
    return {row.max, request.filter.temperature, request.filter.scale, request.filter.reach};
  }
  DEVICE Softmax raw_softmax() const { return Softmax::at_temperature_one(row.raw_max); }
  // The key of the token in the distribution that logprobs describe.
  DEVICE Key described() const {
    return request.raw_logprobs ? key_of(id_of(row.token), row.witness.logit) : row.token;
  }

  // Stores the values that masks, penalties and edits leave. They have been set to -inf.
  DEVICE void adjust() const {
    auto& view = block.view;
    view.load_rules(block.partials);
#pragma unroll 1
    for (uint32_t start = 0; start < shard.width(); start += kWindow * kGroup) {
      const uint32_t size = min(shard.width() - start, kWindow * kGroup);
      const Window window = {block.split.bits, int32_t(shard.first + start), divide_up(size, 32) * 32};
      mask_window(window, request, view.grammar, view.bans_endings);
      for_touched(
          window, request, view.drafts, [&](uint32_t id) { return window.offset(id) < size; },
          [&](uint32_t id) { return shard.raw.at_id(id - shard.first); },
          [&](uint32_t id, float value) { shard.adjusted()[id - shard.first] = value; });
      __syncthreads();
#pragma unroll 4
      for (uint32_t i = threadIdx.x; i < size; i += kStepThreads) {
        if (window.bits[i / 32] >> i % 32 & 1)
          shard.adjusted()[start + i] = sound(shard.raw.at_id(start + i));
      }
      // The list and the next window share memory with these bits.
      __syncthreads();
    }
  }

  DEVICE void write_keys() const {
    uint64_t* out = shard.sent(kHeads) + shard.args.head_words - kShardKeys;
    if (!is_raced()) return send_best(block, Keys::of(shard, false), max(request.filter.top_k, 1u), out);
    const Key winner = race_among(block, Keys::of(shard, false), kLeastFinite);
    if (threadIdx.x == 0) *out = winner;
  }

  DEVICE void read_keys() const {
    row.is_drawn = row.raw_max > minus_inf() &&
                   (request.observe_nan || (row.verdict.nan_count | row.verdict.has_inf) == 0);
    row.token = row.given == kNone ? kNoKey : key_of(row.given, 0.0f);
    if (!row.is_drawn || row.given != kNone) return;
    const uint32_t k = max(request.filter.top_k, 1u);
    const Keys keys = Keys::of(shard, kHeads, shard.args.head_words - kShardKeys, k);
    const uint32_t listed = list_best(block, keys, k, kLeastFinite);
    row.is_drawn = listed > 0;
    if (!row.is_drawn) return;
    row.max = key_value(block.list[0]);
    row.cut = first_key_at(floor_of(request, softmax()));
    if (is_raced()) row.token = race_among(block, keys, kLeastFinite);
    if (request.filter.top_k == 0) return;
    const bool is_left = threadIdx.x < listed && block.list[threadIdx.x] >= row.cut;
    const Draw drawn = draw_ranked(block, softmax(), block_count(block.partials, is_left));
    row.token = drawn.token, row.cut = drawn.cut, row.total = drawn.total;
  }

  DEVICE void write_sums() const {
    const auto send = [&](uint32_t word, bool is_raw, Key low, auto worth) {
      uint64_t sum = 0;
      Keys::of(shard, is_raw).from(low, [&](Key key) { sum += worth(key_value(key)); });
      sum = block_sum(block.partials, sum);
      if (threadIdx.x == 0) shard.sent(kSums)[word] = sum;
    };
    const Softmax scaled = softmax(), raw = raw_softmax();
    if (is_weighed()) send(0, false, row.cut, [&](float value) { return scaled.weight(value); });
    if (row.is_drawn && request.weighs_raw)
      send(1, true, kLeastFinite, [&](float value) { return raw.weight(value); });
    if (row.is_drawn && request.entropy)
      send(2, true, kLeastFinite, [&](float value) { return raw.moment(value); });
  }

  DEVICE void write_pick() const {
    const uint32_t rank = shard.args.rank, ranks = shard.args.ranks;
    if (row.is_drawn && request.weighs_raw) row.raw_total = shard.sum(kSums, 1, ranks);
    if (row.is_drawn && request.entropy) row.moment = shard.sum(kSums, 2, ranks);
    Key pick = row.token;
    if (is_weighed()) {
      row.total = shard.sum(kSums, 0, ranks);
      // It wraps around if the point lies with an earlier rank.
      const uint64_t point = draw_point(request, row.total) - shard.sum(kSums, 0, rank);
      if (request.filter.draw != LOGITGUARD_DRAW_CUMULATIVE)
        pick = race_among(block, Keys::of(shard, false), row.cut);
      else if (point < shard.received(kSums, rank)[0])
        pick = walk_among(block, Keys::of(shard, false), softmax(), row.cut, point);
    }
    if (threadIdx.x != 0 || shard.args.words[kPicks] == 0) return;
    shard.sent(kPicks)[0] = pick;
    shard.sent(kPicks)[1] = Keys::of(shard, true).of_id(id_of(pick));
  }

  DEVICE void write_description() const {
    if (is_weighed()) row.token = race_among(block, Keys::of(shard, kPicks, 0, 1), kLeastFinite);
    if (row.is_drawn && shard.args.words[kPicks] != 0)
      row.witness.logit = key_value(shard.received(kPicks, shard.owner(id_of(row.token)))[1]);
    if (!has_logprobs() || (!request.raw_logprobs && row.given != kNone)) return;
    const Keys part = Keys::of(shard, request.raw_logprobs);
    uint64_t* out = shard.sent(kDescriptions);
    uint32_t before = 0;
    part.from(described() > kLeastFinite ? described() : kLeastFinite, [&](Key) { before++; });
    before = block_count(block.partials, before);
    if (threadIdx.x == 0) out[0] = before;
    send_best(block, part, pairs(), out + 1);
    for (uint32_t i = threadIdx.x; i < request.logprob_ids.count; i += kStepThreads)
      out[1 + pairs() + i] = part.of_id(request.items<logitguard_asked>(request.logprob_ids)[i].token);
  }

  DEVICE void describe(logitguard_row_result* result) const {
    logitguard_details* details = details_of(request, result);
    float* asked = reinterpret_cast<float*>(details + 1);
    if (threadIdx.x == 0 && row.is_drawn && request.entropy)
      details->entropy = entropy_of(row.raw_total, row.moment);
    if (!has_logprobs()) return;
    if (!request.raw_logprobs && row.given != kNone) return write_certain(request, row.given, result, asked);
    const Softmax scaled = request.raw_logprobs ? raw_softmax() : softmax();
    const uint64_t total = request.raw_logprobs ? row.raw_total : row.total;
    const Key cut = request.raw_logprobs ? kLeastFinite : row.cut;
    for (uint32_t i = threadIdx.x; i < request.logprob_ids.count; i += kStepThreads) {
      const logitguard_asked one = request.items<logitguard_asked>(request.logprob_ids)[i];
      const Key key = shard.received(kDescriptions, shard.owner(one.token))[1 + pairs() + i];
      asked[one.place] = key >= cut ? scaled.logprob(key_value(key), total) : absent();
    }
    const uint32_t listed = list_best(block, Keys::of(shard, kDescriptions, 1, pairs()), pairs(), cut);
    write_pairs(block, scaled, total, listed, reinterpret_cast<uint32_t*>(result + 1));
    if (threadIdx.x != 0) return;
    result->logprob = scaled.logprob(key_value(described()), total), result->top_count = listed;
    // A scored token can be -inf, and then ranks after all the others.
    result->rank = uint32_t(shard.sum(kDescriptions, 0, shard.args.ranks)) + (described() < kLeastFinite);
  }
};

}  // namespace logitguard
