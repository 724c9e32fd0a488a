//! Encodes a conversation so that its special tokens come only from the template.
//!
//! A template may trim, join or rewrite messages, so no search of the messages can tell which names of
//! special tokens they will spell. The conversation is rendered twice instead: as it is, and with its
//! messages [disguised](SpecialTokens::disguise) so that they can spell none.
//!
//! ```text
//! plain:      <|user|>say <|end|><|end|>
//! disguised:  <|user|>say ◁|end|▷<|end|>
//! ```
//!
//! The names in the disguised text are the template's own. If the plain text has just those, it is encoded
//! as usual. If not, the disguised text is split at its names, and the rest is unmasked and encoded as text.

use tokenizers::{Model, OffsetReferential, OffsetType, PreTokenizer, Tokenizer};

use super::EncodeError;
use super::chat::{ChatTemplate, Message};
use super::special_tokens::SpecialTokens;
use crate::base::TokenId;

pub(super) fn encode(
    encoder: &Tokenizer,
    special: &SpecialTokens,
    template: &ChatTemplate,
    messages: &[Message],
) -> Result<Vec<TokenId>, EncodeError> {
    let disguise = |Message { role, content }: &Message| {
        // A known role may complete a name, as in `<|{{ role }}|>`.
        let role = if template.knows_role(role) { role.clone() } else { special.disguise_all(role) };
        Message::new(role, special.disguise(content))
    };
    let plain = template.render(messages)?;
    let disguised = template.render(&messages.iter().map(disguise).collect::<Vec<_>>())?;

    // A template may leave out its own token where a message has the name, and the two would look alike.
    let holds_name = messages.iter().any(|message| special.named_in(&message.content).next().is_some());
    let ids = if !holds_name && special.named_in(&plain).eq(special.named_in(&disguised)) {
        encoder.encode_fast(plain, false).map(|encoding| encoding.get_ids().to_vec())
    } else if disguised.chars().map(|it| special.unmask(it)).eq(plain.chars()) {
        encode_disguised(encoder, special, &disguised)
    } else {
        // The disguise changed what the template writes.
        return Err(EncodeError::SpecialTokenInMessage);
    };
    let ids = ids.map_err(|cause| EncodeError::Tokenizer(cause.to_string()))?;

    // A normalizer can still make a name out of other text, such as `<s>` out of `＜s＞`.
    let mut own = special.named_in(&disguised);
    let all_are_own = ids.iter().filter(|&&id| special.is_control(id)).all(|&id| own.any(|it| it == id));
    if all_are_own { Ok(ids) } else { Err(EncodeError::SpecialTokenInMessage) }
}

/// The tokenizer's own steps, with the disguise taken off once the special tokens have been found.
fn encode_disguised(
    encoder: &Tokenizer,
    special: &SpecialTokens,
    text: &str,
) -> tokenizers::Result<Vec<TokenId>> {
    let mut pieces = encoder.get_added_vocabulary().extract_and_normalize(encoder.get_normalizer(), text);
    let mut kept = 0;
    for (piece, ..) in pieces.get_splits(OffsetReferential::Normalized, OffsetType::None) {
        kept += special.count_stand_ins(piece);
    }
    if kept != special.count_stand_ins(text) {
        return Err("its normalizer cannot keep the name of a special token in a message as text".into());
    }
    pieces.normalize(|piece| {
        piece.map(|it| special.unmask(it));
        Ok(())
    })?;
    if let Some(pre_tokenizer) = encoder.get_pre_tokenizer() {
        pre_tokenizer.pre_tokenize(&mut pieces)?;
    }
    let model = encoder.get_model();
    pieces.tokenize(|piece| {
        let mut tokens = Vec::new();
        for token in model.tokenize(piece.get())? {
            if !special.is_control(token.id) {
                tokens.push(token);
                continue;
            }
            // The name is a word of the model's vocabulary too, so it is spelled out.
            for character in token.value.chars() {
                tokens.extend(model.tokenize(&character.to_string())?);
            }
        }
        Ok(tokens)
    })?;
    Ok(pieces.into_encoding(None, 0, OffsetType::None)?.get_ids().to_vec())
}
