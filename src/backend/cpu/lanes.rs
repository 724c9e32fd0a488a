//! One group of 64 logits in vector registers. Every function here must be inlined into a
//! vectorised caller, or it is compiled without the instruction set.

use std::ops::RangeInclusive;

use fearless_simd::prelude::*;
use fearless_simd::{f32x4, f32x16, i32x16, mask32x16, u8x32, u8x64, u16x16};

use crate::base::TokenId;
use crate::base::arith::gumbel::OCTAVE;
use crate::base::arith::weight::Softmax;
use crate::base::simd::{extend, widen_f16};
use crate::logits::{Dtype, Row};
pub(super) use crate::rules::masks::GROUP;

/// Repeats an expression for each of a group's four vectors. A closure would do, but one that is
/// not inlined loses the instruction set.
macro_rules! each {
    ($index:ident => $body:expr) => { each!($index in [0, 1, 2, 3] => $body) };
    ($index:ident in [$($value:literal),*] => $body:expr) => { [$({ let $index: usize = $value; $body }),*] };
}
pub(super) use each;

/// The true sum of a row's [estimates](Group::estimates), as a share of what floats add them up to.
pub(super) const ESTIMATED: RangeInclusive<f64> = 0.94..=1.002;

#[derive(Clone, Copy)]
pub(super) struct Group<S: Simd>(pub [f32x16<S>; 4]);

impl<S: Simd> Group<S> {
    /// Widens the first 64 elements of `bytes`.
    #[inline(always)]
    pub fn widen(simd: S, dtype: Dtype, bytes: &[u8]) -> Self {
        let bytes = &bytes[..GROUP * dtype.size()];
        Self(match dtype {
            Dtype::F32 => each!(i => f32x16::from_bytes(u8x64::from_slice(simd, &bytes[i * 64..][..64]))),
            Dtype::Bf16 => each!(i => f32x16::from_bits(extend(halves(simd, bytes, i)) << 16)),
            Dtype::F16 => each!(i => widen_f16(simd, halves(simd, bytes, i))),
        })
    }

    /// The values of up to 64 tokens of `row`, then zeros.
    #[inline(always)]
    pub fn gather(simd: S, row: Row<'_>, ids: &[TokenId]) -> Self {
        #[inline(always)]
        fn copy<const SIZE: usize>(from: &[u8], ids: &[TokenId], to: &mut [u8]) {
            let from = from.as_chunks::<SIZE>().0;
            for (value, &id) in to.as_chunks_mut().0.iter_mut().zip(ids) {
                *value = from[id as usize];
            }
        }
        let mut bytes = [0; GROUP * 4];
        match row.dtype {
            Dtype::F32 => copy::<4>(row.bytes, ids, &mut bytes),
            Dtype::F16 | Dtype::Bf16 => copy::<2>(row.bytes, ids, &mut bytes),
        }
        Self::widen(simd, row.dtype, &bytes)
    }

    #[inline(always)]
    pub fn load(simd: S, values: &[f32; GROUP]) -> Self {
        Self(each!(i => f32x16::from_slice(simd, &values[i * 16..][..16])))
    }

    #[inline(always)]
    pub fn to_array(self) -> [f32; GROUP] {
        let mut values = [0.0; GROUP];
        each!(i => self.0[i].store_slice(&mut values[i * 16..][..16]));
        values
    }

    /// Sets the values whose bit is clear to -inf.
    #[inline(always)]
    pub fn masked(self, simd: S, bits: u64) -> Self {
        let none = f32x16::splat(simd, f32::NEG_INFINITY);
        Self(each!(i => mask32x16::from_bitmask(simd, bits >> (i * 16)).select(self.0[i], none)))
    }

    /// Sets the values under `floor` to -inf.
    #[inline(always)]
    pub fn at_or_above(self, simd: S, floor: f32) -> Self {
        let none = f32x16::splat(simd, f32::NEG_INFINITY);
        Self(each!(i => self.0[i].simd_ge(floor).select(self.0[i], none)))
    }

    /// Each value's weight as a share of the best token's, up to 6.2% too high: its exponent in base 2, read as a
    /// float's bits. The last bits differ between instruction sets.
    #[inline(always)]
    pub fn estimates(self, simd: S, softmax: Softmax) -> Self {
        // Denormals would be slow to add.
        let least = f32x16::splat(simd, 40.0 * OCTAVE);
        Self(each!(i => {
            let bits = (self.0[i] - softmax.max).mul_add(softmax.temperature.scale * OCTAVE, 127.0 * OCTAVE);
            i32x16::truncate_from(bits.max(least)).bitcast()
        }))
    }

    /// Sets NaN and +inf to -inf.
    #[inline(always)]
    pub fn sanitised(self, simd: S) -> Self {
        let none = f32x16::splat(simd, f32::NEG_INFINITY);
        Self(each!(i => self.0[i].simd_lt(f32::INFINITY).select(self.0[i], none)))
    }

    /// A bit for each value that is at least `floor`.
    #[inline(always)]
    pub fn at_least(self, floor: f32) -> u64 {
        let [a, b, c, d] = each!(i => self.0[i].simd_ge(floor).to_bitmask() << (i * 16));
        a | b | c | d
    }

    /// Sixteen partial maxima. With a NaN among the values they are unspecified.
    #[inline(always)]
    pub fn max16(self) -> f32x16<S> {
        self.0[0].max(self.0[1]).max(self.0[2].max(self.0[3]))
    }

    #[inline(always)]
    pub fn max(self) -> f32 {
        max4(self.max16()).reduce_max()
    }

    #[inline(always)]
    pub fn sum16(self) -> f32x16<S> {
        (self.0[0] + self.0[1]) + (self.0[2] + self.0[3])
    }
}

/// Four partial maxima.
#[inline(always)]
pub(super) fn max4<S: Simd>(values: f32x16<S>) -> f32x4<S> {
    let (low, high) = values.split();
    let (low, high) = low.max(high).split();
    low.max(high)
}

#[inline(always)]
fn halves<S: Simd>(simd: S, bytes: &[u8], index: usize) -> u16x16<S> {
    u16x16::from_bytes(u8x32::from_slice(simd, &bytes[index * 32..][..32]))
}

/// The indices of the set bits, lowest first.
pub(super) struct Ones(pub u64);

impl Iterator for Ones {
    type Item = usize;

    #[inline(always)]
    fn next(&mut self) -> Option<usize> {
        if self.0 == 0 {
            return None;
        }
        let index = self.0.trailing_zeros() as usize;
        self.0 &= self.0 - 1;
        Some(index % GROUP)
    }
}
