//! What Chat Completions and Completions have in common: a list of choices, whole or in chunks.

use serde_json::{Value, json};

use super::fields::{Fields, typed};
use super::logprobs::LogprobWriter;
use super::unsupported::check_absent;
use super::{Identity, is_corrupted, marked, usage};
use crate::base::TokenId;
use crate::generating::engine::Completion;
use crate::rules::end::Finish;
use crate::serve::Server;
use crate::wire::{DONE, Failure, event};

pub(super) struct Envelope {
    identity: Identity,
    /// The name of the reply's kind.
    object: &'static str,
    stop: Vec<String>,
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
        stop: Vec<String>,
        streamed: bool,
    ) -> Result<Self, Failure> {
        const USAGE: &str = "stream_options.include_usage";
        if streamed {
            check_absent(fields, &["prompt_logprobs"], "in a stream")?;
        }
        Ok(Self {
            identity: Identity::new(id_prefix, server),
            object,
            stop,
            include_usage: fields.peek(USAGE).map_or(Ok(false), |value| typed(USAGE, value.clone()))?,
            // Without a tokenizer there is no text, and the ids are the answer.
            token_ids: fields.take("return_token_ids")?.unwrap_or(server.tokenizer.is_none()),
            prompt_logprobs: fields.take("prompt_logprobs")?,
            writer: LogprobWriter::parse(fields, server)?,
        })
    }

    /// A choice, still without its text and logprobs.
    pub fn choice(&self, index: usize, token_ids: &[TokenId], finish: Option<Finish>) -> Value {
        let stop_reason = match finish {
            Some(Finish::StopString(stop)) => json!(self.stop.get(stop)),
            Some(Finish::StopToken(id)) => json!(id),
            _ => Value::Null,
        };
        let reason = finish.as_ref().map(Finish::reason);
        let mut choice =
            json!({"index": index, "logprobs": null, "finish_reason": reason, "stop_reason": stop_reason});
        if self.token_ids {
            choice["token_ids"] = json!(token_ids);
        }
        choice
    }

    /// Adds what was asked for about the prompt.
    pub fn describe_prompt(&self, to: &mut Value, completion: &Completion) {
        let ids = &completion.prompt_token_ids;
        if self.token_ids {
            to["prompt_token_ids"] = json!(ids);
        }
        if let Some(top) = self.prompt_logprobs {
            to["prompt_logprobs"] = self.writer.prompt(ids, &completion.prompt_logprobs, top);
        }
    }

    fn wrap(&self, choices: Vec<Value>) -> Value {
        let Identity { id, model, created } = &self.identity;
        let mut reply = json!({"id": id, "object": self.object, "created": created, "model": model});
        reply["choices"] = choices.into();
        reply
    }

    pub fn whole(&self, choices: Vec<Value>, completions: &[Completion]) -> Value {
        let (mut reply, (input, output)) = (self.wrap(choices), usage(completions));
        reply["usage"] =
            json!({"prompt_tokens": input, "completion_tokens": output, "total_tokens": input + output});
        marked(reply, completions)
    }

    pub fn chunk(&self, choice: Value) -> String {
        event(None, &self.wrap(vec![choice]).to_string())
    }

    pub fn end(&self, completions: &[Completion]) -> String {
        if self.include_usage || is_corrupted(completions) {
            return event(None, &self.whole(Vec::new(), completions).to_string()) + DONE;
        }
        DONE.to_owned()
    }
}
