//! OpenAI's Completions.

use serde_json::Value;

use super::budget::{self, Extras, Sizes};
use super::chunks::Envelope;
use super::fields::{Fields, invalid, typed, unsupported};
use super::lazy::Object;
use super::offsets::Offsets;
use super::sampling::{MAX_SEQUENCES, Sampling};
use super::unsupported::check_absent;
use super::{Format, Parsed, copies, prompt};
use crate::backend::logprobs::Logprobs;
use crate::base::TokenId;
use crate::generating::engine::{Completion, Delta};
use crate::serve::Server;
use crate::wire::{Api, Stream};

struct Completions {
    envelope: Envelope,
    logprobs: Option<usize>,
    echo: bool,
    /// For each choice, as far as it has been streamed.
    offsets: Vec<Offsets>,
}

pub(super) fn parse(mut fields: Fields, server: &Server, sizes: &Sizes, streamed: bool) -> Parsed {
    check_absent(&fields, &["top_logprobs"], "on this route, where logprobs is their number")?;
    let logprobs: Option<usize> = fields.take("logprobs")?;
    let echo = fields.take("echo")?.unwrap_or(false);
    if streamed && echo && logprobs.is_some() {
        return Err(unsupported("echo", "echo with logprobs in a stream"));
    }
    let special = fields.take("add_special_tokens")?.unwrap_or(true);
    let mut sampling = Sampling::parse(&mut fields, server, sizes, Api::Completions, logprobs)?;
    // Evaluation harnesses score a text in this way.
    let prompt_only = echo && sampling.params.max_tokens() == Some(0) && sampling.params.min_tokens() == 0;
    if prompt_only {
        sampling.params = sampling.params.with_max_tokens(1);
        // The engine ignores them, but a bad value is refused as in any other request.
        sampling.params.validate(&sizes.config)?;
    }
    let names = ("cmpl-", "text_completion");
    let envelope = Envelope::parse(&mut fields, server, names, &sampling, streamed)?;

    let prompts = match fields.require("prompt")? {
        Value::Array(several) if several.first().is_some_and(|first| !first.is_number()) => several,
        one => vec![one],
    };
    let sequences = prompts.len() * sampling.n;
    if sequences > MAX_SEQUENCES {
        return Err(invalid(
            "prompt",
            format_args!("got {sequences} sequences, expected at most {MAX_SEQUENCES}"),
        ));
    }
    copies::check_lists(server, &sampling, sequences)?;
    let encode = |prompt| match prompt {
        Value::String(text) => prompt::completion(server, sizes, &text, special),
        ids => prompt::fitting(sizes, typed("prompt", ids)?),
    };
    let prompts = prompts.into_iter().map(encode).collect::<Result<Vec<_>, _>>()?;
    let per_token = sizes.named_logprobs(logprobs);
    let echoed = if echo { sizes.as_string + per_token } else { 0 };
    let per_prompt_token = sampling.n * (echoed + envelope.about_prompt_bytes(sizes));
    let extras = Extras { streamed, once: 0, per_prompt_token, per_token };
    budget::fit(server, sizes, &mut sampling, &Vec::from_iter(prompts.iter().map(Vec::as_slice)), extras)?;

    let vocabulary = server.tokenizer.as_ref().map(|it| it.vocabulary()).unwrap_or_default();
    let start = |ids: &Vec<_>| {
        Offsets::new(
            vocabulary.clone(),
            if echo && !streamed { &[] } else { ids },
            sampling.skip_special_tokens,
        )
    };
    let offsets = prompts.iter().flat_map(|ids| vec![start(ids); sampling.n]).collect();
    let scored = envelope.prompt_logprobs.max(logprobs.filter(|_| echo));
    let request = |ids| {
        sampling.request(ids).with_echo(echo).with_prompt_only(prompt_only).with_prompt_logprobs(scored)
    };
    let requests: Vec<_> = prompts.into_iter().map(request).collect();
    copies::check_prompt_logprobs(server, &requests)?;
    Ok((requests, Box::new(Completions { envelope, logprobs, echo, offsets })))
}

fn paired<'a>(
    ids: &'a [TokenId],
    logprobs: &'a [Logprobs],
) -> impl Iterator<Item = (TokenId, Option<&'a Logprobs>)> + Clone {
    // A prompt's first token has no logprob.
    let missing = std::iter::repeat_n(None, ids.len().saturating_sub(logprobs.len()));
    ids.iter().copied().zip(missing.chain(logprobs.iter().map(Some)))
}

impl Format for Completions {
    fn whole(&self, completions: &[&Completion]) -> String {
        let sequences = completions.iter().flat_map(|&of| of.choices.iter().map(move |it| (of, it)));
        let choices = sequences.enumerate().map(|(index, (completion, it))| {
            let echoed = if self.echo { &completion.prompt_token_ids[..] } else { &[] };
            let tokens =
                paired(echoed, &completion.prompt_logprobs).chain(paired(&it.token_ids, &it.logprobs));
            let logprobs = self.logprobs.map(|top| {
                // The tokens of a stop string lie past the text's end.
                let (mut offsets, end) = (self.offsets[index].clone(), it.text.chars().count());
                let offsets = tokens.clone().map(|(id, _)| offsets.next(id).min(end)).collect();
                self.envelope.writer.columns(tokens, top, offsets)
            });
            (self.envelope.choice(index, &it.token_ids, &it.details, Some(it.finish)))
                .with("text", &it.text)
                .with("logprobs", logprobs)
                .join(self.envelope.about_prompt(completion))
        });
        self.envelope.whole(choices, completions).to_json()
    }

    fn delta(&mut self, delta: &Delta) -> String {
        let logprobs = self.logprobs.map(|top| {
            let offsets = delta.token_ids.iter().map(|&id| self.offsets[delta.index].next(id)).collect();
            self.envelope.writer.columns(paired(&delta.token_ids, &delta.logprobs), top, offsets)
        });
        let choice = self.envelope.choice(delta.index, &delta.token_ids, &delta.details, delta.finish);
        self.envelope.chunk(choice.with("text", &delta.text).with("logprobs", logprobs))
    }

    fn end(&mut self, completions: &[&Completion]) -> String {
        self.envelope.end(completions)
    }

    fn stream(&self) -> Stream<'_> {
        Stream::Completions
    }
}
