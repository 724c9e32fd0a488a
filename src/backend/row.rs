//! What a host backend is given for one row, and what it answers.

use super::counters::PathCounts;
use super::details::Details;
use super::logprobs::Logprobs;
use super::picks::TopKParams;
use super::row_checks::Flaw;
use super::witness::Witness;
use crate::base::TokenId;
use crate::logits::Row;
use crate::rules::config::NanPolicy;
use crate::rules::edits::TokenEdit;
use crate::rules::end::Fault;
use crate::rules::filters::{Filter, GREEDY};
use crate::rules::masks::Masks;
use crate::rules::penalties::Penalties;
use crate::rules::request::Fingerprint;
use crate::rules::wanted::Wanted;

#[derive(Clone, Copy)]
pub(super) struct RowInput<'a> {
    /// The row to draw from.
    pub row: Row<'a>,
    /// The model's row, if `row` was made of it by a processor.
    pub raw: Option<Row<'a>>,
    pub nan_policy: NanPolicy,
    pub masks: Masks<'a>,
    pub penalties: Option<&'a Penalties>,
    /// In the order of their tokens.
    pub edits: &'a [TokenEdit],
    pub filter: &'a Filter,
    pub random: u64,
    /// XTC's. Only a filter with a chain needs it.
    pub coin: u32,
    /// The token whose raw logprobs are wanted, in place of the one that is drawn.
    pub scored: Option<TokenId>,
    pub wanted: Wanted<'a>,
}

impl<'a> RowInput<'a> {
    /// Takes the best token of a row as it came.
    pub fn greedy(row: Row<'a>, nan_policy: NanPolicy) -> Self {
        let (masks, wanted) = Default::default();
        Self {
            row,
            raw: None,
            nan_policy,
            masks,
            penalties: None,
            edits: &[],
            filter: &GREEDY,
            random: 0,
            coin: 0,
            scored: None,
            wanted,
        }
    }
}

/// The places for what is wanted of a row. They start out empty.
pub(super) struct Outputs<'a> {
    pub logprobs: &'a mut Logprobs,
    pub details: &'a mut Details,
}

/// The judgement of a raw row.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Verdict {
    pub nan_count: usize,
    pub has_inf: bool,
    /// Only a row with neither can have one.
    pub flaw: Option<Flaw>,
}

impl Verdict {
    /// The fault that the row is under [`NanPolicy::Fail`], if it is corrupt.
    pub fn fault(self) -> Option<Fault> {
        match self {
            Self { nan_count: count @ 1.., .. } => Some(Fault::NanLogits { count }),
            Self { has_inf: true, .. } => Some(Fault::InfLogits),
            Self { flaw, .. } => flaw.map(Fault::from),
        }
    }

    pub fn is_corrupt(self) -> bool {
        self.fault().is_some()
    }

    /// The verdict on a raw row and the one processed from it. A corrupt raw row is the cause, and speaks for both.
    pub fn or(self, processed: Self) -> Self {
        if self.is_corrupt() { self } else { processed }
    }

    /// Adds what the row checks have found.
    pub fn with_flaw(self, flaw: Option<Flaw>) -> Self {
        self.or(Self { flaw, ..self })
    }

    pub fn enforce(self, policy: NanPolicy) -> Result<(), Fault> {
        match policy {
            NanPolicy::Fail => self.fault().map_or(Ok(()), Err),
            NanPolicy::Observe => Ok(()),
        }
    }
}

pub(super) type Sampled = (Verdict, Result<TokenId, Fault>);

/// A row that has been sampled and, if its step asks for that, checked and witnessed.
pub(super) struct Judged {
    pub verdict: Verdict,
    pub token: Result<TokenId, Fault>,
    pub fingerprint: Fingerprint,
    pub witness: Option<Witness>,
}

/// Works on rows one at a time, on one thread.
pub(super) trait RowWorker: Send {
    fn sample(&mut self, input: &RowInput<'_>, out: Outputs<'_>) -> Sampled;

    /// Writes the picks to the front of `indices`, and returns the NaN count.
    fn top_k(&mut self, row: Row<'_>, params: &TopKParams, indices: &mut [i32]) -> usize;

    fn count_nans(&mut self, row: Row<'_>) -> usize;

    fn path_counts(&self) -> PathCounts {
        PathCounts::default()
    }

    fn reset_path_counts(&mut self) {}

    /// Drops all scratch memory, and keeps the counts.
    fn renew(&mut self) {}
}
