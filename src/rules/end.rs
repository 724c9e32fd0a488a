//! The ways in which a request ends.

use crate::base::TokenId;

/// How a request ended: well or badly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(rename_all = "snake_case"))]
#[expect(clippy::exhaustive_enums, reason = "a wildcard arm could pass a fault off as an answer")]
pub enum End {
    /// The output is an answer.
    Finish(Finish),
    /// The output must not be passed on as an answer.
    Fault(Fault),
}

/// Why a request ended well.
// Stored request state numbers the variants of both enums: new ones go last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum Finish {
    /// One of the model's EOS ids.
    Eos,
    /// This entry of `stop_token_ids`.
    StopToken(TokenId),
    /// The entry of `stop_words` at this index.
    StopWord(usize),
    /// The stop string at this index. Only the engine gives it, as the sampler sees no text.
    StopString(usize),
    /// `repetition_detection` found a loop.
    Repetition,
    /// `max_tokens` or the context was reached.
    Length,
}

impl Finish {
    /// The `finish_reason` of the wire formats: `stop`, `repetition` or `length`.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::Eos | Self::StopToken(_) | Self::StopWord(_) | Self::StopString(_) => "stop",
            Self::Repetition => "repetition",
            Self::Length => "length",
        }
    }
}

/// Why a request failed. A fault touches no other request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum Fault {
    /// The raw row held NaN.
    #[error("the model produced NaN in {count} of the logits")]
    NanLogits {
        /// The NaN entries within the vocabulary.
        count: usize,
    },
    /// The raw row held +inf, and no NaN.
    #[error("the model produced a logit of +inf")]
    InfLogits,
    /// Every token was masked or -inf.
    #[error("no token is left to sample: each is masked or has a logit of -inf")]
    NoCandidates,
    /// The model repeated a token that valid output never repeats.
    #[error("the model repeated token {token_id} {run_length} times, which valid output never does")]
    DegenerateRun {
        /// The token.
        token_id: TokenId,
        /// The copies in a row.
        run_length: usize,
    },
    /// The device failed, broke an invariant of the kernels, or gave a result that the host's own
    /// checks refute.
    #[error("the device failed, or gave a result that cannot be right")]
    Device,
    /// This library panicked while it worked on the request. That is a bug, and its message goes to the log.
    #[error("the sampler hit a bug of its own")]
    Internal,
    /// An edit in device memory had a token past the vocabulary, or a delta of NaN or +inf. One that names no row
    /// of the step may have been meant for any, so it fails them all.
    #[error("an edit in device memory has a row or a token out of range, or a delta of NaN or +inf")]
    BadEdit,
    /// The request has `return_kept`, and its filters kept more than the sampler's `max_kept`.
    #[error(
        "the filters kept more than the {max_kept} tokens that return_kept can list: lower top_p, or set top_k"
    )]
    TooManyKept {
        /// The sampler's limit.
        max_kept: usize,
    },
    /// The raw row had the same finite value in every entry. Only [row checks](crate::SamplerConfig::row_checks) find
    /// this and the next two.
    #[error("the model produced the same logit for every token")]
    FlatLogits,
    /// The raw row had a run of exact zeros over a sixteenth of the vocabulary or more, as an unwritten shard leaves.
    #[error("the model left a sixteenth of the logits, or more, at exactly zero")]
    DeadLogits,
    /// The raw row repeated the request's previous one, although the two follow different tokens.
    #[error("the model repeated the logits of the token before")]
    StaleLogits,
    /// An [audit](crate::runner::Audit) computed the sequence again, and got other logits.
    #[error("the logits for position {position} were different when the sequence was computed again")]
    AuditMismatch {
        /// The first token whose row differed, counted from the start of the prompt.
        position: usize,
    },
}

impl Fault {
    /// A stable name: `nan_logits`, `inf_logits`, `no_candidates`, `degenerate_run`, `device_fault`,
    /// `internal_error`, `bad_edit`, `too_many_kept`, `flat_logits`, `dead_logits`, `stale_logits` or
    /// `audit_mismatch`.
    pub fn code(&self) -> &'static str {
        match self {
            Self::NanLogits { .. } => "nan_logits",
            Self::InfLogits => "inf_logits",
            Self::NoCandidates => "no_candidates",
            Self::DegenerateRun { .. } => "degenerate_run",
            Self::Device => "device_fault",
            Self::Internal => "internal_error",
            Self::BadEdit => "bad_edit",
            Self::TooManyKept { .. } => "too_many_kept",
            Self::FlatLogits => "flat_logits",
            Self::DeadLogits => "dead_logits",
            Self::StaleLogits => "stale_logits",
            Self::AuditMismatch { .. } => "audit_mismatch",
        }
    }

    /// Who can have caused it.
    pub(crate) fn blame(&self) -> Blame {
        match self {
            Self::NanLogits { .. }
            | Self::InfLogits
            | Self::Device
            | Self::Internal
            | Self::BadEdit
            | Self::FlatLogits
            | Self::DeadLogits
            | Self::StaleLogits
            | Self::AuditMismatch { .. } => Blame::Machine,
            Self::NoCandidates | Self::TooManyKept { .. } => Blame::Request,
            Self::DegenerateRun { .. } => Blame::Either,
        }
    }
}

/// Who is to blame for a fault, which decides whether to retry the request and to suspect the machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Blame {
    /// The request's own parameters, which would do the same again.
    Request,
    /// The model, the device, the engine or this library. No parameter can cause it.
    Machine,
    /// The machine, unless the request has steered the model into it, as a bias can.
    Either,
}
