//! Tickets, and the outcomes that they are exchanged for.

use std::ops::Range;
use std::sync::Arc;

use super::results::SharedResults;
use super::score::Score;
use super::slots::Slot;
use crate::backend::details::Details;
use crate::backend::incident::Incident;
use crate::backend::logprobs::Logprobs;
use crate::backend::row::Verdict;
use crate::backend::step::SpanResult;
use crate::backend::witness::Witness;
use crate::base::ranks::Ranks;
use crate::base::{Error, TokenId};
use crate::rules::end::{End, Fault, Finish};

/// A submitted step, to be exchanged for its outcomes by [`Sampler::wait`](super::Sampler::wait).
///
/// Dropping or forgetting a ticket is safe. The step still happens, and a request that it ended
/// reports that end in every later step and in its state.
#[must_use = "the ticket is the way to the step's tokens and faults"]
pub struct Ticket {
    pub(super) sampler: u64,
    pub(super) shared: Arc<SharedResults>,
}

impl std::fmt::Debug for Ticket {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Ticket").finish_non_exhaustive()
    }
}

/// The outcomes of a step: one for each request, in the order of their rows.
#[derive(Clone)]
#[must_use = "outcomes carry the step's faults"]
pub struct Outcomes {
    shared: Arc<SharedResults>,
    unread: Range<usize>,
}

impl Outcomes {
    /// The results of the step's scored rows, in the order in which they were given.
    pub fn scores(&self) -> impl ExactSizeIterator<Item = Score> + use<> {
        let (shared, results) = (Arc::clone(&self.shared), self.shared.wait());
        (results.slots.len()..results.slots.len() + results.scored)
            .map(move |index| Score { shared: Arc::clone(&shared), index })
    }

    /// `shared` has been filled in, so no wait for it blocks.
    pub(super) fn new(shared: Arc<SharedResults>) -> Result<Self, Error> {
        let error = shared.wait().error.lock().take();
        error.map_or(Ok(Self { unread: 0..shared.wait().slots.len(), shared }), Err)
    }
}

impl Iterator for Outcomes {
    type Item = Outcome;

    fn next(&mut self) -> Option<Outcome> {
        self.unread.next().map(|index| Outcome { shared: Arc::clone(&self.shared), index })
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.unread.size_hint()
    }
}

impl ExactSizeIterator for Outcomes {}

impl std::fmt::Debug for Outcomes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(self.clone()).finish()
    }
}

/// What one step did to one request: the tokens that it accepted, and perhaps an end.
///
/// A request that had ended before the step gets no tokens, and the same end again.
///
/// ```
/// # use logitguard::{End, Finish, Logits, Sampler, SamplerConfig, SamplingParams};
/// let mut sampler = Sampler::cpu(SamplerConfig::new(3))?;
/// let slot = sampler.admit(&SamplingParams::greedy().with_logprobs(2).with_max_tokens(1), &[0])?;
/// let ticket = sampler.submit(Logits::new(&[0.0, 2.0, 1.0], 3)?, &[slot])?;
/// let outcome = sampler.wait(ticket)?.next().unwrap();
/// assert_eq!(outcome.tokens()?, [1]);
/// assert_eq!(outcome.logprobs()[0].top().len(), 2);
/// assert_eq!(outcome.end(), Some(End::Finish(Finish::Length)));
/// # Ok::<(), logitguard::BoxError>(())
/// ```
#[derive(Clone)]
#[must_use = "an outcome may carry a fault"]
pub struct Outcome {
    shared: Arc<SharedResults>,
    index: usize,
}

impl Outcome {
    fn result(&self) -> &SpanResult {
        &self.shared.wait().spans[self.index]
    }

    /// The request's slot.
    pub fn slot(&self) -> Slot {
        self.shared.wait().slots[self.index]
    }

