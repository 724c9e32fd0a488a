// The token-level stop rules: the device's copy of src/rules/stop_rules.rs.
//
// Threads try the rules side by side. The LOGITGUARD_END codes rise with precedence, so the greatest
// match wins.
#pragma once

#include "request.cuh"

namespace logitguard {

struct Stop {
  uint32_t end, word;
};

// Whether `output` ends in `count` copies of one token.
DEVICE bool ends_in_run(const Tail& output, uint32_t count) {
  return count <= output.count && output.ends_in(output.end - count, count - 1);
}

// Takes the last token of `output` into this thread's counters, and says whether one of them now shows a
// loop. src/rules/loops.rs explains them. A counter always belongs to the same thread, so it needs no
// barrier.
DEVICE bool count_loops(const Request& request, const Tail& output) {
  uint32_t* counters = request.items(request.loop_matches);
  bool found = false;
#pragma unroll 1
  for (uint32_t size = request.min_pattern_size + threadIdx.x;
       size <= request.max_pattern_size && size < output.count; size += kStepThreads) {
    const uint32_t matches = *(output.end - 1 - size) == output.end[-1] ? counters[size - 1] + 1 : 0;
    counters[size - 1] = matches;
    found |= matches >= size * (request.pattern_count - 1);
  }
  return found;
}

// A Stop as a number, of which the greatest wins. The low bits rank stop words: the earlier in the list,
// the greater.
constexpr uint32_t kWordBits = 16, kWordMask = (1u << kWordBits) - 1;
DEVICE uint32_t rank_of(uint32_t end, uint32_t word = 0) { return end << kWordBits | (word ^ kWordMask); }

// This thread's best match among the rules that look back at a history of `length` tokens. It tries a
// degenerate run if the last token `is_guarded`, and a loop `with_loops`.
OUT_OF_LINE uint32_t match_history(const Request& request, uint32_t length, bool is_guarded,
                                   bool with_loops) {
  const Tail history = {request.items(request.history) + length, length};
  // The prompt never counts toward a run or a loop.
  const Tail output = {history.end, length - request.prompt_length};
  uint32_t best = 0;
  if (is_guarded && ends_in_run(output, request.run_length)) best = rank_of(LOGITGUARD_END_DEGENERATE_RUN);
  const bool in_loop = with_loops && count_loops(request, output);
  if (output.count <= request.min_tokens) return best;
  if (in_loop) best = max(best, rank_of(LOGITGUARD_END_REPETITION));
#pragma unroll 1
  for (uint32_t i = threadIdx.x; i < request.stop_words.count; i += kStepThreads) {
    const logitguard_word word = request.word_items<logitguard_word>(request.stop_words)[i];
    const Tail within = word.generated_only ? output : history;
    if (within.ends_in(request.word_items(word.tokens), word.tokens.count))
      best = max(best, rank_of(LOGITGUARD_END_STOP_WORD, i));
  }
  return best;
}

// How the request ends at `token`, which is the last of the `length` in its history. All threads call it,
// once for each new token. Unless it is to go on `with_loops`, the caller has counted those.
DEVICE Stop match_stop(Partials& partials, const Request& request, uint32_t length, uint32_t token,
                       bool with_loops) {
  bool is_eos = false, is_stop = false, is_guarded = false;
  const uint32_t longest = max(max(request.eos_ids.count, request.stop_ids.count), request.guarded_ids.count);
#pragma unroll 1
  for (uint32_t i = threadIdx.x; i < longest; i += kStepThreads) {
    const auto id_in = [&](const logitguard_list& ids) {
      return i < ids.count ? request.items(ids)[i] : kNone;
    };
    is_eos |= id_in(request.eos_ids) == token;
    is_stop |= id_in(request.stop_ids) == token;
    is_guarded |= id_in(request.guarded_ids) == token;
  }
  uint32_t best = rank_of(is_eos                         ? LOGITGUARD_END_EOS
                          : is_stop                      ? LOGITGUARD_END_STOP_TOKEN
                          : length >= request.max_length ? LOGITGUARD_END_LENGTH
                                                         : LOGITGUARD_RUNNING);
  if (is_guarded || request.stop_words.count > 0 || request.min_pattern_size <= request.max_pattern_size)
    best = max(best, match_history(request, length, is_guarded, with_loops));
  best = block_max(partials, best);
  return {best >> kWordBits, ~best & kWordMask};
}

}  // namespace logitguard
