//! What a host backend is given for one row, and what it answers.

use super::counters::PathCounts;
use super::logprobs::Logprobs;
use super::picks::TopKParams;
use crate::base::TokenId;
use crate::logits::Row;
use crate::rules::config::NanPolicy;
use crate::rules::end::Fault;
use crate::rules::filters::Filter;
use crate::rules::masks::Masks;
use crate::rules::params::LogprobsMode;
use crate::rules::penalties::Penalties;

#[derive(Clone, Copy)]
pub(super) struct RowInput<'a> {
    pub row: Row<'a>,
    pub nan_policy: NanPolicy,
    pub masks: Masks<'a>,
    pub penalties: Option<&'a Penalties>,
    pub filter: Filter,
    pub random: u64,
    /// The token whose raw logprobs are wanted, in place of the one that is drawn.
    pub scored: Option<TokenId>,
}

/// A request for logprobs, and the place for them.
pub(super) struct WantedLogprobs<'a> {
    pub top: usize,
    pub mode: LogprobsMode,
    pub out: &'a mut Logprobs,
}

/// The judgement of a raw row.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Verdict {
    pub nan_count: usize,
    pub has_inf: bool,
}

impl Verdict {
    pub fn is_corrupt(self) -> bool {
        self.nan_count > 0 || self.has_inf
    }

    pub fn enforce(self, policy: NanPolicy) -> Result<(), Fault> {
        match policy {
            NanPolicy::Fail if self.nan_count > 0 => Err(Fault::NanLogits { count: self.nan_count }),
            NanPolicy::Fail if self.has_inf => Err(Fault::InfLogits),
            NanPolicy::Fail | NanPolicy::Observe => Ok(()),
        }
    }
}

pub(super) type Sampled = (Verdict, Result<TokenId, Fault>);

/// Works on rows one at a time, on one thread.
pub(super) trait RowWorker: Send {
    fn sample(&mut self, input: &RowInput<'_>, logprobs: Option<WantedLogprobs<'_>>) -> Sampled;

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
