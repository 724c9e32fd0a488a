//! A step's edits: changes to single logits, which come after the bias and the penalties.

use std::ops::Range;

use crate::base::limits::MAX_EDITS;
use crate::base::{Error, Result, TokenId, check_count, check_ids};

/// Adds a number to one logit of one row of a step, after the bias and the penalties.
///
/// Several edits of one token are added in the order of their list, and each sum saturates. No edit brings
/// back a token that is masked or banned, and none is seen by the guard or by raw logprobs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Edit {
    row: usize,
    token: TokenId,
    delta: f32,
}

impl Edit {
    /// `delta` is finite, or -inf to ban the token.
    pub fn new(row: usize, token: TokenId, delta: f32) -> Self {
        Self { row, token, delta }
    }

    getters! {
        /// The row of the step.
        row: usize;
        /// The token whose logit changes.
        token: TokenId;
        /// What is added to it.
        delta: f32;
    }

    pub(crate) fn check(&self, rows: usize, vocab_size: usize) -> Result<()> {
        let Self { row, token, delta } = *self;
        if row >= rows {
            return Err(Error::invalid(
                "edits",
                format_args!("row {row}"),
                format_args!("a row below {rows}"),
            ));
        }
        if !(delta.is_finite() || delta == f32::NEG_INFINITY) {
            let value = format_args!("a delta of {delta} for token {token}");
            return Err(Error::invalid("edits", value, "a finite number, or -inf"));
        }
        check_ids("edits", &[token], vocab_size)
    }
}

/// An edit within its row.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "cuda", derive(bytemuck::Pod, bytemuck::Zeroable))]
#[repr(C)]
pub(crate) struct TokenEdit {
    pub token: TokenId,
    pub delta: f32,
}

impl TokenEdit {
    #[inline(always)]
    pub fn apply(self, logit: f32) -> f32 {
        if logit.min(self.delta) == f32::NEG_INFINITY {
            return f32::NEG_INFINITY;
        }
        (logit + self.delta).clamp(f32::MIN, f32::MAX)
    }
}

/// The edits of a step, by row, then by token, then by their place in the caller's list.
#[derive(Default)]
pub(crate) struct SortedEdits {
    pub edits: Vec<TokenEdit>,
    /// Those three numbers of each edit, from the high bits to the low.
    keys: Vec<u128>,
}

impl SortedEdits {
    pub fn set(&mut self, edits: &[Edit], rows: usize, vocab_size: usize) -> Result<()> {
        check_count("edits", edits.len(), MAX_EDITS)?;
        self.keys.clear();
        self.edits.clear();
        for (edit, place) in edits.iter().zip(0..) {
            edit.check(rows, vocab_size)?;
            self.keys.push((edit.row as u128) << 64 | u128::from(edit.token) << 32 | place);
        }
        self.keys.sort_unstable();
        let sorted = self.keys.iter().map(|&key| edits[key as u32 as usize]);
        self.edits.extend(sorted.map(|Edit { token, delta, .. }| TokenEdit { token, delta }));
        Ok(())
    }

    /// Where those of `row` lie.
    pub fn range(&self, row: usize) -> Range<usize> {
        let start = |row: usize| self.keys.partition_point(|&key| key >> 64 < row as u128);
        start(row)..start(row + 1)
    }
}
