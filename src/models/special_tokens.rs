//! The names of a tokenizer's special tokens: finds them in a text, and disguises a text so that it has none.
//!
//! A disguise swaps characters for *stand-ins*: private-use characters, one for each character of the names.

use std::collections::{BTreeSet, HashSet};

use aho_corasick::{AhoCorasick, MatchKind};
use tokenizers::Model;

use crate::base::TokenId;

/// Deep in a private-use plane, which fonts fill from the start.
const FIRST_STAND_IN: u32 = 0xf_8000;

pub(super) struct SpecialTokens {
    /// Finds the names, and the words that a disguise spares: ordinary added tokens, and tags such as
    /// `</think>` that the template may search a message for. None of those is part of a name.
    finder: AhoCorasick,
    /// For each of the finder's patterns, its token if it is a name.
    special_ids: Vec<Option<TokenId>>,
    control_ids: HashSet<TokenId>,
    /// The names, one to a line.
    names: String,
    /// Their characters in order, without white space, which templates trim. The nth has the nth stand-in.
    alphabet: Vec<char>,
    /// The characters that begin or end a name, usually `<` and `>`.
    brackets: BTreeSet<char>,
}

impl SpecialTokens {
    /// `quoted` are the strings of the chat template.
    pub fn new<'a>(
        encoder: &'a tokenizers::Tokenizer,
        quoted: impl Iterator<Item = &'a str>,
    ) -> tokenizers::Result<Self> {
        let added = encoder.get_added_vocabulary().get_added_tokens_decoder();
        let (special, ordinary): (Vec<_>, Vec<_>) = added.iter().partition(|(_, token)| token.special);
        let each_name = || special.iter().map(|(_, token)| token.content.trim());
        let names = Vec::from_iter(each_name()).join("\n");
        let alphabet = BTreeSet::from_iter(names.chars().filter(|it| !it.is_whitespace()));
        let brackets = each_name().flat_map(|it| it.chars().take(1).chain(it.chars().last())).collect();

        let is_tag = |text: &&str| text.starts_with(['<', '[']) && text.ends_with(['>', ']']);
        let spared = (ordinary.iter().map(|(_, token)| token.content.as_str()))
            .chain(quoted.filter(is_tag).filter(|tag| !each_name().any(|name| tag.contains(name))))
            .filter(|word| !names.contains(word));
        let (patterns, special_ids): (Vec<_>, _) = (special.iter())
            .map(|&(&id, token)| (token.content.as_str(), Some(id)))
            .chain(spared.map(|word| (word, None)))
            .unzip();
        let finder = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(patterns);
        let finder = finder.map_err(|cause| cause.to_string())?;

        let unknown = encoder.get_model().tokenize("\u{10ffff}").unwrap_or_default();
        let control_ids =
            special.iter().map(|it| *it.0).filter(|&id| unknown.iter().all(|it| it.id != id)).collect();
        Ok(Self { finder, special_ids, control_ids, names, alphabet: Vec::from_iter(alphabet), brackets })
    }

    /// Whether `id` is special, and not the token for unknown characters, which any text may yield.
    pub fn is_control(&self, id: TokenId) -> bool {
        self.control_ids.contains(&id)
    }

    /// The special tokens whose names are in `text`, in order.
    pub fn named_in(&self, text: &str) -> impl Iterator<Item = TokenId> {
        self.finder.find_iter(text).filter_map(|found| self.special_ids[found.pattern()])
    }

    /// Swaps the brackets, so that `text` can neither begin nor end a name. The rest stays, so that a
    /// template that looks into the text still finds what it looks for.
    pub fn disguise(&self, text: &str) -> String {
        // It could be the middle of a name whose brackets the template writes.
        if self.names.contains(text.trim()) {
            return self.disguise_all(text);
        }
        let swap = |it| if self.brackets.contains(&it) { self.stand_in(it) } else { it };
        let (mut disguised, mut done) = (String::with_capacity(text.len()), 0);
        for spared in self.finder.find_iter(text).filter(|it| self.special_ids[it.pattern()].is_none()) {
            disguised.extend(text[done..spared.start()].chars().map(swap));
            disguised += &text[spared.range()];
            done = spared.end();
        }
        disguised.extend(text[done..].chars().map(swap));
        disguised
    }

    /// Swaps every character that is in any name.
    pub fn disguise_all(&self, text: &str) -> String {
        text.chars().map(|it| self.stand_in(it)).collect()
    }

    fn stand_in(&self, character: char) -> char {
        let index = self.alphabet.binary_search(&character).ok();
        index.and_then(|index| char::from_u32(FIRST_STAND_IN + index as u32)).unwrap_or(character)
    }

    /// The character that a stand-in stands for. Any other is returned as it is.
    pub fn unmask(&self, character: char) -> char {
        let index = u32::from(character).checked_sub(FIRST_STAND_IN);
        index.and_then(|index| self.alphabet.get(index as usize).copied()).unwrap_or(character)
    }

    pub fn count_stand_ins(&self, text: &str) -> usize {
        text.chars().filter(|&it| self.unmask(it) != it).count()
    }
}
