// A token's logprob and rank, and the best tokens of its distribution. All threads call each function.
#pragma once

#include "ranking.cuh"

namespace logitguard {

// Writes the first `count` keys of the list as pairs of id and logprob.
template <class Block>
DEVICE void write_pairs(Block& block, const Softmax& softmax, uint64_t total, uint32_t count,
                        uint32_t* pairs) {
#pragma unroll 1
  for (uint32_t i = threadIdx.x; i < count; i += Block::kThreads) {
    pairs[2 * i] = block.id_of(block.list[i]);
    pairs[2 * i + 1] = __float_as_uint(softmax.logprob(key_value(block.list[i]), total));
  }
}

// Writes the `wanted` best tokens, where they are too many to be ranked, and returns how many there were.
template <class Block>
DEVICE uint32_t write_many(Block& block, const Top& top, const Softmax& softmax, const Draw& drawn,
                           uint32_t wanted, uint32_t* pairs) {
  uint32_t written = 0;
  // One round, unless more are wanted than the list holds.
  for (Key high = top.last_key(); written < wanted && high >= drawn.cut;) {
    Kept kept = best(block, top, min(wanted, written + block.capacity()), key_level(drawn.cut));
    kept.cut = kept.cut > drawn.cut ? kept.cut : drawn.cut;
    if (kept.listed == kNotListed) kept.listed = gather(block, block.view.row.groups(), kept.cut, high);
    const uint32_t count =
        min(wanted - written, rewrite_list(block, min(kept.listed, block.capacity()), [&](Key key) {
              return key >= kept.cut && key <= high ? key : kNoKey;
            }));
    sort_descending(block.list, count);
    write_pairs(block, softmax, drawn.total, count, pairs + 2 * written);
    written += count;
    high = count == block.capacity() ? kept.cut - 1 : kNoKey;
  }
  return written;
}

// Writes the logprobs of a draw to `result`, and the `wanted` best tokens behind it.
template <class Block>
DEVICE void describe(Block& block, const Top& top, const Softmax& softmax, const Draw& drawn, uint32_t wanted,
                     logitguard_row_result* result) {
  uint32_t* pairs = reinterpret_cast<uint32_t*>(result + 1);
  uint32_t ranked = drawn.ranked;
  const auto ranked_from = [&](Key low) {
    return uint32_t(__syncthreads_count(threadIdx.x < ranked && block.list[threadIdx.x] >= low));
  };
  const auto is_ranked = [&](Key key) { return ranked > 0 && block.list[ranked - 1] <= key; };
  bool has_pairs = wanted <= ranked || is_ranked(drawn.cut);
  if (!has_pairs && wanted <= kMaxRanked) {
    ranked = rank_best(block, top, wanted, key_level(drawn.cut));
    has_pairs = ranked != kNotListed;
    if (!has_pairs) ranked = 0;
  }
  // Only a scored token can lie below the cut: it is -inf, and ranks after all the others.
  const bool below = drawn.token < drawn.cut;
  const Key lowest = below ? drawn.cut : drawn.token;
  const uint32_t rank =
      below + (is_ranked(lowest) ? ranked_from(lowest) : count_keys(block, lowest, top.last_key()));
  if (threadIdx.x == 0)
    result->logprob = softmax.logprob(key_value(drawn.token), drawn.total), result->rank = rank;
  uint32_t written;
  if (has_pairs) {
    written = min(wanted, ranked_from(drawn.cut));
    write_pairs(block, softmax, drawn.total, written, pairs);
  } else {
    written = write_many(block, top, softmax, drawn, wanted, pairs);
  }
  if (threadIdx.x == 0) result->top_count = written;
}

}  // namespace logitguard
