//! Sums a row's [weights](crate::base::arith::weight) with vectors, and draws from them.
//!
//! Each group's sum is kept. A draw walks those sums to the group that holds its point, and weighs only that
//! group again, token by token.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, u32x16};

use super::lanes::{ESTIMATED, GROUP, Group, Ones, each};
use super::scanned::{Scanned, kept_bits};
use crate::base::TokenId;
use crate::base::arith::key::Key;
use crate::base::arith::weight::{EXP2, ROUND, Softmax, UNIT};
use crate::base::simd::fma;

/// A float from 2^23 to 2^24 counts whole numbers in its low bits.
const ONES: f32 = (1 << 23) as f32;
/// The same for a term of either sign.
const SIGNED_ONES: f32 = (3 << 22) as f32;
/// A float from 2^43 to 2^44 counts multiples of 2^20 in its low bits.
const MEGAS: f32 = (1u64 << 43) as f32;
/// A token under `2^LIGHT` times as likely as the best weighs less than [`ONES`].
const LIGHT: f32 = -17.25;

impl<S: Simd> Scanned<'_, S> {
    /// The weight of all that `cut` keeps. Each group's share goes to `sums`.
    pub fn weigh(&self, softmax: Softmax, cut: Key, sums: &mut [u64]) -> u64 {
        sums.fill(0);
        self.weigh_groups(softmax, cut, cut.value()..f32::INFINITY, sums)
    }

    /// As [`weigh`](Self::weigh), over only the groups whose maximum is among `maxima`. It leaves the
    /// others' sums alone.
    pub fn weigh_groups(&self, softmax: Softmax, cut: Key, maxima: Range<f32>, sums: &mut [u64]) -> u64 {
        self.simd.vectorize(
            #[inline(always)]
            || {
                let light = LIGHT / softmax.temperature.scale;
                let mut total = 0;
                for index in
                    self.reaching(maxima.start.max(softmax.weightless()).max(f32::MIN)).below(maxima.end)
                {
                    let group = self.kept_group(index, cut);
                    let is_light = self.group_max(index) - softmax.max < light;
                    sums[index] = weigh_group(self.simd, group, softmax, is_light);
                    total += sums[index];
                }
                total
            },
        )
    }

    /// An upper bound on the weight of the groups whose maximum is under `floor`, itself under [`LIGHT`].
    pub fn most_weight_below(&self, softmax: Softmax, floor: f32) -> u64 {
        self.simd.vectorize(
            #[inline(always)]
            || {
                let (none, mut sum) = (f32x16::splat(self.simd, f32::NEG_INFINITY), 0);
                for chunk in self.maxima {
                    let chunk = Group::load(self.simd, chunk).0;
                    let light = Group(each!(i => chunk[i].simd_lt(floor).select(chunk[i], none)));
                    sum += weigh_group(self.simd, light, softmax, true);
                }
                // A lesser logit can weigh a few parts in ten million more, and a unit more by rounding.
                GROUP as u64 * (sum + (sum >> 16) + 2 * self.view.groups() as u64)
            },
        )
    }

    /// Closer bounds on the same, from one read of those groups.
    pub fn weight_below(&self, softmax: Softmax, floor: f32) -> (u64, u64) {
        let estimate = self.simd.vectorize(
            #[inline(always)]
            || {
                let mut sums = f32x16::splat(self.simd, 0.0);
                for index in self.reaching(softmax.weightless().max(f32::MIN)).below(floor) {
                    sums += self.view.group(self.simd, index).estimates(self.simd, softmax).sum16();
                }
                f64::from(sums.reduce_sum()) * UNIT as f64
            },
        );
        // Each weight is also rounded to an integer.
        let rounding = self.view.row.len() as u64;
        (
            ((estimate * ESTIMATED.start()) as u64).saturating_sub(rounding),
            (estimate * ESTIMATED.end()) as u64 + rounding,
        )
    }

    /// The first kept token at which the running sum exceeds `point`, given the `sums` of
    /// [`weigh`](Self::weigh).
    pub fn walk(&self, softmax: Softmax, cut: Key, sums: &[u64], mut point: u64) -> Key {
        let mut index = 0;
        while let Some(rest) = point.checked_sub(sums[index]) {
            (point, index) = (rest, index + 1);
        }
        self.simd.vectorize(
            #[inline(always)]
            || {
                let group = self.view.group(self.simd, index);
                let values = group.to_array();
                for lane in Ones(kept_bits(group, index, cut)) {
                    match point.checked_sub(softmax.weight(values[lane])) {
                        Some(rest) => point = rest,
                        None => return Key::new(values[lane], (index * GROUP + lane) as TokenId),
                    }
                }
                unreachable!("scalar and vector weights are equal")
            },
        )
    }
}

