//! Prompt-lookup drafting: find where the history's last few tokens occurred before, and guess that what
//! followed then follows now. The sampler accepts a draft only if it draws that very token, so no guess
//! changes the output.

use std::collections::HashMap;

use crate::base::TokenId;

/// The lengths of suffix to look up, the more telling first.
const SUFFIXES: [usize; 2] = [3, 2];

#[derive(Clone, Default)]
pub(super) struct Lookup {
    tokens: Vec<TokenId>,
    /// For each n-gram, the position after its latest copy that has a successor.
    successors: HashMap<[Option<TokenId>; 3], usize>,
}

impl Lookup {
    pub fn extend(&mut self, tokens: &[TokenId]) {
        for &token in tokens {
            for len in SUFFIXES {
                if let Some(suffix) = self.suffix(len) {
                    self.successors.insert(suffix, self.tokens.len());
                }
            }
            self.tokens.push(token);
        }
    }

    /// The guessed continuation. One that runs into the end of the history loops.
    pub fn guess(&self) -> impl Iterator<Item = TokenId> {
        let start = SUFFIXES.into_iter().find_map(|len| self.successors.get(&self.suffix(len)?));
        self.tokens[start.copied().unwrap_or(self.tokens.len())..].iter().copied().cycle()
    }

    fn suffix(&self, len: usize) -> Option<[Option<TokenId>; 3]> {
        let suffix = &self.tokens[self.tokens.len().checked_sub(len)?..];
        Some(std::array::from_fn(|index| suffix.get(index).copied()))
    }
}
