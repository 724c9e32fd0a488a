//! The parameters that all four APIs share.

use serde_json::Value;

use super::fields::{Fields, invalid, typed, unsupported};
use super::prompt;
use crate::base::TokenId;
use crate::base::limits::MAX_WORDS;
use crate::generating::engine::Request;
use crate::rules::params::{ParamOverrides, SamplingParams};
use crate::serve::Server;
use crate::wire::Failure;

/// Sequences in one HTTP request, as on OpenAI's API.
pub(super) const MAX_SEQUENCES: usize = 128;

/// The parameters that HTTP spells in its own way. The others are read under their names, as they are.
const SPELLED_OTHERWISE: [&str; 4] = ["seed", "bad_words", "max_tokens", "logprobs"];

pub(super) struct Sampling {
    pub params: SamplingParams,
    pub stop: Vec<String>,
    pub n: usize,
    include_stop_str_in_output: bool,
    skip_special_tokens: bool,
}

impl Sampling {
    pub fn parse(
        fields: &mut Fields,
        server: &Server,
        max_tokens: Option<usize>,
        logprobs: Option<usize>,
    ) -> Result<Self, Failure> {
        let names =
            SamplingParams::keys().map(|(name, _)| name).filter(|name| !SPELLED_OTHERWISE.contains(name));
        let given = names.filter_map(|name| Some((name, fields.take_value(name)?))).collect::<Value>();
        let given: ParamOverrides = serde_path_to_error::deserialize(given)
            .map_err(|error| invalid(&error.path().to_string(), error.inner()))?;
        let seed = match fields.take_value("seed") {
            // As in vLLM and llama.cpp.
            Some(seed) if seed == -1 => None,
            Some(seed) if seed.is_i64() => seed.as_i64().map(i64::cast_unsigned),
            seed => seed.map(|seed| typed::<u64>("seed", seed)).transpose()?,
        };
        let n = fields.take("n")?.unwrap_or(1);
        if !(1..=MAX_SEQUENCES).contains(&n) {
            return Err(invalid("n", format_args!("got {n}, expected a number from 1 to {MAX_SEQUENCES}")));
        }
        if fields.take::<usize>("best_of")?.is_some_and(|best_of| best_of != n) {
            return Err(unsupported("best_of", "a best_of other than n"));
        }
        let mut stop = Vec::new();
        for name in ["stop", "stop_sequences"] {
            match fields.take_value(name) {
                Some(Value::String(one)) => stop.push(one),
                Some(many) => stop.extend(typed::<Vec<String>>(name, many)?),
                None => {}
            }
        }
        Ok(Self {
            params: given
                .over(server.default_params.clone())
                .with_seed(seed)
                .with_bad_words(bad_words(fields, server)?)
                .with_max_tokens(max_tokens)
                .with_logprobs(logprobs),
            stop,
            n,
            include_stop_str_in_output: fields.take("include_stop_str_in_output")?.unwrap_or(false),
            skip_special_tokens: fields.take("skip_special_tokens")?.unwrap_or(true),
        })
    }

    /// For the APIs whose reply has room for one sequence only.
    pub fn single(self) -> Result<Self, Failure> {
        if self.n == 1 { Ok(self) } else { Err(unsupported("n", "n above 1 on this route")) }
    }

    pub fn request(&self, prompt: Vec<TokenId>) -> Request {
        Request::new(prompt, self.params.clone())
            .with_stop(&self.stop)
            .with_n(self.n)
            .with_include_stop_str_in_output(self.include_stop_str_in_output)
            .with_skip_special_tokens(self.skip_special_tokens)
    }
}

/// Each is a list of ids, or a text, which is banned with and without a space before it.
fn bad_words(fields: &mut Fields, server: &Server) -> Result<Vec<Vec<TokenId>>, Failure> {
    const NAME: &str = "bad_words";
    let given: Vec<Value> = fields.take(NAME)?.unwrap_or_default();
    crate::base::check_count(NAME, given.len(), MAX_WORDS)?;
    let mut words = Vec::new();
    for word in given {
        match word.as_str().map(str::trim_start) {
            Some(text) => {
                words.push(prompt::encode(server, NAME, text, false)?);
                words.push(prompt::encode(server, NAME, &format!(" {text}"), false)?);
            }
            None => words.push(typed(NAME, word)?),
        }
    }
    Ok(words)
}
