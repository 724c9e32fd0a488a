// Reads again the groups of a row whose maximum reaches a floor. All threads call each function, and
// each ends in a barrier unless it is given no groups.
//
// A row is seen through a view, which may hide some values and replace others. A view has:
//
//   row, maxima     The row, and the level of the greatest value that the view shows in each group:
//                   that of -inf if it shows none.
//   tie_flip        What turns an id into its tie breaker, and back.
//   altered         Whether it hides or replaces anything. Only then does it use the `bits` below, one for
//                   each open position.
//   open(bits, groups, floor, take)
//                   Makes up to kWindow groups ready to be read. In those that reach the floor, it
//                   passes each replaced value to `take(position, value)`, in some thread.
//   shown(bits)     A function of a chunk's offset into the open groups. It gives a bit for each value
//                   that stands as it is.
#pragma once

#include "bins.cuh"
#include "row.cuh"

namespace logitguard {

// The groups that are open at a time: all those of a vocabulary of a little over 2^18.
constexpr uint32_t kWindow = 4128;
// The most keys that the list holds.
constexpr uint32_t kCapacity = LOGITGUARD_CAPACITY;
// The most keys that are compared in pairs.
constexpr uint32_t kFew = 256;

// The shared memory of a block that selects from a row.
template <class View, uint32_t kThreadCount>
struct Selection {
  static constexpr uint32_t kThreads = kThreadCount;
  static_assert(kThreads >= kFew, "a thread for each of the few");
  using Own = OwnBins<kThreads>;

  // The list is the buffer of candidates. There is no room for it and the view's bits, so an altered view
  // gets half of it.
  union {
    Key list[kCapacity];
    struct {
      Key list[kCapacity / 2];
      uint32_t bits[kWindow * kGroup / 32];
    } split;
    // A bit set, in place of the list that every view has room for.
    uint32_t marks[kCapacity];
  };
  alignas(16) Key few[kFew];
  uint64_t few_worth[kFew];
  Bins bins;
  uint16_t queue[kWindow];
  Partials partials;
  uint32_t listed, queued;
  // The paths that the row has taken, for the counters. Only thread 0 changes it.
  uint32_t paths;
  View view;

  DEVICE uint32_t capacity() const { return view.altered ? kCapacity / 2 : kCapacity; }

  // A function that gives the key of a value at a position.
  DEVICE auto keys() const {
    return [begin = view.row.begin, flip = view.tie_flip](uint32_t position, float value) {
      return make_key(level_of(value), (position - begin) ^ flip);
    };
  }
  DEVICE uint32_t id_of(Key key) const { return key_tie_breaker(key) ^ view.tie_flip; }
};

struct AnyGroup {
  DEVICE bool operator()(uint32_t, uint32_t) const { return true; }
};

// For each window of `groups`: opens it, queues its groups that reach `floor` and are `wanted(group, level)`,
// and calls `read(first group of the window, groups queued)`.
template <class Block, class Take, class Read, class Wanted = AnyGroup>
DEVICE void for_windows(Block& block, Groups groups, uint32_t floor, Take take, Read read,
                        Wanted wanted = {}) {
  using Maxima = Batch<Block::kThreads>;
#pragma unroll 1
  for (uint32_t first = groups.first; first < groups.last; first += kWindow) {
    const uint32_t last = min(groups.last, first + kWindow);
    if (threadIdx.x == 0) block.queued = 0;
    __syncthreads();
    block.view.open(block.split.bits, {first, last}, floor, take);
#pragma unroll 1
    for (uint32_t group = first + threadIdx.x; group < last; group += Maxima::kSize) {
      const Maxima levels(block.view.maxima, group, last, kAbsentLevel);
      uint32_t reaching = levels.where([&](uint32_t level) { return level >= max(floor, kAbsentLevel + 1); });
#pragma unroll
      for (uint32_t i = 0; i < Maxima::kDepth; i++)
        reaching &= ~(uint32_t(!wanted(group + i * Block::kThreads, levels.at[i])) << i);
      if (reaching == 0) continue;
      uint32_t place = atomicAdd(&block.queued, uint32_t(__popc(reaching)));
      for_bits(reaching, [&](uint32_t i) { block.queue[place++] = uint16_t(group + i * Block::kThreads); });
    }
    __syncthreads();
    read(first, block.queued);
    __syncthreads();
  }
}

// Finds the values from the level of `low` to that of `high` in `groups`.
//
// It is made for passes that want few of the values they read. A thread loads a few chunks, and calls
// `found(hits, key_of, is_exact)` with a bit for each value in range. `key_of(bit)` fetches one again, from
// the nearest cache. Unless `is_exact`, some hits may be false, and have keys out of range. The values that
// the view replaces go to `offer(key)`.
template <class Block, class Offer, class Found>
DEVICE void for_hits(Block& block, Groups groups, Key low, Key high, Offer offer, Found found) {
  const auto row = block.view.row;
  using Values = typename decltype(row)::Values;
  // The threads of a larger block have fewer registers.
  constexpr uint32_t kDepth = Block::kThreads > 256 ? 2 : 64 / sizeof(Values),
                     kOctets = Block::kThreads / kOctet;
  const float least = key_value(low), most = key_value(high);
  const bool splits_no_tie = key_tie_breaker(low) == 0 && key_tie_breaker(high) == kIdMask;
  const auto shown = block.view.shown(block.split.bits);
  const auto key_at = block.keys();
  const auto take = [&](uint32_t position, float value) { offer(key_at(position, value)); };
  for_windows(block, groups, key_level(low), take, [&](uint32_t first, uint32_t queued) {
#pragma unroll 1
    for (uint32_t place = threadIdx.x / kOctet; place < queued; place += kDepth * kOctets) {
      uint32_t positions[kDepth], hits = 0;
      Values chunks[kDepth];
#pragma unroll
      for (uint32_t i = 0; i < kDepth; i++) {
        positions[i] = place + i * kOctets < queued
                           ? block.queue[place + i * kOctets] * kGroup + threadIdx.x % kOctet * kChunk
                           : row.end;
        chunks[i] = row.covered_chunk(positions[i]);
      }
      bool is_exact = splits_no_tie;
#pragma unroll
      for (uint32_t i = 0; i < kDepth; i++) {
        if (positions[i] >= row.end) continue;
        const uint32_t in_range =
            chunks[i].where([&](float value) { return value >= least && value <= most; });
        // The values of a chunk that the row cuts have not been loaded, so each is a hit.
        const bool is_loaded = row.covers(positions[i]);
        is_exact &= is_loaded;
        hits |= ((is_loaded ? in_range : kWholeChunk) & shown(positions[i] - first * kGroup)) << i * kChunk;
      }
      const auto key_of = [&](uint32_t bit) {
        const uint32_t position = pick(positions, bit / kChunk) + bit % kChunk;
        return row.holds(position) ? key_at(position, row.at_position(position)) : kNoKey;
      };
      found(hits, key_of, is_exact);
    }
  });
}

// Passes each key from `low` to `high` in `groups` to `take`, in some thread.
template <class Block, class Take>
DEVICE void for_keys(Block& block, Groups groups, Key low, Key high, Take take) {
  const auto offer = [&](Key key) {
    if (key >= low && key <= high) take(key);
  };
  for_hits(block, groups, low, high, offer, [&](uint32_t hits, auto key_of, bool) {
    for_bits(hits, [&](uint32_t bit) { offer(key_of(bit)); });
  });
}

// The threads that hold one group in for_logits.
constexpr uint32_t kQuartet = 4;

// A thread's part of a group, as floats.
struct Logits {
  static constexpr uint32_t kCount = kGroup / kQuartet;
  // A bit for each.
  static constexpr uint32_t kAll = (1u << kCount) - 1;
  float at[kCount];

