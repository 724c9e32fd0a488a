//! A checked step as backends take it, and the results that they fill in.

use std::ops::Range;

use super::details::Details;
use super::incident::Incident;
use super::logprobs::Logprobs;
use super::row::{Judged, Outputs, Verdict};
use super::row_checks::Flaw;
use super::shards::plan::ShardStep;
use super::witness::Witness;
use crate::base::TokenId;
use crate::base::ranks::Ranks;
use crate::rules::config::SamplerConfig;
use crate::rules::edits::SortedEdits;
use crate::rules::end::{End, Fault};
use crate::rules::request::Request;
use crate::rules::wanted::Wanted;

/// The rows of one request in a step.
#[derive(Clone, Debug)]
pub(crate) struct Span {
    /// The index of the request's slot.
    pub slot: usize,
    pub rows: Range<usize>,
    /// Where its drafts, one for each row but the last, begin in [`CheckedStep::drafts`].
    pub first_draft: usize,
}

#[derive(Default)]
pub(crate) struct CheckedStep {
    /// Rows of logits, skipped ones included.
    pub rows: usize,
    pub spans: Vec<Span>,
    pub drafts: Vec<TokenId>,
    /// Rows without a request, in ascending order, and the tokens to score against them.
    pub scored: Vec<(usize, TokenId)>,
    pub scored_top: usize,
    pub wants_witnesses: bool,
    /// Only a sharded sampler fills it in.
    pub shards: ShardStep,
    /// For each row, which of the grammar masks it has. Empty if no row has one.
    pub mask_of_row: Vec<Option<usize>>,
    /// The 32-bit words in each mask.
    pub mask_stride: usize,
    pub masks: Vec<u64>,
    pub edits: SortedEdits,
    /// For each row. Empty for none.
    pub redraws: Vec<u32>,
    /// For each row, whether it is drawn from as it came even if the launch has processed rows. Empty for none.
    pub plain: Vec<bool>,
    /// In place of `drafts`, `masks` and `edits`, if the caller has them in device memory. They are borrowed
    /// only until the step has been prepared.
    pub device_drafts: Option<DeviceWords>,
    pub device_masks: Option<DeviceWords>,
    /// The rows, the tokens and the deltas.
    pub device_edits: Option<[DeviceWords; 3]>,
}

/// Words in device memory. Without CUDA there are none.
#[cfg(feature = "cuda")]
pub(crate) type DeviceWords = crate::cuda::DeviceData;
#[cfg(not(feature = "cuda"))]
pub(crate) type DeviceWords = std::convert::Infallible;

impl CheckedStep {
    pub fn drafts(&self, span: &Span) -> &[TokenId] {
        &self.drafts[span.first_draft..][..span.rows.len() - 1]
    }

    /// Whether its rows' probes are read.
    pub fn probes(&self, config: &SamplerConfig) -> bool {
        self.wants_witnesses || config.row_checks()
    }

    pub fn redraws(&self, row: usize) -> u32 {
        self.redraws.get(row).copied().unwrap_or(0)
    }

    pub fn is_plain(&self, row: usize) -> bool {
        self.plain.get(row) == Some(&true)
    }

    /// Whether any row may have edits, a redraw, or no processed row beside it.
    #[cfg(feature = "cuda")]
    pub fn has_extras(&self) -> bool {
        let has_edits = !self.edits.edits.is_empty() || self.device_edits.is_some();
        has_edits || !self.plain.is_empty() || self.redraws.iter().any(|&redraws| redraws > 0)
    }

    pub fn mask_index(&self, row: usize) -> Option<usize> {
        *self.mask_of_row.get(row)?
    }

    pub fn mask(&self, row: usize) -> Option<&[u64]> {
        let index = self.mask_index(row)?;
        self.masks.chunks_exact(self.mask_stride / 2).nth(index)
    }
}

/// What a step did to one request. The buffers serve step after step.
#[derive(Default)]
pub(crate) struct SpanResult {
    pub tokens: Vec<TokenId>,
    /// One for each token, or for a scored row, if the step wants them. A device also gives
    /// them under row checks, but then they need not be whole.
    pub witnesses: Vec<Witness>,
    /// The first `logprobs_len` are of this step; the others only keep their memory.
    logprobs: Vec<Logprobs>,
    logprobs_len: usize,
    /// Likewise.
    details: Vec<Details>,
    details_len: usize,
    pub end: Option<End>,
    pub rows_judged: usize,
    pub nan_count: usize,
    pub corrupted: bool,
    /// Each corrupt row's index within the span, and its verdict.
    pub corrupt_rows: Vec<(usize, Verdict)>,
    /// The ranks whose shards made them so.
    pub corrupt_ranks: Ranks,
    /// Whether the request had met none before.
    pub first_corruption: bool,
    pub incident: Option<Box<Incident>>,
    /// Whether the device's result was lost, or the host refuted it. No row then counts as judged.
    pub device_fault: bool,
    /// Whether that, or a panic, is what ended the request.
    pub failed_unjudged: bool,
}

