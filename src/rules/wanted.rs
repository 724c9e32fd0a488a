//! What a request wants to know of each row besides its token.

use super::config::SamplerConfig;
use super::params::{FilterName, LogprobsMode, SamplingParams};
use crate::base::TokenId;

#[derive(Clone, Copy, Default)]
pub(crate) struct Wanted<'a> {
    /// The token's logprob and rank, and this many of the best tokens.
    pub top: Option<usize>,
    pub token_ids: &'a [TokenId],
    /// Of both those.
    pub mode: LogprobsMode,
    pub entropy: bool,
    /// The kept set, which must not be larger than this.
    pub kept: Option<usize>,
}

impl<'a> Wanted<'a> {
    pub fn new(params: &'a SamplingParams, config: &SamplerConfig) -> Self {
        // A top_k that always applies bounds the set, so a result needs no more room than that.
        let applies = || params.samplers().contains(&FilterName::TopK) && params.thinking_params().is_none();
        let top_k =
            || usize::try_from(params.top_k()).ok().filter(|&k| k > 0 && applies()).unwrap_or(usize::MAX);
        Self {
            top: params.logprobs(),
            token_ids: params.logprob_token_ids(),
            mode: params.logprobs_mode(),
            entropy: params.return_entropy(),
            kept: params.return_kept().then(|| top_k().min(config.max_kept()).min(config.vocab_size())),
        }
    }

    /// For a row that is scored.
    pub fn score(top: usize) -> Self {
        Self { top: Some(top), ..Self::default() }
    }

    pub fn has_logprobs(&self, mode: LogprobsMode) -> bool {
        self.mode == mode && (self.top.is_some() || !self.token_ids.is_empty())
    }

    pub fn has_details(&self) -> bool {
        self.entropy || self.kept.is_some() || !self.token_ids.is_empty()
    }

    /// Whether the softmax of the raw row is needed.
    pub fn weighs_raw(&self) -> bool {
        self.entropy || self.has_logprobs(LogprobsMode::Raw)
    }
}
