// Exact selection by count or by weight: finds the key at which the running worth of keys, taken in
// descending order, first reaches a need.
//
// A band of keys that holds the answer is narrowed by histograms, ten bits at a time, until few
// enough are left to compare in pairs. All threads call each function. Unless it says otherwise, each ends in
// a barrier.
#pragma once

#include "reread.cuh"

namespace logitguard {

// Both ends are included.
struct Band {
  Key low, high;
  // The keys in the band, or more if that is not known.
  uint32_t count;
  // What the keys from `high` down must still be worth.
  uint64_t need;

  DEVICE bool holds(Key key) const { return key >= low && key <= high; }
};

struct CountsOne {
  DEVICE uint64_t operator()(Key) const { return 1; }
};

// An order gives each key another, and selection goes by those. This is the usual one.
struct ByRank {
  DEVICE Key operator()(Key key) const { return key; }
};

// One thread's additions to the bins. Runs that fall in one bin, as in flat or sorted rows, are
// added at once.
struct Tally {
  uint32_t bin = 0, count = 0;
  uint64_t worth = 0;

  DEVICE void add(Bins& bins, uint32_t to_bin, uint64_t more) {
    if (to_bin != bin) flush(bins);
    bin = to_bin;
    count++;
    worth += more;
  }

  DEVICE void flush(Bins& bins) {
    if (count == 0) return;
    atomicAdd(&bins.count[bin], count);
    bins.add(bin, worth);
    count = 0;
    worth = 0;
  }
};

// Fills the bins anew, with what `fill(tally)` adds, and returns this thread's share of them.
template <class Block, class Fill>
DEVICE typename Block::Own fill_bins(Block& block, Fill fill) {
  block.bins.template clear<Block::kThreads>();
  __syncthreads();
  Tally tally;
  fill(tally);
  tally.flush(block.bins);
  __syncthreads();
  return block.bins.template own<Block::kThreads>();
}

// Narrows `band` to the bin that holds the answer; its count becomes 0 if none does.
// `for_band(band, take)` passes each key of the band to `take`, in some thread.
template <class Block, class ForBand, class Worth, class Order = ByRank>
DEVICE void narrow(Block& block, Band& band, ForBand for_band, Worth worth, Order order = {}) {
  const uint32_t bits = 64 - __clzll(band.high - band.low);
  const uint32_t shift = bits > kBinBits ? bits - kBinBits : 0;
  const auto own = fill_bins(block, [&](Tally& tally) {
    for_band(band, [&](Key key) {
      tally.add(block.bins, uint32_t((band.high - order(key)) >> shift), worth(key));
    });
  });
  const Crossing crossing =
      find_crossing(block.partials, own, block_prefix(block.partials, own.sum()).before, band.need);
  band.high -= Key(crossing.bin) << shift;
  if ((band.high - band.low) >> shift != 0) band.low = band.high - (Key(1) << shift) + 1;
  band.count = crossing.need == 0 ? 0 : block.bins.count[crossing.bin];
  band.need = crossing.need;
  __syncthreads();
}

// Passes each of the first `listed` keys of the list that lies from `low` to `high` to `take`, in some
// thread. It has no barrier.
template <class Block, class Take>
DEVICE void for_listed(Block& block, uint32_t listed, Key low, Key high, Take take) {
#pragma unroll 1
  for (uint32_t i = threadIdx.x; i < listed; i += Block::kThreads) {
    const Key key = block.list[i];
    if (key >= low && key <= high) take(key);
  }
}

// Copies the keys that `for_each(take)` passes on to `few`, padded with kNoKey, and returns how many there
// are. If that exceeds kFew, some are missing. The caller must pass a barrier before it lists again.
template <class Block, class ForEach>
DEVICE uint32_t take_few(Block& block, ForEach for_each) {
  if (threadIdx.x == 0) block.listed = 0;
  if (threadIdx.x < kFew) block.few[threadIdx.x] = kNoKey;
  __syncthreads();
  for_each([&](Key key) {
    const uint32_t place = atomicAdd(&block.listed, 1u);
    if (place < kFew) block.few[place] = key;
  });
  __syncthreads();
  return block.listed;
}

// Has each of the first `count` threads call `visit` with each index below `count`, rounded up to a multiple
// of eight so that loads can be issued together. It has no barrier.
template <class Visit>
DEVICE void for_few(uint32_t count, Visit visit) {
  if (threadIdx.x >= count) return;
#pragma unroll 1
  for (uint32_t first = 0; first < count; first += 8) {
#pragma unroll
    for (uint32_t i = 0; i < 8; i++) visit(first + i);
  }
}

// The answer among the keys that `for_band` passes on, as for narrow. It is kNoKey if they are not worth what
// is needed.
template <class Block, class ForBand, class Worth, class Order = ByRank>
DEVICE Key select_among(Block& block, Band band, ForBand for_band, Worth worth, Order order = {}) {
  while (band.count > kFew) narrow(block, band, for_band, worth, order);
  if (band.count == 0) return kNoKey;

  const uint32_t few = take_few(block, [&](auto take) { for_band(band, take); });
  const Key own = threadIdx.x < few ? block.few[threadIdx.x] : kNoKey, own_place = order(own);
  const uint64_t own_worth = threadIdx.x < few ? worth(own) : 0;
  if (threadIdx.x < few) block.few[threadIdx.x] = own_place;
  if (threadIdx.x < kFew) block.few_worth[threadIdx.x] = own_worth;
  __syncthreads();
  uint64_t before = 0;
  for_few(few, [&](uint32_t i) {
    const uint64_t other = block.few_worth[i];
    before += block.few[i] > own_place ? other : 0;
  });
  const bool is_answer = before < band.need && band.need <= before + own_worth;
  return from_one(block.partials, is_answer, is_answer ? own : kNoKey);
}

// The same among the keys of the list, which has `band.count` of them and stays as it is.
template <class Block, class Worth>
OUT_OF_LINE Key select_in_list(Block& block, const Band band, Worth worth) {
  return select_among(
      block, band,
      [&](const Band& within, auto take) { for_listed(block, band.count, within.low, within.high, take); },
      worth);
}

// Replaces each of the first `listed` keys by `change(key)`, drops those that become kNoKey, and
// returns how many are left. The caller must pass a barrier before it lists again.
template <class Block, class Change>
DEVICE uint32_t rewrite_list(Block& block, uint32_t listed, Change change) {
  if (threadIdx.x == 0) block.listed = 0;
  for (uint32_t first = 0; first < listed; first += Block::kThreads) {
    const uint32_t i = first + threadIdx.x;
    const Key key = i < listed ? change(block.list[i]) : kNoKey;
    // After this, writes land only where this round or an earlier one has already read.
    __syncthreads();
    if (key != kNoKey) block.list[atomicAdd(&block.listed, 1u)] = key;
  }
  __syncthreads();
  return block.listed;
}

}  // namespace logitguard
