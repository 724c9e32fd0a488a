// A step's edits: the device's copy of src/rules/edits.rs, and the kernel that puts the caller's in order.
#pragma once

#include "arith.cuh"
#include "request.cuh"

namespace logitguard {

// The first of `count` entries, which are in the order of their tokens, whose token is at least `token`.
template <class Entry>
DEVICE uint32_t first_from(const Entry* entries, uint32_t count, uint32_t token) {
  uint32_t low = 0;
#pragma unroll 1
  while (low < count) {
    const uint32_t middle = (low + count) / 2;
    if (entries[middle].token < token) {
      low = middle + 1;
    } else {
      count = middle;
    }
  }
  return low;
}

// The `logit` of `token` after a `list` of edits: finite, or -inf if it was or one bans it.
DEVICE float edit(const Edits& list, uint32_t token, float logit) {
  if (list.count == 0 || logit == minus_inf()) return logit;
  const logitguard_edit* edits = in_device_memory(list.first);
#pragma unroll 1
  for (uint32_t i = first_from(edits, list.count, token); i < list.count && edits[i].token == token; i++) {
    if (edits[i].delta == minus_inf()) return minus_inf();
    logit = saturate(__fadd_rn(logit, edits[i].delta));
  }
  return logit;
}

struct OrderBlock {
  // A row with more edits than this sorts them in device memory.
  static constexpr uint32_t kFew = 2048;
  uint64_t keys[kFew];
  uint32_t gathered;
  Partials partials;
};

// Does for edits in device memory what the host does for its own: checks them, and sorts each row's by token
// and then by their place in the list.
//
// A block has one row, and reads the whole list twice: to count, and to gather. It writes only its own row's
// extras and its own part of `ordered`, which is twice as long as its edits so that the sort has room.
static __global__ void __launch_bounds__(kStepThreads) order_edits(const logitguard_edit_args args) {
  OrderBlock& block = shared_memory<OrderBlock>();
  const uint32_t row = blockIdx.x;
  if (args.plans[row].request == 0 || args.plans[row].scored != kNone) return;

  uint32_t before = 0, own = 0, bad = 0;
#pragma unroll 4
  for (uint32_t i = threadIdx.x; i < args.count; i += kStepThreads) {
    const uint32_t owner = args.rows[i];
    before += owner < row;
    own += owner == row;
    // An edit of no row may have been meant for any.
    bad |= owner >= gridDim.x;
    if (owner == row) bad |= (args.tokens[i] >= args.width) | !(args.deltas[i] < plus_inf());
  }
  if (threadIdx.x == 0) block.gathered = 0;
  if (block_max(block.partials, bad) != 0) {
    if (threadIdx.x == 0) args.extras[row].flags |= LOGITGUARD_ROW_BAD_EDIT;
    return;
  }
  const logitguard_list part = {2 * block_count(block.partials, before), block_count(block.partials, own)};
  if (part.count == 0) return;

  uint64_t* ordered = reinterpret_cast<uint64_t*>(args.ordered) + part.at;
  uint64_t* keys = part.count <= OrderBlock::kFew ? block.keys : ordered;
#pragma unroll 4
  for (uint32_t i = threadIdx.x; i < args.count; i += kStepThreads) {
    if (args.rows[i] == row) keys[atomicAdd(&block.gathered, 1u)] = ~(uint64_t(args.tokens[i]) << 32 | i);
  }
  sort_descending(keys, part.count);
#pragma unroll 1
  for (uint32_t i = threadIdx.x; i < part.count; i += kStepThreads) {
    const uint64_t key = ~keys[i];
    // A logitguard_edit, written as the type that was sorted here.
    ordered[i] = uint64_t(__float_as_uint(args.deltas[uint32_t(key)])) << 32 | key >> 32;
  }
  if (threadIdx.x == 0) args.extras[row].edits = part;
}

}  // namespace logitguard
