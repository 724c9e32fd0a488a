//! Other names for fields that this server honours: those of SGLang, of llama.cpp and of the other routes.

use serde_json::Value;

use super::fields::{Fields, invalid};
use crate::wire::{Api, Failure};

const LENGTHS: [&str; 4] = ["max_completion_tokens", "max_output_tokens", "max_new_tokens", "n_predict"];
const OTHERS: [(&str, &str); 9] = [
    ("min_new_tokens", "min_tokens"),
    ("n_cmpl", "n"),
    ("no_stop_trim", "include_stop_str_in_output"),
    ("reasoning_budget_tokens", "thinking_token_budget"),
    ("repeat_penalty", "repetition_penalty"),
    ("return_tokens", "return_token_ids"),
    ("sampling_seed", "seed"),
    ("thinking_budget_tokens", "thinking_token_budget"),
    ("typ_p", "typical_p"),
];

/// The field that limits a route's output.
pub(super) fn length_field(fields: &Fields, api: Api) -> &'static str {
    match api {
        Api::ChatCompletions if fields.peek("max_completion_tokens").is_some() => "max_completion_tokens",
        Api::ChatCompletions | Api::Completions | Api::Messages => "max_tokens",
        Api::Responses => "max_output_tokens",
    }
}

/// Moves each to our name. Two names for one thing must agree.
pub(super) fn resolve(fields: &mut Fields, api: Api) -> Result<(), Failure> {
    // llama.cpp's word for the server's default.
    if fields.peek("n_predict").is_some_and(|value| value == -1) {
        fields.take_value("n_predict");
    }
    let length = length_field(fields, api);
    for (alias, name) in LENGTHS.map(|alias| (alias, length)).into_iter().chain(OTHERS) {
        let Some(value) = fields.take_value(alias) else { continue };
        // 1 and 1.0 are the same number.
        let differs = |own: &Value| {
            *own != value && !((own.is_f64() || value.is_f64()) && own.as_f64() == value.as_f64())
        };
        if fields.peek(name).is_some_and(differs) {
            return Err(invalid(alias, format_args!("it is another name for {name}, and the two differ")));
        }
        fields.put(name, value);
    }
    Ok(())
}
