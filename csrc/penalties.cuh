// Bias and penalties, over the few tokens that they touch: the device's copy of
// src/rules/penalties.rs.
#pragma once

#include "edits.cuh"
#include "masks.cuh"

namespace logitguard {

// The finite `logit` of `token` after its bias and penalties.
DEVICE float penalise(const Request& request, const logitguard_touched& token, float logit) {
  logit = fmaxf(__fadd_rn(logit, token.bias), kLowestFloat);
  if (token.count > 0 || token.in_prompt_until > request.length() - min(request.length(), request.window)) {
    logit = logit > 0.0f ? __fdiv_rn(logit, request.repetition) : __fmul_rn(logit, request.repetition);
    logit = saturate(logit);
  }
  if (token.count > 0) {
    logit = __fsub_rn(__fmaf_rn(-request.frequency, __uint2float_rn(token.count), logit), request.presence);
  }
  return logit;
}

// The token of the output that leaves the penalties' window as `tokens` grow to `length`, or kNone.
DEVICE uint32_t leaving(const Request& request, const Tokens& tokens, uint32_t length) {
  return length - request.prompt_length > request.window ? tokens[length - 1 - request.window] : kNone;
}

// The drafts before a row, and the tokens that they push out of the window, as the penalties count them.
struct CountedDrafts {
  static constexpr uint32_t kWords = 64;
  // A bit for the low bits of each id, so that most tokens need no search.
  uint32_t filter[kWords];

  DEVICE static uint32_t size(const Request& request) { return request.counts_output ? request.drafted : 0; }

  // All threads call it. A barrier must follow before `copies`.
  DEVICE void load(const Request& request) {
    if (size(request) == 0) return;
    if (threadIdx.x < kWords) filter[threadIdx.x] = 0;
    __syncthreads();
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < request.drafted; i += kStepThreads) {
      const auto note = [&](uint32_t id) { atomicOr(&filter[id / 32 % kWords], 1u << id % 32); };
      note(request.draft(i));
      note(pushed_out(request, i));
    }
  }

  DEVICE static uint32_t pushed_out(const Request& request, uint32_t draft) {
    return leaving(request, request.tokens(), request.history.count + draft + 1);
  }

  // What they add to the count of `id`. It wraps around if they take more away.
  DEVICE uint32_t copies(const Request& request, uint32_t id) const {
    if (size(request) == 0 || !(filter[id / 32 % kWords] >> id % 32 & 1)) return 0;
    uint32_t copies = 0;
#pragma unroll 1
    for (uint32_t i = 0; i < request.drafted; i++)
      copies += (request.draft(i) == id) - (pushed_out(request, i) == id);
    return copies;
  }
};

using Ids = Batch<kStepThreads>;
constexpr uint32_t kTouchedWords = sizeof(logitguard_touched) / sizeof(uint32_t);
constexpr uint32_t kEditWords = sizeof(logitguard_edit) / sizeof(uint32_t);

// Claims each touched or edited token whose id is `wanted`. For those that no mask or edit has hidden, and
// whose `logit_of(id)` is finite, it calls `take(id, value)` in some thread. The window must hold what is
// wanted. All threads call it.
template <class Wanted, class LogitOf, class Take>
DEVICE void for_touched(const Window& window, const Request& request, const CountedDrafts& drafts,
                        Wanted wanted, LogitOf logit_of, Take take) {
  const logitguard_touched* touched = request.items<logitguard_touched>(request.touched);
  // The ids come from the list, then from the drafts, the repeats and the edits. Whoever claims an id applies
  // all four, so it is claimed from a later source only if the list has no entry for it.
  const uint32_t sources = request.repeats.count | request.edits.count ? 4 : 2;
#pragma unroll 1
  for (uint32_t source = 0; source < sources; source++) {
    const bool in_list = source == 0, in_drafts = source == 1;
    const Edits& edits = source == 2 ? request.repeats : request.edits;
    const uint32_t count = in_list ? request.touched.count : in_drafts ? drafts.size(request) : edits.count;
    if (count == 0) continue;
    if (!in_list) __syncthreads();
#pragma unroll 1
    for (uint32_t first = threadIdx.x; first < count; first += Ids::kSize) {
      const Ids ids(in_list     ? request.items(request.touched)
                    : in_drafts ? request.drafts
                                : &edits.first->token,
                    first, count, kNone,
                    in_list     ? kTouchedWords
                    : in_drafts ? 1
                                : kEditWords);
      const uint32_t chosen = ids.where(wanted);
      if (chosen == 0) continue;
      float logits[Ids::kDepth];
#pragma unroll
      for (uint32_t i = 0; i < Ids::kDepth; i++) logits[i] = chosen >> i & 1 ? logit_of(ids.at[i]) : 0.0f;
      for_bits(chosen, [&](uint32_t i) {
        logitguard_touched token = {pick(ids.at, i), 0, 0.0f, 0};
        if (in_list) token = touched[first + i * kStepThreads];
        token.count += drafts.copies(request, token.id);
        const float logit = pick(logits, i);
        if (!window.claim(token.id) || !(fabsf(logit) < plus_inf())) return;
        const float value =
            edit(request.edits, token.id, edit(request.repeats, token.id, penalise(request, token, logit)));
        if (value != minus_inf()) take(token.id, value);
      });
    }
  }
}

// Notes one more copy of `id` in the output of a request that has `entries` touched tokens, and one less of
// `gone`. Returns how many entries it has then. All threads call it, and a barrier must follow before the
// next call.
OUT_OF_LINE uint32_t count_token(const Request& request, uint32_t entries, uint32_t id, uint32_t gone) {
  logitguard_touched* touched = request.items<logitguard_touched>(request.touched);
  bool found = false;
#pragma unroll 1
  for (uint32_t first = threadIdx.x; first < entries; first += Ids::kSize) {
    const Ids ids(request.items(request.touched), first, entries, kNone, kTouchedWords);
    for_bits(ids.where([&](uint32_t other) { return other == id; }), [&](uint32_t i) {
      touched[first + i * kStepThreads].count++;
      found = true;
    });
    if (gone == kNone) continue;
    for_bits(ids.where([&](uint32_t other) { return other == gone; }),
             [&](uint32_t i) { touched[first + i * kStepThreads].count--; });
  }
  if (__syncthreads_or(found)) return entries;
  if (threadIdx.x == 0) touched[entries] = {id, 1, 0.0f, 0};
  return entries + 1;
}

}  // namespace logitguard
