//! `x * weightᵀ + bias`, as a blocked matrix product.
//!
//! Weights are stored in *strips* of 32 outputs, and tokens are taken in *bands* of 48. One thread's job is a
//! band times a run of consecutive strips. It reads each strip from memory once, widens it in registers, and
//! multiplies it by the band a few rows (a *tile*) at a time. No two jobs write the same output.

use fearless_simd::prelude::*;
use half::{bf16, f16};

use super::matrix::{Line, STRIP};
use super::tile::{self, PANEL};
use super::weight::Weight;
use super::{Activation, Cpu, Matrix, Result, reserve};
use crate::base::simd::{dispatch, is_wide, prefetch};
use crate::logits::Dtype;

/// Tokens in a band, whose activations should stay in the L2 cache while the strips pass.
const BAND: usize = 48;
/// The most weights in a job. Long runs keep reads sequential; short ones keep threads evenly loaded.
const JOB_WEIGHTS: usize = 1 << 19;
/// The most rows in a tile, which only AVX-512 has the registers for.
const WIDE_ROWS: usize = 8;

impl Cpu {
    pub fn linear(&mut self, x: &Activation, weight: &Matrix, bias: Option<&[f32]>) -> Result<Activation> {
        if x.width != weight.inputs {
            return Err(format!("a linear layer of {} inputs was given {}", weight.inputs, x.width).into());
        }
        let mut out = self.spares.take(x.tokens(), weight.outputs)?;
        match weight.dtype {
            Dtype::Bf16 => self.multiply::<bf16>(x.values(), weight, out.values_mut()),
            Dtype::F16 => self.multiply::<f16>(x.values(), weight, out.values_mut()),
            Dtype::F32 => self.multiply::<f32>(x.values(), weight, out.values_mut()),
        }?;
        if let Some(bias) = bias {
            for row in out.values_mut().chunks_exact_mut(weight.outputs) {
                row.iter_mut().zip(bias).for_each(|(value, bias)| *value += bias);
            }
        }
        Ok(out)
    }

    fn multiply<W: Weight>(&mut self, x: &[f32], weight: &Matrix, out: &mut [f32]) -> Result<()> {
        let Matrix { outputs, inputs, .. } = *weight;
        let (level, lines) = (self.level, self.matrices.lines::<W>(weight));
        let runs = (outputs * inputs).div_ceil(JOB_WEIGHTS).next_multiple_of(self.pool.threads());
        let strips = outputs.div_ceil(STRIP).div_ceil(runs);
        let runs = lines.chunks(strips * inputs);

        // A job's output is a piece of each row of its band. Listing them job by job makes it a slice.
        let mut pieces = reserve(runs.len() * x.len() / inputs)?;
        for band in out.chunks_mut(BAND * outputs) {
            let mut rows: Vec<_> =
                band.chunks_exact_mut(outputs).map(|row| row.chunks_mut(strips * STRIP)).collect();
            for _ in 0..runs.len() {
                pieces.extend(rows.iter_mut().filter_map(Iterator::next));
            }
        }
        let jobs =
            x.chunks(BAND * inputs).zip(pieces.chunks_mut(BAND * runs.len())).flat_map(|(x, pieces)| {
                runs.clone()
                    .zip(pieces.chunks_exact_mut(x.len() / inputs))
                    .map(move |(run, out)| (x, run, out))
            });
        self.pool
            .for_each(jobs, |_, (x, run, out)| dispatch!(level, simd => multiply_run(simd, x, run, out)));
        Ok(())
    }
}

/// One tile's pass over a strip.
#[derive(Clone, Copy)]
struct Pass<'a, W> {
    strip: &'a [Line<W>],
    /// The strip's first output, in the job's pieces.
    column: usize,
    /// The passes over a strip share out the prefetch of the next, so that memory is never idle.
    /// This is where this pass's share begins, and the bytes of it for each input.
    ahead: (*const u8, usize),
}

