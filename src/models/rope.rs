//! The angles of rotary position embeddings.

use std::f64::consts::TAU;

/// Llama 3's stretch of the context: a pair that turns fewer than `low` times over the trained
/// context is slowed by `factor`, one that turns more than `high` times is kept, and those between
/// are blended.
#[derive(Clone, Copy)]
pub(super) struct Llama3Scaling {
    pub factor: f64,
    pub low: f64,
    pub high: f64,
    pub trained_context: f64,
}

#[derive(Clone, Debug)]
pub(super) struct Rope {
    /// Radians per position, for each pair of a head's values.
    frequencies: Vec<f32>,
}

impl Rope {
    pub fn new(head_dim: usize, theta: f64, scaling: Option<Llama3Scaling>) -> Self {
        let frequency = |pair: usize| {
            let plain = theta.powf(-2.0 * pair as f64 / head_dim as f64);
            let Some(Llama3Scaling { factor, low, high, trained_context }) = scaling else { return plain };
            let kept = ((trained_context * plain / TAU - low) / (high - low)).clamp(0.0, 1.0);
            kept * plain + (1.0 - kept) * plain / factor
        };
        Self { frequencies: (0..head_dim / 2).map(|pair| frequency(pair) as f32).collect() }
    }

    /// A row for each position: its cosines, then its sines. They are computed for each step, since
    /// a table of the whole context can be larger than a small model.
    pub fn angles(&self, positions: impl Iterator<Item = usize>) -> Vec<f32> {
        let mut rows = Vec::new();
        for position in positions {
            // The product is rounded to f32, as it was in training.
            let angles = self.frequencies.iter().map(|frequency| f64::from(position as f32 * frequency));
            rows.extend(angles.clone().map(|angle| angle.cos() as f32));
            rows.extend(angles.map(|angle| angle.sin() as f32));
        }
        rows
    }
}
