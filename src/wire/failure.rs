//! The status, the code and the retry advice that each error earns.

use std::fmt::Display;

use crate::base::Error;
use crate::generating::engine::RequestError;
use crate::rules::end::{Blame, Fault};

/// Why a client gets no answer. Make one from a [`Fault`], a [`RequestError`] or an [`Error`], or
/// with a code of your own.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{code}: {message}")]
pub struct Failure {
    status: u16,
    code: String,
    message: String,
    param: Option<String>,
    should_retry: bool,
}

impl Failure {
    /// A failure with an HTTP status and a stable code. A status outside 400 to 599 becomes 500, as
    /// a client would not take it for an error.
    pub fn new(status: u16, code: impl Into<String>, message: impl Display) -> Self {
        let status = if (400..600).contains(&status) { status } else { 500 };
        let should_retry = matches!(status, 408 | 429 | 500..);
        Self { status, code: code.into(), message: message.to_string(), param: None, should_retry }
    }

    settings! {
        /// Whether the same request may succeed later, or on another replica. Default: for the
        /// statuses 408, 429, and 500 and up.
        should_retry, with_should_retry: bool;
    }

    /// Names the field of the request that is at fault.
    #[must_use]
    pub fn with_param(mut self, param: impl Into<String>) -> Self {
        self.param = Some(param.into());
        self
    }

    /// The field of the request that is at fault.
    pub fn param(&self) -> Option<&str> {
        self.param.as_deref()
    }

    getters! {
        /// The HTTP status, for a reply that has not begun.
        status: u16;
        /// The stable code. Messages on the wire begin with it, since some clients show nothing else.
        ref code: &str;
    }

    /// The HTTP headers, for a reply that has not begun.
    pub fn headers(&self) -> impl Iterator<Item = (&'static str, &'static str)> + use<> {
        let retry = if self.should_retry { "true" } else { "false" };
        [("content-type", "application/json"), ("x-should-retry", retry)].into_iter()
    }
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        Self::new(500, fault.code(), fault).with_should_retry(fault.blame() != Blame::Request)
    }
}

impl From<RequestError> for Failure {
    fn from(error: RequestError) -> Self {
        let (status, should_retry) = match error {
            RequestError::Fault(fault) => return fault.into(),
            RequestError::Unhealthy(_) | RequestError::Cancelled => (503, true),
            RequestError::Step(_) => (500, true),
            RequestError::Grammar(_) | RequestError::Processor(_) | RequestError::Foreign => (500, false),
        };
        Self::new(status, error.code(), &error).with_should_retry(should_retry)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let new = |status, code| Self::new(status, code, &error);
        match &error {
            Error::Invalid { field, .. } => new(400, "invalid_request").with_param(*field),
            Error::PromptTooLong { .. } => new(400, "context_length_exceeded"),
            Error::SlotsFull { .. } => new(429, "overloaded"),
            Error::Unhealthy(_) | Error::WarmUp(_) => new(503, "unhealthy"),
            Error::Model(_) => new(500, "model_error"),
            Error::Device { .. } => new(500, Fault::Device.code()),
            Error::Thread(_) | Error::Ranks(_) => new(500, "internal_error"),
            Error::Shape { .. } | Error::StaleSlot { .. } | Error::Usage(_) => {
                new(500, "internal_error").with_should_retry(false)
            }
        }
    }
}
