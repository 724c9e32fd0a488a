//! Fields that would change the answer, and that this server cannot honour.

use serde_json::Value;

use super::fields::{Fields, unsupported};
use crate::wire::Failure;

/// Each field, and the values, as JSON, that are accepted because they leave its feature off.
const FIELDS: &[(&str, &[&str])] = &[
    // OpenAI and Anthropic.
    ("tools", &["[]"]),
    ("functions", &["[]"]),
    ("tool_choice", &[r#""none""#, r#""auto""#, r#"{"type":"none"}"#, r#"{"type":"auto"}"#]),
    ("function_call", &[r#""none""#, r#""auto""#]),
    ("mcp_servers", &["[]"]),
    ("web_search_options", &[]),
    ("container", &[]),
    ("response_format", &[r#"{"type":"text"}"#]),
    ("text.format", &[r#"{"type":"text"}"#]),
    ("output_format", &[]),
    ("output_config", &["{}"]),
    ("verbosity", &[r#""medium""#]),
    ("text.verbosity", &[r#""medium""#]),
    ("modalities", &[r#"["text"]"#]),
    ("audio", &[]),
    ("thinking", &[r#"{"type":"disabled"}"#]),
    ("reasoning_effort", &[r#""none""#]),
    ("reasoning.effort", &[r#""none""#]),
    ("previous_response_id", &[]),
    ("conversation", &[]),
    ("prompt.id", &[]),
    ("context_management", &["[]", "{}"]),
    ("moderation", &[]),
    ("background", &["false"]),
    ("truncation", &[r#""disabled""#]),
    ("suffix", &[r#""""#]),
    // vLLM.
    ("use_beam_search", &["false"]),
    ("length_penalty", &["1", "1.0"]),
    ("truncate_prompt_tokens", &[]),
    ("prompt_embeds", &[]),
    ("documents", &["[]"]),
    ("chat_template", &[]),
    ("chat_template_kwargs", &["{}"]),
    ("add_generation_prompt", &["true"]),
    ("continue_final_message", &["false"]),
    ("logits_processors", &["[]"]),
    ("structured_outputs", &["{}"]),
    ("structural_tag", &[]),
    ("guided_json", &[]),
    ("guided_regex", &[]),
    ("guided_choice", &[]),
    ("guided_grammar", &[]),
    // llama.cpp and SGLang.
    ("grammar", &[r#""""#]),
    ("json_schema", &[]),
    ("regex", &[]),
    ("ebnf", &[]),
    ("typical_p", &["1", "1.0"]),
    ("repeat_penalty", &["1", "1.0"]),
    ("mirostat", &["0"]),
];

pub(super) fn check(fields: &Fields) -> Result<(), Failure> {
    for (name, idle) in FIELDS {
        if fields.peek(name).map(Value::to_string).is_some_and(|value| !idle.contains(&value.as_str())) {
            return Err(unsupported(name, name));
        }
    }
    Ok(())
}

/// Refuses fields that another route honours and this one does not, unless they are false.
pub(super) fn check_absent(fields: &Fields, names: &[&str], place: &str) -> Result<(), Failure> {
    match names.iter().find(|name| fields.peek(name).is_some_and(|value| value != false)) {
        Some(name) => Err(unsupported(name, format_args!("{name} {place}"))),
        None => Ok(()),
    }
}
