//! The pipeline for a language model. Stored baselines depend on every parameter here.

use super::Outputs;
use super::suite::{Case, TEXT_OUTPUTS};
use crate::base::{BoxError, TokenId};
use crate::generating::engine::{Engine, Request};
use crate::rules::params::SamplingParams;
use crate::running::model::Model;

/// Runs one case of [`Suite::text`](super::Suite::text), with `prompt` as its tokens: a greedy generation
/// with a repetition penalty (`text`), then a seeded one (`sampled_text`). `logprobs` covers both.
///
/// The engine needs a vocabulary, and overlap as [`Case::async_mode`] says.
///
/// # Errors
/// Whatever refuses or fails a request. One that went past corrupt logits under
/// [`NanPolicy::Observe`](crate::NanPolicy::Observe) counts as failed.
pub fn generate_text<M: Model>(
    engine: &mut Engine<M>,
    prompt: &[TokenId],
    case: &Case,
    outputs: &mut Outputs,
) -> Result<(), BoxError> {
    let [text, sampled_text, logprobs] = TEXT_OUTPUTS;
    let greedy = SamplingParams::greedy().with_repetition_penalty(1.1);
    let sampled = SamplingParams::new().with_temperature(0.8).with_top_k(50).with_top_p(0.95);
    for (name, params) in [(text, greedy), (sampled_text, sampled)] {
        // Without a minimum, a model that ends at once would leave nothing to compare.
        let params = params.with_seed(case.seed()).with_logprobs(5).with_min_tokens(16).with_max_tokens(32);
        let request = Request::new(prompt, params)
            .with_skip_special_tokens(false)
            .with_include_stop_str_in_output(true);
        let handle = engine.submit(request)?;
        let completion =
            engine.wait(&handle).map_err(|error| format!("{name}: {}: {error}", error.code()))?;
        for choice in &completion.choices {
            if choice.corrupted {
                return Err(format!("{name}: it went past corrupt logits ({} NaN)", choice.nan_count).into());
            }
            outputs.push_text(name, &choice.text);
            outputs.push_logprobs(logprobs, choice);
        }
    }
    Ok(())
}
