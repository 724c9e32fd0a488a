//! What is kept of a raw row, to compare it with another. `csrc/row_checks.cuh` is the device's copy.
//!
//! All of it comes from the row's *probes*: the logits of 64 ids that are spread evenly over the vocabulary.

use crate::base::TokenId;
use crate::logits::Row;
use crate::rules::request::Fingerprint;

pub(super) const PROBES: usize = 64;
/// Logits this far from zero, or further, are taken for an engine's masks.
const MASKED: f32 = 1024.0;
/// Probes are summed as integers, in so many steps to a logit, so that every backend has the same sum.
const STEPS: f32 = 1024.0;
/// The probes that must be unmasked, and unlike the one before, for two rows not to share a fingerprint by chance.
const TELLING: usize = 16;

pub(super) struct Probes {
    /// With -inf for NaN and +inf, and +0 for -0.
    pub values: [f32; PROBES],
    pub fingerprint: Fingerprint,
    sum: i32,
}

impl Probes {
    pub fn id(probe: usize, vocab_size: usize) -> usize {
        (2 * probe + 1) * vocab_size / (2 * PROBES)
    }

    pub fn of(row: Row<'_>) -> Self {
        let values = row.gather(std::array::from_fn(|probe| Self::id(probe, row.len()))).map(sound);
        let is_plain = |value: f32| value.abs() < MASKED;
        let hash = (0..).zip(values).fold(0u64, |hash, (probe, value)| hash.wrapping_add(mix(probe, value)));
        let changes = values.windows(2).filter(|pair| is_plain(pair[1]) & (pair[0] != pair[1])).count();
        let sum = values.iter().map(|&value| if is_plain(value) { (value * STEPS) as i32 } else { 0 }).sum();
        Self { values, fingerprint: Fingerprint::new(hash, changes >= TELLING), sum }
    }

    pub fn witness(&self, row: Row<'_>, token: TokenId) -> Witness {
        Witness { fingerprint: self.fingerprint, logit: sound(row.get(token as usize)), probe_sum: self.sum }
    }
}

fn sound(value: f32) -> f32 {
    if value < f32::INFINITY { value + 0.0 } else { f32::NEG_INFINITY }
}

fn mix(probe: u32, value: f32) -> u64 {
    let key = (2 * probe + 1).wrapping_mul(0x9E37_79B9);
    let bits = value.to_bits();
    u64::from(bits ^ key) * u64::from(bits.rotate_left(16).wrapping_add(key.rotate_left(13)))
}

/// Sixteen bytes about the raw row that gave a token, by which an [audit](crate::runner::Audit) knows that row
/// again. Every backend gives the same.
///
/// It covers the token's logit, and those of 64 ids spread over the vocabulary. It is not meant to be stored.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Witness {
    pub(super) fingerprint: Fingerprint,
    pub(super) logit: f32,
    pub(super) probe_sum: i32,
}

impl Witness {
    /// Whether two witnesses of one token show the same row. With a `tolerance` of 0, all that they cover must be
    /// equal. Otherwise the token's lead over the mean of the 64 logits may differ by that much.
    pub fn agrees(&self, other: &Self, tolerance: f32) -> bool {
        let lead = |it: &Self| it.logit.max(-MASKED) - it.probe_sum as f32 / (STEPS * PROBES as f32);
        self == other || tolerance > 0.0 && (lead(self) - lead(other)).abs() <= tolerance
    }
}
