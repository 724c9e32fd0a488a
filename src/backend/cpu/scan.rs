//! The first pass: one read of the row yields the maximum of each group, and looks for NaN and +inf.
//!
//! Counting those would slow every sound row, so the pass keeps only a cheap alarm, which any such value
//! raises. Only then does [`judge`] read the row again and count.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, mask32x16};

use super::lanes::{GROUP, Group, each, max4};
use super::scan_halves::sweep_halves;
use super::view::View;
use crate::backend::row::Verdict;
use crate::base::simd::{both_numbers, is_wide};
use crate::logits::{Dtype, Row};

/// Judges the raw row, and writes the maxima of its groups under the bit set `keep`. If the row is
/// corrupt they are unspecified.
pub(super) fn scan<S: Simd>(simd: S, row: Row<'_>, keep: Option<&[u64]>, maxima: &mut [f32]) -> Verdict {
    // Each arm is a loop of its own, without a branch inside. Each is also a function of its own:
    // unoptimised, they would share one frame that overflows a thread's default stack.
    macro_rules! sweep {
        ($sweep:ident, $keep:expr) => {
            simd.vectorize(
                #[inline(always)]
                || $sweep(simd, row, $keep, maxima),
            )
        };
    }
    let (swept, suspect) = match (row.dtype, keep) {
        (Dtype::F32, None) => sweep!(sweep, None),
        (Dtype::F32, Some(keep)) => sweep!(sweep, Some(keep)),
        (Dtype::F16 | Dtype::Bf16, None) => sweep!(sweep_halves, None),
        (Dtype::F16 | Dtype::Bf16, Some(keep)) => sweep!(sweep_halves, Some(keep)),
    };
    let suspect_tail = finish(simd, row, keep, swept, maxima);
    if suspect || suspect_tail { judge(simd, row) } else { Verdict::default() }
}

/// Writes the maxima of all but the last few groups of an f32 row. Returns how many, and the alarm.
///
/// The alarm is a running sum of the raw values, which is NaN or +inf if any of them is. A sum that merely
/// overflows is a harmless false alarm. With AVX-512 and no mask there is a cheaper way: the maxima show
/// +inf, and one comparison looks for NaN in two vectors.
///
/// A 64-byte load that straddles two cache lines slows the pass by a sixth, so such loads start
/// `lead` values into the row. A group's last vector then holds the next group's first values, which
/// it swaps for its own. That rotates the group, and changes neither its maximum nor the alarm.
#[inline(always)]
fn sweep<S: Simd>(simd: S, row: Row<'_>, keep: Option<&[u64]>, maxima: &mut [f32]) -> (usize, bool) {
    const SIZE: usize = GROUP * 4;
    let row = Row { dtype: Dtype::F32, ..row };
    let (mut sum, mut numbers) = (f32x16::splat(simd, 0.0), mask32x16::splat(simd, true));
    let compares = is_wide::<S>() && keep.is_none();
    let lead =
        if is_wide::<S>() { (row.bytes.as_ptr().addr().wrapping_neg() % 64 / 4).min(row.len()) } else { 0 };
    let mut first = [0.0; 16];
    (0..lead).for_each(|id| first[16 - lead + id] = row.get(id));
    let (mut carried, own) = (f32x16::load_array(simd, first), mask32x16::from_bitmask(simd, 0xffff >> lead));

    let (quads, body) = ((row.len() - lead) / (4 * GROUP), &row.bytes[lead * 4..]);
    for (quad, out) in maxima.as_chunks_mut::<4>().0[..quads].iter_mut().enumerate() {
        let bytes = &body[quad * 4 * SIZE..][..4 * SIZE];
        let groups = each!(i => {
            let mut group = Group::widen(simd, Dtype::F32, &bytes[i * SIZE..]);
            if is_wide::<S>() {
                (group.0[3], carried) = (own.select(group.0[3], carried), group.0[3]);
            }
            let [a, b, c, d] = group.0;
            match compares {
                true => numbers &= both_numbers(simd, both_numbers(simd, mask32x16::splat(simd, true), a, b), c, d),
                false => sum += group.sum16(),
            }
            match keep {
                Some(keep) => group.masked(simd, keep[quad * 4 + i].rotate_right(lead as u32)).max16(),
                None => group.max16(),
            }
        });
        if is_wide::<S>() {
            let [a, b, c, d] = groups;
            let quarters = fold(fold(a, b), fold(c, d));
            if compares {
                sum = sum.max(quarters);
            }
            let halves = fold(quarters, quarters);
            fold(halves, halves).split().0.split().0.store_array(out);
        } else {
            let [a, b, c, d] = each!(i => max4(groups[i]));
            fold(fold(a, b), fold(c, d)).store_array(out);
        }
    }
    (quads * 4, !(sum.simd_lt(f32::INFINITY) & numbers).all_true())
}

/// Writes the maxima from group `start` on. Returns whether those groups raise the alarm.
fn finish<S: Simd>(simd: S, row: Row<'_>, keep: Option<&[u64]>, start: usize, maxima: &mut [f32]) -> bool {
    simd.vectorize(
        #[inline(always)]
        || {
            let (view, mut sum) = (View::raw(row), f32x16::splat(simd, 0.0));
            for index in start..view.groups() {
                let group = view.group(simd, index);
                sum += group.sum16();
                maxima[index] = group.masked(simd, keep.map_or(u64::MAX, |keep| keep[index])).max();
            }
            !sum.simd_lt(f32::INFINITY).all_true()
        },
    )
}

/// The maxima of neighbouring lanes, `a`'s then `b`'s. Repeated, it leaves one lane for each group.
#[inline(always)]
fn fold<S: Simd, V: SimdBase<S>>(a: V, b: V) -> V {
    a.unzip_low(b).max(a.unzip_high(b))
}

/// Counts NaN and looks for +inf.
pub(super) fn judge<S: Simd>(simd: S, row: Row<'_>) -> Verdict {
    simd.vectorize(
        #[inline(always)]
        || {
            let (view, mut verdict) = (View::raw(row), Verdict::default());
            for index in 0..view.groups() {
                let group = view.group(simd, index);
                verdict.nan_count += group.at_least(f32::NEG_INFINITY).count_zeros() as usize;
                verdict.has_inf |= group.at_least(f32::INFINITY) != 0;
            }
            verdict
        },
    )
}
