// A row as it would be after masks, penalties and edits. It is never stored: see reread.cuh for what a view
// is.
//
// Such a row has two parts. Most values stand as they came, and a bit for each says which. The few that
// a rule changes are worked out one by one, in each pass that needs them. A rule that hides tokens
// clears their bits in mask_window. A rule that changes tokens claims their bits, and passes on the new
// values, in `open_where`.
#pragma once

#include "penalties.cuh"
#include "row.cuh"

namespace logitguard {

// Whether any rule may hide or change a token of the row.
DEVICE bool is_altered(const logitguard_request& request, const Plan& plan) {
  const bool too_early =
      request.history.count - request.prompt_length + plan.earlier_rows < request.min_tokens;
  return (plan.mask != kNone) | too_early |
         ((request.allowed.count | request.bad_words.count | request.touched.count | plan.edits.count |
           plan.repeats.count | (request.counts_output ? plan.earlier_rows : 0)) != 0);
}

// It lies in shared memory.
template <uint32_t kDtype>
struct SampledView {
  static constexpr uint32_t tie_flip = kIdMask;
  Row<kDtype> row;
  const uint32_t* maxima;
  Request request;
  BitSet grammar;
  // Without this it shows the row as it came.
  bool altered;
  bool bans_endings;
  // Whether the row holds +inf, which must weigh nothing. Only the second kernel knows.
  bool has_inf;
  CountedDrafts drafts;

  // The first half of setting it up. All threads call it, and a barrier must follow.
  DEVICE void load(const logitguard_step& step, const Plan& plan, uint32_t fetched,
                   const Row<kDtype>& own_row, const uint32_t* own_maxima, bool is_altered) {
    request.load(step, plan, fetched);
    if (threadIdx.x != 0) return;
    row = own_row;
    maxima = own_maxima;
    grammar = grammar_of(step, plan);
    altered = is_altered;
  }

  // The second half, which only an altered row needs. All threads call it, and it ends in a barrier.
  DEVICE void load_rules(Partials& partials) {
    drafts.load(request);
    const bool bans = request.generated() < request.min_tokens &&
                      (!grammar.words || allows_more_than_endings(partials, request, grammar, row.length()));
    if (threadIdx.x == 0) bans_endings = bans;
    __syncthreads();
  }

  // Opens `groups`, and passes on the changed values of those that are `wanted(group)`. All threads call
  // it, and a barrier must follow before `shown`.
  template <class Wanted, class Take>
  DEVICE void open_where(uint32_t* bits, Groups groups, Wanted wanted, Take take) {
    const Row<kDtype> values = row;
    const Window window = {bits, int32_t(groups.first * kGroup - values.begin),
                           (groups.last - groups.first) * kGroup};
    mask_window(window, request, grammar, bans_endings);
    const auto wants_id = [&](uint32_t id) {
      // A draft may be any number. There is no branch, so that the loads of several ids go out together.
      const bool is_open = (id < values.length()) & window.holds(id);
      return is_open & wanted(is_open ? (id + values.begin) / kGroup : groups.first);
    };
    for_touched(
        window, request, drafts, wants_id, [&](uint32_t id) { return values.at_id(id); },
        [&](uint32_t id, float value) { take(id + values.begin, value); });
  }

  template <class Take>
  DEVICE void open(uint32_t* bits, Groups groups, uint32_t floor, Take take) {
    if (__builtin_expect(!altered, true)) return;
    const uint32_t* levels = in_device_memory(maxima);
    open_where(bits, groups, [&](uint32_t group) { return levels[group] >= floor; }, take);
  }

  DEVICE auto shown(const uint32_t* bits) const {
    return [is_altered = altered, bytes = reinterpret_cast<const uint8_t*>(bits)](uint32_t offset) {
      return is_altered ? bytes[offset / kChunk] : kWholeChunk;
    };
  }
};

}  // namespace logitguard
