//! The logprobs of given tokens.

use std::sync::Arc;

use super::results::SharedResults;
use crate::backend::logprobs::Logprobs;
use crate::backend::step::SpanResult;
use crate::backend::witness::Witness;
use crate::base::Result;
use crate::base::ranks::Ranks;
use crate::rules::end::{End, Fault};

/// What a step found for one scored row. See [`Step::with_scored`](super::Step::with_scored).
#[derive(Clone)]
pub struct Score {
    pub(super) shared: Arc<SharedResults>,
    pub(super) index: usize,
}

impl Score {
    fn result(&self) -> &SpanResult {
        &self.shared.wait().spans[self.index]
    }

    /// The raw logprob and the rank of the given token, and the best tokens of the row. A token whose
    /// logit is -inf has the logprob `f32::MIN`, and ranks after every finite one.
    ///
    /// # Errors
    /// The fault that sampling the row would have met.
    pub fn logprobs(&self) -> Result<&Logprobs, Fault> {
        match self.result().end {
            Some(End::Fault(fault)) => Err(fault),
            _ => self.result().logprobs().first().ok_or(Fault::Device),
        }
    }

    /// The row's witness for the given token, if the step [has them](super::Step::with_witnesses) and the row is no
    /// fault.
    pub fn witness(&self) -> Option<Witness> {
        self.result().witnesses.first().copied().filter(|_| self.shared.wait().has_witnesses)
    }

    /// NaN logits in the row.
    pub fn nan_count(&self) -> usize {
        self.result().nan_count
    }

    /// Whether the row held NaN or +inf, or failed a row check.
    pub fn is_corrupted(&self) -> bool {
        self.result().corrupted
    }

    /// As [`Outcome::corrupt_ranks`](super::Outcome::corrupt_ranks).
    pub fn corrupt_ranks(&self) -> Ranks {
        self.result().corrupt_ranks
    }

    /// What a corrupt row is as a fault, under either policy.
    pub(crate) fn corruption(&self) -> Option<Fault> {
        self.result().corrupt_rows.first()?.1.fault()
    }

    /// Whether the device's result was missing or refuted.
    pub(crate) fn is_device_fault(&self) -> bool {
        self.result().device_fault
    }
}

impl std::fmt::Debug for Score {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Score").field(&self.logprobs()).finish()
    }
}
