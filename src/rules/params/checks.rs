//! The checks of the parameters whose values are more than a range. Each takes the name to blame.

use super::allow_list::AllowList;
use super::biases::Biases;
use super::shared_list::{Entry, SharedList};
use super::{RepetitionDetection, SamplingParams, breakers};
use crate::base::limits::{MAX_LOGIT_BIASES, MAX_RUN_LENGTH, MAX_STOP_IDS, MAX_VOCAB_SIZE};
use crate::base::limits::{MAX_LOGPROB_TOKEN_IDS, MAX_SEQ_LEN, MAX_WORD_TOKENS, MAX_WORDS};
use crate::base::{Error, Result, TokenId, check_count, check_ids, check_range};
use crate::rules::config::SamplerConfig;
use crate::rules::thinking::ThinkingMarkers;

type Name = &'static str;

fn require(holds: bool, name: Name, value: impl std::fmt::Display, expected: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::invalid(name, value, expected)) }
}

pub fn count_or_off(name: Name, &count: &i64, _: &SamplerConfig) -> Result<()> {
    require(count >= -1, name, count, "a positive count, or 0 or -1 for none")
}

pub fn count_or_all(name: Name, &count: &i64, _: &SamplerConfig) -> Result<()> {
    require(count >= -1, name, count, "a count from 0 up, or -1 for no limit")
}

pub fn length(name: Name, &length: &usize, _: &SamplerConfig) -> Result<()> {
    check_range(name, length, 0..=MAX_SEQ_LEN)
}

pub fn deviations(name: Name, &count: &f32, _: &SamplerConfig) -> Result<()> {
    let holds = count == -1.0 || (0.0..=f32::MAX).contains(&count);
    require(holds, name, count, "a finite number above 0, or 0 or -1 for none")
}

pub fn finite_from<const LEAST: u8>(name: Name, &value: &f32, _: &SamplerConfig) -> Result<()> {
    if (f32::from(LEAST)..=f32::MAX).contains(&value) {
        return Ok(());
    }
    Err(Error::invalid(name, value, format_args!("a finite number from {LEAST} up")))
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
    for ids in list.entries.iter().map(Entry::ids) {
        word(name, ids, MAX_WORD_TOKENS)?;
        check_ids(name, ids, config.vocab_size())?;
    }
    Ok(())
}

pub fn word(name: Name, ids: &[TokenId], most: usize) -> Result<()> {
    if (1..=most).contains(&ids.len()) {
        return Ok(());
    }
    let expected = format_args!("from 1 to {most} tokens in each");
    Err(Error::invalid(name, format_args!("a word of {} tokens", ids.len()), expected))
}

pub fn loop_rule(_: Name, rule: &Option<RepetitionDetection>, _: &SamplerConfig) -> Result<()> {
    let RepetitionDetection { max_pattern_size, min_pattern_size, min_count, .. } = rule.unwrap_or_default();
    check_range("repetition_detection.max_pattern_size", max_pattern_size, 0..=MAX_RUN_LENGTH)?;
    check_range("repetition_detection.min_pattern_size", min_pattern_size, 0..=max_pattern_size)?;
    let least = if max_pattern_size == 0 { 0 } else { 2 };
    check_range("repetition_detection.min_count", min_count, least..=MAX_RUN_LENGTH)
}

/// What must hold between one parameter and another.
pub fn together(params: &SamplingParams, config: &SamplerConfig) -> Result<()> {
    if let Some(name) = params.needs_markers().filter(|_| config.thinking_markers().is_none()) {
        return Err(Error::invalid(name, "a value", "none, as no thinking markers are known for this model"));
    }
    if params.thinking_params.is_some() {
        // All else in them has passed already.
        params.while_thinking().validate(config).map_err(|error| match error {
            Error::Invalid { field, value, expected } if field != "min_tokens" => {
                Error::invalid("thinking_params", format_args!("{field} = {value}"), expected)
            }
            other => other,
        })?;
    }
    if let Some(text) = params.dry_breaker_texts().first().filter(|_| params.has_dry()) {
        let expected = "token ids, as there is no vocabulary here to find a text's tokens in";
        return Err(Error::invalid("dry_sequence_breakers", format_args!("the text {text:?}"), expected));
    }
    let Some(most) = params.max_tokens.filter(|&most| most < params.min_tokens) else { return Ok(()) };
    Err(Error::invalid("min_tokens", params.min_tokens, format_args!("at most max_tokens ({most})")))
}

impl SamplingParams {
    /// As [`validate`](Self::validate), before a model is known. It lets pass what needs thinking markers or a
    /// vocabulary.
    ///
    /// # Errors
    /// As [`validate`](Self::validate).
    pub fn validate_without_model(&self, config: &SamplerConfig) -> Result<()> {
        breakers::check("dry_sequence_breakers", &self.dry_sequence_breakers, config)?;
        let config = config.clone().with_thinking_markers(ThinkingMarkers::new([0], [1]));
        Self { dry_sequence_breakers: None, ..self.clone() }.validate(&config)
    }
}
