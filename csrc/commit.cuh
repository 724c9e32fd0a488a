// The end of a request's step, once all its rows have been sampled: takes their tokens in order for as
// long as the drafts come true, checks their rows, adds them to the history, applies the stop rules, and
// writes the result.
//
// Of the blocks that sampled its rows, the one that finishes last does this. All threads call each function.
#pragma once

#include "counters.cuh"
#include "penalties.cuh"
#include "row_checks.cuh"
#include "step.cuh"
#include "thinking.cuh"

namespace logitguard {

// Copies row `index` of a matrix of any type, as f32.
DEVICE void copy_row(const logitguard_matrix& matrix, uint32_t index, uint32_t* copy) {
#pragma unroll 1
  for (uint32_t id = threadIdx.x; id < matrix.width; id += kStepThreads) {
    const float value = matrix.dtype == LOGITGUARD_F32   ? Row<LOGITGUARD_F32>(matrix, index, 0).at_id(id)
                        : matrix.dtype == LOGITGUARD_F16 ? Row<LOGITGUARD_F16>(matrix, index, 0).at_id(id)
                                                         : Row<LOGITGUARD_BF16>(matrix, index, 0).at_id(id);
    copy[id] = __float_as_uint(value);
  }
}

// Copies a faulted row aside with what the step gave it, while the step has room, and returns where. The
// host fetches its edits from where they are.
DEVICE uint32_t keep_incident(Partials& partials, const SampleJob& job, uint32_t index) {
  logitguard_step* step = job.args.step;
  const uint32_t incident = block_max(partials, threadIdx.x == 0 ? atomicAdd(&step->faulted, 1u) : 0);
  if (incident >= LOGITGUARD_INCIDENTS) return kNone;
  constexpr uint32_t kHeadWords = sizeof(logitguard_row_extras) / 4 + 1;
  const Plan plan = job.plan(index);
  const uint32_t width = job.args.matrix.width, mask_words = divide_up(width, 32);
  uint32_t* copy =
      reinterpret_cast<uint32_t*>(step->incidents) + incident * (kHeadWords + 2 * width + mask_words);
  if (threadIdx.x == 0) {
    *reinterpret_cast<logitguard_row_extras*>(copy) = plan;
    copy[kHeadWords - 1] = plan.mask;
  }
  copy += kHeadWords;
  copy_row(job.args.matrix, index, copy);
  if (job.pass_of(plan) == LOGITGUARD_PASS_RAW) copy_row(job.args.processed, index, copy + width);
  const BitSet grammar = grammar_of(*step, plan);
#pragma unroll 1
  for (uint32_t i = threadIdx.x; grammar.words && i < mask_words; i += kStepThreads)
    copy[2 * width + i] = grammar.word(i);
  return incident;
}

// A row's token or how it ends the request, the paths it took, and the draft that the next row assumes.
struct Sampled {
  uint32_t token, end, paths, draft;
};

// `plan` is that of any row of the request, and each of its results has `output_words` behind it.
// `witness_of(row, token, checks)` is as probe_row.
template <class WitnessOf>
DEVICE void commit(Partials& partials, const SampleJob& job, const Request& request,
                   const logitguard_step_row& plan, uint32_t first_row, uint32_t output_words,
                   WitnessOf witness_of) {
  logitguard_step& step = *job.args.step;
  // Scored rows share a request, which stays as it is.
  const bool scoring = plan.scored != kNone;
  uint32_t* history = request.items(request.history);
  uint32_t length = request.history.count, touched = request.touched.count, judged = 0, counted = 0;
  const bool large = job.args.matrix.width > job.segments.size;
  Stop stop = {request.end, 0};
  const auto load = [&](uint32_t number) {
    const RowState& row = job.states[first_row + number];
    return Sampled{row.token, row.end, row.paths, number + 1 < plan.span ? request.draft(number) : kNone};
  };
  Sampled next = load(0);
  logitguard_fingerprint fingerprint = request.last_fingerprint;
  const uint32_t probes = step.probes;
#pragma unroll 1
  while (stop.end == LOGITGUARD_RUNNING) {
    const Sampled row = next;
    judged++;
    counted += own_count(row.paths | (large ? kLarge : 0));
    stop.end = row.end;
    logitguard_witness witness = {};
    if (probes != LOGITGUARD_NO_PROBES) {
      const bool checks = probes == LOGITGUARD_ROW_CHECKS && job.args.matrix.width >= kProbes;
      witness = witness_of(first_row + judged - 1, row.token, checks);
      if (checks && witness.flaw == LOGITGUARD_SOUND && is_stale(witness, fingerprint, history, length))
        witness.flaw = LOGITGUARD_STALE;
      if (threadIdx.x == 0)
        reinterpret_cast<logitguard_witness*>(job.row_result(plan, plan.span, output_words))[judged - 1] =
            witness;
    }
    fingerprint = witness.fingerprint;
    const bool is_flawed = witness.flaw != LOGITGUARD_SOUND && !request.observe_nan;
    if (is_flawed) stop.end = LOGITGUARD_END_BAD_ROW;
    if (row.token == kNone || scoring || is_flawed) break;
    if (length >= request.capacity) {
      stop.end = LOGITGUARD_END_BROKEN_INVARIANT;
      if (threadIdx.x == 0) job.row_result(plan, judged - 1, output_words)->token = kNone;
      break;
    }
    if (row.token == row.draft) next = load(judged);
    if (threadIdx.x == 0) history[length] = row.token;
    length++;
    __syncthreads();
    if (request.counts_output)
      touched =
          count_token(request, touched, row.token, leaving(request, {history, nullptr, length}, length));
    const bool loops_stop =
        __builtin_expect(request.thinking.count == 0, true) || follow_thinking(request, length);
    stop = match_stop(partials, request, length, row.token, loops_stop);
    if (row.token != row.draft) break;
  }

  uint32_t incident = kNone;
  const bool faulted = stop.end == LOGITGUARD_END_BAD_ROW || stop.end == LOGITGUARD_END_DEGENERATE_RUN;
  if (__builtin_expect(faulted && judged > 0 && !scoring && step.incidents, false))
    incident = keep_incident(partials, job, first_row + judged - 1);
#pragma unroll 1
  for (uint32_t row = first_row + threadIdx.x; row < first_row + plan.span; row += kStepThreads) {
    job.args.last_tokens[row] = length > 0 ? history[length - 1] : 0;
    job.args.accepted[row] = length - request.history.count;
  }
  const bool is_broken = judged > 0 && stop.end == LOGITGUARD_END_BROKEN_INVARIANT;
  add_to_own_counter(job.workspace.counters, counted + own_count(is_broken ? fault_bit(large) : 0));
  if (threadIdx.x != 0) return;
  *job.span_result(plan) = {step.number,
                            request.history.count,
                            judged,
                            stop.end,
                            stop.word,
                            incident,
                            job.args.pass == LOGITGUARD_PASS_RAW};
  if (scoring) return;
  logitguard_request& stored = *reinterpret_cast<logitguard_request*>(request.items({0, 0}));
  stored.history.count = length;
  stored.touched.count = touched;
  stored.end = stop.end;
  stored.last_fingerprint = fingerprint;
  stored.last_step = step.number;
}

}  // namespace logitguard
