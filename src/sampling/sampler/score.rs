//! The logprobs of given tokens.

use std::sync::Arc;

use super::outcome::Record;
use super::{Sampler, Step};
use crate::backend::logprobs::Logprobs;
use crate::backend::plan::SpanResult;
use crate::base::{Result, TokenId};
use crate::logits::Logits;
use crate::rules::end::{End, Fault};

/// What a step found for one scored row. See [`Step::with_scored`].
#[derive(Clone)]
pub struct Score {
    pub(super) record: Arc<Record>,
    pub(super) index: usize,
}

impl Score {
    fn result(&self) -> &SpanResult {
        &self.record.wait().spans[self.index]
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

    /// NaN logits in the row.
    pub fn nan_count(&self) -> usize {
        self.result().nan_count
    }

    /// Whether the row held NaN or +inf.
    pub fn is_corrupted(&self) -> bool {
        self.result().corrupted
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

impl Sampler {
    /// Scores `tokens[i]` against row `i`, with the `top` best tokens of each row, and waits for the
    /// result. For prompt logprobs, pass the rows of a prompt's positions and the tokens that follow them.
    ///
    /// ```
    /// # use logitguard::{Logits, Sampler, SamplerConfig};
    /// let scores = Sampler::cpu(SamplerConfig::new(3))?.score(Logits::new(&[0.0, 2.0, 1.0], 3)?, &[2], 0)?;
    /// assert_eq!(scores[0].logprobs().unwrap().rank(), 2);
    /// # Ok::<(), logitguard::Error>(())
    /// ```
    ///
    /// # Errors
    /// As [`submit`](Self::submit) and [`wait`](Self::wait).
    pub fn score(&mut self, logits: Logits<'_>, tokens: &[TokenId], top: usize) -> Result<Vec<Score>> {
        let (owners, scored) =
            (vec![None; tokens.len()], tokens.iter().copied().enumerate().collect::<Vec<_>>());
        let ticket = self.submit(logits, Step::sparse(&owners).with_scored(&scored, top))?;
        Ok(self.wait(ticket)?.scores().collect())
    }
}
