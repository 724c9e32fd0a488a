//! `dry_sequence_breakers`: the token sequences at which DRY stops looking back.
//!
//! One text such as a newline stands for thousands of tokens, so the list is indexed once. The index sorts the
//! sequences as read backwards, and leaves out any that ends in another. A history can then end in only one of
//! them: the last that does not sort after it.

use std::sync::Arc;

use super::SamplingParams;
use super::shared_list::SharedList;
use crate::base::limits::{MAX_BREAKER_BYTES, MAX_BREAKER_TEXTS, MAX_BREAKERS, MAX_MARKER_TOKENS};
use crate::base::{Error, Result, TokenId, check_count, check_ids};
use crate::rules::config::SamplerConfig;

#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(from = "Vec<json::Breaker>", into = "Vec<json::Breaker>"))]
pub(crate) struct Breakers {
    pub ids: SharedList<Vec<TokenId>>,
    /// Those that a [`Vocabulary`](crate::text::Vocabulary) has yet to turn into ids.
    texts: Arc<[String]>,
    index: Arc<[u32]>,
    longest: usize,
}

impl Breakers {
    pub fn new(ids: Vec<Vec<TokenId>>, texts: Arc<[String]>) -> Self {
        let word = |place: &u32| &ids[*place as usize];
        let mut index = Vec::from_iter(0..ids.len() as u32);
        index.sort_unstable_by(|a, b| word(a).iter().rev().cmp(word(b).iter().rev()));
        index.dedup_by(|later, earlier| word(later).ends_with(word(earlier)));
        let longest = ids.iter().map(Vec::len).max().unwrap_or(0);
        Self { ids: ids.into(), texts, index: index.into(), longest }
    }

    /// The sequences, in the order of the index.
    #[cfg(feature = "cuda")]
    pub fn indexed(&self) -> impl Iterator<Item = &[TokenId]> {
        self.index.iter().map(|&place| &self.ids[place as usize][..])
    }

    /// Whether `tokens` end in a breaker.
    pub fn end(&self, tokens: &[TokenId]) -> bool {
        let word = |place: &u32| &self.ids[*place as usize];
        let before = self.index.partition_point(|place| word(place).iter().rev().le(tokens.iter().rev()));
        self.index[..before].last().is_some_and(|place| tokens.ends_with(word(place)))
    }

    pub fn check_texts(&self, field: &'static str) -> Result<()> {
        if self.texts.len() > MAX_BREAKER_TEXTS {
            let value = format!("{} texts", self.texts.len());
            return Err(Error::invalid(field, value, format_args!("at most {MAX_BREAKER_TEXTS}")));
        }
        let Some(text) = self.texts.iter().find(|text| !(1..=MAX_BREAKER_BYTES).contains(&text.len())) else {
            return Ok(());
        };
        let expected = format_args!("from 1 to {MAX_BREAKER_BYTES} bytes in each");
        Err(Error::invalid(field, format_args!("a text of {} bytes", text.len()), expected))
    }
}

pub(super) fn check(field: &'static str, breakers: &Option<Breakers>, config: &SamplerConfig) -> Result<()> {
    let Some(breakers @ Breakers { ids, longest, .. }) = breakers else { return Ok(()) };
    check_count(field, ids.len(), MAX_BREAKERS)?;
    breakers.check_texts(field)?;
    if *longest <= MAX_MARKER_TOKENS && ids.least_vocab_size <= config.vocab_size() as u64 {
        return Ok(());
    }
    ids.iter().try_for_each(|word| super::checks::word(field, word, MAX_MARKER_TOKENS))?;
    check_ids(field, ids.iter().flatten(), config.vocab_size())
}

impl SamplingParams {
    /// Sets the token sequences across which DRY sees no repetition. Breakers given as texts stay.
    #[must_use]
    pub fn with_dry_sequence_breakers(
        self,
        words: impl IntoIterator<Item = impl Into<Vec<TokenId>>>,
    ) -> Self {
        let texts = self.dry_breaker_texts().into();
        self.with_breakers(Breakers::new(words.into_iter().map(Into::into).collect(), texts))
    }

    /// Sets breakers as texts; those given as ids stay. An [`Engine`](crate::engine::Engine) finds their tokens.
    /// Before a [`Sampler`](crate::Sampler), call [`Vocabulary::resolve_breakers`](crate::text::Vocabulary).
    #[must_use]
    pub fn with_dry_breaker_texts(self, texts: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let ids = self.dry_sequence_breakers().unwrap_or_default().to_vec();
        self.with_breakers(Breakers::new(ids, texts.into_iter().map(Into::into).collect()))
    }

    /// The breakers that were given as ids, or `None` if the parameter has not been set.
    pub fn dry_sequence_breakers(&self) -> Option<&[Vec<TokenId>]> {
        self.breakers().map(|breakers| &*breakers.ids)
    }

    /// The breakers that were given as texts.
    pub fn dry_breaker_texts(&self) -> &[String] {
        self.breakers().map_or(&[], |breakers| &breakers.texts)
    }

    pub(crate) fn breakers(&self) -> Option<&Breakers> {
        self.dry_sequence_breakers.as_ref()
    }

    pub(crate) fn with_breakers(self, breakers: Breakers) -> Self {
        Self { dry_sequence_breakers: Some(breakers), ..self }
    }
}

#[cfg(feature = "serde")]
mod json {
    use super::{Breakers, TokenId};

    #[derive(serde::Serialize, serde::Deserialize)]
    #[serde(untagged, expecting = "expected a text or a list of token ids")]
    pub(super) enum Breaker {
        Text(String),
        Ids(Vec<TokenId>),
    }

    impl From<Vec<Breaker>> for Breakers {
        fn from(list: Vec<Breaker>) -> Self {
            let (mut ids, mut texts) = (Vec::new(), Vec::new());
            for breaker in list {
                match breaker {
                    Breaker::Text(text) => texts.push(text),
                    Breaker::Ids(word) => ids.push(word),
                }
            }
            Self::new(ids, texts.into())
        }
    }

    impl From<Breakers> for Vec<Breaker> {
        fn from(Breakers { ids, texts, .. }: Breakers) -> Self {
            ids.iter().cloned().map(Breaker::Ids).chain(texts.iter().cloned().map(Breaker::Text)).collect()
        }
    }
}
