//! The checks of the parameters whose values are more than a range. Each takes the name to blame.

use super::allow_list::AllowList;
use super::biases::Biases;
use super::shared_list::{Entry, SharedList};
use super::{RepetitionDetection, SamplingParams};
use crate::base::limits::{MAX_LOGIT_BIASES, MAX_RUN_LENGTH, MAX_STOP_IDS, MAX_VOCAB_SIZE};
use crate::base::limits::{MAX_LOGPROB_TOKEN_IDS, MAX_WORD_TOKENS, MAX_WORDS};
use crate::base::{Error, Result, TokenId, check_count, check_ids, check_range};
use crate::rules::config::SamplerConfig;

type Name = &'static str;

fn require(holds: bool, name: Name, value: impl std::fmt::Display, expected: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::invalid(name, value, expected)) }
}

pub fn count_or_off(name: Name, &count: &i64, _: &SamplerConfig) -> Result<()> {
    require(count >= -1, name, count, "a positive count, or 0 or -1 for none")
}

pub fn finite_and_positive(name: Name, &value: &f32, _: &SamplerConfig) -> Result<()> {
    require(value > 0.0 && value.is_finite(), name, value, "a finite number above 0")
}

pub fn not_zero(name: Name, &count: &Option<usize>, _: &SamplerConfig) -> Result<()> {
    require(count != Some(0), name, 0, "at least 1")
}

pub fn logprob_count(name: Name, count: &Option<usize>, config: &SamplerConfig) -> Result<()> {
    check_range(name, count.unwrap_or(0), 0..=config.max_logprobs())
}

pub fn biases(name: Name, Biases(biases): &Biases, config: &SamplerConfig) -> Result<()> {
    check_count(name, biases.len(), MAX_LOGIT_BIASES)?;
    check_ids(name, biases.keys(), config.vocab_size())?;
    biases
        .values()
        .try_for_each(|&bias| require(bias <= 100.0, name, bias, "a number of at most 100, or -inf"))
}

pub fn logprob_ids(name: Name, ids: &[TokenId], config: &SamplerConfig) -> Result<()> {
    check_count(name, ids.len(), MAX_LOGPROB_TOKEN_IDS)?;
    check_ids(name, ids, config.vocab_size())
}

pub fn allow_list(name: Name, list: &Option<AllowList>, config: &SamplerConfig) -> Result<()> {
    let Some(AllowList { ids, .. }) = list else { return Ok(()) };
    require(!ids.entries.is_empty(), name, "an empty list", "at least one id")?;
    entries(name, ids, MAX_VOCAB_SIZE, config)
}

pub fn stop_ids(name: Name, ids: &[TokenId], config: &SamplerConfig) -> Result<()> {
    check_count(name, ids.len(), MAX_STOP_IDS)?;
    check_ids(name, ids, config.vocab_size())
}

pub fn words(name: Name, list: &SharedList<impl Entry>, config: &SamplerConfig) -> Result<()> {
    entries(name, list, MAX_WORDS, config)
}

fn entries(name: Name, list: &SharedList<impl Entry>, most: usize, config: &SamplerConfig) -> Result<()> {
    check_count(name, list.entries.len(), most)?;
    if list.least_vocab_size <= config.vocab_size() as u64 {
        return Ok(());
    }
    for word in list.entries.iter().map(Entry::ids) {
        if !(1..=MAX_WORD_TOKENS).contains(&word.len()) {
            let expected = format_args!("from 1 to {MAX_WORD_TOKENS} tokens in each");
            return Err(Error::invalid(name, format_args!("a word of {} tokens", word.len()), expected));
        }
        check_ids(name, word, config.vocab_size())?;
    }
    Ok(())
}

pub fn loop_rule(_: Name, rule: &Option<RepetitionDetection>, _: &SamplerConfig) -> Result<()> {
    let RepetitionDetection { max_pattern_size, min_pattern_size, min_count } = rule.unwrap_or_default();
    check_range("repetition_detection.max_pattern_size", max_pattern_size, 0..=MAX_RUN_LENGTH)?;
    check_range("repetition_detection.min_pattern_size", min_pattern_size, 0..=max_pattern_size)?;
    let least = if max_pattern_size == 0 { 0 } else { 2 };
    check_range("repetition_detection.min_count", min_count, least..=MAX_RUN_LENGTH)
}

/// What must hold between one parameter and another.
pub fn together(params: &SamplingParams) -> Result<()> {
    let Some(most) = params.max_tokens.filter(|&most| most < params.min_tokens) else { return Ok(()) };
    Err(Error::invalid("min_tokens", params.min_tokens, format_args!("at most max_tokens ({most})")))
}
