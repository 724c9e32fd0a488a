//! What came back for one request, reduced to what matters for judging it.

use serde_json::Value;

/// The codes with which a guarded server fails a generation.
const CORRUPTION_CODES: [&str; 8] = [
    "nan_logits",
    "inf_logits",
    "flat_logits",
    "dead_logits",
    "stale_logits",
    "audit_mismatch",
    "degenerate_run",
    "device_fault",
];
/// The most characters of a server's text that are shown or reported.
const EXCERPT_CHARS: usize = 400;

#[derive(Debug, Default)]
pub struct Answer {
    pub content: String,
    pub reasoning: String,
    /// It ended at `max_tokens`.
    pub cut_short: bool,
}

impl Answer {
    /// The content or, from a reasoning model that did not get that far, the reasoning.
    pub fn text(&self) -> &str {
        let only_reasoned = self.content.trim().is_empty() && !self.reasoning.is_empty();
        if only_reasoned { &self.reasoning } else { &self.content }
    }
}

/// Why a request got no answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Problem {
    /// The server itself says that it is corrupt.
    Corruption,
    /// Overload, or an error of the server that says nothing about its logits.
    Unavailable,
    TimedOut,
    /// Asking again will not help: a wrong key, model or route.
    Rejected,
    /// No connection, or one that broke.
    Unreachable,
    /// The connection was refused, which points to a crash and not to overload.
    Down,
}

#[derive(Debug)]
pub struct Failed {
    pub problem: Problem,
    pub status: Option<u16>,
    pub message: String,
}

pub type Reply = Result<Answer, Failed>;

pub fn parse(status: u16, body: &str) -> Reply {
    let json: Value = serde_json::from_str(body).unwrap_or_default();
    let (error, choice) = (&json["error"], &json["choices"][0]);
    let code = error["code"].as_str();
    let problem = match (status, code) {
        (503, Some("unhealthy")) => Problem::Corruption,
        (_, Some(code)) if CORRUPTION_CODES.contains(&code) => Problem::Corruption,
        (200..300, _) if !error.is_null() => Problem::Unavailable,
        (200..300, _) if choice["message"].is_object() => return Ok(answer(choice)),
        (408 | 429 | 500.., _) => Problem::Unavailable,
        _ => Problem::Rejected,
    };
    let said = error["message"].as_str().unwrap_or(body).trim();
    let message = match code {
        Some(code) => format!("HTTP {status}: {code}: {said}"),
        None if status < 300 => format!("HTTP {status}, but no chat completion: {said}"),
        None => format!("HTTP {status}: {said}"),
    };
    Err(Failed { problem, status: Some(status), message })
}

fn answer(choice: &Value) -> Answer {
    let message = &choice["message"];
    // Servers differ on the name, and some send both.
    let mut reasoning = ["reasoning_content", "reasoning"].into_iter().map(|key| text_of(&message[key]));
    Answer {
        content: text_of(&message["content"]),
        reasoning: reasoning.find(|text| !text.is_empty()).unwrap_or_default(),
        cut_short: choice["finish_reason"] == "length",
    }
}

fn text_of(content: &Value) -> String {
    match content {
        Value::Array(parts) => parts.iter().filter_map(|part| part["text"].as_str()).collect(),
        other => other.as_str().unwrap_or_default().to_owned(),
    }
}

pub fn excerpt(text: &str) -> String {
    match text.char_indices().nth(EXCERPT_CHARS) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}
