// What the two kernels of a step are given, and what the first leaves for the second.
#pragma once

#include "bins.cuh"
#include "request.cuh"
#include "scan.cuh"

namespace logitguard {

// What the second kernel is to do with a row.
enum class Work : uint32_t {
  // Nothing: the step has already happened, or the launch is for another batch size or another pass.
  kNothing,
  // It has no request.
  kIdle,
  // It cannot count, as its request has ended or the draft before it is no token.
  kUnread,
  // One block samples it.
  kSample,
  // The row must be weighed first, and several blocks may share that.
  kWeigh,
};

struct __align__(16) RowState {
  // The scan sets these. The second kernel never changes the first three.
  Work work;
  uint32_t altered, weighs_raw;
  // For arrives_last: the blocks that have weighed their part of the row, and in a request's first row,
  // the rows that are done.
  uint32_t parts_done, rows_done;
  // What sampling found: the token, or kNone and how the request ends.
  uint32_t token, end, paths;
};

// Where the blocks that weigh parts of one row add up their sums. The scan clears it.
struct __align__(16) Pool {
  unsigned long long bins[kBins], raw_total, moment, chain_moment;
};

// A row is weighed in at most this many parts, and only in a step of at most so many rows. A larger
// step fills the device anyway.
constexpr uint32_t kMaxParts = 32, kMaxPooledRows = 256;

// Where the arrays of the scratch memory begin, in bytes, after the rows' states.
struct Scratch {
  uint64_t pools, raw_maxima, end;

  Scratch(uint32_t rows, uint32_t width)
      : pools(uint64_t(rows) * sizeof(RowState)),
        raw_maxima(pools + at_most(kMaxPooledRows, rows) * sizeof(Pool)),
        end(raw_maxima + uint64_t(rows) * groups_for(width) * sizeof(uint32_t)) {}
};

struct SampleJob {
  logitguard_sample_args args;
  logitguard_workspace workspace;
  RowState* states;
  Pool* pools;
  // As the workspace's maxima, for altered rows as they came.
  uint32_t* raw_maxima;
  // How the scan splits a row, and how the weighing does.
  Segments segments, parts;

  DEVICE Plan plan(uint32_t row) const {
    Plan plan = {rows_of(args.step)[row], {}};
    // In a launch for another batch size they lie elsewhere, and are not needed.
    if (__builtin_expect(args.step->has_extras && args.step->rows == args.matrix.rows, false)) {
      static_cast<logitguard_row_extras&>(plan) = extras_of(args.step, args.matrix.rows)[row];
    }
    return plan;
  }

  DEVICE static bool is_plain(const Plan& plan) {
    return plan.flags & LOGITGUARD_ROW_PLAIN || plan.scored != kNone;
  }

  // What this pass is to a row. For one without a processed row, the second pass is the only one.
  DEVICE uint32_t pass_of(const Plan& plan) const {
    return args.pass == LOGITGUARD_PASS_RAW && is_plain(plan) ? LOGITGUARD_PASS_ONLY : args.pass;
  }

  template <uint32_t kDtype>
  DEVICE Row<kDtype> row(uint32_t index) const {
    return {args.matrix, index, args.matrix.width};
  }

  DEVICE uint32_t* maxima(uint32_t index, bool raw) const {
    return (raw ? raw_maxima : workspace.maxima) + uint64_t(index) * groups_for(args.matrix.width);
  }

  DEVICE logitguard_span_result* span_result(const logitguard_step_row& plan) const {
    uint32_t* results = in_device_memory(reinterpret_cast<uint32_t*>(args.step->results));
    return reinterpret_cast<logitguard_span_result*>(results + plan.result);
  }

  // The result of the request's row with this number, when each has `output_words` behind it.
  DEVICE logitguard_row_result* row_result(const logitguard_step_row& plan, uint32_t number,
                                           uint32_t output_words) const {
    const uint32_t words = sizeof(logitguard_row_result) / 4 + output_words;
    return reinterpret_cast<logitguard_row_result*>(reinterpret_cast<uint32_t*>(span_result(plan) + 1) +
                                                    number * words);
  }
};

}  // namespace logitguard
