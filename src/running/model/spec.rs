//! What is fixed before a model runs: its own facts, and the size of its cache.

use crate::base::{Error, Result, TokenId};
use crate::rules::config::SamplerConfig;
use crate::rules::degenerate::DegenerateTokens;
use crate::rules::thinking::ThinkingMarkers;

/// The facts about a model that sampling depends on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ModelSpec {
    vocab_size: usize,
    max_seq_len: usize,
    eos_token_ids: Vec<TokenId>,
    degenerate_tokens: DegenerateTokens,
    batch_invariant: bool,
    thinking_markers: Option<ThinkingMarkers>,
}

impl ModelSpec {
    /// `vocab_size` counts the ids that may be drawn; rows of logits may be wider. `max_seq_len` is
    /// the context, prompt and output together.
    pub fn new(vocab_size: usize, max_seq_len: usize) -> Self {
        Self {
            vocab_size,
            max_seq_len,
            eos_token_ids: Vec::new(),
            degenerate_tokens: DegenerateTokens::default(),
            batch_invariant: false,
            thinking_markers: None,
        }
    }

    /// Sets the ids that end a sequence.
    #[must_use]
    pub fn with_eos_token_ids(mut self, ids: impl IntoIterator<Item = TokenId>) -> Self {
        self.eos_token_ids = ids.into_iter().collect();
        self
    }

    /// Sets the tokens whose repetition fails a request.
    #[must_use]
    pub fn with_degenerate_tokens(mut self, tokens: DegenerateTokens) -> Self {
        self.degenerate_tokens = tokens;
        self
    }

    /// Sets how the model marks its thinking blocks.
    #[must_use]
    pub fn with_thinking_markers(mut self, markers: impl Into<Option<ThinkingMarkers>>) -> Self {
        self.thinking_markers = markers.into();
        self
    }

    /// How the model marks its thinking blocks, if it has any.
    pub fn thinking_markers(&self) -> Option<&ThinkingMarkers> {
        self.thinking_markers.as_ref()
    }

    /// Declares that a row of logits has the same bits alone, in any batch and under any prefill
    /// chunking. The canary must then match exactly. Default: no.
    #[must_use]
    pub fn with_batch_invariant(mut self, batch_invariant: bool) -> Self {
        self.batch_invariant = batch_invariant;
        self
    }

    /// Whether the model declares itself batch-invariant.
    pub fn is_batch_invariant(&self) -> bool {
        self.batch_invariant
    }

    /// Sampler settings with these facts filled in.
    pub fn sampler_config(&self) -> SamplerConfig {
        SamplerConfig::new(self.vocab_size)
            .with_max_seq_len(self.max_seq_len)
            .with_eos_token_ids(self.eos_token_ids.iter().copied())
            .with_degenerate_tokens(self.degenerate_tokens.clone())
            .with_thinking_markers(self.thinking_markers.clone())
    }

    getters! {
        /// The number of ids that may be drawn.
        vocab_size: usize;
        /// The context, prompt and output together.
        max_seq_len: usize;
        /// The ids that end a sequence.
        ref eos_token_ids: &[TokenId];
        /// The tokens whose repetition fails a request.
        ref degenerate_tokens: &DegenerateTokens;
    }
}

/// The size of a paged KV cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KvLayout {
    blocks: usize,
    block_size: usize,
}

impl KvLayout {
    /// A cache of `blocks` blocks with `block_size` positions each.
    ///
    /// # Errors
    /// [`Error::Invalid`] if either is zero, or the cache would hold 2^32 positions or more.
    pub fn new(blocks: usize, block_size: usize) -> Result<Self> {
        match blocks.checked_mul(block_size).map(u32::try_from) {
            Some(Ok(1..)) => Ok(Self { blocks, block_size }),
            _ => Err(Error::invalid(
                "KV cache size",
                format_args!("{blocks} blocks of {block_size} tokens"),
                format_args!("from 1 to {} tokens in all", u32::MAX),
            )),
        }
    }

    getters! {
        /// The number of blocks.
        blocks: usize;
        /// Positions in one block.
        block_size: usize;
    }

    /// Positions in the whole cache.
    pub fn tokens(&self) -> usize {
        self.blocks * self.block_size
    }
}
