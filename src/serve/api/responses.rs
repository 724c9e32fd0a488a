//! OpenAI's Responses. Nothing is stored, and the output is one message with one part.

use std::cell::Cell;

use serde::Serialize;
use serde_json::{Value, json};

use super::budget::{self, ESCAPED_BYTES, Extras, Sizes};
use super::fields::{Fields, invalid, typed};
use super::lazy::{Field, Object};
use super::logprobs::LogprobWriter;
use super::sampling::Sampling;
use super::unsupported::check_absent;
use super::{Format, Identity, Parsed, is_cut_short, mark, new_id, prompt, usage};
use crate::generating::engine::{Choice, Completion, Delta};
use crate::serve::Server;
use crate::wire::{Api, Stream, event};

/// `metadata` is kept until the reply is written. OpenAI's own limit comes to about 9 KiB.
const MAX_METADATA_BYTES: usize = 16 << 10;

struct Responses {
    identity: Identity,
    item_id: String,
    /// The request's settings, which a response repeats.
    settings: Value,
    writer: LogprobWriter,
    /// The number of the next event.
    sequence_number: Cell<u64>,
}

pub(super) fn parse(mut fields: Fields, server: &Server, sizes: &Sizes, streamed: bool) -> Parsed {
    let foreign = [
        "echo",
        "add_special_tokens",
        "logprobs",
        "prompt_logprobs",
        "prompt",
        "max_tokens",
        "return_token_ids",
    ];
    check_absent(&fields, &foreign, "on this route")?;
    if fields.peek("metadata").is_some_and(|it| it.to_string().len() > MAX_METADATA_BYTES) {
        return Err(invalid("metadata", format_args!("expected at most {MAX_METADATA_BYTES} bytes of JSON")));
    }
    let repeated = ["instructions", "max_output_tokens", "metadata", "top_logprobs"];
    let mut settings: Value = repeated.into_iter().map(|name| (name, fields.peek(name).cloned())).collect();

    let include: Vec<String> = fields.take("include")?.unwrap_or_default();
    let included = include.iter().any(|name| name == "message.output_text.logprobs");
    let top = fields.take("top_logprobs")?.unwrap_or(0);
    let logprobs = (included || top > 0).then_some(top);
    let mut sampling = Sampling::parse(&mut fields, server, sizes, Api::Responses, logprobs)?.single()?;
    // Through their shortest decimals, so that 0.7 does not come back as 0.699999988.
    for (name, value) in [("temperature", sampling.params.temperature()), ("top_p", sampling.params.top_p())]
    {
        settings[name] = value.to_string().parse::<f64>().ok().into();
    }
    let turns = match fields.require("input")? {
        Value::String(text) => vec![json!({"role": "user", "content": text})],
        items => typed("input", items)?,
    };
    let turns = prompt::turns(fields.take("instructions")?, "input", &turns)?;
    let prompt = prompt::conversation(server, sizes, "input", &turns)?;
    // A stream has the settings in three events, and the output in its deltas and in the last four.
    let (responses, outputs) = if streamed { (3, 5) } else { (1, 1) };
    let extras = Extras {
        streamed,
        once: responses * settings.to_string().len() * ESCAPED_BYTES,
        per_prompt_token: 0,
        per_token: outputs * sizes.listed_logprobs(logprobs) + (outputs - 1) * sizes.as_string,
    };
    budget::fit(server, sizes, &mut sampling, &[&prompt], extras)?;
    let format = Responses {
        identity: Identity::new("resp_", server),
        item_id: new_id("msg_"),
        settings,
        writer: LogprobWriter::parse(&mut fields, server)?,
        sequence_number: Cell::new(0),
    };
    Ok((vec![sampling.request(prompt)], Box::new(format)))
}

fn part(text: &str, logprobs: impl Serialize) -> impl Serialize {
    json!({"type": "output_text", "annotations": []}).with("text", text).with("logprobs", logprobs)
}

