// A request as one of its rows sees it.
//
// A request with drafts has a row for each. A row counts only if the drafts before it come true, so
// its history is known at once: the stored one, then those drafts. All rows are therefore sampled side
// by side, and only read the request. commit.cuh changes it afterwards.
#pragma once

#include "block.cuh"
#include "logitguard.h"

namespace logitguard {

constexpr uint32_t kNone = LOGITGUARD_NONE;
// The threads of a block, in both kernels of a step.
constexpr uint32_t kStepThreads = 256;

// All that the step says of one row.
struct Plan : logitguard_step_row, logitguard_row_extras {};

// A step's rows, and what follows them in the same upload.
DEVICE logitguard_step_row* rows_of(logitguard_step* step) {
  return reinterpret_cast<logitguard_step_row*>(step + 1);
}
DEVICE logitguard_row_extras* extras_of(logitguard_step* step, uint32_t rows) {
  return reinterpret_cast<logitguard_row_extras*>(rows_of(step) + rows);
}
DEVICE const uint32_t* drafts_of(const logitguard_step& step) {
  const size_t each = sizeof(logitguard_step_row) + step.has_extras * sizeof(logitguard_row_extras);
  return reinterpret_cast<const uint32_t*>(&step + 1) + step.rows * uint32_t(each / 4);
}

// A history: `count` tokens that are stored, and then drafts.
struct Tokens {
  const uint32_t *stored, *drafts;
  uint32_t count;

  DEVICE uint32_t operator[](uint32_t position) const {
    return *(position < count ? stored + position : drafts + (position - count));
  }

  // Whether the first `length` end in the `size` tokens of `word`.
  DEVICE bool end_in(uint32_t length, const uint32_t* word, uint32_t size) const {
    if (size > length) return false;
#pragma unroll 1
    while (size > 0 && (*this)[length - 1] == word[size - 1]) size--, length--;
    return size == 0;
  }
};

// A row's edits, in the order of their tokens.
struct Edits {
  const logitguard_edit* first;
  uint32_t count;
};

// The last `count` tokens before `end`.
struct Tail {
  const uint32_t* end;
  uint32_t count;

  // Whether they end in the `size` tokens of `word`.
  DEVICE bool ends_in(const uint32_t* word, uint32_t size) const {
    if (size > count) return false;
    const uint32_t* start = end - size;
    while (size > 0 && start[size - 1] == word[size - 1]) size--;
    return size == 0;
  }
};

// A copy of the request's head, in shared memory, and the allocation that its lists lie in.
struct Request : logitguard_request {
  uint32_t* words;
  // The drafts before this row.
  const uint32_t* drafts;
  uint32_t drafted;
  // What the step gives this row.
  uint32_t redraws;
  Edits repeats, edits;

  template <class T = uint32_t>
  DEVICE T* items(const logitguard_list& list) const {
    return in_device_memory(reinterpret_cast<T*>(words + list.at));
  }

  // The same for `bad_words`, `stop_words` and their tokens.
  template <class T = uint32_t>
  DEVICE const T* word_items(const logitguard_list& list) const {
    return in_device_memory(
        reinterpret_cast<const T*>(reinterpret_cast<const uint32_t*>(word_lists) + list.at));
  }

  DEVICE uint32_t draft(uint32_t index) const { return in_device_memory(drafts)[index]; }
  DEVICE Tokens tokens() const { return {items(history), drafts, history.count}; }
  DEVICE uint32_t length() const { return history.count + drafted; }
  DEVICE uint32_t generated() const { return length() - prompt_length; }

  // Whether the output, with the drafts, ends in the `size` tokens of `word`.
  DEVICE bool output_ends_in(const uint32_t* word, uint32_t size) const {
    return size <= generated() && tokens().end_in(length(), word, size);
  }

  static constexpr uint32_t kHeadWords = sizeof(logitguard_request) / sizeof(uint32_t);

  // This thread's word of the head. It is fetched apart, so that other loads can start meanwhile.
  DEVICE static uint32_t fetch(const logitguard_step_row& plan) {
    return threadIdx.x < kHeadWords ? in_device_memory(reinterpret_cast<uint32_t*>(plan.request))[threadIdx.x]
                                    : 0;
  }

  // All threads call it, and a barrier must follow.
  DEVICE void load(const logitguard_step& step, const Plan& plan, uint32_t fetched) {
    // Bytes, because the head has fields of several types.
    char* head = reinterpret_cast<char*>(static_cast<logitguard_request*>(this));
    if (threadIdx.x < kHeadWords) memcpy(head + 4 * threadIdx.x, &fetched, 4);
    if (threadIdx.x == 0) {
      words = reinterpret_cast<uint32_t*>(plan.request);
      drafts = drafts_of(step) + plan.first_draft;
      drafted = plan.earlier_rows;
      redraws = plan.redraws;
      repeats = {reinterpret_cast<const logitguard_edit*>(step.repeats) + plan.repeats.at,
                 plan.repeats.count};
      edits = {reinterpret_cast<const logitguard_edit*>(step.edits) + plan.edits.at, plan.edits.count};
    }
  }
};

}  // namespace logitguard
