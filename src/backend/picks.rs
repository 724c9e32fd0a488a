//! What a top-k call asks for, and what it gives back.

use super::counters::Counted;
use crate::base::limits::{MAX_TOP_K, MAX_VOCAB_SIZE};
use crate::base::{Error, Result, check_range};
use crate::logits::Logits;

/// What a top-k asks of a backend.
pub(crate) trait TopKBackend: std::any::Any + Send + Sync {
    /// Runs a checked call to its end. `out` has the right sizes, and holds only padding.
    fn select(&mut self, call: TopKCall<'_>, out: &mut Selection) -> Result<()>;

    fn counted(&mut self) -> &mut dyn Counted;
}

/// The inputs of a call whose results go to the host.
#[derive(Clone, Copy)]
pub(crate) struct TopKCall<'a> {
    pub scores: Logits<'a>,
    pub lengths: Option<&'a [i32]>,
    /// Without them, it counts NaN alone.
    pub params: Option<&'a TopKParams>,
}

impl TopKCall<'_> {
    /// The elements of a row that count. Its given length may have any sign and size.
    pub fn length(&self, row: usize) -> usize {
        let width = self.scores.width();
        self.lengths.map_or(width, |lengths| usize::try_from(lengths[row]).unwrap_or(0).min(width))
    }
}

/// Checks the inputs of any call, given the number of its `lengths`.
pub(crate) fn check_inputs(
    scores: Logits<'_>,
    lengths: Option<usize>,
    params: Option<&TopKParams>,
) -> Result<()> {
    check_range("k", params.map_or(1, TopKParams::k), 1..=MAX_TOP_K)?;
    check_range("the width of a row", scores.width(), 0..=MAX_VOCAB_SIZE)?;
    lengths.map_or(Ok(()), |len| check_len("lengths", len, scores.rows()))
}

pub(crate) fn check_len(what: &'static str, len: usize, expected: usize) -> Result<()> {
    if len == expected { Ok(()) } else { Err(Error::shape(what, len, expected)) }
}

/// The order of a row's picks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Order {
    /// The greatest value first.
    #[default]
    Ranked,
    /// The lowest index first, as a gather from a KV cache wants them.
    AscendingIndex,
}

/// Which of two equal values ranks first. -0 equals +0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ties {
    /// The one with the lower index.
    #[default]
    LowestIndex,
    /// The one with the higher index.
    HighestIndex,
}

/// The parameters of [`TopK::select`](crate::topk::TopK::select).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TopKParams {
    k: usize,
    order: Order,
    ties: Ties,
    values: bool,
}

impl TopKParams {
    /// Picks `k` of each row: from 1 to [`MAX_TOP_K`].
    pub fn new(k: usize) -> Self {
        Self { k, order: Order::Ranked, ties: Ties::LowestIndex, values: false }
    }

    /// How many are picked from each row.
    pub fn k(&self) -> usize {
        self.k
    }

    settings! {
        /// The order of the picks. Default: ranked.
        order, with_order: Order;
        /// Who wins a tie. Default: the lowest index.
        ties, with_ties: Ties;
        /// Whether the picked values are returned too. Default: no.
        values, with_values: bool;
    }
}

/// The picks of every row: `k` places for each, row after row.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Selection {
    pub(crate) indices: Vec<i32>,
    pub(crate) values: Vec<f32>,
    pub(crate) nan_counts: Vec<u32>,
}

impl Selection {
    getters! {
        /// The indices. A row with fewer than `k` values that are not NaN is padded with -1.
        ref indices: &[i32];
        /// The values, widened exactly and padded with -inf; none unless they were asked for.
        ref values: &[f32];
        /// For each row, the NaN values within its length.
        ref nan_counts: &[u32];
    }

    /// Makes room for `rows` rows, all padding. Without `params`, only for their NaN counts.
    pub(crate) fn reset(&mut self, rows: usize, params: Option<&TopKParams>) -> Result<()> {
        let places = rows.saturating_mul(params.map_or(0, TopKParams::k));
        refill(&mut self.indices, places, -1)?;
        let values = if params.is_some_and(TopKParams::values) { places } else { 0 };
        refill(&mut self.values, values, f32::NEG_INFINITY)?;
        refill(&mut self.nan_counts, rows, 0)
    }
}

fn refill<T: Copy>(buffer: &mut Vec<T>, len: usize, value: T) -> Result<()> {
    buffer.clear();
    buffer
        .try_reserve(len)
        .map_err(|_| Error::shape("the top-k output", len, "a size that fits in memory"))?;
    buffer.resize(len, value);
    Ok(())
}
