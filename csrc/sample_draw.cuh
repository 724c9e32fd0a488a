// The second kernel of a step: takes each row from its maxima to its token. sample.cu lists the stages.
//
// All threads call each function. The deepest calls need every register, and each branch around a call holds
// one. So the conditions for such calls are joined rather than nested.
#pragma once

#include "chain.cuh"
#include "commit.cuh"
#include "details.cuh"
#include "logprobs.cuh"
#include "nucleus.cuh"
#include "race.cuh"
#include "view.cuh"

namespace logitguard {

// What a block knows of its row besides the view. It lies in shared memory, to keep registers free.
struct Task {
  uint32_t index;
  Plan plan;
  logitguard_verdict verdict;
  // The maxima of the row as it came.
  const uint32_t* raw_maxima;
  // What this pass is to the row, and whether it weighs the row as it came.
  uint32_t pass, weighs_raw;
  // If so, that weight. For the entropy, its moment too.
  uint64_t raw_total, moment;
  // In the second pass, what the first one found.
  uint32_t token, end;
  // The token that is scored or forced, or kNone if one is to be drawn.
  uint32_t given;
  // For a chain: the moment that its first link needs, and what its links have left.
  uint64_t chain_moment = 0;
  Left left = {};
  // While a link sums what is left: the positions at which that ends among tied values.
  uint32_t last_of_least = 0, first_of_most = 0;
};

template <uint32_t kDtype>
struct DrawBlock : Selection<SampledView<kDtype>, kStepThreads> {
  Task task;
};

DEVICE Softmax softmax_of(const Request& request, const Top& top) {
  return {value_at(top.level), request.filter.temperature, request.filter.scale, request.filter.reach};
}

// The level below which min_p keeps nothing. It never keeps -inf.
DEVICE uint32_t floor_of(const Request& request, const Softmax& softmax) {
  return max(level_of(__fadd_rn(softmax.max, request.filter.min_p_offset)), kLowestFiniteLevel);
}

// Whether the token comes from race_wide.
DEVICE bool is_bare_race(const logitguard_filter& filter) {
  return (filter.draw == LOGITGUARD_DRAW_GUMBEL_ALONE) & (filter.top_k == 0);
}

// Whether the row passes the guard, and has a candidate.
template <class Block>
DEVICE bool can_sample(const Block& block, const Top& top) {
  const logitguard_verdict& verdict = block.task.verdict;
  return top.level >= kLowestFiniteLevel &&
         (block.view.request.observe_nan || (verdict.nan_count | verdict.has_inf) == 0);
}

// Whether this pass draws a token for the row.
template <class Block>
DEVICE bool is_drawn(const Block& block, const Top& top) {
  const Task& task = block.task;
  return can_sample(block, top) & (task.pass != LOGITGUARD_PASS_RAW) &
         !(task.plan.flags & LOGITGUARD_ROW_BAD_EDIT) & (task.given == kNone);
}

// The top of the row as it came, given that of the view.
template <class Block>
DEVICE Top raw_top(Block& block, const Top& top) {
  if (!block.view.altered) return top;
  return find_top(block, own_top<Block::kThreads>(block.task.raw_maxima, block.view.row.groups().last));
}

// The top of what the token was drawn from.
template <class Block>
DEVICE Top kept_top(const Block& block, const Top& top) {
  return block.task.left.high == kNoKey ? top : top.from(block.task.left.high);
}

// For a request with a thinking parameter. Inside a block it swaps the filter. If the token is forced, the
// view shows the row as it came. Returns the view's top.
template <class Block>
OUT_OF_LINE Top enter_phase(Block& block, Top top) {
  auto& view = block.view;
  const Phase phase = phase_of_row(view.request);
  if (!phase.thinks()) return top;
  const uint32_t forced = forced_token(block.partials, view.request, phase);
  // It then has a barrier after it has read `altered`.
  const bool drops_rules = forced != kNone && view.altered;
  if (drops_rules) top = raw_top(block, top);
  if (threadIdx.x == 0) {
    view.request.filter = thinking_of(view.request).filter;
    // There is nothing to weigh for a forced token.
    if (forced != kNone) view.request.filter.needs_sums = 0, block.task.given = forced;
    if (drops_rules) view.altered = false, view.maxima = block.task.raw_maxima;
  }
  __syncthreads();
  return top;
}

// Weighs `groups`, which are one of the row's `parts`, and says whether this block goes on with the row. If
// so, its bins and its task hold the weights of the whole row.
template <class Block>
OUT_OF_LINE bool weigh_part(Block& block, const Top top, Groups groups, uint32_t parts, Pool* pool,
                            uint32_t* parts_done) {
  const Request& request = block.view.request;
  const bool needs_sums = request.filter.needs_sums && block.task.pass != LOGITGUARD_PASS_RAW;
  const bool with_chain = needs_sums && request.filter.chain.count != 0,
             with_view = needs_sums && !with_chain;
  const bool weighs_raw = block.task.weighs_raw;
  const bool view_is_raw = with_view && !block.view.altered && request.filter.temperature == 1.0f &&
                           request.filter.min_p_offset == minus_inf();
  Weights<Block> weights = {};
  if (can_sample(block, top) && (with_view || weighs_raw)) {
    if (__builtin_expect(weighs_raw && request.entropy, false)) {
      const uint64_t moment = moment_of(block, groups, value_at(raw_top(block, top).level));
      if (threadIdx.x == 0) block.task.moment = moment;
      if (threadIdx.x == 0 && parts > 1)
        atomicAdd(&in_device_memory(pool)->moment, (unsigned long long)moment);
    }
    const Softmax softmax = softmax_of(request, top);
    const bool with_raw = weighs_raw && !view_is_raw;
    weights = weigh(block, groups,
                    {softmax, with_view ? floor_of(request, softmax) : kAbsentLevel,
                     with_view && request.filter.has_top_p, with_raw,
                     value_at(with_raw ? raw_top(block, top).level : top.level)});
  }
  if (__builtin_expect(with_chain, false) && can_sample(block, top)) {
    const logitguard_link& link = link_of(request, 0);
    const Sums<Block> sums = sum_groups(block, groups, first_key_at(kLowestFiniteLevel), top.last_key(),
                                        softmax_of(link, value_at(top.level)), link.rule, link.amount);
    weights.bins = sums.bins;
    if (threadIdx.x == 0) block.task.chain_moment = sums.moment;
    if (threadIdx.x == 0 && parts > 1)
      atomicAdd(&in_device_memory(pool)->chain_moment, (unsigned long long)sums.moment);
  }
  if (parts > 1 && !pool_weights(weights, *in_device_memory(pool), in_device_memory(parts_done), parts))
    return false;
  block.bins.set(weights.bins);
  if (weighs_raw && view_is_raw) weights.raw_total = block_sum(block.partials, weights.bins.sum());
  // write_logprobs has a barrier before it reads this.
  if (threadIdx.x == 0) block.task.raw_total = weights.raw_total;
  if (threadIdx.x == 0 && parts > 1 && request.entropy) block.task.moment = in_device_memory(pool)->moment;
  if (threadIdx.x == 0 && parts > 1 && with_chain)
    block.task.chain_moment = in_device_memory(pool)->chain_moment;
  return true;
}

// Filters and draws where the tokens are too many to be ranked. Without top_k, the row has been weighed.
template <class Block>
OUT_OF_LINE Draw draw_wide(Block& block, const Top given, uint32_t floor) {
  const Top top = given.whole();
  const Request& request = block.view.request;
  const Softmax softmax = softmax_of(request, top);
  Strips<Block> kept;
  if (request.filter.top_k != 0) {
    kept = cut_to_many(block, top, softmax, floor);
  } else {
    kept = {first_key_at(floor), block.bins.template own<Block::kThreads>()};
    if (request.filter.has_top_p) kept = nucleus(block, top, softmax, floor, kept.weights);
  }
  return kept.cut == kNoKey ? Draw{} : draw_from_strips(block, top, softmax, kept);
}

// As draw_wide without top_k, for a Gumbel draw of which only the token is wanted. If top_p needs its exact
// cut after all, it changes nothing.
template <class Block>
OUT_OF_LINE Draw race_wide(Block& block, const Top given, const Draw from) {
  const Top top = kept_top(block, given);
  const Request& request = block.view.request;
  if (!request.filter.has_top_p) return {race(block, top, from.cut), from.cut, 0, 0};
  const Key token = race_in_nucleus(block, top, softmax_of(request, top), key_level(from.cut));
  return token == kNoKey ? from : Draw{token, from.cut, 0, 0};
}

// Filters and draws, once the links of a chain have been applied. If `ranked` is kNotListed, it has only
// found the cut from which race_wide or draw_wide must go on.
template <class Block>
DEVICE Draw draw(Block& block, const Top& top) {
  const Request& request = block.view.request;
  uint32_t floor;
  if (__builtin_expect(request.filter.chain.count != 0, false)) {
    const Left left = block.task.left;
    if (left.high == kNoKey) return {};
    if (is_bare_race(request.filter)) return {kNoKey, left.low, 0, kNotListed};
    if (request.filter.top_k == 0) return draw_left(block, top, left);
    floor = key_level(left.low);
  } else {
    floor = floor_of(request, softmax_of(request, top));
  }
  const uint32_t k = request.filter.top_k;
  if (k == 1) {
    const Key best = best_token(block, top);
    return {best, best, kUnit, 0};
  }
  const uint32_t ranked = k != 0 && k <= kMaxRanked ? rank_best(block, top, k, floor) : kNotListed;
  return ranked == kNotListed ? Draw{kNoKey, first_key_at(floor), 0, kNotListed}
                              : draw_ranked(block, softmax_of(request, top), ranked);
}

// Where a result's details lie, behind its pairs.
DEVICE logitguard_details* details_of(const Request& request, logitguard_row_result* result) {
  uint32_t* pairs = reinterpret_cast<uint32_t*>(in_device_memory(result) + 1);
  return reinterpret_cast<logitguard_details*>(pairs +
                                               (request.logprobs == kNone ? 0 : 2 * request.logprobs));
}

// Writes the logprobs of `token` and of the tokens that were asked for, in the request's mode. A scored or
// forced token has no draw.
template <class Block>
OUT_OF_LINE void write_logprobs(Block& block, Top top, Draw drawn, uint32_t token, uint32_t wanted,
                                logitguard_row_result* result) {
  auto& view = block.view;
  float* asked = reinterpret_cast<float*>(details_of(view.request, result) + 1);
  if (!view.request.raw_logprobs) {
    if (drawn.token == kNoKey) return write_certain(view.request, token, in_device_memory(result), asked);
    top = kept_top(block, top);
  }
  Softmax softmax = softmax_of(view.request, top);
  if (view.request.raw_logprobs) {
    top = raw_top(block, top);
    softmax = Softmax::at_temperature_one(value_at(top.level));
    const bool was_altered = view.altered;
    __syncthreads();
    if (was_altered) {
      if (threadIdx.x == 0) view.altered = false, view.maxima = block.task.raw_maxima;
      __syncthreads();
    }
    const float logit = view.row.at_id(token);
    drawn = {block.keys()(token + view.row.begin, logit < plus_inf() ? logit : minus_inf()),
             first_key_at(kLowestFiniteLevel), block.task.raw_total, was_altered ? 0 : drawn.ranked};
  }
  if (view.request.logprob_ids.count != 0)
    write_token_logprobs(block, softmax, drawn.cut, top.last_key(), drawn.total, asked);
  // It comes last, since it needs every register.
  if (wanted != kNone) describe(block, top, softmax, drawn, wanted, in_device_memory(result));
}

// Writes the entropy and the kept set, each in its pass. Says whether that set had room.
template <class Block>
OUT_OF_LINE bool write_details(Block& block, const Top top, Key cut, logitguard_row_result* result) {
  const Request& request = block.view.request;
  logitguard_details* details = details_of(request, result);
  if (threadIdx.x == 0 && request.entropy && block.task.weighs_raw)
    details->entropy = entropy_of(block.task.raw_total, block.task.moment);
  if (request.kept_room == 0 || block.task.pass == LOGITGUARD_PASS_RAW) return true;
  uint32_t* ids = reinterpret_cast<uint32_t*>(details + 1) + request.logprob_ids.count;
  if (threadIdx.x == 0 && block.task.given != kNone) ids[0] = block.task.given;
  const uint32_t kept = block.task.given != kNone ? 1 : write_kept(block, kept_top(block, top), cut, ids);
  if (threadIdx.x == 0) details->kept = kept;
  return kept <= request.kept_room;
}

// The words behind the row's result.
template <class Block>
DEVICE uint32_t output_words(const Block& block, const SampleJob& job) {
  return block.task.plan.scored == kNone ? block.view.request.output_words : 2 * job.args.step->scored_top;
}

// Samples or scores the row, and writes its result and its state.
template <class Block>
DEVICE void sample_row(Block& block, const SampleJob& job, const Top& top) {
  const Task& task = block.task;
  const Request& request = block.view.request;
  Draw drawn = is_drawn(block, top) ? draw(block, top) : Draw{};
  if ((drawn.ranked == kNotListed) & is_bare_race(request.filter)) drawn = race_wide(block, top, drawn);
  if (drawn.ranked == kNotListed) drawn = draw_wide(block, top, key_level(drawn.cut));
  // A draw from many tokens that has a total is the cumulative one. The Gumbel draw takes only its cut.
  if ((request.filter.draw != LOGITGUARD_DRAW_CUMULATIVE) & (request.filter.top_k != 1) &
      (drawn.ranked == 0) & (drawn.total != 0))
    drawn.token = race(block, kept_top(block, top), drawn.cut);
  uint32_t token = drawn.token == kNoKey ? task.given : block.id_of(drawn.token);
  uint32_t end = token == kNone ? LOGITGUARD_END_BROKEN_INVARIANT : LOGITGUARD_RUNNING;
  if (task.plan.flags & LOGITGUARD_ROW_BAD_EDIT) token = kNone, end = LOGITGUARD_END_BAD_EDIT;
  if (task.pass == LOGITGUARD_PASS_RAW) token = task.token, end = task.end;
  if (!can_sample(block, top)) token = kNone, end = LOGITGUARD_END_BAD_ROW;
  logitguard_row_result* result = job.row_result(task.plan, task.plan.earlier_rows, output_words(block, job));
  if (__builtin_expect(token != kNone && (request.entropy | request.kept_room), false)) {
    if (!write_details(block, top, drawn.cut, result)) token = kNone, end = LOGITGUARD_END_TOO_MANY_KEPT;
    // The list has been overwritten.
    drawn.ranked = 0;
  }
  if (threadIdx.x == 0) {
    // A sound raw row leaves the verdict on the processed one in place.
    if (task.pass != LOGITGUARD_PASS_RAW || (task.verdict.nan_count | task.verdict.has_inf))
      result->verdict = task.verdict;
    result->token = job.states[task.index].token = token;
    job.states[task.index].end = end;
  }
  const uint32_t pairs = task.plan.scored == kNone ? request.logprobs : job.args.step->scored_top;
  const uint32_t other_pass = request.raw_logprobs ? LOGITGUARD_PASS_PROCESSED : LOGITGUARD_PASS_RAW;
  if (token != kNone && (pairs != kNone || request.logprob_ids.count != 0) && task.pass != other_pass)
    write_logprobs(block, top, drawn, token, pairs, result);
  if (threadIdx.x == 0) job.states[task.index].paths = block.paths;
}

// Sets up the block for row `index`, and finds its top. A row that is not read has no maxima and no verdict.
template <uint32_t kDtype>
DEVICE Top open_row(DrawBlock<kDtype>& block, const SampleJob& job, uint32_t index, const Plan& plan,
                    bool is_read, bool altered) {
  const Row<kDtype> row = job.row<kDtype>(index);
  // These loads all go out before any is waited for.
  const uint32_t head = Request::fetch(plan);
  const logitguard_verdict of_lane =
      is_read ? lane_verdict(job.workspace.verdicts, index, job.segments) : logitguard_verdict{};
  const uint32_t own_level = own_top<kStepThreads>(job.maxima(index, false), is_read ? row.groups().last : 0);
  const RowState& state = job.states[index];
  const uint32_t weighs_raw = state.weighs_raw, token = state.token, end = state.end, paths = state.paths;
  const logitguard_verdict verdict = row_verdict(of_lane);
  block.view.load(*job.args.step, plan, head, row, job.maxima(index, false), altered);
  if (threadIdx.x == 0) {
    block.view.has_inf = verdict.has_inf;
    block.task = Task{index, plan, verdict,    job.maxima(index, true), job.pass_of(plan), weighs_raw, 0, 0,
                      token, end,  plan.scored};
    block.paths = paths;
  }
  // This has the barrier that the view needs.
  const Top top = find_top(block, own_level);
  if (is_read && altered) block.view.load_rules(block.partials);
  return __builtin_expect(is_read && block.view.request.thinking.count != 0, false)
             ? enter_phase(block, top).whole()
             : top;
}

// First parts come first, so that the rows which need only one block spread over the device.
template <uint32_t kDtype>
__global__ void __launch_bounds__(kStepThreads, 2) sample_draw(const SampleJob job) {
  DrawBlock<kDtype>& block = shared_memory<DrawBlock<kDtype>>();
  const uint32_t index = blockIdx.x % job.args.matrix.rows, part = blockIdx.x / job.args.matrix.rows;
  const Plan plan = job.plan(index);
  const Work work = job.states[index].work;
  const bool altered = job.states[index].altered;
  if ((work == Work::kNothing) | (plan.request == 0) | ((part > 0) & (work != Work::kWeigh))) {
    if (work == Work::kIdle && part == 0 && threadIdx.x == 0)
      job.args.last_tokens[index] = job.args.accepted[index] = 0;
    return;
  }
  const Top top = open_row(block, job, index, plan, work != Work::kUnread, altered);
  if (work == Work::kWeigh) {
    const uint32_t parts = job.parts.per_row;
    if (!weigh_part(block, top, job.parts.groups(part, block.view.row.groups()), parts,
                    job.pools + (parts > 1 ? index : 0), &job.states[index].parts_done))
      return;
  }
  if (__builtin_expect(block.view.request.filter.chain.count != 0, false) & (work != Work::kUnread) &
      is_drawn(block, top))
    apply_chain(block, top);
  if (work != Work::kUnread) sample_row(block, job, top);
  if (block.task.pass == LOGITGUARD_PASS_PROCESSED) return;
  const uint32_t first_row = block.task.index - block.task.plan.earlier_rows;
  if (arrives_last(&job.states[first_row].rows_done, block.task.plan.span))
    commit(block.partials, job, block.view.request, block.task.plan, first_row, output_words(block, job),
           [&](uint32_t row, uint32_t token, bool checks) {
             return probe_row(job.row<kDtype>(row), token, checks, job.args.zero_ids);
           });
}

}  // namespace logitguard
