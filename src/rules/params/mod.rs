//! What a request asks of the sampler. Each parameter is declared once, in the table below.

mod allow_list;
pub(crate) mod biases;
pub(crate) mod breakers;
pub(super) mod checks;
#[macro_use]
mod declare;
#[cfg(feature = "serde")]
pub(crate) mod generation_config;
mod loop_rule;
mod order;
mod shared_list;
mod thinking;

use super::config::SamplerConfig;
use crate::base::{Result, TokenId, check_range, in_default_mode};
use allow_list::AllowList;
use biases::Biases;
use breakers::Breakers;
pub use loop_rule::{LoopAction, RepetitionDetection};
pub use order::FilterName;
use shared_list::SharedList;
pub use thinking::ThinkingParams;

// Some stored formats go by this order, so a new entry goes last.
parameters! {
    /// Divides the logits. Under 1e-6 the best token is taken.
    temperature, with_temperature: f32 = 1.0, in 0.0..=1e6;
    /// Keeps exactly this many tokens. Off at 0, -1, or the vocabulary size and above.
    top_k, with_top_k: i64 = 0, by checks::count_or_off;
    /// Keeps the shortest ranked prefix that holds this share of what earlier filters left. Off at 1.
    top_p, with_top_p: f32 = 1.0, in 0.0..=1.0;
    /// Keeps tokens at least this likely relative to the best. Off at 0.
    min_p, with_min_p: f32 = 0.0, in 0.0..=1.0;
    /// Divides the positive logits, and multiplies the others, of tokens in the prompt or the
    /// output: above 0. Off at 1.
    repetition_penalty, with_repetition_penalty: f32 = 1.0, by checks::finite_and_positive;
    /// Subtracted once for each copy of a token in the output.
    frequency_penalty, with_frequency_penalty: f32 = 0.0, in -2.0..=2.0;
    /// Subtracted once from every token in the output.
    presence_penalty, with_presence_penalty: f32 = 0.0, in -2.0..=2.0;
    /// Adds a number of at most 100 to the logits of some tokens. -inf bans a token.
    logit_bias: Biases = Biases::default(), by checks::biases;
    /// Forbids token sequences.
    bad_words: SharedList<Vec<TokenId>> = SharedList::empty(), by checks::words;
    /// Which distribution the logprobs describe: `raw`, the default, or `processed`.
    logprobs_mode, with_logprobs_mode: LogprobsMode = LogprobsMode::Raw;
    /// Tokens to generate before anything but a fault or a length limit can end the request.
    min_tokens, with_min_tokens: usize = 0;
    /// Goes on past EOS, stop words and (unless the operator pins them) degenerate runs.
    ignore_eos, with_ignore_eos: bool = false;
    /// Ends the request at any of these tokens.
    stop_token_ids: Vec<TokenId> = Vec::new(), by checks::stop_ids;
    /// Ends the request at any of these token sequences.
    stop_words: SharedList<StopWord> = SharedList::empty(), by checks::words;
    /// Fixes the draws. Without one, a seed is picked at random.
    seed, with_seed from impl Into<Option<u64>>: Option<u64> = None;
    /// Forbids every other token.
    allowed_token_ids: Option<AllowList> = None, by checks::allow_list;
    /// Asks for each sampled token's logprob and rank, and for this many of the best tokens.
    logprobs, with_logprobs from impl Into<Option<usize>>: Option<usize> = None, by checks::logprob_count;
    /// The most tokens to generate: at least 1. Without it only the context limits the output.
    max_tokens, with_max_tokens from impl Into<Option<usize>>: Option<usize> = None, by checks::not_zero;
    /// Ends the request, or its thinking, when its output loops.
    repetition_detection, with_repetition_detection from impl Into<Option<RepetitionDetection>>:
        Option<RepetitionDetection> = None, by checks::loop_rule;
    /// Asks for the entropy of each raw row, in nats.
    return_entropy, with_return_entropy: bool = false;
    /// Asks for the logprobs of these tokens at each position.
    logprob_token_ids: Vec<TokenId> = Vec::new(), by checks::logprob_ids;
    /// Asks for the ids that the filters kept at each position.
    return_kept, with_return_kept: bool = false;
    /// Keeps tokens within this many standard deviations of the best logit. Off at 0 and -1.
    top_n_sigma, with_top_n_sigma: f32 = -1.0, by checks::deviations;
    /// Keeps the tokens whose surprisal is nearest to the entropy, until they hold this share. Off at 1.
    typical_p, with_typical_p: f32 = 1.0, in 0.0..=1.0;
    /// How often XTC drops all but the last of the tokens that reach `xtc_threshold`. Off at 0.
    xtc_probability, with_xtc_probability: f32 = 0.0, in 0.0..=1.0;
    /// The probability from which XTC counts a token as a top choice. Default: 0.1.
    xtc_threshold, with_xtc_threshold: f32 = 0.1, in 0.0..=1.0;
    /// The order of the filters. One that is not named is skipped.
    samplers: Option<Vec<FilterName>> = None, by order::check;
    /// The three penalties count only this many of the last tokens. 0 turns them off; -1, the default, is all.
    repeat_last_n, with_repeat_last_n: i64 = -1, by checks::count_or_all;
    /// Bans a token that would repeat a sequence of this many tokens in the prompt or the output. Off at 0.
    no_repeat_ngram_size, with_no_repeat_ngram_size: usize = 0, by checks::length;
    /// DRY subtracts this from a token that would extend a repetition. Off at 0.
    dry_multiplier, with_dry_multiplier: f32 = 0.0, by checks::finite_from::<0>;
    /// DRY's penalty grows by this factor with each token of the repetition: at least 1. Default: 1.75.
    dry_base, with_dry_base: f32 = 1.75, by checks::finite_from::<1>;
    /// The length of repetition from which DRY penalises. Default: 2.
    dry_allowed_length, with_dry_allowed_length: usize = 2, by checks::length;
    /// DRY looks at this many of the last tokens. 0 turns it off, and -1 is all. Default: 64.
    dry_penalty_last_n, with_dry_penalty_last_n: i64 = 64, by checks::count_or_all;
    /// Texts or token sequences across which DRY sees no repetition.
    dry_sequence_breakers: Option<Breakers> = None, by breakers::check;
    /// Forces the end of a thinking block after this many tokens. Off at -1.
    thinking_token_budget, with_thinking_token_budget: i64 = -1, by checks::count_or_all;
    /// Replaces the temperature and the filters inside a thinking block.
    thinking_params: Option<Box<ThinkingParams>> = None;
    /// How a seed picks among the kept tokens: `cumulative`, the default, or `gumbel`. Both have one distribution.
    draw, with_draw: DrawMethod = DrawMethod::Cumulative;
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

    /// Adds a number of at most 100 to the logits of some tokens; -inf bans one. Of two entries for one
    /// id, the later counts.
    #[must_use]
    pub fn with_logit_bias(mut self, bias: impl IntoIterator<Item = (TokenId, f32)>) -> Self {
        self.logit_bias.0 = bias.into_iter().collect();
        self
    }

    /// The biases, in id order.
    pub fn logit_bias(&self) -> impl ExactSizeIterator<Item = (TokenId, f32)> {
        self.logit_bias.0.iter().map(|(&id, &bias)| (id, bias))
    }

    /// Forbids every other token. The list must not be empty.
    #[must_use]
    pub fn with_allowed_token_ids(mut self, ids: impl IntoIterator<Item = TokenId>) -> Self {
        self.allowed_token_ids = Some(Vec::from_iter(ids).into());
        self
    }

    /// The only tokens allowed, if there is such a list.
    pub fn allowed_token_ids(&self) -> Option<&[TokenId]> {
        self.allowed_token_ids.as_ref().map(|list| &*list.ids)
    }

    /// Forbids token sequences: the last token of one is banned while the output ends in the rest.
    #[must_use]
    pub fn with_bad_words(mut self, words: impl IntoIterator<Item = impl Into<Vec<TokenId>>>) -> Self {
        self.bad_words = words.into_iter().map(Into::into).collect();
        self
    }

    getters! {
        /// The forbidden token sequences.
        ref bad_words: &[Vec<TokenId>];
        /// The tokens that end the request, besides EOS.
        ref stop_token_ids: &[TokenId];
        /// The token sequences that end the request.
        ref stop_words: &[StopWord];
        /// The tokens whose logprobs are asked for.
        ref logprob_token_ids: &[TokenId];
    }

    /// Asks for the logprobs of these tokens at each position, in the request's `logprobs_mode`.
    #[must_use]
    pub fn with_logprob_token_ids(mut self, ids: impl IntoIterator<Item = TokenId>) -> Self {
        self.logprob_token_ids = ids.into_iter().collect();
        self
    }

    /// Ends the request at any of these tokens.
    #[must_use]
    pub fn with_stop_token_ids(mut self, ids: impl IntoIterator<Item = TokenId>) -> Self {
        self.stop_token_ids = ids.into_iter().collect();
        self
    }

    /// Ends the request at any of these token sequences. On one token, the earlier in the list wins.
    #[must_use]
    pub fn with_stop_words(mut self, words: impl IntoIterator<Item = StopWord>) -> Self {
        self.stop_words = words.into_iter().collect();
        self
    }

    /// Sets the order of the filters. One that is not named is skipped, the temperature too.
    #[must_use]
    pub fn with_samplers(mut self, order: impl IntoIterator<Item = FilterName>) -> Self {
        self.samplers = Some(order.into_iter().collect());
        self
    }

    /// The order of the filters.
    pub fn samplers(&self) -> &[FilterName] {
        self.samplers.as_deref().unwrap_or(FilterName::DEFAULT_ORDER)
    }

    /// The stop words, without a copy.
    pub(crate) fn shared_stop_words(&self) -> std::sync::Arc<[StopWord]> {
        self.stop_words.entries.clone()
    }

    /// Whether DRY is on. It compares bits, so that a caller who flushes denormals gets the same answer.
    pub(crate) fn has_dry(&self) -> bool {
        self.dry_multiplier.to_bits().cast_signed() > 0 && self.dry_penalty_last_n != 0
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

/// How a seed picks among the kept tokens. The kept set, the logprobs and the distribution are the same under both,
/// but a seed's tokens differ.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum DrawMethod {
    /// One random point in the running sum of the probabilities.
    #[default]
    Cumulative,
    /// The best logit after each has had Gumbel noise added. It is faster without `top_k`, and a small change to the
    /// row changes the token less often, which helps a draft model.
    Gumbel,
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
    pub(super) token_ids: Vec<TokenId>,
    pub(super) scope: StopScope,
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

    getters! {
        /// The tokens of the word.
        ref token_ids: &[TokenId];
        /// Where the word may begin.
        scope: StopScope;
    }
}
