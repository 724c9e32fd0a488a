// The first kernel of a step: judges each row, finds its groups' maxima after masks and penalties, and
// decides what the second kernel is to do with it.
#pragma once

#include "step.cuh"
#include "view.cuh"

namespace logitguard {

// The groups of an altered row that the scan opens at a time.
constexpr uint32_t kScanWindow = 8 * kTile / kGroup;

template <uint32_t kDtype>
struct ScanBlock {
  SampledView<kDtype> view;
  uint32_t bits[kScanWindow * kGroup / 32];
  // For each open group, the level of its greatest changed value.
  uint32_t changed[kScanWindow];
  Partials partials;
};

// What a row needs. All threads find the same.
struct Needs {
  Work work;
  bool altered, weighs_raw;
  // Whether the second kernel may need the maxima of the row as it came: to weigh it, or for a forced token.
  bool raw_maxima;
};

DEVICE Needs needs_of(const SampleJob& job, const Plan& plan) {
  const logitguard_step& step = *job.args.step;
  const uint32_t number = step.number;
  const uint32_t* drafts = drafts_of(step);
  // A graph that was captured for another batch size must do nothing.
  const bool fits = step.rows == job.args.matrix.rows;
  if (!fits | (plan.request == 0)) return {fits ? Work::kIdle : Work::kNothing, false, false, false};

  const logitguard_request request =
      *in_device_memory(reinterpret_cast<const logitguard_request*>(plan.request));
  const uint32_t draft =
      plan.earlier_rows == 0 ? 0 : in_device_memory(drafts)[plan.first_draft + plan.earlier_rows - 1];
  const uint32_t pass = job.pass_of(plan);
  const bool draws = pass != LOGITGUARD_PASS_RAW, has_raw = pass != LOGITGUARD_PASS_PROCESSED;
  const bool weighs_raw = has_raw & (request.weighs_raw != 0);
  Work work = (draws & (request.weighs_view != 0)) | weighs_raw ? Work::kWeigh : Work::kSample;
  if ((request.end != LOGITGUARD_RUNNING) | (draft >= job.args.matrix.width)) work = Work::kUnread;
  // A step that is launched twice samples once. Scored rows change no request, and are scored again.
  if (request.last_step == number) work = Work::kNothing;
  if (!has_raw && (work == Work::kUnread || job.is_plain(plan))) work = Work::kNothing;
  return {work, bool(draws & is_altered(request, plan)), weighs_raw,
          bool(weighs_raw | (request.thinking.count != 0))};
}

// Scans `groups` of an altered row, and returns what this thread has found. All threads call it.
template <uint32_t kDtype>
DEVICE logitguard_verdict scan_altered(ScanBlock<kDtype>& block, const SampleJob& job, const Plan& plan,
                                       uint32_t index, Groups groups, bool with_raw_maxima) {
  const Row<kDtype> row = job.row<kDtype>(index);
  block.view.load(*job.args.step, plan, Request::fetch(plan), row, nullptr, true);
  __syncthreads();
  block.view.load_rules(block.partials);
  const auto shown = block.view.shown(block.bits);
  logitguard_verdict found = {0, 0};
#pragma unroll 1
  for (uint32_t first = groups.first; first < groups.last; first += kScanWindow) {
    const Groups open = {first, min(groups.last, first + kScanWindow)};
    // The view has a barrier before it passes on a value.
    for (uint32_t i = threadIdx.x; i < kScanWindow; i += kScanThreads) block.changed[i] = kAbsentLevel;
    block.view.open_where(
        block.bits, open, [](uint32_t) { return true; },
        [&](uint32_t position, float value) {
          atomicMax(&block.changed[position / kGroup - first], level_of(value));
        });
    __syncthreads();
    scan_groups<false>(row, open, found, [&](Scanned<kDtype>& own) {
      if (with_raw_maxima) own.store_maxima(job.maxima(index, true), open);
#pragma unroll
      for (uint32_t i = 0; i < kScanDepth; i++) {
        const uint32_t position = own.first + i * kScanApart;
        const uint32_t bits = position < row.end ? shown(position - first * kGroup) : kWholeChunk;
        if (bits != kWholeChunk) own.peaks[i] = own.chunks[i].max_of(bits & own.sound[i]);
      }
      own.store_maxima(job.maxima(index, false), open, block.changed[own.group() - first]);
    });
    __syncthreads();
  }
  return found;
}

template <uint32_t kDtype>
__global__ void __launch_bounds__(kScanThreads, kScanBlocks<kDtype>) sample_scan(const SampleJob job) {
  static_assert(kScanThreads == kStepThreads, "the view is set up by a block of that size");
  ScanBlock<kDtype>& block = shared_memory<ScanBlock<kDtype>>();
  const uint32_t index = blockIdx.x / job.segments.per_row, segment = blockIdx.x % job.segments.per_row;
  const Plan plan = job.plan(index);
  Needs needs = needs_of(job, plan);
  if (job.args.only_rows && !job.args.only_rows[index]) needs.work = Work::kNothing;
  if (segment == 0 && threadIdx.x == 0) {
    RowState state = {
        needs.work, needs.altered, needs.weighs_raw, 0, 0, kNone, LOGITGUARD_END_BROKEN_INVARIANT, 0};
    if (job.pass_of(plan) == LOGITGUARD_PASS_RAW) {
      const RowState& drawn = job.states[index];
      state.token = drawn.token, state.end = drawn.end, state.paths = drawn.paths;
    }
    job.states[index] = state;
  }
  if (needs.work != Work::kSample && needs.work != Work::kWeigh) return;
  if (segment == 0 && needs.work == Work::kWeigh && job.parts.per_row > 1) {
#pragma unroll
    for (uint32_t i = 0; i < kBins; i += kScanThreads) job.pools[index].bins[i + threadIdx.x] = 0;
    if (threadIdx.x == 0)
      job.pools[index].raw_total = job.pools[index].moment = job.pools[index].chain_moment = 0;
  }

  const Row<kDtype> row = job.row<kDtype>(index);
  const Groups groups = job.segments.groups(segment, row.groups());
  logitguard_verdict found = {0, 0};
  if (__builtin_expect(needs.altered, false)) {
    found = scan_altered(block, job, plan, index, groups, needs.raw_maxima);
  } else {
    scan_groups<false>(row, groups, found, [&](const Scanned<kDtype>& own) {
      own.store_maxima(job.maxima(index, false), groups);
    });
  }
  store_verdict(block.partials, found, job.workspace.verdicts + blockIdx.x);
}

}  // namespace logitguard
