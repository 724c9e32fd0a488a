//! The parameters that all four APIs share.

use serde_json::Value;

use super::budget::Sizes;
use super::fields::{Fields, invalid, typed, unsupported};
use super::{aliases, prompt};
use crate::base::TokenId;
use crate::base::limits::{MAX_WORD_TOKENS, MAX_WORDS};
use crate::generating::engine::Request;
use crate::rules::params::{ParamOverrides, SamplingParams};
use crate::serve::Server;
use crate::wire::{Api, Failure};

/// Sequences in one HTTP request, as on OpenAI's API.
pub(super) const MAX_SEQUENCES: usize = 128;
/// `max_tokens` on Completions, as on OpenAI's API.
const COMPLETIONS_MAX_TOKENS: usize = 16;

/// The parameters that HTTP spells in its own way. The others are read under their names, as they are.
const SPELLED_OTHERWISE: [&str; 4] = ["seed", "bad_words", "max_tokens", "logprobs"];

pub(super) struct Sampling {
    pub params: SamplingParams,
    pub stop: Vec<String>,
    pub n: usize,
    /// What the route calls `max_tokens`.
    pub length_field: &'static str,
    include_stop_str_in_output: bool,
    pub skip_special_tokens: bool,
    verify: bool,
}

impl Sampling {
    pub fn parse(
        fields: &mut Fields,
        server: &Server,
        sizes: &Sizes,
        api: Api,
        logprobs: Option<usize>,
    ) -> Result<Self, Failure> {
        let length_field = aliases::length_field(fields, api);
        let max_tokens = match api {
            Api::ChatCompletions | Api::Responses => fields.take(length_field)?,
            Api::Completions => fields.take(length_field)?.or(Some(COMPLETIONS_MAX_TOKENS)),
            Api::Messages => Some(fields.require(length_field)?),
        };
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
        let mut params = given.over(server.default_params.clone());
        // The engine would do this too, but on the thread that every request waits for.
        if let Some(tokenizer) = &server.tokenizer {
            params = tokenizer.vocabulary().resolve_breakers(params, sizes.config.vocab_size())?;
        }
        // OpenAI's range, which is narrower than the library's.
        params
            .logit_bias()
            .try_for_each(|(_, bias)| crate::base::check_range("logit_bias", bias, -100.0..=100.0))?;
        Ok(Self {
            params: params
                .with_seed(seed)
                .with_bad_words(bad_words(fields, server)?)
                .with_max_tokens(max_tokens)
                .with_logprobs(logprobs),
            stop,
            n,
            length_field,
            include_stop_str_in_output: fields.take("include_stop_str_in_output")?.unwrap_or(false),
            skip_special_tokens: fields.take("skip_special_tokens")?.unwrap_or(true),
            verify: fields.take("verify")?.unwrap_or(false),
        })
    }

    /// For the APIs whose reply has room for one sequence only, and none for its details.
    pub fn single(self) -> Result<Self, Failure> {
        let asked = [
            ("n", "n above 1", self.n > 1),
            ("return_entropy", "return_entropy", self.params.return_entropy()),
            ("logprob_token_ids", "logprob_token_ids", !self.params.logprob_token_ids().is_empty()),
            ("return_kept", "return_kept", self.params.return_kept()),
        ];
        match asked.into_iter().find(|&(.., is_asked)| is_asked) {
            Some((name, what, _)) => Err(unsupported(name, format_args!("{what} on this route"))),
            None => Ok(self),
        }
    }

    pub fn request(&self, prompt: Vec<TokenId>) -> Request {
        Request::new(prompt, self.params.clone())
            .with_stop(&self.stop)
            .with_n(self.n)
            .with_include_stop_str_in_output(self.include_stop_str_in_output)
            .with_skip_special_tokens(self.skip_special_tokens)
            .with_verify(self.verify)
    }
}

/// Each is a list of ids, or a text, which is banned with and without a space before it.
fn bad_words(fields: &mut Fields, server: &Server) -> Result<Vec<Vec<TokenId>>, Failure> {
    const NAME: &str = "bad_words";
    let given: Vec<Value> = fields.take(NAME)?.unwrap_or_default();
    let (count, texts) = (given.len(), given.iter().filter(|word| word.is_string()).count());
    if texts > 0 && count + texts > MAX_WORDS {
        let expected = format_args!("at most {} texts or {MAX_WORDS} lists of ids", MAX_WORDS / 2);
        let why = "a text counts twice, as it is banned with and without a space before it";
        return Err(invalid(NAME, format_args!("got {count} words, expected {expected}: {why}")));
    }
    crate::base::check_count(NAME, count, MAX_WORDS)?;
    let encode = |text: &str| {
        let long = || invalid(NAME, format_args!("got a word of over {MAX_WORD_TOKENS} tokens"));
        let ids = prompt::encode(server, NAME, text, false, MAX_WORD_TOKENS)?;
        ids.filter(|ids| ids.len() <= MAX_WORD_TOKENS).ok_or_else(long)
    };
    let mut words = Vec::new();
    for word in given {
        match word.as_str().map(str::trim_start) {
            Some(text) => words.extend([encode(text)?, encode(&format!(" {text}"))?]),
            None => words.push(typed(NAME, word)?),
        }
    }
    Ok(words)
}
