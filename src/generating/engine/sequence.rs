//! One of a request's `n` sequences, as the scheduler sees it.

use std::sync::Arc;

use super::grammar::Constraint;
use super::lookup::Lookup;
use super::stream::Stream;
use super::{LogitsProcessor, RequestId};
use crate::sampling::sampler::Slot;

/// Orders sequences by age: the older is scheduled first and paused last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SequenceId {
    pub request: RequestId,
    pub index: usize,
}

impl SequenceId {
    /// The ids of all the sequences of a request.
    pub fn all_of(request: RequestId) -> std::ops::RangeInclusive<Self> {
        Self { request, index: 0 }..=Self { request, index: usize::MAX }
    }
}

/// What a sequence keeps whether it runs or waits.
pub(super) struct Sequence {
    pub stream: Stream,
    pub constraint: Option<Constraint>,
    pub processor: Option<LogitsProcessor>,
    /// Shared with the request's other sequences until this one generates.
    pub lookup: Option<Arc<Lookup>>,
    /// Whether it has, or once had, a seat.
    pub begun: bool,
    pub prompt_len: usize,
    /// For the one sequence that scores its request's prompt: the first token that no step has
    /// scored yet, and how many of the best to list.
    pub scoring: Option<(usize, usize)>,
    /// The length of the history at which it ends.
    pub max_len: usize,
    /// Rows that it has in a step whose results have not been read. A second step is queued only
    /// behind a single row, since only then is the next position known.
    pub rows_in_flight: usize,
}

impl Sequence {
    /// The length of the history, by the results read so far.
    pub fn len(&self) -> usize {
        self.prompt_len + self.stream.generated()
    }
}

/// What a sequence holds while it runs.
pub(super) struct Seat {
    pub slot: Slot,
    pub blocks: Vec<u32>,
    /// Positions whose cache entries the steps submitted so far have written.
    pub computed: usize,
}
