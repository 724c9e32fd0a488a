// One whole sampling step, equal to the host's bit for bit.
//
// Contract: for each running request, judge and sample its rows for as long as its drafts come true,
// add the tokens to its history, apply its stop rules, and write one packed result. Idle rows, and the
// rows of a request that has ended, are never read. A scored row only gets logprobs.
//
// Passes: sample_scan reads each row once, for the guard and for the group maxima. sample_draw reads
// again the groups that can matter. That is the whole row without top_k or for raw logprobs, in one read
// for both, and a flat row once more for top_p. No adjusted row and no probability is ever stored. A row
// goes through sample_draw like this:
//
//   thinking.cuh  In a thinking block: other filters, or a forced token.
//   weigh.cuh     Without top_k, or for raw logprobs: several blocks weigh it, and the last goes on.
//   ranking.cuh   Greedy and small top_k: the few best tokens are ranked, filtered and drawn from.
//   nucleus.cuh   top_p without top_k: the cut.
//   draw.cuh      Large top_k, and the draw from many tokens.
//   chain.cuh     In place of those three: any other filters, or another order of them.
//   race.cuh      The Gumbel draw from many tokens. With a temperature alone, nothing is weighed for it.
//   logprobs.cuh  If they are wanted.
//   details.cuh   The entropy, the logprobs of given tokens and the kept set, if they are wanted.
//   commit.cuh    Once all of a request's rows are done: the drafts, the history and the stop rules.
//                 On the way, row_checks.cuh looks at 64 values of each row, if the step asks for that.
//
// A row with a processed one beside it goes through both kernels twice, so that the two may differ in type.
// The first pass draws, and leaves the token in the row's state. The second takes it from there.
//
// A sampler whose vocabulary is split over ranks has a kernel of its own, in shard_step.cuh.
//
// Races: a block has one part of one row, and no block waits for another. Blocks are ordered only by the
// boundary between launches, and by arrives_last. The scan reads requests and writes none. In sample_draw
// a block reads a request only if arrives_last will count it, so the block that commits is the only one
// left. Steps follow each other on one stream.
#include "repeats.cuh"
#include "sample_draw.cuh"
#include "sample_scan.cuh"
#include "shard_step.cuh"

using namespace logitguard;

uint64_t logitguard_sample_scratch(uint32_t rows, uint32_t width) { return Scratch(rows, width).end; }

int logitguard_sample_init(uint32_t multiprocessors, logitguard_grid* grid) {
  *grid = {UINT32_MAX, UINT32_MAX};
  uint32_t unused = 0;
  cudaError_t loaded = load_kernel<OrderBlock>(order_edits, kStepThreads, multiprocessors, &unused);
  if (loaded == cudaSuccess)
    loaded = load_kernel<RepeatBlock>(find_repeats, kStepThreads, multiprocessors, &unused);
  if (loaded != cudaSuccess) return loaded;
  return for_dtypes([&](auto dtype) {
    const cudaError_t error =
        load_kernel<ScanBlock<dtype>>(sample_scan<dtype>, kScanThreads, multiprocessors, &grid->scan_blocks);
    if (error != cudaSuccess) return error;
    return load_kernel<DrawBlock<dtype>>(sample_draw<dtype>, kStepThreads, multiprocessors,
                                         &grid->select_blocks);
  });
}

int logitguard_order_edits(const logitguard_edit_args* args, void* stream) {
  if (args->row_count == 0) return cudaSuccess;
  return launch<OrderBlock>(order_edits, args->row_count, kStepThreads, stream, *args);
}

int logitguard_find_repeats(const logitguard_repeat_args* args, void* stream) {
  if (args->rows == 0) return cudaSuccess;
  return launch<RepeatBlock>(find_repeats, args->rows, kStepThreads, stream, *args);
}

int logitguard_sample(const logitguard_sample_args* args, const logitguard_workspace* workspace,
                      const logitguard_grid* grid, void* stream) {
  const logitguard_matrix& matrix = args->matrix;
  if (matrix.rows == 0) return cudaSuccess;
  const Scratch at(matrix.rows, matrix.width);
  char* scratch = static_cast<char*>(args->scratch);
  const SampleJob job = {*args,
                         *workspace,
                         reinterpret_cast<RowState*>(scratch),
                         reinterpret_cast<Pool*>(scratch + at.pools),
                         reinterpret_cast<uint32_t*>(scratch + at.raw_maxima),
                         split_rows(matrix, grid->scan_blocks),
                         split_weighing(matrix, grid->select_blocks)};
  return with_dtype(matrix.dtype, [&](auto dtype) {
    const cudaError_t error = launch<ScanBlock<dtype>>(sample_scan<dtype>, matrix.rows * job.segments.per_row,
                                                       kScanThreads, stream, job);
    if (error != cudaSuccess) return error;
    return launch<DrawBlock<dtype>>(sample_draw<dtype>, matrix.rows * job.parts.per_row, kStepThreads, stream,
                                    job);
  });
}

uint32_t logitguard_shard_row_size(void) { return sizeof(ShardRow); }

int logitguard_shard_init(void) {
  uint32_t unused = 0;
  return load_kernel<ShardBlock>(shard_step, kStepThreads, 1, &unused);
}

int logitguard_shard_stages(const logitguard_shard_args* args, const logitguard_workspace* workspace,
                            void* stream) {
  const Segments unsplit = {1, UINT32_MAX};
  const ShardJob job = {*args,
                        {args->sample, *workspace, static_cast<RowState*>(args->sample.scratch), nullptr,
                         nullptr, unsplit, unsplit}};
  return launch<ShardBlock>(shard_step, args->own.rows, kStepThreads, stream, job);
}
