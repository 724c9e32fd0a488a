//! OpenAI's Chat Completions.

use serde::Serialize;
use serde_json::{Value, json};

use super::budget::{self, Extras, Sizes};
use super::chunks::Envelope;
use super::fields::{Fields, invalid};
use super::lazy::{Field, Object};
use super::sampling::Sampling;
use super::unsupported::check_absent;
use super::{Format, Parsed, copies, prompt};
use crate::backend::details::Details;
use crate::backend::logprobs::Logprobs;
use crate::base::TokenId;
use crate::generating::engine::{Completion, Delta};
use crate::rules::end::Finish;
use crate::serve::Server;
use crate::wire::{Api, Stream};

struct Chat {
    envelope: Envelope,
    n: usize,
    logprobs: bool,
}

pub(super) fn parse(mut fields: Fields, server: &Server, sizes: &Sizes, streamed: bool) -> Parsed {
    check_absent(&fields, &["echo", "add_special_tokens"], "on this route")?;
    let logprobs = fields.take("logprobs")?.unwrap_or(false);
    let top = fields.take("top_logprobs")?.unwrap_or(0);
    if top > 0 && !logprobs {
        return Err(invalid("top_logprobs", "it needs logprobs to be true"));
    }
    let mut sampling =
        Sampling::parse(&mut fields, server, sizes, Api::ChatCompletions, logprobs.then_some(top))?;
    copies::check_lists(server, &sampling, sampling.n)?;
    let names = ("chatcmpl-", if streamed { "chat.completion.chunk" } else { "chat.completion" });
    let envelope = Envelope::parse(&mut fields, server, names, &sampling, streamed)?;
    let turns: Vec<Value> = fields.require("messages")?;
    let prompt = prompt::conversation(server, sizes, "messages", &prompt::turns(None, "messages", &turns)?)?;
    let extras = Extras {
        streamed,
        once: 0,
        per_prompt_token: envelope.about_prompt_bytes(sizes),
        per_token: sizes.listed_logprobs(sampling.params.logprobs()),
    };
    budget::fit(server, sizes, &mut sampling, &[&prompt], extras)?;
    let request = sampling.request(prompt).with_prompt_logprobs(envelope.prompt_logprobs);
    Ok((vec![request], Box::new(Chat { envelope, n: sampling.n, logprobs })))
}

impl Chat {
    fn choice(
        &self,
        index: usize,
        ids: &[TokenId],
        logprobs: &[Logprobs],
        details: &[Details],
        finish: Option<Finish>,
    ) -> impl Serialize {
        let logprobs = self.logprobs.then(|| Field("content", self.envelope.writer.entries(ids, logprobs)));
        self.envelope.choice(index, ids, details, finish).with("logprobs", logprobs)
    }
}

impl Format for Chat {
    fn whole(&self, completions: &[&Completion]) -> String {
        let choices = completions[0].choices.iter().enumerate().map(|(index, it)| {
            let message = json!({"role": "assistant", "content": it.text, "refusal": null});
            self.choice(index, &it.token_ids, &it.logprobs, &it.details, Some(it.finish))
                .with("message", message)
        });
        self.envelope.whole(choices, completions).join(self.envelope.about_prompt(completions[0])).to_json()
    }

    fn start(&mut self) -> String {
        let opening = json!({"logprobs": null, "delta": {"role": "assistant", "content": ""}});
        (0..self.n)
            .map(|index| self.envelope.chunk(self.envelope.choice(index, &[], &[], None).join(&opening)))
            .collect()
    }

    fn delta(&mut self, delta: &Delta) -> String {
        let choice =
            self.choice(delta.index, &delta.token_ids, &delta.logprobs, &delta.details, delta.finish);
        self.envelope.chunk(choice.with("delta", Field("content", &delta.text)))
    }

    fn end(&mut self, completions: &[&Completion]) -> String {
        self.envelope.end(completions)
    }

    fn stream(&self) -> Stream<'_> {
        Stream::ChatCompletions
    }
}
