//! What the operator decides, for every request of a sampler.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::degenerate::DegenerateTokens;
use super::thinking::ThinkingMarkers;
use crate::base::limits::{MAX_LOGPROBS, MAX_SEQ_LEN, MAX_SLOTS, MAX_STOP_IDS, MAX_THREADS, MAX_VOCAB_SIZE};
use crate::base::{Error, Result, TokenId, check_count, check_ids, check_range};

/// What a corrupt row does to its request: one with NaN or +inf, or one that fails a
/// [row check](SamplerConfig::row_checks). No request can choose this.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum NanPolicy {
    /// The request fails, and the row yields no token.
    #[default]
    Fail,
    /// The row is counted and the request marked corrupted, but it goes on, with any NaN or +inf as
    /// -inf.
    Observe,
}

/// The settings of a [`Sampler`](crate::Sampler). They are checked when it is built.
///
/// ```
/// use logitguard::{Sampler, SamplerConfig};
///
/// let config = SamplerConfig::new(32_000).with_eos_token_ids([2]).with_max_seq_len(4096).with_max_slots(64);
/// assert_eq!(Sampler::cpu(config)?.free_slots(), 64);
/// # Ok::<(), logitguard::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SamplerConfig {
    vocab_size: usize,
    max_seq_len: usize,
    max_slots: usize,
    max_rows: Option<usize>,
    max_logprobs: usize,
    max_kept: usize,
    threads: usize,
    nan_policy: NanPolicy,
    eos_token_ids: Vec<TokenId>,
    degenerate_tokens: DegenerateTokens,
    degenerate_pinned: bool,
    keep_faulted_rows: bool,
    row_checks: bool,
    zero_token_ids: Arc<[TokenId]>,
    thinking_markers: Option<ThinkingMarkers>,
}

impl SamplerConfig {
    /// `vocab_size` counts the ids that may be drawn. Rows may be wider; the rest is never read.
    pub fn new(vocab_size: usize) -> Self {
        Self {
            vocab_size,
            max_seq_len: MAX_SEQ_LEN,
            max_slots: 1024,
            max_rows: None,
            max_logprobs: 20,
            max_kept: 4096,
            threads: 1,
            nan_policy: NanPolicy::Fail,
            eos_token_ids: Vec::new(),
            degenerate_tokens: DegenerateTokens::default(),
            degenerate_pinned: false,
            keep_faulted_rows: false,
            row_checks: false,
            zero_token_ids: Arc::default(),
            thinking_markers: None,
        }
    }

    settings! {
        /// The context: prompt and output together. Default: [`MAX_SEQ_LEN`].
        max_seq_len, with_max_seq_len: usize;
        /// Requests that can be admitted at once. Default: 1,024.
        max_slots, with_max_slots: usize;
        /// The most `logprobs` that a request may ask for. Default: 20.
        max_logprobs, with_max_logprobs: usize;
        /// The largest set that `return_kept` returns; a larger one is [`Fault::TooManyKept`](crate::Fault). Each
        /// row that asks gets room for this many ids, or for its `top_k`. Default: 4,096.
        max_kept, with_max_kept: usize;
        /// Threads that share the rows of a step, the caller's included. Default: 1, which starts
        /// none.
        threads, with_threads: usize;
        /// What a corrupt row does to its request. Default: it fails.
        nan_policy, with_nan_policy: NanPolicy;
        /// Whether degenerate runs fail even a request that sets `ignore_eos`. Default: no.
        degenerate_pinned, with_degenerate_pinned: bool;
        /// Whether a step copies a faulted row aside, as an [`Incident`](crate::Incident). A device keeps
        /// four in a step at most, and the wait for such a step waits for the stream. Default: no.
        keep_faulted_rows, with_keep_faulted_rows: bool;
        /// Whether a raw row also counts as corrupt if it is [flat](crate::Fault::FlatLogits),
        /// [dead](crate::Fault::DeadLogits) or [stale](crate::Fault::StaleLogits). A vocabulary under 64 is never
        /// checked. Default: no.
        row_checks, with_row_checks: bool;
    }

