//! Anthropic's Messages.

use serde_json::{Value, json};

use super::budget::{self, Extras, Sizes};
use super::fields::{Fields, unsupported};
use super::lazy::Object;
use super::sampling::Sampling;
use super::unsupported::check_absent;
use super::{Format, Identity, Parsed, is_cut_short, mark, prompt, typed_event, usage};
use crate::generating::engine::{Choice, Completion, Delta};
use crate::rules::end::Finish;
use crate::serve::Server;
use crate::wire::{Api, Failure, Stream, event};

struct Messages {
    identity: Identity,
    stop: Vec<String>,
    input_tokens: usize,
    max_tokens: Option<usize>,
}

pub(super) fn parse(mut fields: Fields, server: &Server, sizes: &Sizes, streamed: bool) -> Parsed {
    let foreign =
        ["echo", "add_special_tokens", "logprobs", "top_logprobs", "prompt_logprobs", "return_token_ids"];
    check_absent(&fields, &foreign, "on this route")?;
    let mut sampling = Sampling::parse(&mut fields, server, sizes, Api::Messages, None)?.single()?;
    let prompt = prompt::conversation(server, sizes, "messages", &turns(&mut fields)?)?;
    let max_tokens = sampling.params.max_tokens();
    budget::fit(server, sizes, &mut sampling, &[&prompt], Extras { streamed, ..Extras::default() })?;
    let format = Messages {
        identity: Identity::new("msg_", server),
        stop: sampling.stop.clone(),
        input_tokens: prompt.len(),
        max_tokens,
    };
    Ok((vec![sampling.request(prompt)], Box::new(format)))
}

fn turns(fields: &mut Fields) -> Result<Vec<prompt::Turn>, Failure> {
    let system = fields.take_value("system").map(|system| prompt::text("system", &system)).transpose()?;
    let turns: Vec<Value> = fields.require("messages")?;
    // On this API a last turn by the assistant is to be continued, and the template would close it.
    if turns.last().is_some_and(|turn| turn["role"] == "assistant") {
        return Err(unsupported("messages", "an assistant prefill"));
    }
    let mut turns = prompt::turns(system, "messages", &turns)?;
    // It also takes consecutive turns of the user, or of the assistant, for one.
    turns.dedup_by(|(role, text), (earlier_role, earlier)| {
        let joins = role == earlier_role && *role != "system";
        earlier.extend(["\n", text].into_iter().filter(|_| joins));
        joins
    });
    Ok(turns)
}

pub(super) fn count_tokens(mut fields: Fields, server: &Server) -> Result<String, Failure> {
    Ok(json!({"input_tokens": prompt::count(server, "messages", turns(&mut fields)?)?}).to_string())
}

impl Messages {
    fn empty_message(&self) -> Value {
        json!({
            "id": self.identity.id, "type": "message", "role": "assistant", "model": self.identity.model,
            "content": [], "stop_reason": null, "stop_sequence": null,
            "usage": {"input_tokens": self.input_tokens, "output_tokens": 0},
        })
    }

    fn describe_stop(&self, to: &mut Value, choice: &Choice) {
        let (reason, sequence) = match choice.finish {
            Finish::StopString(index) => ("stop_sequence", self.stop.get(index)),
            Finish::Length if Some(choice.token_ids.len()) < self.max_tokens => {
                ("model_context_window_exceeded", None)
            }
            finish if is_cut_short(finish) => ("max_tokens", None),
            _ => ("end_turn", None),
        };
        to["stop_reason"] = reason.into();
        to["stop_sequence"] = json!(sequence);
    }
}

impl Format for Messages {
    fn whole(&self, completions: &[&Completion]) -> String {
        let (mut message, choice) = (self.empty_message(), &completions[0].choices[0]);
        message["content"] = json!([{"type": "text", "text": choice.text}]);
        message["usage"]["output_tokens"] = usage(completions).1.into();
        self.describe_stop(&mut message, choice);
        message.join(mark(completions)).to_json()
    }

    fn start(&mut self) -> String {
        let block =
            json!({"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}});
        [json!({"type": "message_start", "message": self.empty_message()}), block]
            .iter()
            .map(typed_event)
            .collect()
    }

    fn delta(&mut self, delta: &Delta) -> String {
        if delta.text.is_empty() {
            return String::new();
        }
        let text = json!({"type": "text_delta", "text": delta.text});
        typed_event(&json!({"type": "content_block_delta", "index": 0, "delta": text}))
    }

    fn end(&mut self, completions: &[&Completion]) -> String {
        let (input, output) = usage(completions);
        let mut last =
            json!({"type": "message_delta", "usage": {"input_tokens": input, "output_tokens": output}});
        self.describe_stop(&mut last["delta"], &completions[0].choices[0]);
        let block = json!({"type": "content_block_stop", "index": 0});
        let last = event(Some("message_delta"), &last.join(mark(completions)).to_json());
        [typed_event(&block), last, typed_event(&json!({"type": "message_stop"}))].concat()
    }

    fn stream(&self) -> Stream<'_> {
        Stream::Messages
    }
}
