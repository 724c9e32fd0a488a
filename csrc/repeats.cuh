// DRY and no_repeat_ngram_size: the device's copy of src/rules/repeats.rs.
//
// They need no logits, so a kernel of their own runs when the step is uploaded, and only if a request has
// them. It leaves each row a list of edits, in the order of their tokens, with none twice.
//
// The Z algorithm is serial, so here the request keeps the match of every distance, as of some earlier
// length. A row compares only the tokens since then. Tokens that a rule touches are marked in a bit set,
// whose running count gives each its place in the list. All this is linear in the window.
//
// Races: a block has one row. It writes only that row's list and extras, and reads the request. The block of
// a request that finishes last then brings the stored matches up to its history.
#pragma once

#include "arith.cuh"
#include "masks.cuh"

namespace logitguard {

struct RepeatBlock {
  // The ids that are marked at a time, and the words of those that a thread counts. That number is odd, so
  // that neighbouring threads use different banks.
  static constexpr uint32_t kIds = 1u << 18, kMostEach = kIds / 32 / kStepThreads | 1;
  uint32_t marks[kMostEach * kStepThreads];
  // The place in the list of each word's first mark.
  uint32_t places[kMostEach * kStepThreads];
  Request request;
  Partials partials;
};

// As in the host's RepeatFinder.
constexpr uint32_t kBanned = UINT32_MAX;

// What is stored of a request's repeats, and its history with this row's drafts.
struct Repeats : logitguard_repeats {
  const Request& request;
  Tokens tokens;

  DEVICE bool is_breaker(uint32_t token) const {
    return BitSet{request.word_items(single_breakers), single_breakers.count}.word(token / 32) >> token % 32 &
           1;
  }

  // Whether the first `length` tokens end in a breaker.
  DEVICE bool ends_in_breaker(uint32_t length) const {
    if (is_breaker(tokens[length - 1])) return true;
#pragma unroll 1
    for (uint32_t low = 0, high = longer_breakers.count; low < high;) {
      const uint32_t middle = (low + high) / 2;
      const logitguard_list list = request.word_items<logitguard_word>(longer_breakers)[middle].tokens;
      const uint32_t* word = request.word_items(list);
      uint32_t size = list.count, at = length;
#pragma unroll 1
      while (size > 0 && at > 0 && word[size - 1] == tokens[at - 1]) size--, at--;
      if (size == 0) return true;
      const bool sorts_before = at > 0 && word[size - 1] < tokens[at - 1];
      low = sorts_before ? middle + 1 : low;
      high = sorts_before ? high : middle;
    }
    return false;
  }

  // Where the last breaker of the first `length` tokens ends. All threads call it.
  DEVICE uint32_t break_end_of(Partials& partials, uint32_t length) const {
    uint32_t last = break_end;
    if ((single_breakers.count | longer_breakers.count) == 0) return last;
#pragma unroll 1
    for (uint32_t end = counted + 1 + threadIdx.x; end <= length; end += kStepThreads)
      last = ends_in_breaker(end) ? end : last;
    return block_max(partials, last);
  }

  // The match of the first `length` tokens at `distance`.
  DEVICE uint32_t match(uint32_t length, uint32_t distance) const {
    uint32_t at = length;
#pragma unroll 1
    while (at > counted && at > distance && tokens[at - 1] == tokens[at - 1 - distance]) at--;
    return length - at + (at == counted && at > distance ? request.items(matches)[distance - 1] : 0);
  }

  // Calls `visit(distance, match)` for the first `length` tokens, in some thread, but `with_zeros` also
  // where the match is 0. A distance always goes to the same thread.
  template <class Visit>
  DEVICE void for_matches(uint32_t length, bool with_zeros, Visit visit) const {
    constexpr uint32_t kDepth = 8;
    const uint32_t furthest = min(length, matches.count);
#pragma unroll 1
    for (uint32_t first = 1 + threadIdx.x; first <= furthest; first += kDepth * kStepThreads) {
      const uint32_t last = tokens[length - 1];
      uint32_t within = 0, equal = 0;
#pragma unroll
      for (uint32_t i = 0; i < kDepth; i++) {
        const uint32_t distance = first + i * kStepThreads;
        within |= uint32_t(distance <= furthest) << i;
        equal |= uint32_t(tokens[length - 1 - min(distance, length - 1)] == last) << i;
      }
      for_bits(with_zeros ? within : within & equal, [&](uint32_t i) {
        const uint32_t distance = first + i * kStepThreads;
        visit(distance, equal >> i & 1 ? match(length, distance) : 0);
      });
    }
  }

  // Calls `visit(token, grade)` for each repetition that a rule acts on, in some thread.
  template <class Visit>
  DEVICE void for_grades(uint32_t since_break, Visit visit) const {
    const uint32_t length = request.length(), window = min(dry_window, length);
    for_matches(length, ngram_size == 1 || allowed_length == 0, [&](uint32_t distance, uint32_t matched) {
      const uint32_t token = tokens[length - distance],
                     repeated = min(min(matched, since_break), window - distance);
      if (ngram_size != 0 && matched + 1 >= ngram_size) return visit(token, kBanned);
      if (distance <= window && repeated >= allowed_length && !is_breaker(token))
        visit(token, repeated - allowed_length + 1);
    });
  }

