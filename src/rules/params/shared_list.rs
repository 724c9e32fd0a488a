//! The lists that can take megabytes. All copies of a request's parameters share them.

use std::sync::Arc;

use super::StopWord;
use crate::base::TokenId;
use crate::base::limits::MAX_WORD_TOKENS;

/// An entry of a list: one token, or a word of several.
pub(crate) trait Entry: Clone {
    fn ids(&self) -> &[TokenId];
}

impl Entry for TokenId {
    fn ids(&self) -> &[TokenId] {
        std::slice::from_ref(self)
    }
}

impl Entry for Vec<TokenId> {
    fn ids(&self) -> &[TokenId] {
        self
    }
}

impl Entry for StopWord {
    fn ids(&self) -> &[TokenId] {
        self.token_ids()
    }
}

#[derive(Clone, PartialEq)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Serialize, serde::Deserialize),
    serde(from = "Vec<T>", into = "Vec<T>")
)]
pub(crate) struct SharedList<T: Entry> {
    pub entries: Arc<[T]>,
    /// The entries are valid for every vocabulary of this size or more, so that admitting each of a request's
    /// sequences need not read them again.
    pub least_vocab_size: u64,
}

impl<T: Entry> SharedList<T> {
    pub fn empty() -> Self {
        Self { entries: Arc::default(), least_vocab_size: 0 }
    }
}

impl<T: Entry> std::ops::Deref for SharedList<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.entries
    }
}

impl<T: Entry> FromIterator<T> for SharedList<T> {
    fn from_iter<I: IntoIterator<Item = T>>(entries: I) -> Self {
        let entries: Arc<[T]> = entries.into_iter().collect();
        let needs = |ids: &[TokenId]| match ids.iter().copied().max() {
            Some(greatest) if ids.len() <= MAX_WORD_TOKENS => u64::from(greatest) + 1,
            _ => u64::MAX,
        };
        Self { least_vocab_size: entries.iter().map(T::ids).map(needs).max().unwrap_or(0), entries }
    }
}

impl<T: Entry> From<Vec<T>> for SharedList<T> {
    fn from(entries: Vec<T>) -> Self {
        entries.into_iter().collect()
    }
}

impl<T: Entry> From<SharedList<T>> for Vec<T> {
    fn from(list: SharedList<T>) -> Self {
        list.entries.to_vec()
    }
}

impl<T: Entry + std::fmt::Debug> std::fmt::Debug for SharedList<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.entries.fmt(f)
    }
}
