//! Vector functions that keep NaN. Sums run in eight lanes on every instruction set, so they have
//! one order everywhere.

use fearless_simd::prelude::*;
use fearless_simd::{f32x8, f32x16, u32x16};

use crate::base::simd::fma;

/// `e^x` for `x <= 0`, to about one unit in the last place, and zero where it would be subnormal.
/// With `x = n ln 2 + r`, the integer `n` goes into the exponent field, and `e^r` is a Taylor series.
#[inline(always)]
pub(super) fn exp<S: Simd>(simd: S, x: f32x16<S>) -> f32x16<S> {
    /// Adding it rounds to an integer, and leaves that plus the exponent bias in the lowest bits.
    const ROUND: f32 = 12_582_912.0 + 127.0;
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;

    let rounded = fma(simd, x, std::f32::consts::LOG2_E, ROUND);
    let power = rounded - ROUND;
    let rest = fma(simd, power, -LN_2_LOW, fma(simd, power, -LN_2_HIGH, x));
    let mut series = f32x16::splat(simd, 1.0 / 5040.0);
    for term in [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0f32] {
        series = fma(simd, series, rest, term);
    }
    let scale: f32x16<S> = (rounded.bitcast::<u32x16<S>>() << 23).bitcast();
    // A comparison with NaN is false, so NaN passes where a clamp would swallow it.
    x.simd_lt(-87.0).select(f32x16::splat(simd, 0.0), series * scale)
}

/// Up to a vector of values, with zeros after them.
#[inline(always)]
pub(super) fn load_padded<S: Simd, V: SimdBase<S, Element = f32>>(simd: S, values: &[f32]) -> V {
    if values.len() == V::LEN {
        return V::from_slice(simd, values);
    }
    let mut lanes = V::splat(simd, 0.0);
    lanes.as_mut_slice()[..values.len()].copy_from_slice(values);
    lanes
}

/// Turns scores into unnormalised softmax weights, and returns their sum. Scores of -inf pad a row.
#[inline(always)]
pub(super) fn softmax_weights<S: Simd>(simd: S, scores: &mut [[f32; 16]], scale: f32) -> f32 {
    // The maximum may drop a NaN, but that score's own weight carries it into the sum.
    let mut max = f32x16::splat(simd, f32::NEG_INFINITY);
    for scores in &*scores {
        max = max.max(f32x16::load_array_ref(simd, scores));
    }
    let max = max.reduce_max();
    let mut sum = f32x8::splat(simd, 0.0);
    for scores in scores {
        let weights = exp(simd, (f32x16::load_array_ref(simd, scores) - max) * scale);
        weights.store_array(scores);
        let (low, high) = weights.split();
        sum = sum + low + high;
    }
    sum.reduce_sum()
}
