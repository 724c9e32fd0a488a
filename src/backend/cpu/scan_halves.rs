//! The first pass over a bf16 or f16 row. It compares the values as 16-bit integers, twice as many to a
//! vector as floats would be, and widens only the maxima.
//!
//! Here the *key* of a value is its bits, with all but the sign inverted if it is negative. As signed
//! integers, keys sort as their values do, and NaN lies outside the two infinities: the least and greatest
//! key show any NaN or +inf.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i32x16};

use super::lanes::GROUP;
use crate::base::simd::widen_f16;
use crate::logits::{Dtype, Row};

/// Groups whose maxima are widened together.
const BLOCK: usize = 16;

/// Writes the maxima of nearly all groups. Returns how many, and whether those hold NaN or +inf.
#[inline(always)]
pub(super) fn sweep_halves<S: Simd>(
    simd: S,
    row: Row<'_>,
    keep: Option<&[u64]>,
    maxima: &mut [f32],
) -> (usize, bool) {
    let (lanes, words) = (S::i16s::LEN, S::i32s::LEN);
    let infinity = if row.dtype == Dtype::F16 { 0x7c00 } else { 0x7f80 };
    let none = S::i16s::splat(simd, !infinity);
    let (mut least, mut most) = (none, none);

    let blocks = row.bytes.as_chunks::<{ BLOCK * GROUP * 2 }>().0;
    for (block, (bytes, out)) in blocks.iter().zip(maxima.as_chunks_mut::<BLOCK>().0).enumerate() {
        let mut partial = [none; BLOCK];
        for (index, bytes) in bytes.as_chunks::<{ GROUP * 2 }>().0.iter().enumerate() {
            for (part, bytes) in bytes.chunks_exact(lanes * 2).enumerate() {
                let bits = S::i16s::from_bytes(S::u8s::from_slice(simd, bytes));
                let mut keys = bits ^ (bits >> 15 & i16::MAX);
                least = least.min(keys);
                if let Some(keep) = keep {
                    most = most.max(keys);
                    let kept = S::mask16s::from_bitmask(simd, keep[block * BLOCK + index] >> (part * lanes));
                    keys = kept.select(keys, none);
                }
                partial[index] = if part == 0 { keys } else { partial[index].max(keys) };
            }
        }
        // Each round halves the words that stand for a group, until one is left.
        for round in 1..=words.ilog2() {
            for index in 0..BLOCK >> round {
                let [a, b]: [S::i32s; 2] = [partial[2 * index].bitcast(), partial[2 * index + 1].bitcast()];
                partial[index] =
                    a.unzip_low(b).bitcast::<S::i16s>().max(a.unzip_high(b).bitcast::<S::i16s>());
            }
        }
        let mut pairs = [0; BLOCK];
        for (pairs, partial) in pairs.chunks_exact_mut(words).zip(partial) {
            most = most.max(partial);
            partial.bitcast::<S::i32s>().store_slice(pairs);
        }
        widen_greater(simd, row.dtype, i32x16::load_array(simd, pairs)).store_array(out);
    }
    (blocks.len() * BLOCK, most.reduce_max() >= infinity || least.reduce_min() < !infinity)
}

/// The value of the greater of the two keys in each word.
#[inline(always)]
fn widen_greater<S: Simd>(simd: S, dtype: Dtype, pairs: i32x16<S>) -> f32x16<S> {
    let keys = (pairs >> 16).max(pairs << 16 >> 16);
    let bits = (keys ^ (keys >> 15 & i32::from(i16::MAX))).cast_unsigned();
    if dtype == Dtype::F16 {
        let (low, high) = bits.split();
        return widen_f16(simd, low.narrow(high));
    }
    f32x16::from_bits(bits << 16)
}
