// Layer 9
//! How a failure reaches the clients of the OpenAI and Anthropic APIs. It needs no server.
//!
//! The official SDKs swallow most errors in a stream: a flat error object, `finish_reason: "error"`,
//! a stream that just ends. A [`Failure`] is written in the shapes that make them raise.
//!
//! ```
//! use logitguard::Fault;
//! use logitguard::wire::{Api, Failure, Stream};
//!
//! let failure = Failure::from(Fault::NanLogits { count: 3 });
//!
//! // Nothing has been sent yet: this is the whole reply, with none of the output.
//! assert_eq!(failure.status(), 500);
//! assert!(failure.headers().any(|header| header == ("x-should-retry", "true")));
//! assert!(failure.body(Api::Messages).contains("api_error"));
//!
//! // A stream is under way: send this, and close it.
//! assert!(failure.stream_end(Stream::ChatCompletions).ends_with("data: [DONE]\n\n"));
//! ```

mod failure;
mod shapes;
mod sse;

pub use failure::Failure;
pub use shapes::{Api, Stream};
pub use sse::{DONE, event};