/// The sum of [`Softmax::weight`] over a group, by the same operations.
///
/// Vectors cannot convert to 64-bit integers quickly. Adding [`ONES`] to a weight instead rounds it to an
/// integer, which the low bits of the sum then hold, and those bits are summed. A weight too great for that
/// is first split, exactly, into multiples of 2^20 and a remainder.
#[inline(always)]
fn weigh_group<S: Simd>(simd: S, group: Group<S>, softmax: Softmax, is_light: bool) -> u64 {
    let (mut units, mut megas) = (u32x16::splat(simd, 0), u32x16::splat(simd, 0));
    let (power, exponent) = factors(simd, group, softmax);
    if is_light {
        each!(i => units += fma(simd, power[i], exponent[i], ONES).to_bits());
        return counted(units, ONES) as u64;
    }
    each!(i => {
        let high = fma(simd, power[i], exponent[i], MEGAS);
        megas += high.to_bits();
        units += (fma(simd, power[i], exponent[i], -(high - MEGAS)) + SIGNED_ONES).to_bits();
    });
    ((counted(megas, MEGAS) << 20) + counted(units, SIGNED_ONES)) as u64
}

/// [`Softmax::weight`] of each value, which a float holds exactly.
#[inline(always)]
pub(super) fn weights_of<S: Simd>(simd: S, group: Group<S>, softmax: Softmax) -> Group<S> {
    let (power, exponent) = factors(simd, group, softmax);
    Group(each!(i => (power[i] * exponent[i]).round_ties_even()))
}

/// The sum of those, split as in [`weigh_group`].
#[inline(always)]
pub(super) fn sum_weights<S: Simd>(simd: S, weights: Group<S>) -> u64 {
    let (mut units, mut megas) = (u32x16::splat(simd, 0), u32x16::splat(simd, 0));
    each!(i => {
        let high = weights.0[i] + MEGAS;
        megas += high.to_bits();
        units += (weights.0[i] - (high - MEGAS) + SIGNED_ONES).to_bits();
    });
    ((counted(megas, MEGAS) << 20) + counted(units, SIGNED_ONES)) as u64
}

/// Each weight before it is rounded, as a number near 1 and a power of two.
#[inline(always)]
fn factors<S: Simd>(simd: S, group: Group<S>, softmax: Softmax) -> ([f32x16<S>; 4], [f32x16<S>; 4]) {
    let (scale, reach) = (softmax.temperature.scale, softmax.temperature.reach);
    let distance = each!(i => (group.0[i] - softmax.max).max(reach));
    let rounded = each!(i => fma(simd, distance[i], scale, ROUND));
    let fraction = each!(i => fma(simd, distance[i], scale, -(rounded[i] - ROUND)));
    let mut power = [f32x16::splat(simd, EXP2[0]); 4];
    for coefficient in &EXP2[1..] {
        power = each!(i => fma(simd, power[i], fraction[i], *coefficient));
    }
    (power, each!(i => f32x16::from_bits(rounded[i].to_bits() << 23)))
}

/// What the low bits of a group's floats count, given the wrapping sums of their bits.
#[inline(always)]
fn counted<S: Simd>(sums: u32x16<S>, base: f32) -> i64 {
    i64::from(sums.reduce_sum().wrapping_sub(base.to_bits().wrapping_mul(GROUP as u32)) as i32)
}
