//! OpenAI's Completions.

use serde_json::Value;

use super::chunks::Envelope;
use super::fields::{Fields, invalid, typed, unsupported};
use super::sampling::{MAX_SEQUENCES, Sampling};
use super::{Format, Parsed, copies, prompt};
use crate::backend::logprobs::Logprobs;
use crate::base::TokenId;
use crate::generating::engine::{Completion, Delta};
use crate::serve::Server;
use crate::wire::Stream;

const DEFAULT_MAX_TOKENS: usize = 16;

struct Completions {
    envelope: Envelope,
    logprobs: Option<usize>,
    echo: bool,
    /// For each choice, the characters that have been streamed.
    offsets: Vec<usize>,
}

pub(super) fn parse(mut fields: Fields, server: &Server, streamed: bool) -> Parsed {
    let max_tokens = fields.take("max_tokens")?.unwrap_or(DEFAULT_MAX_TOKENS);
    let logprobs: Option<usize> = fields.take("logprobs")?;
    let echo = fields.take("echo")?.unwrap_or(false);
    if streamed && echo && logprobs.is_some() {
        return Err(unsupported("echo", "echo with logprobs in a stream"));
    }
    let special = fields.take("add_special_tokens")?.unwrap_or(true);
    let sampling = Sampling::parse(&mut fields, server, Some(max_tokens), logprobs)?;
    let names = ("cmpl-", "text_completion");
    let envelope = Envelope::parse(&mut fields, server, names, sampling.stop.clone(), streamed)?;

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
    let scored = envelope.prompt_logprobs.max(logprobs.filter(|_| echo));
    let mut requests = Vec::new();
    for prompt in prompts {
        let ids = match prompt {
            Value::String(text) => prompt::encode(server, "prompt", &text, special)?,
            ids => typed("prompt", ids)?,
        };
        requests.push(sampling.request(ids).with_echo(echo).with_prompt_logprobs(scored));
    }
    copies::check_prompt_logprobs(server, &requests)?;
    Ok((requests, Box::new(Completions { envelope, logprobs, echo, offsets: vec![0; sequences] })))
}

fn paired<'a>(
    ids: &'a [TokenId],
    logprobs: &'a [Logprobs],
) -> impl Iterator<Item = (TokenId, Option<&'a Logprobs>)> {
    // A prompt's first token has no logprob.
    let missing = std::iter::repeat_n(None, ids.len().saturating_sub(logprobs.len()));
    ids.iter().copied().zip(missing.chain(logprobs.iter().map(Some)))
}

impl Format for Completions {
    fn whole(&self, completions: &[Completion]) -> Value {
        let mut choices = Vec::new();
        for completion in completions {
            for it in &completion.choices {
                let mut choice = self.envelope.choice(choices.len(), &it.token_ids, Some(it.finish));
                choice["text"] = it.text.as_str().into();
                if let Some(top) = self.logprobs {
                    let echoed = if self.echo { &completion.prompt_token_ids[..] } else { &[] };
                    let tokens = paired(echoed, &completion.prompt_logprobs)
                        .chain(paired(&it.token_ids, &it.logprobs));
                    choice["logprobs"] = self.envelope.writer.columns(tokens, top, &mut 0);
                }
                self.envelope.describe_prompt(&mut choice, completion);
                choices.push(choice);
            }
        }
        self.envelope.whole(choices, completions)
    }

    fn delta(&mut self, delta: &Delta) -> String {
        let mut choice = self.envelope.choice(delta.index, &delta.token_ids, delta.finish);
        choice["text"] = delta.text.as_str().into();
        if let Some(top) = self.logprobs {
            let tokens = paired(&delta.token_ids, &delta.logprobs);
            choice["logprobs"] = self.envelope.writer.columns(tokens, top, &mut self.offsets[delta.index]);
        }
        self.envelope.chunk(choice)
    }

    fn end(&mut self, completions: &[Completion]) -> String {
        self.envelope.end(completions)
    }

    fn stream(&self) -> Stream<'_> {
        Stream::Completions
    }
}