impl SpanResult {
    /// Empties the result, and makes room for `rows` tokens and what is `wanted` of each.
    pub fn reset(&mut self, rows: usize, wanted: &Wanted<'_>) {
        self.tokens.clear();
        self.tokens.reserve(rows);
        self.witnesses.clear();
        self.corrupt_rows.clear();
        self.corrupt_ranks = Ranks::default();
        (self.first_corruption, self.incident) = (false, None);
        (self.device_fault, self.failed_unjudged) = (false, false);
        self.logprobs.resize_with(rows.max(self.logprobs.len()), Logprobs::default);
        self.details.resize_with(self.logprobs.len(), Details::default);
        for (logprobs, details) in self.logprobs[..rows].iter_mut().zip(&mut self.details) {
            logprobs.top.clear();
            logprobs.top.reserve(wanted.top.unwrap_or(0));
            details.token_logprobs.clear();
            details.token_logprobs.reserve(wanted.token_ids.len());
            details.kept.clear();
            details.kept.reserve(wanted.kept.unwrap_or(0));
            details.entropy = None;
        }
        self.details_len = 0;
        (self.logprobs_len, self.end, self.rows_judged, self.nan_count, self.corrupted) =
            (0, None, 0, 0, false);
    }

    /// The places for what is wanted of the row that is being sampled.
    pub(super) fn next_outputs(&mut self) -> Outputs<'_> {
        let index = self.tokens.len();
        Outputs { logprobs: &mut self.logprobs[index], details: &mut self.details[index] }
    }

    /// Enters a judged row here and in its request. Its outputs have been written already.
    pub(super) fn record_row(
        &mut self,
        request: &mut Request,
        config: &SamplerConfig,
        Judged { verdict, token, fingerprint, witness }: Judged,
    ) {
        if verdict.is_corrupt() {
            self.corrupt_rows.push((self.rows_judged, verdict));
            self.nan_count += verdict.nan_count;
            request.state.nan_count = request.state.nan_count.saturating_add(verdict.nan_count as u64);
            self.first_corruption |= !request.state.corrupted;
            (self.corrupted, request.state.corrupted) = (true, true);
        }
        self.rows_judged += 1;
        match token {
            Err(fault) => request.state.end = Some(End::Fault(fault)),
            Ok(token) => {
                self.tokens.push(token);
                self.witnesses.extend(witness);
                request.last_fingerprint = fingerprint;
                let wanted = Wanted::new(&request.state.params, config);
                self.logprobs_len += usize::from(wanted.top.is_some());
                self.details_len += usize::from(wanted.has_details());
                request.push(token, config);
            }
        }
    }

    /// Notes which of `ranks` ranks are to blame for the corrupt rows. `of_row` knows that of all but a stale one.
    pub(super) fn name_ranks(&mut self, ranks: usize, of_row: impl Fn(usize) -> Ranks) {
        for &(number, verdict) in &self.corrupt_rows {
            self.corrupt_ranks |=
                if verdict.flaw == Some(Flaw::Stale) { Ranks::of(0..ranks) } else { of_row(number) };
        }
    }

    /// Drops what the step had given the request, which has failed.
    pub(super) fn fail_after_panic(&mut self) {
        self.reset(0, &Wanted::default());
        (self.end, self.failed_unjudged) = (Some(End::Fault(Fault::Internal)), true);
    }

    /// Enters a scored row. Its logprobs have been written already.
    pub(super) fn record_score(&mut self, Judged { verdict, token, witness, .. }: Judged) {
        self.witnesses.extend(witness);
        self.corrupt_rows.extend(verdict.is_corrupt().then_some((0, verdict)));
        (self.rows_judged, self.nan_count, self.corrupted) = (1, verdict.nan_count, verdict.is_corrupt());
        self.logprobs_len = usize::from(token.is_ok());
        self.end = token.err().map(End::Fault);
    }

    pub fn logprobs(&self) -> &[Logprobs] {
        &self.logprobs[..self.logprobs_len]
    }

    pub fn details(&self) -> &[Details] {
        &self.details[..self.details_len]
    }
}
