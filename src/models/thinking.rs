//! Finds how a model marks its thinking blocks.

use super::chat::ChatTemplate;
use crate::rules::thinking::ThinkingMarkers;

/// The start and end markers of the usual reasoning models.
const PAIRS: [[&str; 2]; 5] = [
    ["<think>", "</think>"],
    ["[THINK]", "[/THINK]"],
    ["<thinking>", "</thinking>"],
    ["<thought>", "</thought>"],
    ["<seed:think>", "</seed:think>"],
];

/// The first pair that the template names, or else the first that the tokenizer has as two tokens.
pub(super) fn markers(
    encoder: &tokenizers::Tokenizer,
    template: Option<&ChatTemplate>,
    vocab_size: usize,
) -> Option<ThinkingMarkers> {
    let encode = |text: &str| Some(encoder.encode_fast(text, false).ok()?.get_ids().to_vec());
    let ids = |marker: &str| {
        if let Some(id) = encoder.token_to_id(marker) {
            return Some(vec![id]);
        }
        // A marker whose tokens merge with the newlines around it would go unseen, and a budget unenforced.
        let (alone, in_place) = (encode(marker)?, encode(&format!("\n{marker}\n"))?);
        (alone.len() > 1 && in_place.windows(alone.len()).any(|ids| ids == alone)).then_some(alone)
    };
    let is_named = |marker: &&str| template.is_some_and(|it| it.quoted().any(|part| part.contains(marker)));
    let named = PAIRS.iter().filter(|pair| pair.iter().any(is_named));
    let known = PAIRS.iter().filter(|pair| pair.iter().all(|marker| encoder.token_to_id(marker).is_some()));
    let mut found =
        named.chain(known).filter_map(|[start, end]| Some(ThinkingMarkers::new(ids(start)?, ids(end)?)));
    found.find(|markers| markers.validate(vocab_size).is_ok())
}
