//! Works out the bytes of each token from the tokenizer's decoder. Decoding a token alone would
//! not do: part of a character comes back as U+FFFD, and a leading space may be dropped.

use serde_json::Value;
use tokenizers::Model;

use super::LoadError;
use crate::base::TokenId;
use crate::generating::text::Vocabulary;

enum Decoder {
    /// Each character stands for one byte.
    ByteLevel,
    /// A mark stands for a space, and with `byte_fallback`, `<0xAB>` for a byte.
    SentencePiece { space: String, byte_fallback: bool, strips_space: bool },
}

pub(super) fn vocabulary(encoder: &tokenizers::Tokenizer, ids: usize) -> Result<Vocabulary, LoadError> {
    let json = serde_json::to_value(encoder.get_decoder()).unwrap_or_default();
    let decoder = Decoder::recognise(&json).ok_or_else(|| {
        LoadError::unsupported("tokenizer decoder", &json, "byte-level BPE or SentencePiece style")
    })?;
    let added = encoder.get_added_vocabulary().get_added_tokens_decoder();
    // Some files list ordinary tokens as added too. Those are a single byte, or have the alphabet's space or line feed.
    let is_ordinary = |name: &str| {
        encoder.get_model().token_to_id(name).is_some()
            && (name.chars().count() == 1 || name.contains(['Ġ', 'Ċ']))
    };
    let token = |id: usize| match (added.get(&(id as TokenId)), &decoder) {
        (Some(token), Decoder::ByteLevel) if !is_ordinary(&token.content) => {
            token.content.clone().into_bytes()
        }
        _ => decoder.bytes(&encoder.id_to_token(id as TokenId).unwrap_or_default()),
    };
    Ok(Vocabulary::new((0..ids).map(token))
        .with_special(added.iter().filter(|(_, token)| token.special).map(|(&id, _)| id))
        .with_leading_space_stripped(matches!(decoder, Decoder::SentencePiece { strips_space: true, .. })))
}

impl Decoder {
    fn recognise(json: &Value) -> Option<Self> {
        let steps = json["decoders"].as_array().map_or(std::slice::from_ref(json), Vec::as_slice);
        let mut steps = steps.iter().peekable();
        let mut take = |kind: &str| steps.next_if(|step| step["type"] == kind);

        let decoder = if take("ByteLevel").is_some() {
            Self::ByteLevel
        } else {
            let (space, mut strips_space) = match take("Metaspace") {
                Some(step) => (&step["replacement"], step["prepend_scheme"] != "never"),
                None => (&take("Replace").filter(|step| step["content"] == " ")?["pattern"]["String"], false),
            };
            let byte_fallback = take("ByteFallback").is_some();
            // Only after `Fuse` does `Strip` act on the text, and not on every token.
            if let Some(step) = take("Fuse").and_then(|_| take("Strip")) {
                if strips_space || step["content"] != " " || step["start"] != 1 || step["stop"] != 0 {
                    return None;
                }
                strips_space = true;
            }
            Self::SentencePiece { space: space.as_str()?.to_owned(), byte_fallback, strips_space }
        };
        steps.next().is_none().then_some(decoder)
    }

    fn bytes(&self, token: &str) -> Vec<u8> {
        match self {
            // A token with characters outside the alphabet is plain text.
            Self::ByteLevel => {
                token.chars().map(byte_of).collect::<Option<_>>().unwrap_or_else(|| token.into())
            }
            Self::SentencePiece { space, byte_fallback, .. } => match fallback_byte(token) {
                Some(byte) if *byte_fallback => vec![byte],
                _ => token.replace(space, " ").into_bytes(),
            },
        }
    }
}

/// GPT-2's alphabet: a printable Latin-1 byte is its own character, and the other 68 bytes are
/// numbered in order from U+0100.
fn byte_of(character: char) -> Option<u8> {
    let byte = match u32::from(character) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => code,
        code @ 0x100..=0x120 => code - 0x100,
        code @ 0x121..=0x142 => code - 0x121 + 0x7f,
        0x143 => 0xad,
        _ => return None,
    };
    Some(byte as u8)
}

fn fallback_byte(token: &str) -> Option<u8> {
    let digits = token.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}
