//! The operations in which a token's output depends on its own row alone.

use fearless_simd::prelude::*;
use fearless_simd::{f32x8, f32x16};

use super::math::{exp, load_padded};
use super::{Activation, Cpu, Result, tile};
use crate::base::simd::{dispatch, fma};

/// Elements in a job. Less work than this is not worth another thread.
const JOB_ELEMENTS: usize = 8192;

impl Cpu {
    /// RMS normalisation of each run of `weight`'s length: a whole row, or each head of it.
    pub fn rms_norm(&mut self, x: &Activation, weight: &[f32], eps: f32) -> Result<Activation> {
        let level = self.level;
        self.map_rows(x, |_, x, out| {
            for (x, out) in x.chunks_exact(weight.len()).zip(out.chunks_exact_mut(weight.len())) {
                dispatch!(level, simd => rms_norm(simd, x, weight, eps, out));
            }
        })
    }

    /// Rotates the two halves of each head by the token's row of `angles`: cosines, then sines.
    pub fn rope(&mut self, x: &Activation, angles: &[f32], head_dim: usize) -> Result<Activation> {
        let half = head_dim / 2;
        self.map_rows(x, |token, x, out| {
            let (cos, sin) = angles[token * head_dim..][..head_dim].split_at(half);
            for (x, out) in x.chunks_exact(head_dim).zip(out.chunks_exact_mut(head_dim)) {
                let ((first, second), (out_first, out_second)) = (x.split_at(half), out.split_at_mut(half));
                let pairs = first.iter().zip(second).zip(cos.iter().zip(sin));
                for (((a, b), (cos, sin)), out) in pairs.zip(out_first.iter_mut().zip(out_second)) {
                    (*out.0, *out.1) = (a * cos - b * sin, b * cos + a * sin);
                }
            }
        })
    }

    /// `silu(gate) * up`.
    pub fn swiglu(&mut self, gate: &Activation, up: &Activation) -> Result<Activation> {
        let level = self.level;
        self.zip_rows(gate, up, |gate, up, out| dispatch!(level, simd => swiglu(simd, gate, up, out)))
    }

    pub fn add(&mut self, a: &Activation, b: &Activation) -> Result<Activation> {
        self.zip_rows(a, b, |a, b, out| a.iter().zip(b).zip(out).for_each(|((a, b), out)| *out = a + b))
    }

    fn zip_rows(
        &mut self,
        a: &Activation,
        b: &Activation,
        kernel: impl Fn(&[f32], &[f32], &mut [f32]) + Sync,
    ) -> Result<Activation> {
        if (a.tokens(), a.width) != (b.tokens(), b.width) {
            return Err(format!(
                "{} rows of {} do not match {} of {}",
                a.tokens(),
                a.width,
                b.tokens(),
                b.width
            )
            .into());
        }
        let b = b.values();
        self.map_rows(a, |token, a, out| kernel(a, &b[token * a.len()..][..a.len()], out))
    }

    /// Calls `kernel(token, row, output)` for each row of `x`.
    fn map_rows(
        &mut self,
        x: &Activation,
        kernel: impl Fn(usize, &[f32], &mut [f32]) + Sync,
    ) -> Result<Activation> {
        let mut out = self.spares.take(x.tokens(), x.width)?;
        let (x, width, rows) = (x.values(), x.width, JOB_ELEMENTS.div_ceil(x.width));
        self.pool.for_each(out.values_mut().chunks_mut(rows * width).enumerate(), |_, (job, out)| {
            for (token, out) in (job * rows..).zip(out.chunks_exact_mut(width)) {
                kernel(token, &x[token * width..][..width], out);
            }
        });
        Ok(out)
    }
}

#[inline(always)]
fn rms_norm<S: Simd>(simd: S, x: &[f32], weight: &[f32], eps: f32, out: &mut [f32]) {
    let mut squares = f32x8::splat(simd, 0.0);
    for x in x.chunks(8) {
        let x = load_padded(simd, x);
        squares = fma(simd, x, x, squares);
    }
    let mean = squares.reduce_sum() / x.len() as f32;
    // An overflowed sum would scale the row to zeros, and the logits would look sound.
    let scale = if mean.is_finite() { (mean + eps).sqrt().recip() } else { f32::NAN };
    for ((x, weight), out) in x.iter().zip(weight).zip(out) {
        *out = x * scale * weight;
    }
}

#[inline(always)]
fn swiglu<S: Simd>(simd: S, gate: &[f32], up: &[f32], out: &mut [f32]) {
    for ((gate, up), out) in gate.chunks(16).zip(up.chunks(16)).zip(out.chunks_mut(16)) {
        let [gate, up]: [f32x16<S>; 2] = [load_padded(simd, gate), load_padded(simd, up)];
        // The sigmoid in terms of e^-|gate|, which cannot overflow.
        let small = exp(simd, -gate.abs());
        let sigmoid = gate.simd_lt(0.0).select(small, f32x16::splat(simd, 1.0)) / (small + 1.0);
        tile::store(gate * sigmoid * up, 0, out);
    }
}
