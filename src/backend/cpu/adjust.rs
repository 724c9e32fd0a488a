//! The bias and the penalties over a vector of logits. A group's touched tokens lie side by side in
//! [`Penalties`], so one load fetches their entries, and `expand` spreads them to their tokens' lanes.

use fearless_simd::prelude::*;

use super::lanes::GROUP;
use crate::base::simd::{fma, is_wide};
use crate::rules::penalties::{IN_PROMPT, Penalties};

/// Adjusts the values of group `index`. Narrow vectors that hold no touched token are skipped; for four
/// wide ones the branch would cost more than it saves.
#[inline(never)]
pub(super) fn adjust_group<S: Simd>(simd: S, penalties: &Penalties, index: usize, values: &mut [f32; GROUP]) {
    simd.vectorize(
        #[inline(always)]
        || {
            let lanes = S::f32s::LEN;
            let (mut left, mut next) = (penalties.touched[index], penalties.starts[index] as usize);
            let mut first = 0;
            while if is_wide::<S>() { first < GROUP } else { left != 0 } {
                if !is_wide::<S>() {
                    first = left.trailing_zeros() as usize / lanes * lanes;
                }
                let bits = left >> first & ((1 << lanes) - 1);
                let places = S::mask32s::from_bitmask(simd, bits);
                let (tallies, biases) = load(simd, penalties, next);
                adjust(
                    simd,
                    penalties,
                    tallies.expand(places),
                    biases.expand(places),
                    &mut values[first..][..lanes],
                );
                (left, next) = (left ^ bits << first, next + bits.count_ones() as usize);
                first += lanes;
            }
        },
    );
}

/// Adjusts the values of 64 touched tokens, from the one at `start` on.
#[inline(always)]
pub(super) fn adjust_run<S: Simd>(simd: S, penalties: &Penalties, start: usize, values: &mut [f32; GROUP]) {
    for (index, values) in values.chunks_exact_mut(S::f32s::LEN).enumerate() {
        let (tallies, biases) = load(simd, penalties, start + index * S::f32s::LEN);
        adjust(simd, penalties, tallies, biases, values);
    }
}

#[inline(always)]
fn load<S: Simd>(simd: S, penalties: &Penalties, start: usize) -> (S::u32s, S::f32s) {
    let run = start..start + S::f32s::LEN;
    (
        S::u32s::from_slice(simd, &penalties.tallies[run.clone()]),
        S::f32s::from_slice(simd, &penalties.biases[run]),
    )
}

/// [`Penalties::apply`], by the same operations. A lane whose tally and bias are zero keeps its value.
#[inline(always)]
fn adjust<S: Simd>(simd: S, penalties: &Penalties, tallies: S::u32s, biases: S::f32s, values: &mut [f32]) {
    let raw = S::f32s::from_slice(simd, values);
    let biased = (raw + biases).max(f32::MIN);
    let scaled = biased.simd_gt(0.0).select(biased / penalties.repetition, biased * penalties.repetition);
    let repeated = tallies.simd_eq(0).select(biased, scaled.max(f32::MIN).min(f32::MAX));
    let counts = S::f32s::float_from((tallies & !IN_PROMPT).bitcast::<S::i32s>());
    let counted = fma(simd, counts, -penalties.frequency, repeated) - penalties.presence;
    let adjusted = counts.simd_eq(0.0).select(repeated, counted);
    raw.simd_eq(f32::NEG_INFINITY).select(raw, adjusted).store_slice(values);
}
