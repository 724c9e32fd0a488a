// One block finds the best k of a row whose group maxima are known.
//
// A bound taken from the maxima, or for large k from a sample, picks the groups to read again, and
// their candidates go to a buffer in shared memory. If the buffer overflows or falls short, its
// contents are thrown away and the selection restarts with histograms over the row, which need no
// buffer. Nothing is ever dropped. All threads call each function, and each ends in a barrier.
#pragma once

#include "counters.cuh"
#include "narrow.cuh"

namespace logitguard {

constexpr uint32_t kNotListed = 0xffffffffu;

// The keys from `cut` up. Unless `listed` is kNotListed, that many keys of the list include them
// all, and also the keys below it at the level of the cut.
struct Kept {
  Key cut;
  uint32_t listed;
};

// The greatest of a view's maxima, and the greatest of those that this thread looks after.
struct Top {
  uint32_t level, own_level;
  // It is less only where a filter has dropped the best values. The maxima still count those.
  uint32_t tie_breaker = kIdMask;

  DEVICE Key last_key() const { return make_key(level, tie_breaker); }
  // For a top from which nothing was dropped. It tells the compiler so, which saves a register.
  DEVICE Top whole() const { return {level, own_level}; }
  // Leaves out all that ranks before `best`.
  DEVICE Top from(Key best) const { return {key_level(best), own_level, key_tie_breaker(best)}; }
};

// The greatest of this thread's share of the maxima. It has no barrier.
template <uint32_t kThreads>
DEVICE uint32_t own_top(const uint32_t* maxima, uint32_t groups) {
  uint32_t greatest = kAbsentLevel;
#pragma unroll 1
  for (uint32_t group = threadIdx.x; group < groups; group += Batch<kThreads>::kSize) {
    const Batch<kThreads> levels(maxima, group, groups, kAbsentLevel);
#pragma unroll
    for (const uint32_t level : levels.at) greatest = max(greatest, level);
  }
  return greatest;
}

template <class Block>
DEVICE Top find_top(Block& block, uint32_t own_level) {
  return {block_max(block.partials, own_level), own_level};
}

template <class Block>
DEVICE void note_path(Block& block, uint32_t path) {
  if (threadIdx.x == 0) block.paths |= path;
}

template <class Block>
OUT_OF_LINE uint32_t count_keys(Block& block, Key low, Key high) {
  uint32_t found = 0;
  for_keys(block, block.view.row.groups(), low, high, [&](Key) { found++; });
  return block_count(block.partials, found);
}

// Adds `key_of(bit)` to the list for each of `bits`, if all fit, and counts them either way. It has no
// barrier.
template <class Block, class KeyOf>
DEVICE void append(Block& block, uint32_t bits, KeyOf key_of) {
  if (bits == 0) return;
  const uint32_t count = __popc(bits);
  uint32_t place = atomicAdd(&block.listed, count);
  if (place + count <= block.capacity())
    for_bits(bits, [&](uint32_t bit) { block.list[place++] = key_of(bit); });
}

// Lists the keys from `low` to `high` in `groups`, of which there is at least one, and returns how many there
// are. If that exceeds the capacity, the list is incomplete and must not be used.
template <class Block>
OUT_OF_LINE uint32_t gather(Block& block, Groups groups, Key low, Key high) {
  // for_hits has a barrier before it finds anything.
  if (threadIdx.x == 0) block.listed = 0;
  const auto is_wanted = [&](Key key) { return key >= low && key <= high; };
  for_hits(
      block, groups, low, high,
      [&](Key key) { append(block, is_wanted(key), [&](uint32_t) { return key; }); },
      [&](uint32_t hits, auto key_of, bool is_exact) {
        for_bits(is_exact ? 0 : hits,
                 [&](uint32_t bit) { hits ^= uint32_t(!is_wanted(key_of(bit))) << bit; });
        append(block, hits, key_of);
      });
  const uint32_t listed = block.listed;
  __syncthreads();
  return listed;
}

// A level from `floor` to `top` at which `count(level)` is at least `wanted`, and not much more than at the
// highest such level; `floor` if there is none.
template <class Count>
DEVICE uint32_t bisect(uint32_t floor, uint32_t top, uint32_t wanted, Count count) {
  // Where values tie, as those of 16 bits do, no level gives a close count. So once the search is finer
  // than such values are, a looser count will do.
  constexpr uint32_t kFine = 1u << 15;
  uint32_t at_floor = UINT32_MAX;
#pragma unroll 1
  while (floor < top && at_floor > wanted + (top - floor < kFine ? min(wanted, kFew) : wanted / 8)) {
    const uint32_t middle = top - (top - floor) / 2, reached = count(middle);
    const bool is_enough = reached >= wanted;
    top = is_enough ? top : middle - 1;
    floor = is_enough ? middle : floor;
    at_floor = is_enough ? reached : at_floor;
  }
  return floor;
}

// As bisect, where each thread has one level to count.
DEVICE uint32_t bisect_threads(uint32_t floor, uint32_t top, uint32_t wanted, uint32_t own_level) {
  return bisect(floor, top, wanted,
                [&](uint32_t level) { return uint32_t(__syncthreads_count(own_level >= level)); });
}

// A level that about k values reach, for a k that is not small beside the block or the row.
template <class Block>
OUT_OF_LINE uint32_t wide_bound(Block& block, uint32_t k, uint32_t floor, uint32_t top) {
  constexpr uint32_t kThreads = Block::kThreads, kPicks = 512, kSamples = kPicks * kChunk;
  const auto row = block.view.row;
  const uint32_t groups = row.groups().last, length = row.length();
  if (4 * k <= groups) {
    return bisect(floor, top, k, [&](uint32_t level) {
      uint32_t reached = 0;
#pragma unroll 4
      for (uint32_t group = threadIdx.x; group < groups; group += kThreads)
        reached += in_device_memory(block.view.maxima)[group] >= level;
      return block_count(block.partials, reached);
    });
  }
  if (length <= block.capacity()) return floor;

  // One chunk from each of kPicks equal parts, scattered so that no period fools it. This is only a
  // guess, so it does not matter what the view hides.
  typename decltype(row)::Values sample[kPicks / kThreads];
#pragma unroll
  for (uint32_t i = 0; i < kPicks / kThreads; i++) {
    const uint32_t part = i * kThreads + threadIdx.x, scatter = part * part * 0x9e3779b9u >> 24;
    sample[i] =
        row.chunk(uint32_t(uint64_t(part << 8 | scatter) * (length / kChunk) / (kPicks << 8)) * kChunk);
  }
  const auto sampled = [&](uint32_t values) { return uint32_t(uint64_t(values) * kSamples / length); };
  // It aims well above k, but if k fits the buffer, no higher than midway to its capacity.
  const uint32_t ample = sampled(k + k / 2) + 16;
  const uint32_t aim = k <= block.capacity() ? min(ample, sampled((k + block.capacity()) / 2)) : ample;
  return bisect(floor, top, aim, [&](uint32_t level) {
    uint32_t reached = 0;
#pragma unroll
    for (const auto& chunk : sample)
      reached += __popc(chunk.where([&](float it) { return it >= value_at(level); }));
    return block_count(block.partials, reached);
  });
}

// The values that reach a level near that of the kth.
struct Shortlist {
  Key low;
  // They are in the list, unless they are more than it holds.
  uint32_t count;
  // Whether they include the best k from the floor up, or all from there.
  bool suffices;
};

template <class Block>
DEVICE Shortlist shortlist(Block& block, const Top& top, uint32_t k, uint32_t floor) {
  const Groups groups = block.view.row.groups();
  // If k maxima reach a level above -inf, so do k values.
  const uint32_t bound = 2 * k <= min(groups.last, Block::kThreads)
                             ? bisect_threads(floor, top.level, k, top.own_level)
                             : wide_bound(block, k, floor, top.level);
  const uint32_t count = gather(block, groups, first_key_at(bound), top.last_key());
  note_path(block, count > block.capacity() ? kBuffered | kOverflowed : kBuffered);
  return {first_key_at(bound), count, count >= k || bound == floor};
}

// The exact restart: as select_in_list, over the keys of the whole row that lie in `band`.
template <class Block, class Worth>
OUT_OF_LINE Key search(Block& block, Band band, Worth worth) {
  note_path(block, kRestarted);
  const Groups groups = block.view.row.groups();
  while (band.count > block.capacity()) {
    narrow(
        block, band,
        [&](const Band& within, auto take) { for_keys(block, groups, within.low, within.high, take); },
        worth);
  }
  if (band.count == 0 || gather(block, groups, band.low, band.high) != band.count) return kNoKey;
  return select_in_list(block, band, worth);
}

// The best k values from `floor` up, or all of them if there are fewer. `floor` is at most the top.
template <class Block>
DEVICE Kept best(Block& block, const Top& top, uint32_t k, uint32_t floor) {
  const bool fits = k <= block.capacity();
  const Shortlist near = fits ? shortlist(block, top, k, floor) : Shortlist{};
  if (near.suffices && near.count <= block.capacity()) {
    if (near.count <= k) return {near.low, near.count};
    return {select_in_list(block, {near.low, top.last_key(), near.count, k}, CountsOne()), near.count};
  }
  // The fewer values a search passes over, the faster it is. So it starts from a bound for k or, if
  // that fell short, from a much looser one. Only if that fails too does it start from the floor.
  Key low = near.suffices ? near.low : first_key_at(wide_bound(block, fits ? 4 * k : k, floor, top.level));
  for (;; low = first_key_at(floor)) {
    const Key cut = search(block, {low, top.last_key(), kNotListed, k}, CountsOne());
    if (cut != kNoKey) return {cut, kNotListed};
    if (low == first_key_at(floor)) return {low, kNotListed};
  }
}

}  // namespace logitguard
