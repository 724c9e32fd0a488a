//! What a step of the runner gives back.

use std::time::Duration;

use super::audit::AuditChunk;
use crate::rules::end::{End, Fault};
use crate::running::stats::Stats;
use crate::sampling::sampler::{Outcome, Score, Slot, Ticket};

/// A submitted step, to be exchanged for its output by [`Runner::wait`](super::Runner::wait). Health and
/// statistics see only the steps that are waited for.
#[derive(Debug)]
#[must_use = "the ticket is the way to the step's tokens and faults"]
pub struct RunTicket {
    pub(super) ticket: Ticket,
    pub(super) requests: Vec<RequestOutput>,
    pub(super) forward_time: Duration,
    pub(super) sample_time: Duration,
    pub(super) checks: Checks,
}

/// The sequences of a step that belong to no request, in the order of their rows.
#[derive(Debug, Default)]
pub(super) struct Checks {
    pub audits: Vec<AuditChunk>,
    /// The decoding canary's chunk, after the number of its run.
    pub decoding: Option<(u32, AuditChunk)>,
    pub with_canary: bool,
}

/// The results of one step.
#[derive(Clone, Debug, Default)]
#[must_use = "the output carries the step's faults"]
pub struct RunOutput {
    pub(super) requests: Vec<RequestOutput>,
    pub(super) audits: Vec<Result<(), Fault>>,
    /// The statistics that do not depend on what becomes of the tokens.
    pub(crate) row_stats: Stats,
    /// Requests that failed in earlier steps which gave an error, and so no output.
    pub(super) lost_requests: u64,
}

impl RunOutput {
    /// One entry for each chunk of the schedule, in its order.
    pub fn requests(&self) -> &[RequestOutput] {
        &self.requests
    }

    /// One verdict for each chunk of an audit, in the schedule's order: [`Fault::AuditMismatch`], or the fault of a
    /// corrupt row. Either raises suspicion, and a mismatch is an [incident](super::Runner::on_incident).
    pub fn audits(&self) -> &[Result<(), Fault>] {
        &self.audits
    }

    /// The statistics of this step. Times are those that this thread spent.
    pub fn stats(&self) -> Stats {
        let mut stats = self.row_stats;
        stats.failed_requests += self.lost_requests;
        self.requests
            .iter()
            .filter_map(RequestOutput::outcome)
            .for_each(|outcome| stats.record_request(outcome));
        stats
    }
}

/// What one step did to one request.
#[derive(Clone, Debug)]
pub struct RequestOutput {
    pub(super) slot: Slot,
    pub(super) earlier_end: Option<End>,
    pub(super) drafts: usize,
    pub(super) scored: usize,
    pub(super) outcome: Option<Outcome>,
    pub(super) prompt_scores: Vec<Score>,
    /// The row of its span for which its processor failed, and why. That row has no candidates.
    pub(crate) processor_error: Option<(usize, String)>,
}

impl RequestOutput {
    getters! {
        /// The request's slot.
        slot: Slot;
        /// The scores that [`Chunk::with_prompt_logprobs`](super::Chunk::with_prompt_logprobs) asked for.
        /// A fault among them does not end the request in the sampler; that is for the caller.
        ref prompt_scores: &[Score];
    }

    /// What it sampled. There is nothing for a chunk of prefill, or for a request that had ended.
    pub fn outcome(&self) -> Option<&Outcome> {
        self.outcome.as_ref()
    }

    /// How it ended, in this step or before.
    pub fn end(&self) -> Option<End> {
        self.outcome.as_ref().map_or(self.earlier_end, Outcome::end)
    }

    /// NaN logits in the rows that it sampled in this step: zero if it sampled nothing.
    pub fn nan_count(&self) -> usize {
        self.outcome.as_ref().map_or(0, Outcome::nan_count)
    }

    /// Whether those rows held NaN or +inf, or failed a row check.
    pub fn is_corrupted(&self) -> bool {
        self.outcome.as_ref().is_some_and(Outcome::is_corrupted)
    }
}
