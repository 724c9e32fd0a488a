//! The four APIs: from a body to the engine's requests, and from their results to a reply.

mod aliases;
mod budget;
mod chat;
mod chunks;
mod completions;
mod copies;
mod fields;
#[cfg(fuzzing)]
mod fuzzing;
mod lazy;
mod logprobs;
mod messages;
mod offsets;
mod prompt;
mod responses;
mod sampling;
mod unsupported;

use std::hash::{BuildHasher, RandomState};
use std::time::SystemTime;

use serde::Serialize;
use serde_json::Value;

use super::Server;
use crate::backend::details::Details;
use crate::backend::logprobs::Logprobs;
use crate::generating::engine::{Choice, Completion, Delta, Request};
use crate::rules::end::Finish;
use crate::wire::{self, Api, Failure, Stream};
pub(super) use budget::Sizes;
use fields::Fields;
use lazy::Field;

/// A request that has been understood.
pub(super) struct Call {
    /// One for each prompt; never empty.
    pub requests: Vec<Request>,
    pub streamed: bool,
    pub format: Box<dyn Format>,
}

/// Writes one reply that succeeds: either `whole`, or the events of `start`, each `delta` and `end`.
pub(super) trait Format: Send {
    fn whole(&self, completions: &[&Completion]) -> String;
    fn start(&mut self) -> String {
        String::new()
    }
    fn delta(&mut self, delta: &Delta) -> String;
    fn end(&mut self, completions: &[&Completion]) -> String;
    /// Where the stream stands, for a failure to end it.
    fn stream(&self) -> Stream<'_>;
}

pub(super) fn parse(api: Api, body: &[u8], server: &Server, sizes: &Sizes) -> Result<Call, Failure> {
    let mut fields = checked_fields(body, server)?;
    aliases::resolve(&mut fields, api)?;
    let streamed = fields.take("stream")?.unwrap_or(false);
    let (requests, format) = match api {
        Api::ChatCompletions => chat::parse(fields, server, sizes, streamed),
        Api::Completions => completions::parse(fields, server, sizes, streamed),
        Api::Responses => responses::parse(fields, server, sizes, streamed),
        Api::Messages => messages::parse(fields, server, sizes, streamed),
    }?;
    Ok(Call { requests, streamed, format })
}

/// The reply of Anthropic's `count_tokens`.
pub(super) fn count_tokens(body: &[u8], server: &Server) -> Result<String, Failure> {
    messages::count_tokens(checked_fields(body, server)?, server)
}

fn checked_fields(body: &[u8], server: &Server) -> Result<Fields, Failure> {
    let mut fields = Fields::parse(body)?;
    if let Some(model) = fields.take::<String>("model")? {
        check_model(server, &model)?;
    }
    unsupported::check(&fields).map(|()| fields)
}

type Parsed = Result<(Vec<Request>, Box<dyn Format>), Failure>;

pub(super) fn check_model(server: &Server, name: &str) -> Result<(), Failure> {
    if name == server.model_name {
        return Ok(());
    }
    let message = format!("there is no such model: this server has {}", server.model_name);
    Err(Failure::new(404, "model_not_found", message).with_param("model"))
}

/// Seconds since 1970.
pub(super) fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

/// What every part of one reply repeats.
struct Identity {
    id: String,
    model: String,
    created: u64,
}

impl Identity {
    fn new(prefix: &str, server: &Server) -> Self {
        Self { id: new_id(prefix), model: server.model_name.clone(), created: now() }
    }
}

fn new_id(prefix: &str) -> String {
    let random = RandomState::new();
    format!("{prefix}{:016x}{:016x}", random.hash_one(0), random.hash_one(1))
}

/// About the bytes of a reply, for the choice of its lane.
pub(super) fn rough_size(completions: &[&Completion]) -> usize {
    let logprobs = |list: &[Logprobs]| list.len() * list.first().map_or(0, |it| 64 * (1 + it.top().len()));
    let size = |completion: &&Completion| {
        let prompt = completion.prompt_token_ids.len() + logprobs(&completion.prompt_logprobs);
        let details = |it: &Details| 16 + 24 * it.token_logprobs.len() + 6 * it.kept.len();
        let choice = |it: &Choice| {
            it.text.len() + logprobs(&it.logprobs) + it.details.iter().map(details).sum::<usize>()
        };
        completion.choices.iter().map(|it| prompt + choice(it)).sum::<usize>()
    };
    completions.iter().map(size).sum()
}

/// Tokens in and out.
fn usage(completions: &[&Completion]) -> (usize, usize) {
    let choices = completions.iter().flat_map(|completion| &completion.choices);
    let input = completions.iter().map(|completion| completion.prompt_token_ids.len()).sum();
    (input, choices.map(|choice| choice.token_ids.len()).sum())
}

/// The mark of a reply that went past corrupt rows, which only `NanPolicy::Observe` allows.
fn mark(completions: &[&Completion]) -> Option<impl Serialize + use<>> {
    is_corrupted(completions).then_some(Field("corrupted", true))
}

fn is_corrupted(completions: &[&Completion]) -> bool {
    completions.iter().flat_map(|completion| &completion.choices).any(|choice| choice.corrupted)
}

fn is_cut_short(finish: Finish) -> bool {
    matches!(finish, Finish::Length | Finish::Repetition)
}

/// An event that is named after its type, as on the Responses and Messages APIs.
fn typed_event(data: &Value) -> String {
    wire::event(data["type"].as_str(), &data.to_string())
}