#[inline(always)]
fn multiply_run<S: Simd, W: Weight>(simd: S, x: &[f32], run: &[Line<W>], out: &mut [&mut [f32]]) {
    let inputs = x.len() / out.len();
    // Sixteen sums of AVX-512, or twelve of AVX2, leave registers for their operands.
    let tiles = out.len().div_ceil(if is_wide::<S>() { WIDE_ROWS } else { 6 });
    // Tiles of even height: a last one of a row or two would leave the multipliers idle.
    let (height, share) = (out.len().div_ceil(tiles), size_of::<Line<W>>().div_ceil(tiles));
    for (index, strip) in run.chunks_exact(inputs).enumerate() {
        let next = strip.as_ptr_range().end.cast::<u8>();
        for (tile, (x, out)) in x.chunks(height * inputs).zip(out.chunks_mut(height)).enumerate() {
            let ahead = (next.wrapping_add(tile * share * inputs), share);
            let kernel = match out.len() {
                // Few rows take both panels at once, to have enough independent chains.
                1 => multiply_tile::<S, W, 1, 2>,
                2 => multiply_tile::<S, W, 2, 2>,
                // Only the branch that a constant condition takes is compiled.
                rows => {
                    if const { is_wide::<S>() } {
                        match rows {
                            3 => multiply_tile::<S, W, 3, 2>,
                            4 => multiply_tile::<S, W, 4, 2>,
                            5 => multiply_tile::<S, W, 5, 2>,
                            6 => multiply_tile::<S, W, 6, 2>,
                            7 => multiply_tile::<S, W, 7, 2>,
                            _ => multiply_tile::<S, W, WIDE_ROWS, 2>,
                        }
                    } else {
                        match rows {
                            3 => multiply_tile::<S, W, 3, 1>,
                            4 => multiply_tile::<S, W, 4, 1>,
                            5 => multiply_tile::<S, W, 5, 1>,
                            _ => multiply_tile::<S, W, 6, 1>,
                        }
                    }
                }
            };
            let column = index * STRIP;
            if column + STRIP <= out[0].len() {
                kernel(simd, x, Pass { strip, column, ahead }, out);
            } else {
                // The matrix ends inside this strip.
                let mut whole = [[0.0; STRIP]; WIDE_ROWS];
                kernel(
                    simd,
                    x,
                    Pass { strip, column: 0, ahead },
                    &mut whole.each_mut().map(|row| &mut row[..]),
                );
                for (out, whole) in out.iter_mut().zip(whole) {
                    out[column..].iter_mut().zip(whole).for_each(|(out, sum)| *out = sum);
                }
            }
        }
    }
}

/// Writes a whole strip to each of the first `ROWS` of `out`.
fn multiply_tile<S: Simd, W: Weight, const ROWS: usize, const PANELS: usize>(
    simd: S,
    x: &[f32],
    Pass { strip, column, ahead: (mut ahead, share) }: Pass<'_, W>,
    out: &mut [&mut [f32]],
) {
    let inputs = strip.len();
    let rows: [_; ROWS] = std::array::from_fn(|row| &x[row * inputs..][..inputs]);
    let step = (share * PANELS).div_ceil(2);
    for first in (0..2).step_by(PANELS) {
        simd.vectorize(
            #[inline(always)]
            || {
                let (strip, mut ahead) = (&strip[..inputs], ahead);
                // Stores that miss the cache would hold up the next tile.
                for out in &out[..ROWS] {
                    for offset in [0, PANEL, STRIP - 1] {
                        prefetch(simd, out.as_ptr().wrapping_add(column + offset).cast());
                    }
                }
                let tile = tile::accumulate::<S, ROWS, PANELS>(
                    simd,
                    tile::zeros(simd),
                    rows,
                    inputs,
                    #[inline(always)]
                    |input, panel| {
                        if panel == 0 {
                            prefetch(simd, ahead);
                            ahead = ahead.wrapping_add(step);
                        }
                        W::widen(simd, &strip[input][if PANELS == 2 { panel } else { first % 2 }])
                    },
                );
                for (sums, out) in tile.iter().zip(&mut out[..ROWS]) {
                    let out = &mut out[column + first * PANEL..][..PANELS * PANEL];
                    for (sums, out) in sums.iter().zip(out.as_chunks_mut().0) {
                        sums.store_array(out);
                    }
                }
            },
        );
        ahead = ahead.wrapping_add(step * inputs);
    }
}
