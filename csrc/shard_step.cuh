// The kernel of a sharded step. It is launched before the first exchange, and again after each.
//
// Contract: all ranks together do what sample.cu does for whole rows. If their digests differ, or a message
// lacks its seal, no request changes. Rows that are gathered are only judged and put together here, and the
// usual two kernels follow.
//
// Races: a row belongs to one block. Blocks are ordered only by the boundary between launches, and in the
// last launch by arrives_last, as in sample_draw. They add to the digest atomically, and the host has zeroed
// it.
#pragma once

#include "shard_stages.cuh"

namespace logitguard {

// The view gives only the request and its rules, and no values, so its type does not matter.
using ShardBlock = Selection<SampledView<LOGITGUARD_F32>, kStepThreads>;

// Adds to the step's digest what only the device knows of a row: its position, its draft, its mask and its
// edits.
DEVICE void add_to_digest(Partials& partials, const logitguard_shard_args& args, const Request& request,
                          const BitSet& grammar, bool has_bad_edit) {
  const auto mix = [](uint32_t place, uint64_t word) {
    const uint64_t product =
        (word ^ (blockIdx.x + 1) * 0x9e3779b97f4a7c15ull) * (2 * place + 0xbf58476d1ce4e5b9ull);
    return (product ^ product >> 29) * 0x94d049bb133111ebull;
  };
  const uint32_t vocabulary = args.sample.matrix.width, words = grammar.words ? divide_up(vocabulary, 32) : 0;
  uint64_t sum = 0;
  if (threadIdx.x == 0) {
    sum =
        mix(0, uint64_t(request.length()) << 32 | (request.drafted ? request.draft(request.drafted - 1) : 0));
    sum += mix(~0u >> 1, has_bad_edit);
  }
  for (uint32_t i = threadIdx.x; i < words; i += kStepThreads)
    sum += mix(1 + i, grammar.word(i) & ~0u >> (i + 1 == words ? -vocabulary % 32 : 0));
  for (uint32_t i = threadIdx.x; i < request.edits.count; i += kStepThreads)
    sum += mix(1 + words + i,
               uint64_t(request.edits.first[i].token) << 32 | __float_as_uint(request.edits.first[i].delta));
  sum = block_sum(partials, sum);
  if (threadIdx.x == 0)
    atomicAdd(reinterpret_cast<unsigned long long*>(args.sent[kHeads]), (unsigned long long)sum);
}

DEVICE void copy_values(void* to, const void* from, uint32_t count, uint32_t dtype) {
  const auto copy = [&](auto* values) {
#pragma unroll 8
    for (uint32_t i = threadIdx.x; i < count; i += kStepThreads)
      values[i] = static_cast<const std::remove_pointer_t<decltype(values)>*>(from)[i];
  };
  dtype == LOGITGUARD_F32 ? copy(static_cast<uint32_t*>(to)) : copy(static_cast<uint16_t*>(to));
}

// Sends this rank's part of a gathered row, and of any processed one. If they `have_come`, it puts all parts
// together.
DEVICE void move_parts(const Shard& shard, bool with_processed, bool have_come) {
  const logitguard_shard_args& args = shard.args;
  uint64_t at = uint64_t(args.own.rows) * kSumWords +
                uint64_t(shard.route.gathered) * (args.part_words[0] + args.part_words[1]);
  const auto move = [&](const logitguard_matrix& own, const logitguard_matrix& whole) {
    const auto address = [&](const logitguard_matrix& matrix, uint32_t id) {
      return static_cast<char*>(const_cast<void*>(matrix.data)) +
             (shard.index * matrix.stride + id) * (matrix.dtype == LOGITGUARD_F32 ? 4 : 2);
    };
    if (!have_come) return copy_values(args.sent[kSums] + at, address(own, 0), own.width, own.dtype);
    for (uint32_t rank = 0; rank < args.ranks; rank++) {
      copy_values(address(whole, args.starts[rank]), args.received[kSums] + rank * args.words[kSums] + at,
                  args.starts[rank + 1] - args.starts[rank], own.dtype);
    }
  };
  move(args.own, args.sample.matrix);
  at += args.part_words[0];
  if (with_processed) move(args.own_processed, args.sample.processed);
}

// The last word of a message. An exchange that is aborted ends without an error, and leaves old bytes or
// junk.
DEVICE uint64_t seal(const logitguard_shard_args& args, uint32_t exchange) {
  return 2 * ((exchange == kHeads ? args.step->digest : args.received[kHeads][0]) + exchange) + 1;
}

// Seals this launch's message if it will be written, and wipes the seals of the last to arrive in its place.
DEVICE void prepare_exchange(const logitguard_shard_args& args, uint32_t exchange, bool is_written) {
  const uint64_t words = args.words[exchange];
  if (threadIdx.x == 0) args.sent[exchange][words - 1] = is_written ? seal(args, exchange) : 0;
  if (threadIdx.x < args.ranks)
    const_cast<uint64_t*>(args.received[exchange])[(threadIdx.x + 1) * words - 1] = 0;
}

// Says whether the ranks' digests agree, and all messages so far have their seals. If not, the results tell
// the host.
DEVICE bool ranks_agree(const logitguard_shard_args& args) {
  bool agree = true;
  for (uint32_t rank = lane_index(); rank < args.ranks; rank += kWarp) {
    agree &= args.received[kHeads][rank * args.words[kHeads]] == args.received[kHeads][0];
    for (uint32_t exchange = 0; exchange < args.first_stage; exchange++) {
      const uint64_t words = args.words[exchange];
      agree &= words == 0 || args.received[exchange][(rank + 1) * words - 1] == seal(args, exchange);
    }
  }
  agree = __all_sync(kAllLanes, agree);
  if (!agree && blockIdx.x == 0 && threadIdx.x == 0)
    reinterpret_cast<uint32_t*>(args.sample.step->results)[args.step->report_at] = args.sample.step->number;
  return agree;
}

DEVICE void finish_row(ShardBlock& block, const ShardJob& job, const Stages<ShardBlock>& stages,
                       const Plan& plan) {
  const ShardRow& row = stages.row;
  const uint32_t words = plan.scored == kNone ? block.view.request.output_words : 2 * stages.top;
  if (row.work != Work::kUnread) {
    const bool is_bad_edit = plan.flags & LOGITGUARD_ROW_BAD_EDIT;
    const uint32_t token = row.is_drawn && row.token != kNoKey && !is_bad_edit ? id_of(row.token) : kNone;
    logitguard_row_result* result = job.whole.row_result(plan, plan.earlier_rows, words);
    if (token != kNone) stages.describe(result);
    if (threadIdx.x == 0) {
      RowState& state = job.whole.states[blockIdx.x];
      result->verdict = row.verdict, result->token = state.token = token;
      state.end = !row.is_drawn    ? LOGITGUARD_END_BAD_ROW
                  : is_bad_edit    ? LOGITGUARD_END_BAD_EDIT
                  : token == kNone ? LOGITGUARD_END_BROKEN_INVARIANT
                                   : LOGITGUARD_RUNNING;
      job.rows()[blockIdx.x].witness = row.witness;
    }
  }
  const uint32_t first_row = blockIdx.x - plan.earlier_rows;
  if (!arrives_last(&job.whole.states[first_row].rows_done, plan.span)) return;
  commit(block.partials, job.whole, block.view.request, plan, first_row, words,
         [&](uint32_t index, uint32_t, bool) { return job.rows()[index].witness; });
}

static __global__ void __launch_bounds__(kStepThreads, 1) shard_step(const __grid_constant__ ShardJob job) {
  ShardBlock& block = shared_memory<ShardBlock>();
  const logitguard_shard_args& args = job.args;
  const logitguard_step& step = *args.sample.step;
  const uint32_t index = blockIdx.x, from = args.first_stage;
  // Stage n comes before exchange n, and the last comes after them all.
  const auto runs = [&](Exchange stage) { return from <= stage && stage <= args.last_stage; };
  if (from == kHeads && threadIdx.x == 0) args.gathered_rows[index] = 0;
  // A graph that was captured for another plan must do nothing.
  if (args.step->plan != args.plan || step.rows != args.own.rows) return;
  if (from == kHeads && index == 0 && threadIdx.x == 0) {
    const uint64_t digest =
        args.step->digest + 4 * args.own.dtype + (args.part_words[1] ? 1 + args.own_processed.dtype : 0) * 16;
    atomicAdd(reinterpret_cast<unsigned long long*>(args.sent[kHeads]), (unsigned long long)digest);
  }
  const bool goes_on = from == kHeads || ranks_agree(args);
  if (index == 0 && !runs(kExchanges)) prepare_exchange(args, args.last_stage, goes_on);
  if (!goes_on) return;
  const Plan plan = job.whole.plan(index);
  const Shard shard(args, index);
  ShardRow row = {};
  bool is_altered = false;
  if (from == kHeads) {
    const Needs needs = needs_of(job.whole, plan);
    row.work = needs.work, row.is_gathered = shard.route.gathered != kNone, row.given = plan.scored;
    is_altered = needs.altered;
    if (threadIdx.x == 0)
      job.whole.states[index] = {row.work, 0, 0, 0, 0, kNone, LOGITGUARD_END_BROKEN_INVARIANT, 0};
  } else {
    row = job.rows()[index];
  }
  if (row.work == Work::kIdle || row.work == Work::kNothing) {
    if (threadIdx.x == 0 && from == kHeads) job.rows()[index] = row;
    if (threadIdx.x == 0 && runs(kExchanges) && row.work == Work::kIdle)
      args.sample.last_tokens[index] = args.sample.accepted[index] = 0;
    return;
  }

  Request& request = block.view.request;
  block.view.load(step, plan, Request::fetch(plan), job.whole.row<LOGITGUARD_F32>(index), nullptr,
                  is_altered);
  __syncthreads();
  const bool is_read = row.work != Work::kUnread, is_sampled = is_read && !row.is_gathered;
  if (from == kHeads && is_sampled && request.thinking.count != 0) {
    const Phase phase = phase_of_row(request);
    row.thinks = phase.thinks();
    if (row.thinks) row.given = forced_token(block.partials, request, phase);
  }
  if (row.thinks) {
    if (threadIdx.x == 0) request.filter = thinking_of(request).filter;
    __syncthreads();
  }
  const Stages<ShardBlock> stages = {block, shard, request, row,
                                     plan.scored == kNone ? request.logprobs : step.scored_top};
  const bool checks = step.probes == LOGITGUARD_ROW_CHECKS && shard.vocabulary() >= kProbes;
  const bool with_processed = args.part_words[1] != 0 && !SampleJob::is_plain(plan);

  if (runs(kHeads) && is_read) {
    add_to_digest(block.partials, args, request, block.view.grammar, plan.flags & LOGITGUARD_ROW_BAD_EDIT);
    const bool draws = is_sampled && row.given == kNone;
    write_head(block.partials, shard, checks, [&](uint32_t place, float value) {
      if (draws) shard.adjusted()[place] = is_altered ? minus_inf() : value;
    });
    if (draws && is_altered) stages.adjust();
    if (draws) stages.write_keys();
  }
  if (runs(kSums) && is_read) {
    const Ranks to_blame = read_heads(shard, checks, row);
    if (threadIdx.x == 0)
      memcpy(reinterpret_cast<uint32_t*>(step.results) + args.step->report_at + 1 + 4 * index, &to_blame,
             sizeof to_blame);
    if (is_sampled) stages.read_keys(), stages.write_sums();
  }
  if (row.is_gathered) {
    if (is_read && (runs(kSums) || runs(kPicks))) move_parts(shard, with_processed, runs(kPicks));
    if (runs(kExchanges) && threadIdx.x == 0) args.gathered_rows[index] = 1;
  } else {
    if (runs(kPicks) && is_read) stages.write_pick();
    if (runs(kDescriptions) && is_read) stages.write_description();
    if (runs(kExchanges)) return finish_row(block, job, stages, plan);
  }
  if (threadIdx.x == 0) job.rows()[index] = row;
}

}  // namespace logitguard
