//! The ranges of the parameters.

use super::{RepetitionDetection, SamplingParams, StopWord};
use crate::base::limits::{
    MAX_LOGIT_BIASES, MAX_RUN_LENGTH, MAX_STOP_IDS, MAX_VOCAB_SIZE, MAX_WORD_TOKENS, MAX_WORDS,
};
use crate::base::{Error, Result, TokenId, check_count, check_ids, check_range};
use crate::rules::config::SamplerConfig;

impl SamplingParams {
    /// Makes the checks of admission, so that a server can refuse a request before it queues it.
    ///
    /// # Errors
    /// [`Error::Invalid`], naming the field, its value and the limit.
    pub fn validate(&self, config: &SamplerConfig) -> Result<()> {
        let vocab_size = config.vocab_size();
        check_range("temperature", self.temperature, 0.0..=1e6)?;
        check_range("top_p", self.top_p, 0.0..=1.0)?;
        check_range("min_p", self.min_p, 0.0..=1.0)?;
        if self.top_k < -1 {
            return Err(Error::invalid("top_k", self.top_k, "a positive count, or 0 or -1 for none"));
        }
        if !(self.repetition_penalty > 0.0 && self.repetition_penalty.is_finite()) {
            return Err(Error::invalid(
                "repetition_penalty",
                self.repetition_penalty,
                "a finite number above 0",
            ));
        }
        check_range("frequency_penalty", self.frequency_penalty, -2.0..=2.0)?;
        check_range("presence_penalty", self.presence_penalty, -2.0..=2.0)?;
        check_count("logit_bias", self.logit_bias.len(), MAX_LOGIT_BIASES)?;
        check_ids("logit_bias", self.logit_bias.keys(), vocab_size)?;
        self.logit_bias.values().try_for_each(|&bias| check_range("logit_bias", bias, -100.0..=100.0))?;
        if let Some(ids) = &self.allowed_token_ids {
            if ids.is_empty() {
                return Err(Error::invalid("allowed_token_ids", "an empty list", "at least one id"));
            }
            check_count("allowed_token_ids", ids.len(), MAX_VOCAB_SIZE)?;
            check_ids("allowed_token_ids", ids, vocab_size)?;
        }
        check_words("bad_words", self.bad_words.iter().map(Vec::as_slice), vocab_size)?;
        check_range("logprobs", self.logprobs.unwrap_or(0), 0..=config.max_logprobs())?;
        if self.max_tokens == Some(0) {
            return Err(Error::invalid("max_tokens", 0, "at least 1"));
        }
        if let Some(most) = self.max_tokens.filter(|&most| most < self.min_tokens) {
            return Err(Error::invalid(
                "min_tokens",
                self.min_tokens,
                format_args!("at most max_tokens ({most})"),
            ));
        }
        check_count("stop_token_ids", self.stop_token_ids.len(), MAX_STOP_IDS)?;
        check_ids("stop_token_ids", &self.stop_token_ids, vocab_size)?;
        check_words("stop_words", self.stop_words.iter().map(StopWord::token_ids), vocab_size)?;
        self.repetition_detection.map_or(Ok(()), RepetitionDetection::validate)
    }
}

impl RepetitionDetection {
    fn validate(self) -> Result<()> {
        check_range("repetition_detection.max_pattern_size", self.max_pattern_size, 0..=MAX_RUN_LENGTH)?;
        check_range(
            "repetition_detection.min_pattern_size",
            self.min_pattern_size,
            0..=self.max_pattern_size,
        )?;
        let least = if self.max_pattern_size == 0 { 0 } else { 2 };
        check_range("repetition_detection.min_count", self.min_count, least..=MAX_RUN_LENGTH)
    }
}

fn check_words<'a>(
    field: &'static str,
    words: impl ExactSizeIterator<Item = &'a [TokenId]>,
    vocab_size: usize,
) -> Result<()> {
    check_count(field, words.len(), MAX_WORDS)?;
    for word in words {
        if !(1..=MAX_WORD_TOKENS).contains(&word.len()) {
            let expected = format_args!("from 1 to {MAX_WORD_TOKENS} tokens in each");
            return Err(Error::invalid(field, format_args!("a word of {} tokens", word.len()), expected));
        }
        check_ids(field, word, vocab_size)?;
    }
    Ok(())
}
