//! OpenAI's Responses. Nothing is stored, and the output is one message with one part.

use serde_json::{Value, json};

use super::fields::{Fields, typed};
use super::logprobs::LogprobWriter;
use super::sampling::Sampling;
use super::unsupported::check_absent;
use super::{Format, Identity, Parsed, is_cut_short, marked, new_id, prompt, typed_event, usage};
use crate::generating::engine::{Completion, Delta};
use crate::serve::Server;
use crate::wire::Stream;

struct Responses {
    identity: Identity,
    item_id: String,
    /// The request's settings, which a response repeats.
    settings: Value,
    writer: LogprobWriter,
    sequence_number: u64,
}

pub(super) fn parse(mut fields: Fields, server: &Server) -> Parsed {
    let foreign = ["echo", "add_special_tokens", "logprobs", "prompt_logprobs", "prompt", "max_tokens"];
    check_absent(&fields, &foreign, "on this route")?;
    let repeated = ["instructions", "max_output_tokens", "metadata", "top_logprobs"];
    let mut settings: Value = repeated.into_iter().map(|name| (name, fields.peek(name).cloned())).collect();

    let include: Vec<String> = fields.take("include")?.unwrap_or_default();
    let included = include.iter().any(|name| name == "message.output_text.logprobs");
    let top = fields.take("top_logprobs")?.unwrap_or(0);
    let logprobs = (included || top > 0).then_some(top);
    let max_tokens = fields.take("max_output_tokens")?;
    let sampling = Sampling::parse(&mut fields, server, max_tokens, logprobs)?.single()?;
    // Through their shortest decimals, so that 0.7 does not come back as 0.699999988.
    for (name, value) in [("temperature", sampling.params.temperature()), ("top_p", sampling.params.top_p())]
    {
        settings[name] = value.to_string().parse::<f64>().ok().into();
    }
    let turns = match fields.require("input")? {
        Value::String(text) => vec![json!({"role": "user", "content": text})],
        items => typed("input", items)?,
    };
    let prompt = prompt::conversation(server, fields.take("instructions")?, "input", &turns)?;
    let format = Responses {
        identity: Identity::new("resp_", server),
        item_id: new_id("msg_"),
        settings,
        writer: LogprobWriter::parse(&mut fields, server)?,
        sequence_number: 0,
    };
    Ok((vec![sampling.request(prompt)], Box::new(format)))
}

fn part(text: &str, logprobs: Value) -> Value {
    json!({"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs})
}

impl Responses {
    fn response(&self, status: &str) -> Value {
        let Identity { id, model, created } = &self.identity;
        let mut response = json!({
            "id": id, "object": "response", "created_at": created, "model": model,
            "status": status, "error": null, "output": [], "incomplete_details": null, "usage": null,
            "tools": [], "tool_choice": "none", "parallel_tool_calls": false, "store": false,
        });
        for (name, value) in self.settings.as_object().into_iter().flatten() {
            response[name] = value.clone();
        }
        response
    }

    fn item(&self, status: &str, content: &[Value]) -> Value {
        json!({"id": self.item_id, "type": "message", "role": "assistant", "status": status, "content": content})
    }

    fn event(&mut self, kind: &str, mut data: Value) -> String {
        data["type"] = format!("response.{kind}").into();
        data["sequence_number"] = self.sequence_number.into();
        self.sequence_number += 1;
        typed_event(&data)
    }

    fn part_event(&mut self, kind: &str, mut data: Value) -> String {
        data["item_id"] = self.item_id.as_str().into();
        data["output_index"] = 0.into();
        data["content_index"] = 0.into();
        self.event(kind, data)
    }
}

impl Format for Responses {
    fn whole(&self, completions: &[Completion]) -> Value {
        let (choice, (input, output)) = (&completions[0].choices[0], usage(completions));
        let status = if is_cut_short(choice.finish) { "incomplete" } else { "completed" };
        let mut response = self.response(status);
        if is_cut_short(choice.finish) {
            response["incomplete_details"] = json!({"reason": "max_output_tokens"});
        }
        let text = part(&choice.text, self.writer.entries(&choice.token_ids, &choice.logprobs));
        response["output"] = json!([self.item(status, &[text])]);
        response["usage"] = json!({
            "input_tokens": input, "output_tokens": output, "total_tokens": input + output,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        });
        marked(response, completions)
    }

    fn start(&mut self) -> String {
        let (response, item) = (self.response("in_progress"), self.item("in_progress", &[]));
        [
            self.event("created", json!({"response": response})),
            self.event("in_progress", json!({"response": response})),
            self.event("output_item.added", json!({"output_index": 0, "item": item})),
            self.part_event("content_part.added", json!({"part": part("", json!([]))})),
        ]
        .concat()
    }

    fn delta(&mut self, delta: &Delta) -> String {
        if delta.text.is_empty() && delta.logprobs.is_empty() {
            return String::new();
        }
        let logprobs = self.writer.entries(&delta.token_ids, &delta.logprobs);
        self.part_event("output_text.delta", json!({"delta": delta.text, "logprobs": logprobs}))
    }

    fn end(&mut self, completions: &[Completion]) -> String {
        let response = self.whole(completions);
        let item = &response["output"][0];
        let part = &item["content"][0];
        [
            self.part_event("output_text.done", json!({"text": part["text"], "logprobs": part["logprobs"]})),
            self.part_event("content_part.done", json!({"part": part})),
            self.event("output_item.done", json!({"output_index": 0, "item": item})),
            self.event(response["status"].as_str().unwrap_or_default(), json!({"response": response})),
        ]
        .concat()
    }

    fn stream(&self) -> Stream<'_> {
        let Identity { id, model, created } = &self.identity;
        Stream::Responses { id, model, created_at: *created, sequence_number: self.sequence_number }
    }
}
