//! Generated logits. They use no libm, so every machine generates the same.

use logitguard::half::{bf16, f16};
use logitguard::{Dtype, Logits, TokenId};

use crate::splitmix::Rng;

pub const DTYPES: [Dtype; 3] = [Dtype::F32, Dtype::Bf16, Dtype::F16];

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    /// A bell curve, and a few likely tokens far above it. Some have ids below 16, which the tests' biases,
    /// penalties and bad words aim at.
    Realistic,
    Constant,
    Ascending,
    Descending,
    TenValued,
    /// Nearly equal values, and one far outlier.
    NarrowBand,
    /// Zeros of both signs, denormals, the largest floats and -inf.
    Extreme,
    SomeNan,
    AllNan,
    OneInfinity,
    AllNegativeInfinity,
}

impl Kind {
    pub const CLEAN: [Self; 7] = [
        Self::Realistic,
        Self::Constant,
        Self::Ascending,
        Self::Descending,
        Self::TenValued,
        Self::NarrowBand,
        Self::Extreme,
    ];
    pub const FAULTY: [Self; 4] = [Self::SomeNan, Self::AllNan, Self::OneInfinity, Self::AllNegativeInfinity];

    pub fn row(self, width: usize, rng: &mut Rng) -> Vec<f32> {
        const EXTREMES: [f32; 8] = [0.0, -0.0, 1e-45, -1e-40, 6e-8, f32::MAX, f32::MIN, f32::NEG_INFINITY];
        let special = rng.below(width);
        let value = |id: usize| match self {
            Self::Constant => -2.5,
            Self::Ascending => 20.0 * id as f32 / width as f32,
            Self::Descending => -20.0 * id as f32 / width as f32,
            Self::TenValued => rng.below(10) as f32,
            Self::NarrowBand if id == special => 12.0,
            Self::NarrowBand => 3.0 + 1e-3 * rng.unit(),
            Self::Extreme => EXTREMES[rng.below(EXTREMES.len())],
            Self::AllNan => f32::NAN,
            Self::AllNegativeInfinity => f32::NEG_INFINITY,
            // The last element is the likeliest to be missed, and a negative NaN to be misread.
            Self::SomeNan if id == width - 1 || rng.below(200) == 0 => [f32::NAN, -f32::NAN][id % 2],
            Self::OneInfinity if id == special => f32::INFINITY,
            _ if rng.below(if id < 16 { 3 } else { width / 16 + 1 }) == 0 => 13.0 + 5.0 * rng.unit(),
            _ => 4.0 * (rng.unit() + rng.unit() + rng.unit()) - 6.0,
        };
        (0..width).map(value).collect()
    }
}

/// A row that `token` wins, or for `None` one with a NaN.
pub fn won_by(token: Option<TokenId>, width: usize) -> Vec<f32> {
    let mut row = vec![0.0; width];
    row[token.unwrap_or(0) as usize] = if token.is_some() { 50.0 } else { f32::NAN };
    row
}

/// Rows of logits. The padding between them is NaN, so that a backend which reads it is caught.
pub struct Matrix {
    pub bytes: Vec<u8>,
    pub dtype: Dtype,
    pub rows: usize,
    pub width: usize,
    pub stride: usize,
}

impl Matrix {
    /// There is at least one row, and all are equally wide.
    pub fn new(rows: &[Vec<f32>], dtype: Dtype, padding: usize) -> Self {
        let mut bytes = Vec::new();
        for value in rows.join(&vec![f32::NAN; padding][..]) {
            // The largest floats must stay finite in the narrow types.
            let within = |most: f32| if value.is_finite() { value.clamp(-most, most) } else { value };
            match dtype {
                Dtype::F16 => bytes.extend(f16::from_f32(within(f16::MAX.to_f32())).to_ne_bytes()),
                Dtype::Bf16 => bytes.extend(bf16::from_f32(within(bf16::MAX.to_f32())).to_ne_bytes()),
                _ => bytes.extend(value.to_ne_bytes()),
            }
        }
        let width = rows[0].len();
        Self { bytes, dtype, rows: rows.len(), width, stride: width + padding }
    }

    pub fn logits(&self) -> logitguard::Result<Logits<'_>> {
        Logits::from_bytes(&self.bytes, self.dtype, self.rows, self.stride)?.with_width(self.width)
    }
}

impl std::fmt::Display for Matrix {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} x {} {:?}, stride {}", self.rows, self.width, self.dtype, self.stride)
    }
}
