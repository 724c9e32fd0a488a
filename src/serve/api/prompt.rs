//! From the texts and conversations of a request to token ids.

use serde_json::Value;

use super::fields::{invalid, unsupported};
use crate::base::TokenId;
use crate::models::{Message, Tokenizer};
use crate::serve::Server;
use crate::wire::Failure;

fn tokenizer<'a>(server: &'a Server, name: &str) -> Result<&'a Tokenizer, Failure> {
    let missing = || invalid(name, "the model has no tokenizer: send token ids to /v1/completions");
    server.tokenizer.as_ref().ok_or_else(missing)
}

pub(super) fn encode(
    server: &Server,
    name: &str,
    text: &str,
    special: bool,
) -> Result<Vec<TokenId>, Failure> {
    tokenizer(server, name)?.ids(text, special).map_err(|cause| invalid(name, cause))
}

/// Encodes the turns in the field `name`, after a system prompt that the API keeps apart.
pub(super) fn conversation(
    server: &Server,
    system: Option<String>,
    name: &str,
    turns: &[Value],
) -> Result<Vec<TokenId>, Failure> {
    if turns.is_empty() {
        return Err(invalid(name, "expected at least one message"));
    }
    let mut messages = Vec::from_iter(system.map(|text| Message::new("system", text)));
    for (index, turn) in turns.iter().enumerate() {
        messages.push(message(&format!("{name}[{index}]"), turn)?);
    }
    tokenizer(server, name)?.encode_chat(&messages).map_err(|cause| invalid(name, cause))
}

fn message(name: &str, turn: &Value) -> Result<Message, Failure> {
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
        Some(role @ ("user" | "assistant")) => role,
        Some(role @ ("tool" | "function")) => return Err(unsupported(name, format_args!("the role {role}"))),
        _ => return Err(invalid(&format!("{name}.role"), "expected system, developer, user or assistant")),
    };
    Ok(Message::new(role, text(&format!("{name}.content"), &turn["content"])?))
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
