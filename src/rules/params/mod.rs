//! What a request asks of the sampler.

#[cfg(feature = "serde")]
pub(crate) mod generation_config;
mod validate;
#[cfg(feature = "serde")]
mod wire;

use std::collections::BTreeMap;

use crate::base::TokenId;

/// The sampling parameters of one request, under vLLM's names. They are checked at admission.
///
/// ```
/// let params = logitguard::SamplingParams::new().with_temperature(0.8).with_top_k(50).with_seed(7);
/// assert_eq!(params.top_k(), 50);
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct SamplingParams {
    temperature: f32,
    top_k: i64,
    top_p: f32,
    min_p: f32,
    seed: Option<u64>,
    repetition_penalty: f32,
    frequency_penalty: f32,
    presence_penalty: f32,
    logit_bias: BTreeMap<TokenId, f32>,
    allowed_token_ids: Option<Vec<TokenId>>,
    bad_words: Vec<Vec<TokenId>>,
    logprobs: Option<usize>,
    logprobs_mode: LogprobsMode,
    max_tokens: Option<usize>,
    min_tokens: usize,
    ignore_eos: bool,
    stop_token_ids: Vec<TokenId>,
    stop_words: Vec<StopWord>,
    repetition_detection: Option<RepetitionDetection>,
}

/// Temperature 1, and everything else off.
impl Default for SamplingParams {
    fn default() -> Self {
        Self {
            temperature: 1.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            seed: None,
            repetition_penalty: 1.0,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
            logit_bias: BTreeMap::new(),
            allowed_token_ids: None,
            bad_words: Vec::new(),
            logprobs: None,
            logprobs_mode: LogprobsMode::Raw,
            max_tokens: None,
            min_tokens: 0,
            ignore_eos: false,
            stop_token_ids: Vec::new(),
            stop_words: Vec::new(),
            repetition_detection: None,
        }
    }
}

impl SamplingParams {
    /// Temperature 1, and everything else off.
    pub fn new() -> Self {
        Self::default()
    }

    /// Always takes the best token.
    pub fn greedy() -> Self {
        Self::new().with_temperature(0.0)
    }

    settings! {
        /// Divides the logits: from 0 to 1e6. Under 1e-6 the best token is taken.
        temperature, with_temperature: f32;
        /// Keeps exactly this many tokens. Off at 0, -1, or the vocabulary size and above.
        top_k, with_top_k: i64;
        /// Keeps the shortest ranked prefix that holds this share of what `min_p` and `top_k` left:
        /// from 0 to 1. Off at 1.
        top_p, with_top_p: f32;
        /// Keeps tokens at least this likely relative to the best: from 0 to 1. Off at 0.
        min_p, with_min_p: f32;
        /// Fixes the draws. Without one, admission picks a seed at random.
        seed, with_seed: Option<u64> as impl Into<Option<u64>>;
        /// Divides the positive logits, and multiplies the others, of tokens in the prompt or the
        /// output: above 0. Off at 1.
        repetition_penalty, with_repetition_penalty: f32;
        /// Subtracted once for each copy of a token in the output: from -2 to 2.
        frequency_penalty, with_frequency_penalty: f32;
        /// Subtracted once from every token in the output: from -2 to 2.
        presence_penalty, with_presence_penalty: f32;
        /// Asks for each sampled token's logprob and rank, and for this many of the best tokens.
        logprobs, with_logprobs: Option<usize> as impl Into<Option<usize>>;
        /// Which distribution the logprobs describe.
        logprobs_mode, with_logprobs_mode: LogprobsMode;
        /// The most tokens to generate: at least 1. Without it only the context limits the output.
        max_tokens, with_max_tokens: Option<usize> as impl Into<Option<usize>>;
        /// Tokens to generate before anything but a fault or a length limit can end the request.
        min_tokens, with_min_tokens: usize;
        /// Goes on past EOS, stop words and (unless the operator pins them) degenerate runs.
        ignore_eos, with_ignore_eos: bool;
        /// Ends the request when its output loops.
        repetition_detection, with_repetition_detection:
            Option<RepetitionDetection> as impl Into<Option<RepetitionDetection>>;
    }

    /// Adds a number from -100 to 100 to the logits of some tokens. Of two entries for one id, the
    /// later counts.
    #[must_use]
    pub fn with_logit_bias(mut self, bias: impl IntoIterator<Item = (TokenId, f32)>) -> Self {
        self.logit_bias = bias.into_iter().collect();
        self
    }

