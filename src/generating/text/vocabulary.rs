//! The bytes that each token stands for.

use crate::base::TokenId;

/// The bytes of every token, by id. A token may hold part of a UTF-8 character.
#[derive(Clone, Default)]
pub struct Vocabulary {
    bytes: Vec<u8>,
    ends: Vec<usize>,
    special: Vec<bool>,
    strips_leading_space: bool,
    pub(super) breakers: super::breakers::Cache,
}

impl Vocabulary {
    /// Takes the bytes of each token, in id order.
    pub fn new(tokens: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        let mut vocabulary = Self::default();
        for token in tokens {
            vocabulary.bytes.extend_from_slice(token.as_ref());
            vocabulary.ends.push(vocabulary.bytes.len());
            vocabulary.special.push(false);
        }
        vocabulary
    }

    /// Marks control tokens, which text leaves out by default. Unknown ids have no text anyway.
    #[must_use]
    pub fn with_special(mut self, ids: impl IntoIterator<Item = TokenId>) -> Self {
        for id in ids {
            if let Some(special) = self.special.get_mut(id as usize) {
                *special = true;
            }
        }
        self
    }

    /// Drops one space from the very start of a text, as SentencePiece decoders do.
    #[must_use]
    pub fn with_leading_space_stripped(mut self, strip: bool) -> Self {
        self.strips_leading_space = strip;
        self
    }

    /// The number of tokens.
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    /// Whether there is no token.
    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    /// The bytes of a token; none for an id past the end.
    pub fn bytes(&self, id: TokenId) -> &[u8] {
        let id = id as usize;
        let Some(&end) = self.ends.get(id) else { return &[] };
        &self.bytes[id.checked_sub(1).map_or(0, |before| self.ends[before])..end]
    }

    /// Whether the token is a control token.
    pub fn is_special(&self, id: TokenId) -> bool {
        self.special.get(id as usize) == Some(&true)
    }

    /// Whether one space is dropped from the very start of a text.
    pub fn strips_leading_space(&self) -> bool {
        self.strips_leading_space
    }
}

impl std::fmt::Debug for Vocabulary {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Vocabulary({} tokens)", self.len())
    }
}
