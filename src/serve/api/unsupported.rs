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
    ("length_penalty", &["1"]),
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
    ("watermarking", &["false"]),
    ("vllm_xargs", &["{}"]),
    // SGLang.
    ("json_schema", &[]),
    ("regex", &[]),
    ("ebnf", &[]),
    ("stop_regex", &["[]", r#""""#]),
    ("custom_logit_processor", &["[]", r#""""#]),
    ("custom_params", &["{}"]),
    ("sampling_params", &["{}"]),
    ("session_params", &["{}"]),
    ("input_ids", &[]),
    ("lora_path", &[]),
    ("watermark", &["{}", r#"{"enabled":false}"#, "false"]),
    ("return_hidden_states", &["false"]),
    ("return_routed_experts", &["false"]),
    ("return_prompt_token_ids", &["false"]),
    ("return_sampling_mask", &["false"]),
    ("sampling_logprobs_mode", &[]),
    // llama.cpp. Fields that only tune one of these, such as `mirostat_tau`, do nothing while it is off.
    ("grammar", &[r#""""#]),
    ("tfs_z", &["1"]),
    ("min_keep", &["0", "1"]),
    ("dynatemp_range", &["0"]),
    ("mirostat", &["0"]),
    ("adaptive_target", &["-1"]),
    ("n_probs", &["0"]),
    ("post_sampling_probs", &["false"]),
    ("n_indent", &["0"]),
    ("t_max_predict_ms", &["-1", "0"]),
    ("reasoning_budget_message", &[r#""""#]),
    ("generation_prompt", &[r#""""#]),
    ("lora", &["[]"]),
    // transformers, whose names other servers pass on.
    ("num_beams", &["1"]),
    ("do_sample", &["true"]),
];

pub(super) fn check(fields: &Fields) -> Result<(), Failure> {
    for (name, idle) in FIELDS {
        let Some(value) = fields.peek(name) else { continue };
        // As an f64, 1.0 is written 1.
        let text = value.as_f64().map_or_else(|| value.to_string(), |number| number.to_string());
        if !idle.contains(&text.as_str()) {
            return Err(unsupported(name, name));
        }
    }
    Ok(())
}

/// Refuses fields that another route honours and this one does not, unless they ask for nothing.
pub(super) fn check_absent(fields: &Fields, names: &[&str], place: &str) -> Result<(), Failure> {
    let asks = |name: &str, value: &Value| value != false && (name != "top_logprobs" || value != 0);
    match names.iter().find(|name| fields.peek(name).is_some_and(|value| asks(name, value))) {
        Some(name) => Err(unsupported(name, format_args!("{name} {place}"))),
        None => Ok(()),
    }
}
