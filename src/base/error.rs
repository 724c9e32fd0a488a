//! Errors of a call. A call that returns one has changed nothing, unless its docs say otherwise.
//! What goes wrong with one request while it runs is a [`Fault`](crate::Fault) instead.

use std::fmt::Display;
use std::ops::RangeInclusive;

use crate::base::TokenId;

/// An error from code that the user supplies, such as a model or a grammar.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// The result of a call into this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call was refused.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A parameter, a setting or a token id is out of range.
    #[error("invalid {field}: got {value}, expected {expected}")]
    #[non_exhaustive]
    Invalid {
        /// The name of the parameter or setting.
        field: &'static str,
        /// What was given.
        value: String,
        /// What is allowed.
        expected: String,
    },
    /// The sizes of a step's inputs do not fit each other.
    #[error("wrong shape for {what}: got {actual}, expected {expected}")]
    #[non_exhaustive]
    Shape {
        /// The input that does not fit.
        what: &'static str,
        /// Its size.
        actual: usize,
        /// The size that would fit.
        expected: String,
    },
    /// The prompt leaves no room for output.
    #[error("the prompt has {tokens} tokens, which leaves no room in a context of {max_seq_len}")]
    #[non_exhaustive]
    PromptTooLong {
        /// Tokens in the prompt.
        tokens: usize,
        /// The most tokens that prompt and output may hold together.
        max_seq_len: usize,
    },
    /// The slot was released, or belongs to another sampler.
    #[error("stale slot {index}: it was released, or it belongs to another sampler")]
    #[non_exhaustive]
    StaleSlot {
        /// The slot's index.
        index: usize,
    },
    /// Every slot is taken.
    #[error("all {max_slots} slots are taken: release one, or raise max_slots")]
    #[non_exhaustive]
    SlotsFull {
        /// The number of slots.
        max_slots: usize,
    },
    /// The call is not valid at this point, or not on this object.
    #[error("{0}")]
    Usage(&'static str),
    /// The model failed, or returned logits of the wrong shape.
    #[error("the model failed: {0}")]
    Model(#[source] BoxError),
    /// Warm-up met a fault or an error, or the canary did not match.
    #[error("warm-up failed: {0}")]
    WarmUp(String),
    /// Canaries have failed, for this reason, and work is refused until a reset.
    #[error("the engine is unhealthy: {0}")]
    Unhealthy(String),
    /// CUDA is not to be had, or a call into it failed.
    #[error("CUDA failed while {operation}: {cause}")]
    #[non_exhaustive]
    Device {
        /// What was being done.
        operation: &'static str,
        /// What the driver or the kernel reported.
        cause: String,
    },
    /// The system refused a thread.
    #[error("could not start a worker thread: {0}")]
    Thread(#[source] std::io::Error),
    /// The ranks of a [sharded](crate::shards) sampler disagree, or their communicator failed.
    #[error("{0}")]
    Ranks(String),
}

impl Error {
    pub(crate) fn invalid(field: &'static str, value: impl Display, expected: impl Display) -> Self {
        Self::Invalid { field, value: value.to_string(), expected: expected.to_string() }
    }

    pub(crate) fn device(operation: &'static str, cause: impl Display) -> Self {
        Self::Device { operation, cause: cause.to_string() }
    }

    pub(crate) fn shape(what: &'static str, actual: usize, expected: impl Display) -> Self {
        Self::Shape { what, actual, expected: expected.to_string() }
    }
}

/// Refuses a value outside `range`. NaN is outside every range.
pub(crate) fn check_range<T: PartialOrd + Display>(
    field: &'static str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<()> {
    if range.contains(&value) {
        return Ok(());
    }
    let (low, high) = range.into_inner();
    Err(Error::invalid(field, value, format_args!("a number from {low} to {high}")))
}

/// Refuses a list longer than `limit`.
pub(crate) fn check_count(field: &'static str, count: usize, limit: usize) -> Result<()> {
    if count <= limit {
        return Ok(());
    }
    Err(Error::invalid(field, format_args!("{count} entries"), format_args!("at most {limit}")))
}

/// Refuses an id past the vocabulary.
pub(crate) fn check_ids<'a>(
    field: &'static str,
    ids: impl IntoIterator<Item = &'a TokenId>,
    vocab_size: usize,
) -> Result<()> {
    let Some(id) = ids.into_iter().find(|&&id| id as usize >= vocab_size) else { return Ok(()) };
    let expected = format_args!("an id below the vocabulary size {vocab_size}");
    Err(Error::invalid(field, format_args!("token id {id}"), expected))
}

/// Runs code that the user supplied, and turns a panic in it into an error.
pub(crate) fn contained<T>(call: impl FnOnce() -> Result<T, BoxError>) -> Result<T, BoxError> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(call)).unwrap_or_else(|panic| {
        let text =
            panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(format!("it panicked: {}", text.unwrap_or("no message")).into())
    })
}

/// As [`contained`], for code that has no error of its own.
pub(crate) fn caught<T>(call: impl FnOnce() -> T) -> Result<T, BoxError> {
    contained(|| Ok(call()))
}