    /// The biases, in id order.
    pub fn logit_bias(&self) -> impl ExactSizeIterator<Item = (TokenId, f32)> {
        self.logit_bias.iter().map(|(&id, &bias)| (id, bias))
    }

    /// Forbids every other token. The list must not be empty.
    #[must_use]
    pub fn with_allowed_token_ids(mut self, ids: impl IntoIterator<Item = TokenId>) -> Self {
        self.allowed_token_ids = Some(ids.into_iter().collect());
        self
    }

    /// The only tokens allowed, if there is such a list.
    pub fn allowed_token_ids(&self) -> Option<&[TokenId]> {
        self.allowed_token_ids.as_deref()
    }

    /// Forbids token sequences: the last token of one is banned while the output ends in the rest.
    #[must_use]
    pub fn with_bad_words(mut self, words: impl IntoIterator<Item = impl Into<Vec<TokenId>>>) -> Self {
        self.bad_words = words.into_iter().map(Into::into).collect();
        self
    }

    /// The forbidden token sequences.
    pub fn bad_words(&self) -> &[Vec<TokenId>] {
        &self.bad_words
    }

    /// Ends the request at any of these tokens.
    #[must_use]
    pub fn with_stop_token_ids(mut self, ids: impl IntoIterator<Item = TokenId>) -> Self {
        self.stop_token_ids = ids.into_iter().collect();
        self
    }

    /// The tokens that end the request, besides EOS.
    pub fn stop_token_ids(&self) -> &[TokenId] {
        &self.stop_token_ids
    }

    /// Ends the request at any of these token sequences. On one token, the earlier in the list wins.
    #[must_use]
    pub fn with_stop_words(mut self, words: impl IntoIterator<Item = StopWord>) -> Self {
        self.stop_words = words.into_iter().collect();
        self
    }

    /// The token sequences that end the request.
    pub fn stop_words(&self) -> &[StopWord] {
        &self.stop_words
    }
}

/// The distribution that logprobs describe.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum LogprobsMode {
    /// The row as the model gave it.
    #[default]
    #[cfg_attr(feature = "serde", serde(alias = "raw_logprobs"))]
    Raw,
    /// What the token was drawn from: after masks, penalties, temperature and filters.
    #[cfg_attr(feature = "serde", serde(alias = "processed_logprobs"))]
    Processed,
}

/// Where a stop word may begin.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum StopScope {
    /// In the prompt or the output.
    #[default]
    Spanning,
    /// In the output only.
    GeneratedOnly,
}

/// A token sequence that ends a request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StopWord {
    token_ids: Vec<TokenId>,
    scope: StopScope,
}

impl StopWord {
    /// A word that may begin in the prompt.
    pub fn spanning(token_ids: impl Into<Vec<TokenId>>) -> Self {
        Self { token_ids: token_ids.into(), scope: StopScope::Spanning }
    }

    /// A word that must lie wholly in the output.
    pub fn generated_only(token_ids: impl Into<Vec<TokenId>>) -> Self {
        Self { token_ids: token_ids.into(), scope: StopScope::GeneratedOnly }
    }

    /// The tokens of the word.
    pub fn token_ids(&self) -> &[TokenId] {
        &self.token_ids
    }

    /// Where the word may begin.
    pub fn scope(&self) -> StopScope {
        self.scope
    }
}

/// Ends a request whose output ends in `min_count` copies of one pattern.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Serialize, serde::Deserialize),
    serde(default, deny_unknown_fields)
)]
pub struct RepetitionDetection {
    max_pattern_size: usize,
    min_pattern_size: usize,
    min_count: usize,
}

impl RepetitionDetection {
    /// Looks for at least two copies (`min_count`) of a pattern with one of `pattern_sizes` tokens.
    /// A smallest size of 0 means 1; a largest size of 0 turns detection off.
    pub fn new(pattern_sizes: std::ops::RangeInclusive<usize>, min_count: usize) -> Self {
        let (min_pattern_size, max_pattern_size) = pattern_sizes.into_inner();
        Self { max_pattern_size, min_pattern_size, min_count }
    }

    /// The sizes of pattern that are looked for.
    pub fn pattern_sizes(&self) -> std::ops::RangeInclusive<usize> {
        self.min_pattern_size.max(1)..=self.max_pattern_size
    }

    /// The copies that end a request.
    pub fn min_count(&self) -> usize {
        self.min_count
    }
}
