//! OpenAI's Chat Completions.

use serde_json::{Value, json};

use super::chunks::Envelope;
use super::fields::{Fields, invalid};
use super::sampling::Sampling;
use super::unsupported::check_absent;
use super::{Format, Parsed, copies, prompt};
use crate::backend::logprobs::Logprobs;
use crate::base::TokenId;
use crate::generating::engine::{Completion, Delta};
use crate::rules::end::Finish;
use crate::serve::Server;
use crate::wire::Stream;

struct Chat {
    envelope: Envelope,
    n: usize,
    logprobs: bool,
}

pub(super) fn parse(mut fields: Fields, server: &Server, streamed: bool) -> Parsed {
    check_absent(&fields, &["echo", "add_special_tokens"], "on this route")?;
    let max_tokens = fields.take("max_completion_tokens")?.or(fields.take("max_tokens")?);
    let logprobs = fields.take("logprobs")?.unwrap_or(false);
    let top = fields.take("top_logprobs")?.unwrap_or(0);
    if top > 0 && !logprobs {
        return Err(invalid("top_logprobs", "it needs logprobs to be true"));
    }
    let sampling = Sampling::parse(&mut fields, server, max_tokens, logprobs.then_some(top))?;
    copies::check_lists(server, &sampling, sampling.n)?;
    let names = ("chatcmpl-", if streamed { "chat.completion.chunk" } else { "chat.completion" });
    let envelope = Envelope::parse(&mut fields, server, names, sampling.stop.clone(), streamed)?;
    let prompt = prompt::conversation(server, None, "messages", &fields.require::<Vec<Value>>("messages")?)?;
    let request = sampling.request(prompt).with_prompt_logprobs(envelope.prompt_logprobs);
    Ok((vec![request], Box::new(Chat { envelope, n: sampling.n, logprobs })))
}

impl Chat {
    fn choice(&self, index: usize, ids: &[TokenId], logprobs: &[Logprobs], finish: Option<Finish>) -> Value {
        let mut choice = self.envelope.choice(index, ids, finish);
        if self.logprobs {
            choice["logprobs"]["content"] = self.envelope.writer.entries(ids, logprobs);
        }
        choice
    }
}

impl Format for Chat {
    fn whole(&self, completions: &[Completion]) -> Value {
        let choices = completions[0].choices.iter().enumerate().map(|(index, it)| {
            let mut choice = self.choice(index, &it.token_ids, &it.logprobs, Some(it.finish));
            choice["message"] = json!({"role": "assistant", "content": it.text, "refusal": null});
            choice
        });
        let mut reply = self.envelope.whole(choices.collect(), completions);
        self.envelope.describe_prompt(&mut reply, &completions[0]);
        reply
    }

    fn start(&mut self) -> String {
        let opening = |index| {
            let mut choice = self.envelope.choice(index, &[], None);
            choice["delta"] = json!({"role": "assistant", "content": ""});
            self.envelope.chunk(choice)
        };
        (0..self.n).map(opening).collect()
    }

    fn delta(&mut self, delta: &Delta) -> String {
        let mut choice = self.choice(delta.index, &delta.token_ids, &delta.logprobs, delta.finish);
        choice["delta"] = json!({"content": delta.text});
        self.envelope.chunk(choice)
    }

    fn end(&mut self, completions: &[Completion]) -> String {
        self.envelope.end(completions)
    }

    fn stream(&self) -> Stream<'_> {
        Stream::ChatCompletions
    }
}
