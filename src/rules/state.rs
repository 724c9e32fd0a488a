//! All that a request is, apart from any sampler.

use std::hash::{BuildHasher, RandomState};

use super::config::SamplerConfig;
use super::end::End;
use super::params::SamplingParams;
use crate::base::TokenId;

/// A request's parameters, seed and history. [`Sampler::release`](crate::Sampler::release) gives
/// one and [`Sampler::resume`](crate::Sampler::resume) takes it, here or on another rank; the
/// request then draws the tokens that it would have drawn without the pause.
///
/// With the `serde` feature it serialises, with a format version, to text and binary formats.
///
/// ```
/// # use logitguard::{Sampler, SamplerConfig, SamplingParams};
/// let mut here = Sampler::cpu(SamplerConfig::new(8))?;
/// let slot = here.admit(&SamplingParams::new(), &[1, 2])?;
/// here.append(slot, &[3])?;
/// let paused = here.release(slot)?;
///
/// let mut there = Sampler::cpu(SamplerConfig::new(8))?;
/// let slot = there.resume(&paused)?;
/// let state = there.state(slot)?;
/// assert_eq!((state.prompt(), state.output(), state.seed()), (&[1, 2][..], &[3][..], paused.seed()));
/// # Ok::<(), logitguard::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct RequestState {
    /// The seed is always set.
    pub(crate) params: SamplingParams,
    pub(crate) child_index: u32,
    /// The prompt, then the output.
    pub(crate) tokens: Vec<TokenId>,
    /// The generation boundary.
    pub(crate) prompt_len: usize,
    pub(crate) nan_count: u64,
    pub(crate) corrupted: bool,
    pub(crate) end: Option<End>,
}

impl RequestState {
    /// A request that has generated nothing. A missing seed is picked at random, here.
    pub fn new(params: SamplingParams, prompt: &[TokenId]) -> Self {
        let seed = params.seed().unwrap_or_else(|| RandomState::new().hash_one(0));
        Self {
            params: params.with_seed(seed),
            child_index: 0,
            tokens: prompt.to_vec(),
            prompt_len: prompt.len(),
            nan_count: 0,
            corrupted: false,
            end: None,
        }
    }

    /// Replaces the output with tokens that were generated elsewhere. Stop rules do not judge them; for that,
    /// use [`with_checked_output`](Self::with_checked_output).
    #[must_use]
    pub fn with_output(mut self, output: &[TokenId]) -> Self {
        self.tokens.truncate(self.prompt_len);
        self.tokens.extend_from_slice(output);
        self.end = None;
        self
    }

    settings! {
        /// Which of a request's `n` sequences this is. Each index draws its own random words.
        child_index, with_child_index: u32;
    }

    getters! {
        /// The parameters, with the seed filled in.
        ref params: &SamplingParams;
        /// The prompt, then the output.
        ref tokens: &[TokenId];
        /// NaN logits in all the rows that were judged for this request.
        nan_count: u64;
        /// How the request ended, if it has.
        end: Option<End>;
    }

    /// The seed that was given or picked.
    pub fn seed(&self) -> u64 {
        self.params.seed().unwrap_or_default()
    }

    /// The original prompt. Its length is the generation boundary.
    pub fn prompt(&self) -> &[TokenId] {
        &self.tokens[..self.prompt_len]
    }

    /// The tokens generated so far, the one that ended the request included.
    pub fn output(&self) -> &[TokenId] {
        &self.tokens[self.prompt_len..]
    }

    /// Whether any of those rows held NaN or +inf, or failed a row check.
    pub fn is_corrupted(&self) -> bool {
        self.corrupted
    }

    /// Tokens that the length limits still allow.
    pub(crate) fn room(&self, config: &SamplerConfig) -> usize {
        let asked = self.params.max_tokens().unwrap_or(usize::MAX).saturating_sub(self.output().len());
        asked.min(config.max_seq_len().saturating_sub(self.tokens.len()))
    }
}
