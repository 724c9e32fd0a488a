//! The largest inputs that the library takes. Past them it refuses at once; below them no result
//! is approximate.
//!
//! ```
//! use logitguard::limits::MAX_VOCAB_SIZE;
//! use logitguard::{Error, Sampler, SamplerConfig};
//!
//! let refused = Sampler::cpu(SamplerConfig::new(MAX_VOCAB_SIZE + 1));
//! assert!(matches!(refused, Err(Error::Invalid { field: "vocab_size", .. })));
//! ```

/// Tokens in a vocabulary, and values in a top-k row. Integer weights of 2^40 then sum in 64 bits.
pub const MAX_VOCAB_SIZE: usize = 1 << 20;
/// Tokens in one sequence, prompt and output together.
pub const MAX_SEQ_LEN: usize = 1 << 30;
/// Slots in one sampler, and rows in one step on a device.
pub const MAX_SLOTS: usize = 1 << 20;
/// Threads in one sampler or model.
pub const MAX_THREADS: usize = 1024;
/// The highest limit that a sampler can be given for `logprobs`.
pub const MAX_LOGPROBS: usize = MAX_VOCAB_SIZE;
/// The `k` of a [`TopK`](crate::topk::TopK) call. The sampler's `top_k` has no limit.
pub const MAX_TOP_K: usize = 8192;
/// Entries in `logit_bias`.
pub const MAX_LOGIT_BIASES: usize = 4096;
/// Entries in `logprob_token_ids`.
pub const MAX_LOGPROB_TOKEN_IDS: usize = 1024;
/// Edits in one step, of all its rows together.
pub const MAX_EDITS: usize = 1 << 24;
/// Entries in each of `stop_token_ids`, the EOS ids and the declared degenerate tokens.
pub const MAX_STOP_IDS: usize = 1024;
/// Entries in each of `bad_words`, `stop_words` and `stop`.
pub const MAX_WORDS: usize = 4096;
/// Tokens in one bad word or stop word.
pub const MAX_WORD_TOKENS: usize = 1024;
/// Bytes in one stop string.
pub const MAX_STOP_BYTES: usize = 4096;
/// A degenerate run's length, and the pattern size and count of `repetition_detection`.
pub const MAX_RUN_LENGTH: usize = 1024;
/// Sequences of one request (`n`).
pub const MAX_CHOICES: usize = 1024;
/// Draft tokens that the engine proposes for one sequence in one step.
pub const MAX_DRAFT_TOKENS: usize = 64;
/// Token sequences in `dry_sequence_breakers`, those that its texts stand for included.
pub const MAX_BREAKERS: usize = MAX_VOCAB_SIZE;
/// Texts in `dry_sequence_breakers`.
pub const MAX_BREAKER_TEXTS: usize = 128;
/// Bytes in one of those texts.
pub const MAX_BREAKER_BYTES: usize = 60;
/// Tokens in one breaker, and in a thinking block's start marker or end marker.
pub const MAX_MARKER_TOKENS: usize = 64;
/// Tokens in the forced end of a thinking block.
pub const MAX_FORCED_TOKENS: usize = 256;
/// The ranks of a sharded sampler.
pub const MAX_RANKS: usize = 128;