  DEVICE float delta_of(uint32_t grade) const {
    if (grade == kBanned) return minus_inf();
    float penalty = multiplier, square = base;
#pragma unroll 1
    for (uint32_t excess = grade - 1; excess > 0; excess /= 2, square = __fmul_rn(square, square))
      penalty = excess % 2 == 1 ? __fmul_rn(penalty, square) : penalty;
    return -saturate(penalty);
  }
};

// Lists the graded tokens among `ids` ids from `first`, as pairs of token and grade, behind the `listed`
// ones. Returns how many there are then. All threads call it.
DEVICE uint32_t list_grades(RepeatBlock& block, const Repeats& repeats, uint32_t since_break, uint32_t first,
                            uint32_t ids, uint32_t* pairs, uint32_t listed) {
  const uint32_t each = divide_up(ids, 32 * kStepThreads) | 1, own = threadIdx.x * each;
#pragma unroll 4
  for (uint32_t i = 0; i < each; i++) block.marks[own + i] = 0;
  __syncthreads();
  bool has_any = false;
  repeats.for_grades(since_break, [&](uint32_t token, uint32_t) {
    // A draft may be any number.
    if (token - first >= ids) return;
    atomicOr(&block.marks[(token - first) / 32], 1u << token % 32);
    has_any = true;
  });
  if (!__syncthreads_or(has_any)) return listed;

  uint32_t marked = 0;
#pragma unroll 4
  for (uint32_t i = 0; i < each; i++) marked += __popc(block.marks[own + i]);
  const Prefix prefix = block_prefix(block.partials, marked);
  uint32_t place = listed + uint32_t(prefix.before);
#pragma unroll 1
  for (uint32_t word = own; marked > 0; word++) {
    block.places[word] = place;
#pragma unroll 1
    for (uint32_t bits = block.marks[word]; bits != 0; bits &= bits - 1, marked--, place++)
      pairs[2 * place] = first + 32 * word + __ffs(bits) - 1, pairs[2 * place + 1] = 0;
  }
  __syncthreads();
  repeats.for_grades(since_break, [&](uint32_t token, uint32_t grade) {
    if (token - first >= ids) return;
    const uint32_t word = (token - first) / 32, earlier = block.marks[word] & ((1u << token % 32) - 1);
    atomicMax(&pairs[2 * (block.places[word] + __popc(earlier)) + 1], grade);
  });
  __syncthreads();
  return listed + uint32_t(prefix.total);
}

static __global__ void __launch_bounds__(kStepThreads, 2) find_repeats(const logitguard_repeat_args args) {
  RepeatBlock& block = shared_memory<RepeatBlock>();
  logitguard_row_extras& extras = extras_of(args.step, args.rows)[blockIdx.x];
  const Plan plan = {rows_of(args.step)[blockIdx.x], {}};
  if (plan.request == 0) return;
  uint32_t* pairs =
      in_device_memory(reinterpret_cast<uint32_t*>(args.step->repeats)) + 2 * uint64_t(extras.repeats.at);
  block.request.load(*args.step, plan, Request::fetch(plan));
  __syncthreads();
  const Request& request = block.request;
  if (request.repeat_rules.count == 0 || request.end != LOGITGUARD_RUNNING) return;
  logitguard_repeats& stored = *request.items<logitguard_repeats>(request.repeat_rules);
  const Repeats repeats = {stored, request, request.tokens()};

  const uint32_t break_end = repeats.break_end_of(block.partials, request.length());
  uint32_t listed = 0;
#pragma unroll 1
  for (uint32_t first = 0; first < args.width; first += RepeatBlock::kIds) {
    listed = list_grades(block, repeats, request.length() - break_end, first,
                         min(RepeatBlock::kIds, args.width - first), pairs, listed);
  }
  // Each pair becomes a logitguard_edit.
#pragma unroll 1
  for (uint32_t i = threadIdx.x; i < listed; i += kStepThreads)
    pairs[2 * i + 1] = __float_as_uint(repeats.delta_of(pairs[2 * i + 1]));
  if (threadIdx.x == 0) extras.repeats.count = listed;

  uint32_t* rows_done = reinterpret_cast<uint32_t*>(&stored + 1);
  if (!arrives_last(rows_done, plan.span)) return;
  const uint32_t length = request.history.count;
  const uint32_t stored_break_end =
      request.drafted == 0 ? break_end : repeats.break_end_of(block.partials, length);
  if (threadIdx.x == 0)
    stored.counted = length, stored.break_end = stored_break_end, atomicExch(rows_done, 0u);
  if (length == repeats.counted) return;
  repeats.for_matches(length, true, [&](uint32_t distance, uint32_t matched) {
    request.items(repeats.matches)[distance - 1] = matched;
  });
}

}  // namespace logitguard
