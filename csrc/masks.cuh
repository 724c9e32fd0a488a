// Which tokens a row may yield: the device's copy of src/rules/masks.rs.
#pragma once

#include "request.cuh"

namespace logitguard {

// Lowest bit first, 1 for allowed. Missing bits forbid. Null `words` stand for no mask, and must not be read.
struct BitSet {
  const uint32_t* words;
  uint32_t count;

  DEVICE uint32_t word(uint32_t index) const { return index < count ? in_device_memory(words)[index] : 0; }

  // The bits of 32 ids from `first`, which may lie just below 0.
  DEVICE uint32_t bits(int32_t first) const {
    const uint32_t index = uint32_t(first >> 5), shift = uint32_t(first) % 32;
    return __funnelshift_r(word(index), shift != 0 ? word(index + 1) : 0, shift);
  }
};

DEVICE BitSet grammar_of(const logitguard_step& step, const logitguard_step_row& plan) {
  const uint32_t* masks = reinterpret_cast<const uint32_t*>(step.masks);
  return {plan.mask == kNone ? nullptr : masks + uint64_t(plan.mask) * step.mask_stride, step.mask_stride};
}

// A bit in shared memory for each of `size` ids from `first`. It is set while the token's logit stands
// as it came.
struct Window {
  uint32_t* bits;
  int32_t first;
  uint32_t size;

  DEVICE uint32_t offset(uint32_t id) const { return id - uint32_t(first); }
  DEVICE bool holds(uint32_t id) const { return offset(id) < size; }

  // Clears the bit of an id that the window holds. Of all who do, only the first gets true.
  DEVICE bool claim(uint32_t id) const {
    const uint32_t bit = 1u << offset(id) % 32;
    return atomicAnd(&bits[offset(id) / 32], ~bit) & bit;
  }
};

// Whether the grammar allows anything but EOS and the stop ids. All threads call it.
OUT_OF_LINE bool allows_more_than_endings(Partials& partials, const Request& request, const BitSet grammar,
                                          uint32_t vocabulary) {
  uint32_t others = 0;
#pragma unroll 4
  for (uint32_t index = threadIdx.x; 32 * index < vocabulary; index += kStepThreads) {
    const uint32_t left = vocabulary - 32 * index;
    others += __popc(grammar.word(index) & (left < 32 ? (1u << left) - 1 : ~0u));
  }
#pragma unroll 1
  for (uint32_t i = threadIdx.x; i < request.endings.count; i += kStepThreads) {
    const uint32_t id = request.items(request.endings)[i];
    others -= grammar.word(id / 32) >> id % 32 & 1;
  }
  return block_count(partials, others) != 0;
}

// Sets the bits of what the grammar and the allow list allow, less the endings if it `bans_endings`, and
// less what would complete a bad word. All threads call it, and it ends in a barrier.
OUT_OF_LINE void mask_window(const Window window, const Request& request, const BitSet grammar,
                             bool bans_endings) {
  const BitSet allowed = {request.allowed.count == 0 ? nullptr : request.items(request.allowed),
                          request.allowed.count};
  const uint32_t words = window.size / 32;
#pragma unroll 4
  for (uint32_t i = threadIdx.x; i < words; i += kStepThreads) window.bits[i] = ~0u;
#pragma unroll 1
  for (uint32_t which = 0; which < 2; which++) {
    const BitSet set = which == 0 ? grammar : allowed;
    if (!set.words) continue;
    constexpr uint32_t kDepth = 4;
#pragma unroll 1
    for (uint32_t first = threadIdx.x; first < words; first += kDepth * kStepThreads) {
      uint32_t loaded[kDepth];
#pragma unroll
      for (uint32_t i = 0; i < kDepth; i++)
        loaded[i] = set.bits(window.first + 32 * (first + i * kStepThreads));
#pragma unroll
      for (uint32_t i = 0; i < kDepth; i++) {
        if (first + i * kStepThreads < words) window.bits[first + i * kStepThreads] &= loaded[i];
      }
    }
  }
  __syncthreads();
  if (!bans_endings && request.bad_words.count == 0) return;

#pragma unroll 1
  for (uint32_t i = threadIdx.x; bans_endings && i < request.endings.count; i += kStepThreads) {
    const uint32_t id = request.items(request.endings)[i];
    if (window.holds(id)) window.claim(id);
  }
#pragma unroll 1
  for (uint32_t i = threadIdx.x; i < request.bad_words.count; i += kStepThreads) {
    const logitguard_list word = request.word_items<logitguard_word>(request.bad_words)[i].tokens;
    const uint32_t id = request.word_items(word)[word.count - 1];
    if (window.holds(id) && request.output_ends_in(request.word_items(word), word.count - 1))
      window.claim(id);
  }
  __syncthreads();
}

}  // namespace logitguard
