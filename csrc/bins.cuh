// A histogram in shared memory, and the bin in which its running sum reaches a need.
//
// What a token adds is its worth: 1 where tokens are counted, its weight where they are weighed.
// Sums are integers, so the order in which threads arrive does not matter.
#pragma once

#include "block.cuh"

namespace logitguard {

constexpr uint32_t kBinBits = 10;
constexpr uint32_t kBins = 1u << kBinBits;

// One thread's share of the bins' worth, in registers. Thread t has the t-th run of neighbours.
template <uint32_t kThreads>
struct OwnBins {
  static constexpr uint32_t kCount = kBins / kThreads;
  uint64_t worth[kCount];

  DEVICE static uint32_t bin(uint32_t i) { return threadIdx.x * kCount + i; }

  DEVICE uint64_t sum() const {
    uint64_t sum = 0;
#pragma unroll
    for (const uint64_t each : worth) sum += each;
    return sum;
  }
};

struct __align__(16) Bins {
  // Worth is kept in two words, because shared memory has no fast 64-bit atomic addition.
  uint32_t count[kBins], low[kBins], high[kBins];

  // A barrier must follow. A thread clears only its own share, so none is needed after `own`.
  template <uint32_t kThreads>
  DEVICE void clear() {
#pragma unroll
    for (uint32_t i = 0; i < OwnBins<kThreads>::kCount; i++) {
      const uint32_t bin = OwnBins<kThreads>::bin(i);
      count[bin] = low[bin] = high[bin] = 0;
    }
  }

  DEVICE void add(uint32_t bin, uint64_t worth) {
    const uint32_t to_low = uint32_t(worth);
    const uint32_t to_high = uint32_t(worth >> 32) + (atomicAdd(&low[bin], to_low) + to_low < to_low);
    if (to_high != 0) atomicAdd(&high[bin], to_high);
  }

  // Puts back what `own` gave.
  template <uint32_t kThreads>
  DEVICE void set(const OwnBins<kThreads>& share) {
#pragma unroll
    for (uint32_t i = 0; i < share.kCount; i++) {
      low[share.bin(i)] = uint32_t(share.worth[i]);
      high[share.bin(i)] = uint32_t(share.worth[i] >> 32);
    }
  }

  // A barrier must lie between the last addition and these two.
  DEVICE uint64_t worth(uint32_t bin) const { return uint64_t(high[bin]) << 32 | low[bin]; }

  template <uint32_t kThreads>
  DEVICE OwnBins<kThreads> own() const {
    OwnBins<kThreads> share;
#pragma unroll
    for (uint32_t i = 0; i < share.kCount; i++) share.worth[i] = worth(share.bin(i));
    return share;
  }
};

// A bin, and what was still needed on entering it: 0 if the bins are not worth what was needed.
struct Crossing {
  uint32_t bin;
  uint64_t need;
};

// The first bin at which the running worth reaches `need`, given the block_prefix of `own.sum()`. All
// threads call it. It ends in a barrier.
template <uint32_t kThreads>
DEVICE Crossing find_crossing(Partials& partials, const OwnBins<kThreads>& own, uint64_t before,
                              uint64_t need) {
  Crossing found = {0, 0};
#pragma unroll
  for (uint32_t i = 0; i < own.kCount; i++) {
    if (before < need && need <= before + own.worth[i]) found = {own.bin(i), need - before};
    before += own.worth[i];
  }
  return from_one(partials, found.need != 0, found);
}

}  // namespace logitguard
