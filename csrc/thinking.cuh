// Thinking blocks: the device's copy of src/rules/thinking.rs.
//
// A request stores the phase of its history, and commit.cuh moves that on. A row with drafts before it works
// out its own from there, and stores nothing. All threads call each function, and all find the same.
#pragma once

#include "stop.cuh"

namespace logitguard {

// As in logitguard_thinking.
struct Phase {
  uint32_t block_start, loop_end;

  DEVICE bool thinks() const { return block_start != kNone; }
};

DEVICE logitguard_thinking& thinking_of(const Request& request) {
  return *request.items<logitguard_thinking>(request.thinking);
}

// The phase of the first `length` tokens, given the one `before` the last of them, but for a loop.
DEVICE Phase past_marker(const Request& request, const Tokens& tokens, uint32_t length, Phase before) {
  const logitguard_thinking& thinking = thinking_of(request);
  const auto ends_in = [&](logitguard_list marker) {
    return tokens.end_in(length, request.items(marker), marker.count);
  };
  return ends_in(thinking.end) ? Phase{kNone, 0} : ends_in(thinking.start) ? Phase{length, 0} : before;
}

// Takes the last of the `length` tokens of the history into the stored phase. Says whether a loop there is
// left to the stop rules; if not, it has counted the loops itself. A barrier must follow before the next
// call.
OUT_OF_LINE bool follow_thinking(const Request& request, uint32_t length) {
  logitguard_thinking& thinking = thinking_of(request);
  const uint32_t* history = request.items(request.history);
  const Phase phase =
      past_marker(request, {history, nullptr, length}, length, {thinking.block_start, thinking.loop_end});
  const bool ends_loops = thinking.ends_loops && phase.thinks();
  const bool in_loop = __syncthreads_or(
      ends_loops && count_loops(request, {history + length, length - request.prompt_length}));
  if (threadIdx.x == 0)
    thinking.block_start = phase.block_start, thinking.loop_end = in_loop ? length : phase.loop_end;
  return !ends_loops;
}

// The phase after the drafts before this row.
DEVICE Phase phase_of_row(const Request& request) {
  const logitguard_thinking& thinking = thinking_of(request);
  const Tokens tokens = request.tokens();
  const uint32_t most = thinking.ends_loops && request.drafted > 0 ? request.max_pattern_size : 0;
  const auto size_of = [&](uint32_t i) { return request.min_pattern_size + i * kStepThreads + threadIdx.x; };
  // This thread's counters, as count_loops would move them on.
  constexpr uint32_t kEach = LOGITGUARD_MAX_PATTERN / kStepThreads;
  uint32_t matches[kEach];
#pragma unroll
  for (uint32_t i = 0; i < kEach; i++)
    matches[i] = size_of(i) <= most ? request.items(request.loop_matches)[size_of(i) - 1] : 0;

  Phase phase = {thinking.block_start, thinking.loop_end};
#pragma unroll 1
  for (uint32_t length = tokens.count + 1; length <= request.length(); length++) {
    phase = past_marker(request, tokens, length, phase);
    if (most == 0) continue;
    bool in_loop = false;
#pragma unroll
    for (uint32_t i = 0; i < kEach; i++) {
      if (size_of(i) > most || size_of(i) >= length - request.prompt_length) continue;
      matches[i] = tokens[length - 1 - size_of(i)] == tokens[length - 1] ? matches[i] + 1 : 0;
      in_loop |= matches[i] >= size_of(i) * (request.pattern_count - 1);
    }
    if (__syncthreads_or(in_loop) && phase.thinks()) phase.loop_end = length;
  }
  return phase;
}

// The token that a row inside a block must give, or kNone. Each thread tries one length of a partly written
// end.
DEVICE uint32_t forced_token(Partials& partials, const Request& request, const Phase& phase) {
  static_assert(LOGITGUARD_MAX_FORCED <= kStepThreads, "a thread for each length");
  const logitguard_thinking& thinking = thinking_of(request);
  const uint32_t length = request.length(), spent = length - phase.block_start;
  const bool has_looped = phase.loop_end != 0 && length - phase.loop_end < thinking.forced_end.count;
  if (spent < thinking.budget && !has_looped) return kNone;
  const auto is_written = [&](logitguard_list word) {
    return threadIdx.x < word.count && threadIdx.x <= spent &&
           request.tokens().end_in(length, request.items(word), threadIdx.x);
  };
  // Twice the length, and 1 more for the forced end, which wins a tie.
  const uint32_t longest = block_max(partials, is_written(thinking.forced_end) ? 2 * threadIdx.x + 1
                                               : is_written(thinking.end)      ? 2 * threadIdx.x
                                                                               : 0);
  return request.items(longest % 2 == 1 ? thinking.forced_end : thinking.end)[longest / 2];
}

}  // namespace logitguard
