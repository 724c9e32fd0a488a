// What the kernel of a sharded step is given, and what it keeps of a row from one launch to the next.
#pragma once

#include "sample_scan.cuh"
#include "select.cuh"

namespace logitguard {

// The exchanges. src/backend/shards/plan.rs says what each holds.
enum Exchange : uint32_t { kHeads, kSums, kPicks, kDescriptions, kExchanges };
constexpr uint32_t kShardKeys = LOGITGUARD_SHARD_KEYS, kVerdictWords = 3, kSumWords = 3, kPickWords = 2;

// Every thread of the row's block has its own, equal copy.
struct ShardRow {
  Work work;
  uint32_t is_gathered, thinks;
  // The token that is scored or forced, or kNone.
  uint32_t given;
  // Whether the row has a candidate, and passes the guard.
  uint32_t is_drawn;
  logitguard_verdict verdict;
  logitguard_witness witness;
  float max, raw_max;
  Key token, cut;
  uint64_t total, raw_total, moment;
};

struct ShardJob {
  logitguard_shard_args args;
  // For all that is done as in any other step. Its matrix has the gathered rows.
  SampleJob whole;

  DEVICE ShardRow* rows() const { return static_cast<ShardRow*>(args.rows); }
};

// A row of any type, read a value at a time. One kernel then serves all types, and is compiled once.
struct AnyRow {
  const char* data;
  uint32_t dtype, count;

  DEVICE AnyRow(const logitguard_matrix& matrix, uint32_t index)
      : data(static_cast<const char*>(matrix.data) +
             index * matrix.stride * (matrix.dtype == LOGITGUARD_F32 ? 4 : 2)),
        dtype(matrix.dtype),
        count(matrix.width) {}

  DEVICE uint32_t length() const { return count; }
  DEVICE float at_id(uint32_t id) const {
    const uint32_t bits = dtype == LOGITGUARD_F32 ? __ldg(reinterpret_cast<const uint32_t*>(data) + id)
                                                  : __ldg(reinterpret_cast<const uint16_t*>(data) + id);
    return dtype == LOGITGUARD_F16 ? Chunk<LOGITGUARD_F16>::widen(bits)
                                   : __uint_as_float(bits << (dtype == LOGITGUARD_F32 ? 0 : 16));
  }
};

// One row of the step, as this rank sees it.
struct Shard {
  const logitguard_shard_args& args;
  uint32_t index;
  logitguard_route route;
  // The id of its first value.
  uint32_t first;
  AnyRow raw;

  DEVICE Shard(const logitguard_shard_args& args, uint32_t index)
      : args(args),
        index(index),
        route(args.gathers_all ? logitguard_route{index, 0}
                               : reinterpret_cast<const logitguard_route*>(args.step + 1)[index]),
        first(args.starts[args.rank]),
        raw(args.own, index) {}

  DEVICE uint32_t width() const { return args.own.width; }
  DEVICE uint32_t vocabulary() const { return args.sample.matrix.width; }
  // Its values after masks, penalties and edits.
  DEVICE float* adjusted() const { return args.adjusted + uint64_t(index) * width(); }

  DEVICE uint32_t owner(uint32_t id) const {
    uint32_t rank = 0;
    while (rank + 1 < args.ranks && args.starts[rank + 1] <= id) rank++;
    return rank;
  }

  DEVICE uint64_t place(Exchange exchange) const {
    return exchange == kHeads   ? 1 + uint64_t(index) * args.head_words
           : exchange == kSums  ? index * kSumWords
           : exchange == kPicks ? index * kPickWords
                                : route.description_at;
  }
  // The row's message from this rank, and from any.
  DEVICE uint64_t* sent(Exchange exchange) const { return args.sent[exchange] + place(exchange); }
  DEVICE const uint64_t* received(Exchange exchange, uint32_t rank) const {
    return args.received[exchange] + rank * args.words[exchange] + place(exchange);
  }

  // One word of the messages of the first `ranks`, added up.
  DEVICE uint64_t sum(Exchange exchange, uint32_t word, uint32_t ranks) const {
    uint64_t sum = 0;
    for (uint32_t rank = 0; rank < ranks; rank++) sum += received(exchange, rank)[word];
    return sum;
  }
};

}  // namespace logitguard
