//! A `params` object: the sampler's parameters, and the engine's options beside them.

use logitguard::engine::Request;
use logitguard::{ParamOverrides, SamplingParams, TokenId};
use serde::Deserialize;

use crate::jsonl::{Object, fields};

pub struct Params {
    pub sampling: SamplingParams,
    options: Options,
}

#[derive(Deserialize)]
struct Options {
    stop: Option<Stops>,
    n: Option<usize>,
    prompt_logprobs: Option<usize>,
    echo: Option<bool>,
    include_stop_str_in_output: Option<bool>,
    skip_special_tokens: Option<bool>,
    verify: Option<bool>,
    #[serde(flatten)]
    sampling: Object,
}

impl Options {
    const KEYS: [&str; 7] = [
        "stop",
        "n",
        "prompt_logprobs",
        "echo",
        "include_stop_str_in_output",
        "skip_special_tokens",
        "verify",
    ];
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum Stops {
    One(String),
    Many(Vec<String>),
}

impl Params {
    /// Every key that a `params` object may have.
    pub fn keys() -> impl Iterator<Item = &'static str> {
        SamplingParams::keys().map(|(name, _)| name).chain(Options::KEYS)
    }

    /// `defaults` stand in for the sampler's parameters that are missing or null.
    pub fn parse(object: Object, defaults: &SamplingParams) -> Result<Self, String> {
        let named = |error| format!("params.{error}");
        let mut options: Options = fields(object).map_err(named)?;
        let given: ParamOverrides = fields(std::mem::take(&mut options.sampling)).map_err(named)?;
        Ok(Self { sampling: given.over(defaults.clone()), options })
    }

    pub fn into_request(self, prompt: Vec<TokenId>) -> Request {
        let Self { sampling, options } = self;
        let stop = match options.stop {
            Some(Stops::One(stop)) => vec![stop],
            Some(Stops::Many(stops)) => stops,
            None => Vec::new(),
        };
        Request::new(prompt, sampling)
            .with_stop(stop)
            .with_prompt_logprobs(options.prompt_logprobs)
            .with_n(options.n.unwrap_or(1))
            .with_echo(options.echo.unwrap_or(false))
            .with_include_stop_str_in_output(options.include_stop_str_in_output.unwrap_or(false))
            .with_skip_special_tokens(options.skip_special_tokens.unwrap_or(true))
            .with_verify(options.verify.unwrap_or(false))
    }
}
