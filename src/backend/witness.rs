//! What is kept of a raw row, to compare it with another. `csrc/row_checks.cuh` is the device's copy.
//!
//! All of it comes from the row's *probes*: the logits of 64 ids that are spread evenly over the vocabulary.

use crate::logits::Row;
use crate::rules::request::Fingerprint;

pub(super) const PROBES: usize = 64;
/// Logits this far from zero, or further, are taken for an engine's masks.
const MASKED: f32 = 1024.0;
/// Probes are summed as integers, in so many steps to a logit, so that every backend has the same sum.
const STEPS: f32 = 1024.0;
/// The probes that must be unmasked, and unlike the one before, for two rows not to share a fingerprint by chance.
const TELLING: u32 = 16;
/// What each probe's bits are mixed with.
const KEYS: [u32; PROBES] = {
    let (mut keys, mut probe) = ([0; PROBES], 0);
    while probe < PROBES {
        keys[probe] = (2 * probe as u32 + 1).wrapping_mul(0x9E37_79B9);
        probe += 1;
    }
    keys
};

pub(super) struct Probes {
    /// Each is [`sound`].
    pub values: [f32; PROBES],
    pub fingerprint: Fingerprint,
}

impl Probes {
    pub fn id(probe: usize, vocab_size: usize) -> usize {
        (2 * probe + 1) * vocab_size / (2 * PROBES)
    }

    /// How many lie before `id`.
    pub fn before(id: usize, vocab_size: usize) -> usize {
        (2 * PROBES * id + vocab_size - 1) / (2 * vocab_size)
    }

    pub fn of(row: Row<'_>) -> Self {
        Self::new(row.gather(std::array::from_fn(|probe| Self::id(probe, row.len()))))
    }

    pub fn new(values: [f32; PROBES]) -> Self {
        let values = values.map(sound);
        // Each loop is simple enough for the compiler to run it on vectors.
        let (mut hash, mut changes) = (0u64, 0);
        for (value, key) in values.iter().zip(KEYS) {
            let bits = value.to_bits();
            hash = hash.wrapping_add(
                u64::from(bits ^ key) * u64::from(bits.rotate_left(16).wrapping_add(key.rotate_left(13))),
            );
        }
        for (&value, &before) in values[1..].iter().zip(&values) {
            changes += u32::from(is_plain(value) & (value != before));
        }
        Self { values, fingerprint: Fingerprint::new(hash, changes >= TELLING) }
    }

    pub fn witness(&self, logit: f32) -> Witness {
        let steps = |&value: &f32| if is_plain(value) { (value * STEPS) as i32 } else { 0 };
        Witness {
            fingerprint: self.fingerprint,
            logit: sound(logit),
            probe_sum: self.values.iter().map(steps).sum(),
        }
    }
}

/// -inf for NaN and +inf, and +0 for -0.
#[inline(always)]
pub(super) fn sound(value: f32) -> f32 {
    if value < f32::INFINITY { value + 0.0 } else { f32::NEG_INFINITY }
}

#[inline(always)]
fn is_plain(value: f32) -> bool {
    value.abs() < MASKED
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