    /// The new tokens: one, or more where drafts came true. A stopping token is included.
    ///
    /// # Errors
    /// The fault, if the request has failed.
    pub fn tokens(&self) -> Result<&[TokenId], Fault> {
        match self.end() {
            Some(End::Fault(fault)) => Err(fault),
            _ => Ok(self.tokens_despite_fault()),
        }
    }

    /// The new tokens even of a failed request: those before a corrupt row, or up to the one that
    /// completed a degenerate run. A stop string among them still ends the request well. A step that
    /// ends in [`Fault::Device`] gives none.
    pub fn tokens_despite_fault(&self) -> &[TokenId] {
        &self.result().tokens
    }

    /// One entry for each new token, or none if the request did not ask for logprobs.
    pub fn logprobs(&self) -> &[Logprobs] {
        self.result().logprobs()
    }

    /// One entry for each new token, or none unless the request has `return_entropy`, `logprob_token_ids` or
    /// `return_kept`.
    pub fn details(&self) -> &[Details] {
        self.result().details()
    }

    /// One entry for each new token, or none unless the step [has them](super::Step::with_witnesses).
    pub fn witnesses(&self) -> &[Witness] {
        if self.shared.wait().has_witnesses { &self.result().witnesses } else { &[] }
    }

    /// How the request ended, if it has.
    pub fn end(&self) -> Option<End> {
        self.result().end
    }

    /// How the request ended, if it has ended well.
    pub fn finish(&self) -> Option<Finish> {
        match self.end()? {
            End::Finish(finish) => Some(finish),
            End::Fault(_) => None,
        }
    }

    /// Rows that this step judged for the request. Rows past an end or a wrong draft are not.
    pub fn rows_judged(&self) -> usize {
        self.result().rows_judged
    }

    /// NaN logits in those rows.
    pub fn nan_count(&self) -> usize {
        self.result().nan_count
    }

    /// Whether any of those rows held NaN or +inf, or failed a row check.
    pub fn is_corrupted(&self) -> bool {
        self.result().corrupted
    }

    /// Under a [sharded](crate::shards) sampler, the ranks whose parts of those raw rows were corrupt. A flat or stale
    /// row names them all.
    pub fn corrupt_ranks(&self) -> Ranks {
        self.result().corrupt_ranks
    }

    /// The row on which the request faulted in this step, if the sampler keeps such rows.
    pub fn incident(&self) -> Option<&Incident> {
        self.result().incident.as_deref()
    }

    /// The request's end, unless this outcome only repeats it.
    pub(crate) fn new_end(&self) -> Option<End> {
        self.end().filter(|_| self.rows_judged() > 0 || self.result().failed_unjudged)
    }

    /// Whether the request had ended before this step.
    pub(crate) fn repeats_end(&self) -> bool {
        self.end() != self.new_end()
    }

    /// Whether the device's result was lost or refuted. The request may have ended well before.
    pub(crate) fn is_device_fault(&self) -> bool {
        self.result().device_fault
    }

    /// Whether this step met the request's first corrupt row.
    pub(crate) fn is_first_corruption(&self) -> bool {
        self.result().first_corruption
    }

    /// Each corrupt row's index among the request's, and its verdict.
    pub(crate) fn corrupt_rows(&self) -> &[(usize, Verdict)] {
        &self.result().corrupt_rows
    }

    /// What the first of them is as a fault, under either policy.
    pub(crate) fn corruption(&self) -> Option<Fault> {
        self.corrupt_rows().first()?.1.fault()
    }

    /// The NaN count of the row that gave the new token at `index`, if that row was corrupt.
    pub(crate) fn corruption_at(&self, index: usize) -> Option<usize> {
        self.result().corrupt_rows.iter().find(|&&(row, _)| row == index).map(|(_, it)| it.nan_count)
    }
}

impl std::fmt::Debug for Outcome {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Outcome")
            .field("slot", &self.slot())
            .field("tokens", &self.tokens_despite_fault())
            .field("end", &self.end())
            .field("nan_count", &self.nan_count())
            .finish_non_exhaustive()
    }
}
