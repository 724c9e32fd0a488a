//! Finds the tokens that DRY's breakers stand for, when they are given as texts.

use std::sync::OnceLock;

use super::Vocabulary;
use crate::base::{Result, TokenId};
use crate::rules::params::SamplingParams;
use crate::rules::params::breakers::Breakers;

const DEFAULT_TEXTS: [&str; 4] = ["\n", ":", "\"", "*"];

/// What a vocabulary works out at first use.
#[derive(Clone, Default)]
pub(super) struct Cache {
    /// The default breakers, and the `vocab_size` that they are for.
    defaults: OnceLock<(usize, Breakers)>,
    /// The ids in the order of their bytes.
    by_bytes: OnceLock<Vec<TokenId>>,
}

impl Vocabulary {
    /// Turns the `dry_sequence_breakers` that are texts into ids below `vocab_size`. If DRY is on and the parameter
    /// is not set, the texts are a newline, `:`, `"` and `*`. An [`Engine`](crate::engine::Engine) calls this itself.
    ///
    /// A text stands for every token that contains it. It also stands for its spellings in several tokens: any
    /// first token, with or without a space before it, and then always the longest token that fits.
    ///
    /// ```
    /// # use logitguard::{SamplingParams, text::Vocabulary};
    /// let vocabulary = Vocabulary::new(["a", ".\n", "b", ":"]);
    /// let params = vocabulary.resolve_breakers(SamplingParams::new().with_dry_multiplier(0.8), 4)?;
    /// assert_eq!(params.dry_sequence_breakers(), Some(&[vec![1], vec![3]][..]));
    /// # Ok::<(), logitguard::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::Invalid`](crate::Error::Invalid) for too many texts, or one that is empty or too long.
    pub fn resolve_breakers(&self, params: SamplingParams, vocab_size: usize) -> Result<SamplingParams> {
        let (ids, texts) = (params.dry_sequence_breakers(), params.dry_breaker_texts());
        if !params.has_dry() || ids.is_some() && texts.is_empty() {
            return Ok(params);
        }
        params.breakers().map_or(Ok(()), |breakers| breakers.check_texts("dry_sequence_breakers"))?;
        let resolve = |ids: &[Vec<TokenId>], texts: &[&str]| {
            let found = self.containing(texts).chain(texts.iter().flat_map(|text| self.spellings(text)));
            let found = found.filter(|word| word.iter().all(|&id| (id as usize) < vocab_size));
            Breakers::new(ids.iter().cloned().chain(found).collect(), Default::default())
        };
        // Many clients send the defaults with every request.
        let breakers = if ids.is_none_or(|ids| ids.is_empty() && texts == DEFAULT_TEXTS) {
            match self.breakers.defaults.get_or_init(|| (vocab_size, resolve(&[], &DEFAULT_TEXTS))) {
                (size, defaults) if *size == vocab_size => defaults.clone(),
                _ => resolve(&[], &DEFAULT_TEXTS),
            }
        } else {
            resolve(ids.unwrap_or_default(), &Vec::from_iter(texts.iter().map(String::as_str)))
        };
        Ok(params.with_breakers(breakers))
    }

    /// The tokens that contain any of `texts`, in one pass over the vocabulary.
    fn containing<'a>(&'a self, texts: &[&'a str]) -> impl Iterator<Item = Vec<TokenId>> + use<'a> {
        let mut by_first_byte = vec![Vec::new(); 256];
        for text in texts.iter().map(|text| text.as_bytes()) {
            by_first_byte[usize::from(text[0])].push(text);
        }
        let contains = move |bytes: &[u8]| {
            let begins_at = |at: usize| {
                by_first_byte[usize::from(bytes[at])].iter().any(|text| bytes[at..].starts_with(text))
            };
            (0..bytes.len()).any(begins_at)
        };
        (0..self.len() as TokenId).filter(move |&id| contains(self.bytes(id))).map(|id| vec![id])
    }

    /// The ways to write `text` in several tokens.
    fn spellings(&self, text: &str) -> Vec<Vec<TokenId>> {
        let spaced = format!(" {text}").into_bytes();
        let text = &spaced[1..];
        // For each place in the text but the first, the longest token that begins there, and where it ends.
        let longest_at =
            |at: usize| (at + 1..=text.len()).rev().find_map(|end| Some((self.find(&text[at..end])?, end)));
        let longest = Vec::from_iter((1..text.len()).map(longest_at));
        let spell = |first: &[u8], mut at: usize| {
            let mut word = vec![self.find(first)?];
            while at < text.len() {
                let (id, end) = longest[at - 1]?;
                word.push(id);
                at = end;
            }
            Some(word)
        };
        (1..text.len()).flat_map(|at| [spell(&text[..at], at), spell(&spaced[..=at], at)]).flatten().collect()
    }

    /// The token with exactly these bytes. Of several it is the last, since byte fallbacks come first.
    fn find(&self, bytes: &[u8]) -> Option<TokenId> {
        let by_bytes = self.breakers.by_bytes.get_or_init(|| {
            let mut ids = Vec::from_iter(0..self.len() as TokenId);
            ids.sort_by_key(|&id| self.bytes(id));
            ids
        });
        let last = by_bytes[..by_bytes.partition_point(|&id| self.bytes(id) <= bytes)].last();
        last.copied().filter(|&id| self.bytes(id) == bytes)
    }
}
