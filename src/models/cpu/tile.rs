//! The one matrix kernel: a few rows of activations times a few panels of [`PANEL`] outputs.
//!
//! A *panel* is the weights of 16 outputs, stored input by input, so a vector lane is one output and no sum
//! crosses lanes. Each output is a single *chain* of fused multiply-adds in input order, whatever the tile's
//! shape: batching cannot change its rounding.

use fearless_simd::f32x16;
use fearless_simd::prelude::*;

use crate::base::simd::fma;

pub(super) const PANEL: usize = 16;

pub(super) type Sums<S, const ROWS: usize, const PANELS: usize> = [[f32x16<S>; PANELS]; ROWS];

/// Adds the first `inputs` of `rows`, times `weights(input, panel)`, to `sums`.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant bounds unroll, and the sums stay in registers")]
pub(super) fn accumulate<S: Simd, const ROWS: usize, const PANELS: usize>(
    simd: S,
    mut sums: Sums<S, ROWS, PANELS>,
    mut rows: [&[f32]; ROWS],
    inputs: usize,
    mut weights: impl FnMut(usize, usize) -> f32x16<S>,
) -> Sums<S, ROWS, PANELS> {
    // Equal lengths let the compiler drop the bounds checks below.
    for row in 0..ROWS {
        rows[row] = &rows[row][..inputs];
    }
    for input in 0..inputs {
        for panel in 0..PANELS {
            let weights = weights(input, panel);
            for row in 0..ROWS {
                sums[row][panel] =
                    fma(simd, f32x16::splat(simd, rows[row][input]), weights, sums[row][panel]);
            }
        }
    }
    sums
}

#[inline(always)]
pub(super) fn zeros<S: Simd, const ROWS: usize, const PANELS: usize>(simd: S) -> Sums<S, ROWS, PANELS> {
    [[f32x16::splat(simd, 0.0); PANELS]; ROWS]
}

/// Fills `out` from the lanes, starting at lane `first`.
#[inline(always)]
pub(super) fn store<S: Simd>(lanes: f32x16<S>, first: usize, out: &mut [f32]) {
    match out.len() {
        PANEL => lanes.store_slice(out),
        len => out.copy_from_slice(&lanes.to_array()[first..][..len]),
    }
}
