// The exponential over a whole row, which several blocks share: each weighs a part into its bins, and
// the one that finishes last goes on with the sum of them all.
//
// What a bin stands for depends on what comes next. For the draw, which runs in id order, it is a strip
// of neighbouring positions. For top_p, which runs in rank order, it is a band of distances from the
// best logit. All threads call each function.
#pragma once

#include "arith.cuh"
#include "reread.cuh"
#include "step.cuh"

namespace logitguard {

// The positions in a strip.
constexpr uint32_t kStrip = 2048;
static_assert((kIdMask + 1) / kStrip + 1 <= kBins, "a bin for each strip");

// As many parts as fill the device, in whole strips.
inline Segments split_weighing(const logitguard_matrix& matrix, uint32_t blocks) {
  const uint32_t strips = divide_up(groups_for(matrix.width) * kGroup, kStrip);
  const bool is_pooled = matrix.rows <= at_most(kMaxPooledRows, blocks);
  const uint32_t strips_each = divide_up(strips, is_pooled ? at_most(kMaxParts, blocks / matrix.rows) : 1);
  return {divide_up(strips, strips_each), strips_each * kStrip};
}

// The bands of distance that top_p's bins stand for. Each halving of the weight has kPerOctave of them.
struct Bands {
  static constexpr uint32_t kPerOctave = 24;
  static_assert(kOctavesInReach * kPerOctave + 1 < kBins, "a bin for each distance, and one for the rest");
  float per_logit;
  // Tokens from this band on are too light to be in the nucleus: a whole vocabulary of them weighs less
  // than top_p leaves out. Most of a row is that light. They go to the last bin, without atomics.
  uint32_t first_light;

  DEVICE Bands(const Softmax& softmax, uint64_t share, uint32_t vocabulary) {
    per_logit = __fmul_rn(softmax.scale, -float(kPerOctave));
    // What top_p leaves out of the best token's weight alone is at least 2^left_out.
    const int left_out = 39 - __clzll(~share), each = left_out - (32 - __clz(vocabulary));
    // One octave more covers the rounding of bands and weights.
    first_light = each < 2 ? kBins : uint32_t(41 - each) * kPerOctave;
  }

  DEVICE uint32_t band_at(float distance) const {
    constexpr float kRound = 0x1.8p23f;
    return __float_as_uint(__fmaf_rn(distance, per_logit, kRound)) - __float_as_uint(kRound);
  }

  // A level just beyond the edge of `band`, on the side that the sign of `side` gives. As rounding
  // keeps order, the band's tokens lie between the two.
  DEVICE uint32_t edge(const Softmax& softmax, uint32_t band, float side) const {
    return level_of(
        __fadd_rn(softmax.max, __fdiv_rn(__fmaf_rn(side, -0.51f, __uint2float_rn(band)), per_logit)));
  }
};

// Adds weights to the bins by band. A thread keeps those of the light tokens until the end.
struct BandTally {
  Bands bands;
  uint64_t light = 0;

  DEVICE void add(Bins& bins, const Softmax& softmax, float value) {
    const float distance = softmax.distance(value);
    const uint32_t band = bands.band_at(distance);
    const uint64_t weight = softmax.weight_at(distance).value();
    if (band < bands.first_light) bins.add(band, weight);
    light += band < bands.first_light ? 0 : weight;
  }

  // Puts those in the last bin. All threads call it.
  template <uint32_t kThreads>
  DEVICE void finish(Partials& partials, OwnBins<kThreads>& own) const {
    const uint64_t all = block_sum(partials, light);
    if (threadIdx.x == kThreads - 1) own.worth[own.kCount - 1] += all;
  }
};

// Adds the `weight` of each thread's logits to its strip. The whole warp must call it.
DEVICE void add_to_strip(Bins& bins, uint32_t position, Weight weight) {
#pragma unroll
  for (uint32_t step = 1; step < kQuartet; step *= 2)
    weight += {__shfl_xor_sync(kAllLanes, weight.high, step), __shfl_xor_sync(kAllLanes, weight.low, step)};
  if (threadIdx.x % kQuartet == 0 && weight.value() != 0) bins.add(position / kStrip, weight.value());
}

DEVICE Weight weight_of(const Logits& logits, const Softmax& softmax) {
  Weight sum;
#pragma unroll
  for (const float value : logits.at) sum += softmax.weight_at(softmax.distance(value));
  return sum;
}

// What to weigh in a row, in one read of it.
struct Weighing {
  // The view's values from `floor` up, unless that is kAbsentLevel.
  Softmax softmax;
  uint32_t floor;
  bool by_band;
  // The row as it came, at a temperature of 1.
  bool with_raw;
  float raw_max;
};

template <class Block>
struct Weights {
  typename Block::Own bins;
  uint64_t raw_total;
};

// Weighs `groups`.
template <class Block>
DEVICE Weights<Block> weigh(Block& block, Groups groups, const Weighing& what) {
  const Softmax softmax = what.softmax, unscaled = Softmax::at_temperature_one(what.raw_max);
  BandTally tally = {Bands(softmax, block.view.request.filter.share, block.view.row.length())};
  const bool with_view = what.floor != kAbsentLevel, has_inf = block.view.has_inf;
  const float least = value_at(what.floor);
  uint64_t raw_total = 0;
  const auto take = [&](uint32_t position, float value) {
    if (!with_view || value < least) return;
    what.by_band ? tally.add(block.bins, softmax, value)
                 : block.bins.add(position / kStrip, softmax.weight(value));
  };

  const uint32_t in_reach = softmax.lowest_level();
  // for_logits has a barrier before anything is added.
  block.bins.template clear<Block::kThreads>();
  for_logits(block, groups, what.with_raw ? kLevelOfMinusInf : max(what.floor, in_reach), take,
             [&](uint32_t position, Logits& logits, uint32_t shown) {
               if (has_inf) logits.keep_between(kLowestFloat, -kLowestFloat);
               if (what.with_raw) raw_total += weight_of(logits, unscaled).value();
               if (!with_view) return;
               logits.keep(shown);
               if (what.floor > in_reach) logits.keep_between(least, softmax.max);
               if (!what.by_band) return add_to_strip(block.bins, position, weight_of(logits, softmax));
#pragma unroll
               for (const float value : logits.at) tally.add(block.bins, softmax, value);
             });
  Weights<Block> weights = {block.bins.template own<Block::kThreads>(), 0};
  if (what.by_band) tally.finish(block.partials, weights.bins);
  if (what.with_raw) weights.raw_total = block_sum(block.partials, raw_total);
  return weights;
}

// Adds the `weights` of one part of a row to its pool, and says whether this was the last of `parts`. If
// so, `weights` become those of the whole row.
template <class Block>
DEVICE bool pool_weights(Weights<Block>& weights, Pool& pool, uint32_t* parts_done, uint32_t parts) {
  auto& own = weights.bins;
#pragma unroll
  for (uint32_t i = 0; i < own.kCount; i++) {
    if (own.worth[i] != 0) atomicAdd(&pool.bins[own.bin(i)], (unsigned long long)own.worth[i]);
  }
  if (threadIdx.x == 0 && weights.raw_total != 0)
    atomicAdd(&pool.raw_total, (unsigned long long)weights.raw_total);
  if (!arrives_last(parts_done, parts)) return false;
#pragma unroll
  for (uint32_t i = 0; i < own.kCount; i++) own.worth[i] = pool.bins[own.bin(i)];
  weights.raw_total = pool.raw_total;
  return true;
}

}  // namespace logitguard
