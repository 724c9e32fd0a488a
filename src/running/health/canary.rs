//! The canary: a known-answer test for the model and its device.

use crate::backend::logprobs::Logprobs;
use crate::base::{Error, Result, TokenId, check_range};
use crate::sampling::sampler::Score;

/// What a canary showed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CanaryResult {
    /// Every logprob matched the record.
    Passed,
    /// One did not, or a row was corrupt.
    Failed(String),
    /// It could not run. That counts neither way, since its neighbours in the batch may be the cause.
    Inconclusive,
}

/// A generation with the raw logprob of each token. Scoring it again takes one short prefill, and
/// shows finite drift that no scan for NaN can see.
#[derive(Clone, Debug, PartialEq)]
pub struct Canary {
    /// The prompt, then the output.
    tokens: Vec<TokenId>,
    logprobs: Vec<f32>,
    tolerance: f32,
}

impl Canary {
    /// Records `output`, each token with its raw logprob. A `tolerance` of 0 asks for an exact match.
    ///
    /// # Errors
    /// [`Error::Invalid`] for an empty prompt or output, or a tolerance that is negative or not finite.
    pub fn new(prompt: &[TokenId], output: &[(TokenId, f32)], tolerance: f32) -> Result<Self> {
        check_range("tolerance", tolerance, 0.0..=f32::MAX)?;
        if prompt.is_empty() || output.is_empty() {
            return Err(Error::invalid("canary", "no tokens", "a prompt and an output"));
        }
        let tokens = prompt.iter().copied().chain(output.iter().map(|&(token, _)| token)).collect();
        Ok(Self { tokens, logprobs: output.iter().map(|&(_, logprob)| logprob).collect(), tolerance })
    }

    /// The tokens to run through the model, from position 0.
    pub fn input(&self) -> &[TokenId] {
        &self.tokens[..self.tokens.len() - 1]
    }

    /// The tokens to score, one against each of the last rows of [`input`](Self::input).
    pub fn scored(&self) -> &[TokenId] {
        &self.tokens[self.tokens.len() - self.logprobs.len()..]
    }

    /// Holds the scores of [`scored`](Self::scored) to the record. A corrupt row fails under either
    /// NaN policy.
    #[must_use]
    pub fn judge(&self, scores: &[Score]) -> CanaryResult {
        if scores.len() != self.logprobs.len() {
            return CanaryResult::Inconclusive;
        }
        for (index, (score, &recorded)) in scores.iter().zip(&self.logprobs).enumerate() {
            let finding = match score.corruption().map_or(score.logprobs(), Err).map(Logprobs::logprob) {
                Err(fault) => fault.to_string(),
                Ok(logprob) if (logprob - recorded).abs() <= self.tolerance => continue,
                Ok(logprob) => format!("the logprob is {logprob}, and was {recorded}"),
            };
            return CanaryResult::Failed(format!("at token {index} of the canary, {finding}"));
        }
        CanaryResult::Passed
    }
}
