//! A failure as each API writes it.

use serde_json::{Value, json};

use super::{DONE, Failure, event};

/// The API that a client speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Api {
    /// OpenAI's `/v1/chat/completions`.
    ChatCompletions,
    /// OpenAI's `/v1/completions`.
    Completions,
    /// OpenAI's `/v1/responses`.
    Responses,
    /// Anthropic's `/v1/messages`.
    Messages,
}

/// A stream that is under way, with what its last events must repeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stream<'a> {
    /// It ends in an error event, then `[DONE]`.
    ChatCompletions,
    /// It ends in an error event, then `[DONE]`.
    Completions,
    /// It ends in `error`, then `response.failed` with no output. Send no `.done` event for an item
    /// that is still open: agents keep every item that was closed, even if the response then fails.
    Responses {
        /// The id that `response.created` gave.
        id: &'a str,
        /// Its model.
        model: &'a str,
        /// Its time, in seconds since 1970.
        created_at: u64,
        /// The number of the next event.
        sequence_number: u64,
    },
    /// It ends in an `error` event. Send no `message_stop`.
    Messages,
}

impl Failure {
    /// The JSON body, for a reply that has not begun.
    pub fn body(&self, api: Api) -> String {
        match api {
            Api::Messages => json!({"type": "error", "error": self.anthropic()}),
            Api::ChatCompletions | Api::Completions | Api::Responses => json!({"error": self.openai()}),
        }
        .to_string()
    }

    /// The server-sent events that end a stream. Nothing may follow them.
    pub fn stream_end(&self, stream: Stream<'_>) -> String {
        match stream {
            Stream::ChatCompletions | Stream::Completions => event(None, &self.body(Api::Completions)) + DONE,
            Stream::Messages => event(Some("error"), &self.body(Api::Messages)),
            Stream::Responses { id, model, created_at, sequence_number } => {
                // The flat fields are the specified ones, but the SDK raises only for the nested object.
                let error = json!({
                    "type": "error", "sequence_number": sequence_number,
                    "code": self.code(), "message": self.to_string(), "param": self.param(),
                    "error": self.openai(),
                });
                // A response's code comes from a closed list, so ours is only in the message.
                let failed = json!({
                    "type": "response.failed", "sequence_number": sequence_number.saturating_add(1),
                    "response": {
                        "id": id, "object": "response", "created_at": created_at, "model": model,
                        "status": "failed", "error": {"code": "server_error", "message": self.to_string()},
                        "output": [], "incomplete_details": null, "usage": null,
                        "tools": [], "tool_choice": "none", "parallel_tool_calls": false,
                    },
                });
                event(Some("error"), &error.to_string())
                    + &event(Some("response.failed"), &failed.to_string())
            }
        }
    }

    fn openai(&self) -> Value {
        let kind = match self.status() {
            401 => "authentication_error",
            429 => "rate_limit_error",
            500.. => "server_error",
            _ => "invalid_request_error",
        };
        json!({"message": self.to_string(), "type": kind, "param": self.param(), "code": self.code()})
    }

    fn anthropic(&self) -> Value {
        let kind = match self.status() {
            401 => "authentication_error",
            403 => "permission_error",
            404 => "not_found_error",
            413 => "request_too_large",
            429 => "rate_limit_error",
            529 => "overloaded_error",
            500.. => "api_error",
            _ => "invalid_request_error",
        };
        json!({"type": kind, "message": self.to_string(), "code": self.code()})
    }
}
