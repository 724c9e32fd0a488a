//! From the texts and conversations of a request to token ids.

use serde_json::Value;

use super::budget::Sizes;
use super::fields::{invalid, unsupported};
use crate::base::{Error, TokenId};
use crate::models::{EncodeError, Message, Tokenizer};
use crate::serve::Server;
use crate::wire::Failure;

fn tokenizer<'a>(server: &'a Server, name: &str) -> Result<&'a Tokenizer, Failure> {
    let missing = || invalid(name, "the model has no tokenizer: send token ids to /v1/completions");
    server.tokenizer.as_ref().ok_or_else(missing)
}

/// Encodes an input of `bytes` bytes, unless its start alone has well over `limit` tokens.
///
/// `encode(n)` encodes the first `n` bytes. A length in bytes would prove nothing, since tokenizers and
/// templates can shrink text or drop it. More text changes only the tokens next to the cut, which the
/// margin covers. The starts that are tried add up to less than the input.
fn encode_within(
    limit: usize,
    bytes: usize,
    encode: impl Fn(usize) -> Result<Vec<TokenId>, EncodeError>,
) -> Result<Option<Vec<TokenId>>, EncodeError> {
    let too_many = limit + limit / 4 + 256;
    // Prose has about 4 bytes to a token.
    let mut tried = too_many.saturating_mul(6);
    while tried < bytes / 2 {
        if encode(tried).is_ok_and(|ids| ids.len() > too_many) {
            return Ok(None);
        }
        tried *= 2;
    }
    encode(usize::MAX).map(Some)
}

/// Takes up to `left` bytes of a text. White space before the cut goes too, as what follows may swallow it.
fn start<'a>(text: &'a str, left: &mut usize) -> &'a str {
    let start = &text[..text.floor_char_boundary(*left)];
    *left = left.saturating_sub(text.len());
    if start.len() < text.len() { start.trim_end() } else { text }
}

/// The ids of a text, or none if it was found to have over `limit` before all of it was read.
pub(super) fn encode(
    server: &Server,
    name: &str,
    text: &str,
    special: bool,
    limit: usize,
) -> Result<Option<Vec<TokenId>>, Failure> {
    let tokenizer = tokenizer(server, name)?;
    encode_within(limit, text.len(), |mut bytes| tokenizer.ids(start(text, &mut bytes), special))
        .map_err(|cause| invalid(name, cause))
}

/// Refuses a prompt that fills the context, as the engine would, before it takes a place in the queue.
pub(super) fn fitting(sizes: &Sizes, ids: Vec<TokenId>) -> Result<Vec<TokenId>, Failure> {
    if ids.len() >= sizes.context {
        return Err(Error::PromptTooLong { tokens: ids.len(), max_seq_len: sizes.context }.into());
    }
    Ok(ids)
}

fn far_too_long(sizes: &Sizes) -> Failure {
    let message = format_args!("the prompt has far more tokens than fit a context of {}", sizes.context);
    Failure::new(400, "context_length_exceeded", message)
}

/// Encodes a text to be completed.
pub(super) fn completion(
    server: &Server,
    sizes: &Sizes,
    text: &str,
    special: bool,
) -> Result<Vec<TokenId>, Failure> {
    fitting(
        sizes,
        encode(server, "prompt", text, special, sizes.context)?.ok_or_else(|| far_too_long(sizes))?,
    )
}

/// A role and its text.
pub(super) type Turn = (&'static str, String);

/// Reads the turns in the field `name`, after a system prompt that the API keeps apart.
pub(super) fn turns(system: Option<String>, name: &str, turns: &[Value]) -> Result<Vec<Turn>, Failure> {
    if turns.is_empty() {
        return Err(invalid(name, "expected at least one message"));
    }
    let mut messages = Vec::from_iter(system.map(|text| ("system", text)));
    for (index, turn) in turns.iter().enumerate() {
        messages.push(message(&format!("{name}[{index}]"), turn)?);
    }
    Ok(messages)
}

/// The tokens of a conversation, which need not fit the context.
pub(super) fn count(server: &Server, name: &str, turns: Vec<Turn>) -> Result<usize, Failure> {
    let messages = Vec::from_iter(turns.into_iter().map(|(role, text)| Message::new(role, text)));
    Ok(tokenizer(server, name)?.encode_chat(&messages).map_err(|cause| invalid(name, cause))?.len())
}

pub(super) fn conversation(
    server: &Server,
    sizes: &Sizes,
    name: &str,
    messages: &[Turn],
) -> Result<Vec<TokenId>, Failure> {
    let tokenizer = tokenizer(server, name)?;
    // A start keeps every turn, so that the template treats each as it does in the whole.
    let encode = |mut left: usize| {
        let shortened = messages.iter().map(|(role, text)| match (*role, left) {
            (_, usize::MAX) => Message::new(*role, text),
            // Templates drop an assistant's reasoning by a tag at its end, which a cut would lose.
            ("assistant", _) => Message::new(*role, ""),
            _ => Message::new(*role, start(text, &mut left)),
        });
        tokenizer.encode_chat(&shortened.collect::<Vec<_>>())
    };
    let bytes = messages.iter().filter(|(role, _)| *role != "assistant").map(|(_, text)| text.len()).sum();
    let ids = encode_within(sizes.context, bytes, encode).map_err(|cause| invalid(name, cause))?;
    fitting(sizes, ids.ok_or_else(|| far_too_long(sizes))?)
}

fn message(name: &str, turn: &Value) -> Result<Turn, Failure> {
    if let Some(kind) = turn["type"].as_str().filter(|&kind| kind != "message") {
        return Err(unsupported(name, format_args!("items of type {kind}")));
    }
    for field in ["tool_calls", "function_call", "audio"] {
        if !turn[field].is_null() && !turn[field].as_array().is_some_and(Vec::is_empty) {
            return Err(unsupported(&format!("{name}.{field}"), field));
        }
    }
    let role = match turn["role"].as_str() {
        Some("system" | "developer") => "system",
        Some("user") => "user",
        Some("assistant") => "assistant",
        Some(role @ ("tool" | "function")) => return Err(unsupported(name, format_args!("the role {role}"))),
        _ => return Err(invalid(&format!("{name}.role"), "expected system, developer, user or assistant")),
    };
    Ok((role, text(&format!("{name}.content"), &turn["content"])?))
}

/// A string, or a list of text parts, which are joined by newlines as in vLLM.
pub(super) fn text(name: &str, content: &Value) -> Result<String, Failure> {
    let malformed = || invalid(name, "expected a string or a list of text parts");
    if let Some(text) = content.as_str() {
        return Ok(text.to_owned());
    }
    let parts = content.as_array().ok_or_else(malformed)?.iter().map(|part| match part["type"].as_str() {
        Some("text" | "input_text" | "output_text") => part["text"].as_str().ok_or_else(malformed),
        Some(kind) => Err(unsupported(name, format_args!("content of type {kind}"))),
        None => Err(malformed()),
    });
    Ok(parts.collect::<Result<Vec<_>, _>>()?.join("\n"))
}