    /// Declares ids whose logit is always exactly 0, because their row of the output layer is all zeros. They do not
    /// count toward [`DeadLogits`](crate::Fault::DeadLogits). Default: none.
    #[must_use]
    pub fn with_zero_token_ids(mut self, ids: impl IntoIterator<Item = TokenId>) -> Self {
        self.zero_token_ids = BTreeSet::from_iter(ids).into_iter().collect();
        self
    }

    /// Sets the most rows in one step on a device, drafts and idle rows included. It sizes the
    /// workspace there; the host backends have no such limit. Default: `max_slots`, and at least 1,024.
    #[must_use]
    pub fn with_max_rows(mut self, max_rows: usize) -> Self {
        self.max_rows = Some(max_rows);
        self
    }

    /// The most rows in one step on a device.
    pub fn max_rows(&self) -> usize {
        self.max_rows.unwrap_or(self.max_slots.max(1024))
    }

    /// Sets the ids that end a sequence. Default: none.
    #[must_use]
    pub fn with_eos_token_ids(mut self, ids: impl IntoIterator<Item = TokenId>) -> Self {
        self.eos_token_ids = ids.into_iter().collect();
        self
    }

    /// Sets the tokens whose repetition fails a request. Default: none.
    #[must_use]
    pub fn with_degenerate_tokens(mut self, tokens: DegenerateTokens) -> Self {
        self.degenerate_tokens = tokens;
        self
    }

    /// Sets how the model marks its thinking blocks. Default: none, and thinking parameters are refused.
    #[must_use]
    pub fn with_thinking_markers(mut self, markers: impl Into<Option<ThinkingMarkers>>) -> Self {
        self.thinking_markers = markers.into();
        self
    }

    /// How the model marks its thinking blocks.
    pub fn thinking_markers(&self) -> Option<&ThinkingMarkers> {
        self.thinking_markers.as_ref()
    }

    getters! {
        /// The number of ids that may be drawn.
        vocab_size: usize;
        /// The ids that end a sequence.
        ref eos_token_ids: &[TokenId];
        /// The tokens whose repetition fails a request.
        ref degenerate_tokens: &DegenerateTokens;
        /// The ids whose logit is always 0, in ascending order.
        ref zero_token_ids: &[TokenId];
    }

    /// The tokens whose repetition fails a request with this `ignore_eos`.
    pub(crate) fn guarded_ids(&self, ignore_eos: bool) -> &[TokenId] {
        if ignore_eos && !self.degenerate_pinned { &[] } else { self.degenerate_tokens.token_ids() }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        check_range("vocab_size", self.vocab_size, 1..=MAX_VOCAB_SIZE)?;
        check_range("max_seq_len", self.max_seq_len, 1..=MAX_SEQ_LEN)?;
        check_range("max_slots", self.max_slots, 1..=MAX_SLOTS)?;
        check_range("max_rows", self.max_rows(), 1..=MAX_SLOTS)?;
        check_range("max_logprobs", self.max_logprobs, 0..=MAX_LOGPROBS)?;
        check_range("max_kept", self.max_kept, 1..=MAX_VOCAB_SIZE)?;
        check_range("threads", self.threads, 1..=MAX_THREADS)?;
        check_count("eos_token_ids", self.eos_token_ids.len(), MAX_STOP_IDS)?;
        check_ids("eos_token_ids", &self.eos_token_ids, self.vocab_size)?;
        check_ids("zero_token_ids", self.zero_token_ids(), self.vocab_size)?;
        self.thinking_markers.iter().try_for_each(|markers| markers.validate(self.vocab_size))?;
        check_ids("degenerate token_ids", self.degenerate_tokens.token_ids(), self.vocab_size)
    }

    pub(crate) fn check_prompt(&self, prompt: &[TokenId]) -> Result<()> {
        self.check_prompt_len(prompt.len())?;
        check_ids("prompt", prompt, self.vocab_size)
    }

    pub(crate) fn check_prompt_len(&self, tokens: usize) -> Result<()> {
        if tokens >= self.max_seq_len {
            return Err(Error::PromptTooLong { tokens, max_seq_len: self.max_seq_len });
        }
        Ok(())
    }
}