fn status(choice: &Choice) -> &'static str {
    if is_cut_short(choice.finish) { "incomplete" } else { "completed" }
}

impl Responses {
    fn response(&self, progress: Value, output: impl Serialize) -> impl Serialize {
        let Identity { id, model, created } = &self.identity;
        let fixed = json!({
            "id": id, "object": "response", "created_at": created, "model": model, "error": null,
            "tools": [], "tool_choice": "none", "parallel_tool_calls": false, "store": false,
        });
        fixed.join(progress).with("output", output).join(&self.settings)
    }

    fn item(&self, status: &str, content: impl Serialize) -> impl Serialize {
        json!({"id": self.item_id, "type": "message", "role": "assistant", "status": status})
            .with("content", content)
    }

    fn finished_part(&self, choice: &Choice) -> impl Serialize {
        part(&choice.text, self.writer.entries(&choice.token_ids, &choice.logprobs))
    }

    fn finished_item(&self, choice: &Choice) -> impl Serialize {
        self.item(status(choice), [self.finished_part(choice)])
    }

    fn finished_response(&self, completions: &[&Completion]) -> impl Serialize {
        let (choice, (input, output)) = (&completions[0].choices[0], usage(completions));
        let progress = json!({
            "status": status(choice),
            "incomplete_details": is_cut_short(choice.finish).then(|| json!({"reason": "max_output_tokens"})),
            "usage": {
                "input_tokens": input, "output_tokens": output, "total_tokens": input + output,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens_details": {"reasoning_tokens": 0},
            },
        });
        self.response(progress, [self.finished_item(choice)]).join(mark(completions))
    }

    fn event(&self, kind: &str, data: impl Serialize) -> String {
        let (name, number) = (format!("response.{kind}"), self.sequence_number.get());
        self.sequence_number.set(number + 1);
        event(Some(&name), &data.with("type", &name).with("sequence_number", number).to_json())
    }

    fn item_event(&self, kind: &str, item: impl Serialize) -> String {
        self.event(kind, Field("output_index", 0).with("item", item))
    }

    fn part_event(&self, kind: &str, data: impl Serialize) -> String {
        self.event(kind, data.join(json!({"item_id": self.item_id, "output_index": 0, "content_index": 0})))
    }
}

impl Format for Responses {
    fn whole(&self, completions: &[&Completion]) -> String {
        self.finished_response(completions).to_json()
    }

    fn start(&mut self) -> String {
        let progress = json!({"status": "in_progress", "incomplete_details": null, "usage": null});
        let response = Field("response", self.response(progress, json!([])));
        self.event("created", &response)
            + &self.event("in_progress", &response)
            + &self.item_event("output_item.added", self.item("in_progress", json!([])))
            + &self.part_event("content_part.added", Field("part", part("", json!([]))))
    }

    fn delta(&mut self, delta: &Delta) -> String {
        if delta.text.is_empty() && delta.logprobs.is_empty() {
            return String::new();
        }
        let logprobs = self.writer.entries(&delta.token_ids, &delta.logprobs);
        self.part_event("output_text.delta", Field("delta", &delta.text).with("logprobs", logprobs))
    }

    fn end(&mut self, completions: &[&Completion]) -> String {
        let choice = &completions[0].choices[0];
        let logprobs = self.writer.entries(&choice.token_ids, &choice.logprobs);
        let mut events =
            self.part_event("output_text.done", Field("text", &choice.text).with("logprobs", logprobs));
        events += &self.part_event("content_part.done", Field("part", self.finished_part(choice)));
        events += &self.item_event("output_item.done", self.finished_item(choice));
        events + &self.event(status(choice), Field("response", self.finished_response(completions)))
    }

    fn stream(&self) -> Stream<'_> {
        let Identity { id, model, created } = &self.identity;
        Stream::Responses { id, model, created_at: *created, sequence_number: self.sequence_number.get() }
    }
}
