//! The engine's settings.

use std::sync::Arc;

use crate::base::limits::{MAX_DRAFT_TOKENS, MAX_SEQ_LEN, MAX_SLOTS};
use crate::base::{Result, check_range};
use crate::generating::text::Vocabulary;
use crate::running::health::HealthConfig;
use crate::running::model::KvLayout;

/// The settings of an [`Engine`](super::Engine). With a batch-invariant model none of them changes
/// a token, except that the KV cache caps the length of a sequence.
#[derive(Clone, Debug)]
pub struct EngineConfig {
    max_batch: usize,
    max_batch_tokens: usize,
    kv_tokens: usize,
    block_size: usize,
    draft_tokens: usize,
    overlap: bool,
    verify: bool,
    verify_share: f32,
    health: Option<HealthConfig>,
    pub(super) vocabulary: Option<Arc<Vocabulary>>,
}

impl Default for EngineConfig {
    fn default() -> Self {
        Self {
            max_batch: 16,
            max_batch_tokens: 512,
            kv_tokens: 16_384,
            block_size: 16,
            draft_tokens: 0,
            overlap: false,
            verify: false,
            verify_share: 0.0,
            health: Some(HealthConfig::new()),
            vocabulary: None,
        }
    }
}

impl EngineConfig {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    settings! {
        /// Sequences that run at once. Default: 16.
        max_batch, with_max_batch: usize;
        /// Tokens in one step; a longer prompt is prefilled in chunks. Default: 512.
        max_batch_tokens, with_max_batch_tokens: usize;
        /// The size of the KV cache, rounded up to whole blocks. When it runs out, the newest
        /// sequences are paused and later recomputed. Default: 16,384.
        kv_tokens, with_kv_tokens: usize;
        /// Positions in one block of the KV cache. Default: 16.
        block_size, with_block_size: usize;
        /// The most tokens to guess for a sequence in each step, by looking up its last few tokens
        /// in its own history, or with a [drafter](super::Engine::set_drafter). Default: 0.
        draft_tokens, with_draft_tokens: usize;
        /// Whether the next step is queued before the last one's results are read. On CUDA it gains most
        /// with a model that [takes device tokens](crate::model::Model::takes_device_tokens). Default: no.
        overlap, with_overlap: bool;
        /// Whether every request is [verified](super::Request::verify), whatever it asks for. Default: no.
        verify, with_verify: bool;
        /// The share of the other requests, from 0 to 1, that is audited after it has been answered. A mismatch then
        /// counts only toward health. Default: 0.
        verify_share, with_verify_share: f32;
        /// Warm-up and the canaries, which reserve a few KV blocks beyond `kv_tokens`, and at times borrow free
        /// ones. `None` does without them. Default: on.
        health, with_health: Option<HealthConfig> as impl Into<Option<HealthConfig>>;
    }

    /// Gives the engine the tokens' text. Without it results hold only ids, stop strings and DRY's breakers
    /// as texts are refused, and DRY has no breakers by default.
    #[must_use]
    pub fn with_vocabulary(mut self, vocabulary: Arc<Vocabulary>) -> Self {
        self.vocabulary = Some(vocabulary);
        self
    }

    /// Checks the settings, and returns the cache that they ask for.
    pub(super) fn kv_layout(&self) -> Result<KvLayout> {
        check_range("max_batch", self.max_batch, 1..=MAX_SLOTS)?;
        check_range("max_batch_tokens", self.max_batch_tokens, 1..=MAX_SEQ_LEN)?;
        check_range("kv_tokens", self.kv_tokens, 1..=MAX_SEQ_LEN)?;
        check_range("block_size", self.block_size, 1..=MAX_SEQ_LEN)?;
        check_range("draft_tokens", self.draft_tokens, 0..=MAX_DRAFT_TOKENS)?;
        check_range("verify_share", self.verify_share, 0.0..=1.0)?;
        KvLayout::new(self.kv_tokens.div_ceil(self.block_size), self.block_size)
    }
}
