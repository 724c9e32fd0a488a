//! What Chat Completions and Completions have in common: a list of choices, whole or in chunks.

use serde::Serialize;
use serde_json::{Value, json};

use super::budget::{ID_BYTES, Sizes};
use super::fields::{Fields, typed};
use super::lazy::{Field, List, Object};
use super::logprobs::LogprobWriter;
use super::sampling::Sampling;
use super::unsupported::check_absent;
use super::{Identity, is_corrupted, mark, usage};
use crate::backend::details::{DetailLists, Details};
use crate::base::TokenId;
use crate::generating::engine::Completion;
use crate::rules::end::Finish;
use crate::rules::params::SamplingParams;
use crate::serve::Server;
use crate::wire::{DONE, Failure, event};

pub(super) struct Envelope {
    identity: Identity,
    /// The name of the reply's kind.
    object: &'static str,
    stop: Vec<String>,
    params: SamplingParams,
    include_usage: bool,
    token_ids: bool,
    pub prompt_logprobs: Option<usize>,
    pub writer: LogprobWriter,
}

impl Envelope {
    pub fn parse(
        fields: &mut Fields,
        server: &Server,
        (id_prefix, object): (&str, &'static str),
        sampling: &Sampling,
        streamed: bool,
    ) -> Result<Self, Failure> {
        const USAGE: &str = "stream_options.include_usage";
        if streamed {
            check_absent(fields, &["prompt_logprobs"], "in a stream")?;
        }
        Ok(Self {
            identity: Identity::new(id_prefix, server),
            object,
            stop: sampling.stop.clone(),
            params: sampling.params.clone(),
            include_usage: fields.peek(USAGE).map_or(Ok(false), |value| typed(USAGE, value.clone()))?,
            // Without a tokenizer there is no text, and the ids are the answer.
            token_ids: fields.take("return_token_ids")?.unwrap_or(server.tokenizer.is_none()),
            prompt_logprobs: fields.take("prompt_logprobs")?,
            writer: LogprobWriter::parse(fields, server)?,
        })
    }

    /// A choice, still without its text and logprobs.
    pub fn choice(
        &self,
        index: usize,
        token_ids: &[TokenId],
        details: &[Details],
        finish: Option<Finish>,
    ) -> impl Serialize {
        let stop_reason = match finish {
            Some(Finish::StopString(stop)) => json!(self.stop.get(stop)),
            Some(Finish::StopToken(id)) => json!(id),
            _ => Value::Null,
        };
        let reason = finish.as_ref().map(Finish::reason);
        json!({"index": index, "finish_reason": reason, "stop_reason": stop_reason})
            .join(self.token_ids.then_some(Field("token_ids", token_ids)))
            .join(DetailLists::new(details, &self.params))
    }

    /// The fields that were asked for about the prompt.
    pub fn about_prompt(&self, completion: &Completion) -> impl Serialize {
        let ids = &completion.prompt_token_ids;
        let logprobs =
            self.prompt_logprobs.map(|top| self.writer.prompt(ids, &completion.prompt_logprobs, top));
        let logprobs = logprobs.map(|logprobs| Field("prompt_logprobs", logprobs));
        self.token_ids.then_some(Field("prompt_token_ids", ids)).join(logprobs)
    }

    /// The most bytes that those take for each of its tokens.
    pub fn about_prompt_bytes(&self, sizes: &Sizes) -> usize {
        usize::from(self.token_ids) * ID_BYTES + sizes.named_logprobs(self.prompt_logprobs)
    }

    fn wrap(&self, choices: impl Serialize) -> impl Serialize {
        let Identity { id, model, created } = &self.identity;
        json!({"id": id, "object": self.object, "created": created, "model": model}).with("choices", choices)
    }

    pub fn whole(
        &self,
        choices: impl Iterator<Item: Serialize> + Clone,
        completions: &[&Completion],
    ) -> impl Serialize {
        let (input, output) = usage(completions);
        let usage =
            json!({"prompt_tokens": input, "completion_tokens": output, "total_tokens": input + output});
        self.wrap(List(choices)).with("usage", usage).join(mark(completions))
    }

    pub fn chunk(&self, choice: impl Serialize) -> String {
        event(None, &self.wrap([choice]).join(self.include_usage.then_some(Field("usage", ()))).to_json())
    }

    pub fn end(&self, completions: &[&Completion]) -> String {
        if self.include_usage || is_corrupted(completions) {
            return event(None, &self.whole(std::iter::empty::<()>(), completions).to_json()) + DONE;
        }
        DONE.to_owned()
    }
}
