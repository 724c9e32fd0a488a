//! Many requests as one continuous batch, with a line of JSON for each, in input order.

use std::collections::VecDeque;
use std::time::Instant;

use logitguard::engine::{Choice, Completion, RequestHandle};
use logitguard::{DetailLists, Finish, Logprobs, SamplingParams, TokenId};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::params::Params;
use crate::failure::{Exit, LineError, Status};
use crate::jsonl::{self, Object};
use crate::misplaced::Misplaced;
use crate::setup::Loaded;
use crate::stderr::note;

#[derive(Deserialize)]
struct InputLine {
    prompt: Option<String>,
    prompt_token_ids: Option<Vec<TokenId>>,
    params: Option<Object>,
}

#[derive(Default, Serialize)]
struct OutputLine<'a> {
    prompt_token_ids: &'a [TokenId],
    /// One for each token of the prompt; nothing predicts the first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    prompt_logprobs: Vec<Option<PromptLogprob<'a>>>,
    /// The first sequence.
    #[serde(flatten)]
    first: OutputChoice<'a>,
    /// Every sequence, where `n` is above 1.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    choices: Vec<OutputChoice<'a>>,
    seed: Option<u64>,
    error: Option<LineError>,
}

#[derive(Default, Serialize)]
struct OutputChoice<'a> {
    token_ids: &'a [TokenId],
    text: &'a str,
    logprobs: Option<Vec<f32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<&'a [(TokenId, f32)]>>,
    #[serde(flatten)]
    details: Option<DetailLists<'a>>,
    finish_reason: Option<&'static str>,
    stop_reason: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    nan_count: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    corrupted: Option<bool>,
}

#[derive(Clone, Serialize)]
struct PromptLogprob<'a> {
    logprob: f32,
    rank: usize,
    top_logprobs: &'a [(TokenId, f32)],
}

/// A line that has yet to be printed.
struct Pending {
    number: usize,
    prompt: Vec<TokenId>,
    submitted: Result<Submitted, LineError>,
}

struct Submitted {
    handle: RequestHandle,
    params: SamplingParams,
    stop: Vec<String>,
    scores_prompt: bool,
}

pub fn run(
    mut loaded: Loaded,
    mut lines: impl Iterator<Item = (usize, Result<Object, LineError>)>,
    defaults: &Object,
) -> Exit {
    // Enough are queued to keep the batch full, and no more, so memory does not grow with the file.
    let queue_depth = 2 * loaded.engine.runner().sampler().config().max_slots();
    let (mut pending, mut status, started) = (VecDeque::<Pending>::new(), Status::AllWell, Instant::now());
    let mut misplaced = Misplaced::new(Params::keys());
    loop {
        while loaded.engine.open_requests() < queue_depth
            && let Some((number, line)) = lines.next()
        {
            let mut prompt = Vec::new();
            let line = line.inspect(|line| misplaced.warn(number, line));
            let submitted = line.and_then(|line| submit(&mut loaded, line, defaults, &mut prompt));
            pending.push_back(Pending { number, prompt, submitted });
        }
        if pending.is_empty() {
            note(super::summary(loaded.engine.stats(), started.elapsed()));
            return Ok(status.max(super::settle_health(&mut loaded.engine)));
        }
        loaded.engine.step();
        while let Some(mut line) = pending.front().and_then(Pending::output) {
            if let Some(error) = &mut line.error {
                status = status.max(error.report(pending[0].number));
            }
            jsonl::print(&line)?;
            pending.pop_front();
        }
    }
}

/// `prompt` is set as soon as it is known, so that a refusal can show it.
fn submit(
    loaded: &mut Loaded,
    line: Object,
    defaults: &Object,
    prompt: &mut Vec<TokenId>,
) -> Result<Submitted, LineError> {
    let line: InputLine = jsonl::fields(line)?;
    *prompt = match (line.prompt, line.prompt_token_ids) {
        (None, None) => {
            return Err(LineError::refused("the request has neither prompt nor prompt_token_ids"));
        }
        (None, Some(ids)) => ids,
        (Some(text), ids) => match (loaded.chat_prompt(&text)?, ids) {
            (encoded, Some(ids)) if encoded != ids => {
                return Err(LineError::refused("prompt and prompt_token_ids disagree: give one"));
            }
            (encoded, _) => encoded,
        },
    };
    let mut params = defaults.clone();
    let given = line.params.into_iter().flatten();
    params.extend(given.filter(|(name, value)| !(value.is_null() && defaults.contains_key(name))));
    let request = Params::parse(params, &loaded.default_params)?.into_request(prompt.clone());
    let (params, stop) = (request.params().clone(), request.stop().to_vec());
    let scores_prompt = request.prompt_logprobs().is_some();
    Ok(Submitted { handle: loaded.engine.submit(request)?, params, stop, scores_prompt })
}

impl Pending {
    /// The line to print, once the request has ended.
    fn output(&self) -> Option<OutputLine<'_>> {
        let mut line = OutputLine { prompt_token_ids: &self.prompt, ..OutputLine::default() };
        let error = match &self.submitted {
            Err(error) => error.clone(),
            Ok(submitted) => match submitted.handle.result()? {
                Ok(completion) => return Some(submitted.answer(completion, line)),
                Err(error) => {
                    line.first.nan_count = Some(submitted.handle.nan_count());
                    error.into()
                }
            },
        };
        Some(OutputLine { error: Some(error), ..line })
    }
}

impl Submitted {
    fn answer<'a>(&self, completion: &'a Completion, line: OutputLine<'a>) -> OutputLine<'a> {
        let several = completion.choices.iter().filter(|_| completion.choices.len() > 1);
        OutputLine {
            first: self.choice(&completion.choices[0]),
            choices: several.map(|choice| self.choice(choice)).collect(),
            prompt_logprobs: std::iter::repeat_n(None, usize::from(self.scores_prompt))
                .chain(completion.prompt_logprobs.iter().map(|it| {
                    Some(PromptLogprob { logprob: it.logprob(), rank: it.rank(), top_logprobs: it.top() })
                }))
                .collect(),
            seed: Some(completion.seed),
            ..line
        }
    }

    fn choice<'a>(&self, choice: &'a Choice) -> OutputChoice<'a> {
        let top = self.params.logprobs();
        OutputChoice {
            token_ids: &choice.token_ids,
            text: &choice.text,
            logprobs: top.map(|_| choice.logprobs.iter().map(Logprobs::logprob).collect()),
            top_logprobs: top
                .filter(|&top| top > 0)
                .map(|_| choice.logprobs.iter().map(Logprobs::top).collect()),
            details: Some(DetailLists::new(&choice.details, &self.params)),
            finish_reason: Some(choice.finish.reason()),
            stop_reason: match choice.finish {
                Finish::StopToken(id) => json!(id),
                Finish::StopWord(index) => json!(self.params.stop_words()[index].token_ids()),
                Finish::StopString(index) => json!(self.stop[index]),
                _ => Value::Null,
            },
            nan_count: Some(choice.nan_count),
            corrupted: Some(choice.corrupted),
        }
    }
}