  // Makes the others absent.
  DEVICE void keep(uint32_t bits) {
    if (bits == kAll) return;
#pragma unroll
    for (uint32_t i = 0; i < kCount; i++) at[i] = bits >> i & 1 ? at[i] : absent();
  }

  DEVICE void keep_between(float least, float most) {
#pragma unroll
    for (float& value : at) value = value >= least && value <= most ? value : absent();
  }
};

// Passes the values of the `groups` that reach `floor` to `visit(position, logits, shown)`, and those that
// the view replaces there to `take(position, value)`. A group that is not `wanted(group, level)` is not
// visited.
//
// It is made for passes that work on every value, while the next ones load. Whole warps visit together,
// a quartet to a group. What lies outside the row is -inf.
template <class Block, class Take, class Visit, class Wanted = AnyGroup>
DEVICE void for_logits(Block& block, Groups groups, uint32_t floor, Take take, Visit visit,
                       Wanted wanted = {}) {
  constexpr uint32_t kQuartets = Block::kThreads / kQuartet;
  static_assert(Logits::kCount == 2 * kChunk, "a thread has two chunks");
  const auto row = block.view.row;
  const auto shown = block.view.shown(block.split.bits);
  const auto read = [&](uint32_t first, uint32_t queued) {
    const auto position_in = [&](uint32_t round) {
      const uint32_t place = round + lane_index() / kQuartet;
      return place < queued ? block.queue[place] * kGroup + threadIdx.x % kQuartet * Logits::kCount : row.end;
    };
    uint32_t round = warp_index() * (kWarp / kQuartet), next = position_in(round);
    auto lower = row.covered_chunk(next), upper = row.covered_chunk(next + kChunk);
#pragma unroll 1
    for (; round < queued; round += kQuartets) {
      const uint32_t position = next;
      if (__builtin_expect(row.cuts(position) || row.cuts(position + kChunk), false)) {
        if (row.cuts(position)) lower = row.cut_chunk(row, position);
        if (row.cuts(position + kChunk)) upper = row.cut_chunk(row, position + kChunk);
      }
      Logits logits;
#pragma unroll
      for (uint32_t i = 0; i < kChunk; i++) logits.at[i] = lower[i], logits.at[kChunk + i] = upper[i];
      next = position_in(round + kQuartets);
      lower = row.covered_chunk(next);
      upper = row.covered_chunk(next + kChunk);
      const uint32_t offset = position < row.end ? position - first * kGroup : 0;
      visit(position, logits, shown(offset) | shown(offset + kChunk) << kChunk);
    }
  };
  for_windows(block, groups, floor, take, read, wanted);
}

}  // namespace logitguard
