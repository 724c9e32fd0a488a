//! Where each token begins in the text that a completion returns, in characters.

use std::sync::Arc;

use crate::base::TokenId;
use crate::generating::text::{Detokenizer, Vocabulary};

#[derive(Clone)]
pub(super) struct Offsets {
    vocabulary: Arc<Vocabulary>,
    text: Detokenizer,
    characters: usize,
}

impl Offsets {
    /// For a text that continues `prompt`.
    pub fn new(vocabulary: Arc<Vocabulary>, prompt: &[TokenId], skip_special_tokens: bool) -> Self {
        let text = Detokenizer::new(Arc::clone(&vocabulary)).with_skip_special_tokens(skip_special_tokens);
        Self { vocabulary, text: text.with_prompt(prompt, false), characters: 0 }
    }

    /// The offset of the next token. One that goes on with a character has that character's.
    pub fn next(&mut self, id: TokenId) -> usize {
        if !self.text.is_hidden(id)
            && self.vocabulary.bytes(id).first().is_some_and(|byte| byte & 0xC0 != 0x80)
        {
            // A character that is unfinished stays so.
            self.characters += self.text.finish().chars().count();
        }
        let offset = self.characters;
        self.text.push(id);
        self.characters += self.text.read().chars().count();
        offset
    }
}
