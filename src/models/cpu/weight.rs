//! The types that weights are stored in, and how a panel of each widens to f32.

use bytemuck::Pod;
use fearless_simd::prelude::*;
use fearless_simd::{f32x16, u16x16, u32x8};
use half::{bf16, f16};

use super::tile::PANEL;
use crate::base::simd::widen_f16;

pub(super) trait Weight: Pod + Into<f32> + Sync {
    /// Where an output lies among the weights of one input.
    #[inline(always)]
    fn place(output: usize) -> usize {
        output
    }

    /// The weights of one input, exactly, in output order.
    fn widen<S: Simd>(simd: S, weights: &[Self; PANEL]) -> f32x16<S>;
}

impl Weight for f32 {
    #[inline(always)]
    fn widen<S: Simd>(simd: S, weights: &[Self; PANEL]) -> f32x16<S> {
        f32x16::load_array_ref(simd, weights)
    }
}

impl Weight for f16 {
    #[inline(always)]
    fn widen<S: Simd>(simd: S, weights: &[Self; PANEL]) -> f32x16<S> {
        widen_f16(simd, u16x16::load_array(simd, bytemuck::cast(*weights)))
    }
}

impl Weight for bf16 {
    /// Outputs `i` and `i + 8` share a word, so that a shift and a mask part them.
    #[inline(always)]
    fn place(output: usize) -> usize {
        output % 8 * 2 + output / 8
    }

    #[inline(always)]
    fn widen<S: Simd>(simd: S, weights: &[Self; PANEL]) -> f32x16<S> {
        let pairs: u32x8<S> = u16x16::load_array(simd, bytemuck::cast(*weights)).bitcast();
        #[cfg(target_arch = "x86_64")]
        if let Some(avx512) = simd.level().as_avx512() {
            return f32x16::simd_from(simd, part_pairs(avx512, pairs.into()));
        }
        (pairs << 16).combine(pairs & 0xffff_0000).bitcast()
    }
}

#[cfg(target_arch = "x86_64")]
fearless_simd::kernel!(
    /// The shift and the mask as one shuffle of bytes, in which an index of 0x80 gives a zero.
    #[inline(always)]
    fn part_pairs(_avx512: Avx512, pairs: std::arch::x86_64::__m256i) -> std::arch::x86_64::__m512 {
        use std::arch::x86_64::*;
        let (low, high) = (0x0100_8080, 0x0302_8080);
        let words = _mm512_broadcast_i32x4(_mm_setr_epi32(0, 0x0404_0000, 0x0808_0000, 0x0c0c_0000));
        let halves = _mm512_mask_set1_epi32(_mm512_set1_epi32(low), 0xff00, high);
        let indices = _mm512_add_epi32(words, halves);
        _mm512_castsi512_ps(_mm512_shuffle_epi8(_mm512_broadcast_i64x4(pairs), indices))
    }
);

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::simd::{dispatch, levels};

    fn assert_widens_exactly<W: Weight>(from_bits: fn(u16) -> W) {
        for level in levels() {
            for first in (0..=u16::MAX).step_by(PANEL) {
                let weights: [W; PANEL] = std::array::from_fn(|place| from_bits(first + place as u16));
                let wide = dispatch!(level, simd => W::widen(simd, &weights).to_array());
                for (output, wide) in wide.into_iter().enumerate() {
                    let expected: f32 = weights[W::place(output)].into();
                    assert!(wide.to_bits() == expected.to_bits() || (wide.is_nan() && expected.is_nan()));
                }
            }
        }
    }

    #[test]
    fn every_16_bit_weight_widens_exactly_on_every_instruction_set() {
        assert_widens_exactly(f16::from_bits);
        assert_widens_exactly(bf16::from_bits);
    }
}
