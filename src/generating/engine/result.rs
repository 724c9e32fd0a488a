//! What the engine gives back: events while a request runs, and its one result.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use crate::backend::details::Details;
use crate::backend::logprobs::Logprobs;
use crate::base::TokenId;
use crate::rules::end::{Fault, Finish};

/// Names a request. No two in one process share an id, and later requests have greater ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub(super) u64);

/// A submitted request, and the place where its result appears. Dropping it cancels nothing.
#[derive(Clone, Debug)]
pub struct RequestHandle {
    pub(super) id: RequestId,
    pub(super) result: Arc<OnceLock<Result<Completion, RequestError>>>,
    pub(super) nan_count: Arc<AtomicU64>,
}

impl RequestHandle {
    /// The request's id.
    pub fn id(&self) -> RequestId {
        self.id
    }

    /// NaN logits in all the rows judged for the request so far, whether it goes on, ends well or fails.
    pub fn nan_count(&self) -> u64 {
        self.nan_count.load(Ordering::Relaxed)
    }

    /// The result, once there is one. It never changes after that.
    pub fn result(&self) -> Option<Result<&Completion, RequestError>> {
        Some(self.result.get()?.as_ref().map_err(Clone::clone))
    }
}

/// What [`Engine::step`](super::Engine::step) reports.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// More output of one sequence.
    Delta(Delta),
    /// A request ended well. Its deltas add up to the completion in its handle.
    Completed(RequestId),
    /// A request failed or was cancelled. Its earlier deltas are no answer.
    Failed(RequestId, RequestError),
}

/// New output of one sequence. It holds back whatever may turn out to be part of a degenerate run,
/// and text that may turn out to be part of a stop.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Delta {
    /// The request.
    pub id: RequestId,
    /// Which of its `n` sequences this is.
    pub index: usize,
    /// New tokens.
    pub token_ids: Vec<TokenId>,
    /// New text. It may lag behind the tokens.
    pub text: String,
    /// One entry for each new token, if the request asked for logprobs.
    pub logprobs: Vec<Logprobs>,
    /// One entry for each new token, if the request asked for any details.
    pub details: Vec<Details>,
    /// Set in the sequence's last delta.
    pub finish: Option<Finish>,
}

/// The answer to a request.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Completion {
    /// The prompt.
    pub prompt_token_ids: Vec<TokenId>,
    /// If they were asked for, the logprobs of the prompt's tokens from the second on.
    pub prompt_logprobs: Vec<Logprobs>,
    /// The seed that was given or picked.
    pub seed: u64,
    /// The `n` sequences, in order.
    pub choices: Vec<Choice>,
}

/// One finished sequence.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Choice {
    /// The generated tokens, the stopping one included.
    pub token_ids: Vec<TokenId>,
    /// Their text, up to the stop.
    pub text: String,
    /// One entry for each token, if the request asked for logprobs.
    pub logprobs: Vec<Logprobs>,
    /// One entry for each token, if the request asked for any details.
    pub details: Vec<Details>,
    /// Why it ended.
    pub finish: Finish,
    /// NaN logits that it went past under [`NanPolicy::Observe`](crate::NanPolicy::Observe).
    pub nan_count: u64,
    /// Whether it went past any corrupt row under that policy.
    pub corrupted: bool,
}

/// Why a request has no answer. None of its output is returned.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RequestError {
    /// A guard stopped one of its sequences.
    #[error(transparent)]
    Fault(#[from] Fault),
    /// It was cancelled, or its engine was dropped.
    #[error("the request was cancelled")]
    Cancelled,
    /// A step that it was part of could not be run, for another reason than a failed device.
    #[error("{0}")]
    Step(String),
    /// The engine turned unhealthy, for this reason, so what it had generated cannot be trusted.
    #[error("the engine is unhealthy: {0}")]
    Unhealthy(String),
    /// Its grammar failed.
    #[error("the grammar failed: {0}")]
    Grammar(String),
    /// It was waited for on an engine that does not have it.
    #[error("the request belongs to another engine")]
    Foreign,
    /// Its logits processor failed, or gave a bad edit.
    #[error("the logits processor failed: {0}")]
    Processor(String),
}

impl RequestError {
    /// A stable name: that of the [`Fault`], or `cancelled`, `model_error`, `unhealthy`,
    /// `grammar_error`, `processor_error` or `invalid_request`.
    pub fn code(&self) -> &'static str {
        match self {
            Self::Fault(fault) => fault.code(),
            Self::Cancelled => "cancelled",
            Self::Step(_) => "model_error",
            Self::Unhealthy(_) => "unhealthy",
            Self::Grammar(_) => "grammar_error",
            Self::Processor(_) => "processor_error",
            Self::Foreign => "invalid_request",
        }
    }
}
