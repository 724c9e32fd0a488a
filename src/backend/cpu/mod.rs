//! The SIMD backend, written once over `fearless_simd`.
//!
//! A row holds some 100,000 logits, of which few can be drawn. So [`scan`] reads it once, to look for NaN and
//! +inf and to note the maximum of each *group* of 64 consecutive tokens. After that a group is read again
//! only if its maximum shows that it can matter. [`top_k_top_p`] finds those filters' [cut](Key),
//! [`weigh`] sums softmax weights where too many tokens are kept to list, and [`bracket`] lets that skip the
//! unlikely groups. [`race`] is the Gumbel draw, and [`chain`] has the other filters and other orders. Masks,
//! penalties and edits are applied to each group as it is read ([`view`]), so the row is never copied.

mod adjust;
mod bracket;
mod chain;
mod draw;
mod lanes;
mod outputs;
mod packed;
pub(super) mod part;
mod race;
mod repair;
mod scan;
mod scan_halves;
mod scanned;
mod search;
#[cfg(test)]
mod tests;
mod top_k_top_p;
mod topk;
mod view;
mod weigh;

use fearless_simd::{Level, Simd};

use super::counters::PathCounts;
use super::picks::TopKParams;
use super::row::{Outputs, RowInput, RowWorker, Sampled, Verdict};
use crate::base::TokenId;
use crate::base::arith::key::Key;
use crate::base::arith::weight::{Softmax, Temperature, entropy};
use crate::base::simd::dispatch;
use crate::logits::Row;
use crate::rules::end::Fault;
use crate::rules::filters::Link;
use crate::rules::masks::Masks;
use crate::rules::params::{DrawMethod, LogprobsMode};
use draw::draw;
use lanes::GROUP;
use outputs::{Draw, describe};
use repair::repair;
use scanned::Scanned;
use top_k_top_p::{Kept, Selector};
use view::{Edits, View};

/// One thread's working memory. A sampler's is all allocated up front; a top-k's grows to fit.
pub(super) struct Cpu {
    level: Level,
    maxima: Vec<f32>,
    /// Of the raw row, where it is not the one that is drawn from.
    raw_maxima: Vec<f32>,
    keep: Vec<u64>,
    /// The part of that which no filter has dropped from the top of the ranking.
    undropped: Vec<u64>,
    /// A bit for each group that has an edit.
    edited: Vec<u64>,
    selector: Selector,
}

impl RowWorker for Cpu {
    fn sample(&mut self, input: &RowInput<'_>, out: Outputs<'_>) -> Sampled {
        let sampled = dispatch!(self.level, simd => self.sample_with(simd, input, out));
        self.selector.end_row();
        sampled
    }

    fn top_k(&mut self, row: Row<'_>, params: &TopKParams, indices: &mut [i32]) -> usize {
        let nan_count = dispatch!(self.level, simd => self.top_k_with(simd, row, params, indices));
        self.selector.end_row();
        nan_count
    }

    fn count_nans(&mut self, row: Row<'_>) -> usize {
        self.fit_maxima(row);
        dispatch!(self.level, simd => scan::scan(simd, row, None, &mut self.maxima)).nan_count
    }

    fn path_counts(&self) -> PathCounts {
        self.selector.counts
    }

    fn reset_path_counts(&mut self) {
        self.selector.counts = PathCounts::default();
    }

    fn renew(&mut self) {
        let counts = self.selector.counts;
        *self = Self::new(self.keep.len() * GROUP);
        self.selector.counts = counts;
    }
}

impl Cpu {
    pub fn new(vocab_size: usize) -> Self {
        let groups = vocab_size.div_ceil(GROUP);
        Self {
            level: Level::new(),
            maxima: vec![f32::NEG_INFINITY; groups.next_multiple_of(GROUP)],
            raw_maxima: vec![f32::NEG_INFINITY; groups.next_multiple_of(GROUP)],
            keep: vec![0; groups],
            undropped: vec![0; groups],
            edited: vec![0; groups.div_ceil(GROUP)],
            selector: Selector::new(vocab_size),
        }
    }

    /// Makes room for the maxima of `row`, padded to a multiple of 64 so that vectors can load them.
    fn fit_maxima(&mut self, row: Row<'_>) {
        self.maxima.resize(row.len().div_ceil(GROUP).next_multiple_of(GROUP), f32::NEG_INFINITY);
    }

    fn sample_with<S: Simd>(&mut self, simd: S, input: &RowInput<'_>, out: Outputs<'_>) -> Sampled {
        let RowInput { row, masks, penalties, .. } = *input;
        let raw_verdict = input.raw.map(|raw| scan_raw(simd, raw, &mut self.raw_maxima)).unwrap_or_default();
        let keep = combine(masks, &mut self.keep);
        // A few bans are cheaper to repair than to apply to every group.
        let scan_mask = keep.filter(|_| masks.grammar.is_some() || masks.allowed.is_some());
        let own_verdict = scan::scan(simd, row, scan_mask, &mut self.maxima);
        let verdict = raw_verdict.or(own_verdict);
        if let Err(fault) = verdict.enforce(input.nan_policy) {
            return (verdict, Err(fault));
        }
        let edits = Edits::new(input.edits, &mut self.edited);
        let view = View { row, corrupt: own_verdict.is_corrupt(), keep, penalties, edits: edits.as_ref() };
        let top = input.wanted.top.unwrap_or(0);
        let wanted = match input.filter.chain.iter().any(Link::may_drop_best) {
            true => view.groups(),
            false => input.filter.top_k.unwrap_or(top_k_top_p::SHORT_NUCLEUS).max(top),
        };
        repair(simd, &view, masks.banned, wanted, &mut self.maxima);
        let mut scanned = Scanned::new(simd, view, &self.maxima);
        let raw = View { corrupt: verdict.is_corrupt(), ..View::raw(input.raw.unwrap_or(row)) };
        if scanned.max == f32::NEG_INFINITY
            || input.raw.is_some() && Scanned::new(simd, raw, &self.raw_maxima).max == f32::NEG_INFINITY
        {
            return (verdict, Err(Fault::NoCandidates));
        }
        let mut left = Kept::ALL;
        if !input.filter.chain.is_empty() {
            let scratch = (&mut self.maxima[..], &mut self.undropped[..]);
            let (view, kept) = chain::narrow(simd, view, scratch, &mut self.selector, input);
            (scanned, left) = (Scanned::new(simd, view, &self.maxima), kept);
        }
        (
            verdict,
            draw_and_describe((&scanned, left), (raw, &mut self.raw_maxima), &mut self.selector, input, out),
        )
    }
}

/// Judges a row as it came, and finds its exact maxima.
#[inline(never)]
fn scan_raw<S: Simd>(simd: S, row: Row<'_>, maxima: &mut [f32]) -> Verdict {
    let verdict = scan::scan(simd, row, None, maxima);
    repair(simd, &View { corrupt: verdict.is_corrupt(), ..View::raw(row) }, &[], 0, maxima);
    verdict
}

/// Draws from what is `left` of `row`, and writes what is wanted of it and of the raw row. That has been scanned only if it is
/// a row of its own.
fn draw_and_describe<S: Simd>(
    (row, left): (&Scanned<'_, S>, Kept),
    (raw, raw_maxima): (View<'_>, &mut [f32]),
    selector: &mut Selector,
    input: &RowInput<'_>,
    mut out: Outputs<'_>,
) -> Result<TokenId, Fault> {
    let (wanted, View { keep, penalties, edits, .. }) = (&input.wanted, row.view);
    let is_raw = input.raw.is_none() && keep.is_none() && penalties.is_none() && edits.is_none();
    let may_weigh_raw = wanted.weighs_raw()
        && is_raw
        && input.filter.temperature.value == 1.0
        && input.filter.draw == DrawMethod::Cumulative;
    let processed = wanted.has_logprobs(LogprobsMode::Processed);
    let drawn = draw(row, left, selector, input, processed || may_weigh_raw);
    let token = input.scored.unwrap_or(drawn.token.id());

    if let Some(max_kept) = wanted.kept
        && !row.list_ids(drawn.cut, max_kept, &mut out.details.kept)
    {
        return Err(Fault::TooManyKept { max_kept });
    }
    if processed {
        describe(row, selector, &drawn, wanted, &mut out);
    }
    if wanted.weighs_raw() {
        if !is_raw && input.raw.is_none() {
            scan_raw(row.simd, raw.row, raw_maxima);
        }
        let raw = if is_raw { *row } else { Scanned::new(row.simd, raw, raw_maxima) };
        let (softmax, cut) = (Softmax { max: raw.max, temperature: Temperature::ONE }, Key::FINITE);
        let is_weighed = may_weigh_raw && drawn.cut == cut;
        let total = if is_weighed { drawn.total } else { raw.weigh(softmax, cut, &mut selector.sums) };
        out.details.entropy = wanted.entropy.then(|| entropy(total, raw.moment(softmax, cut)));
        if wanted.has_logprobs(LogprobsMode::Raw) {
            let token = Key::new(raw.view.value(token), token);
            describe(&raw, selector, &Draw { token, softmax, cut, total }, wanted, &mut out);
        }
    }
    Ok(token)
}

/// The tokens that no mask forbids, in `scratch` unless one bit set says it all.
fn combine<'a>(masks: Masks<'a>, scratch: &'a mut [u64]) -> Option<&'a [u64]> {
    match (masks.grammar, masks.allowed) {
        (only, None) | (None, only) if masks.banned.is_empty() => return only,
        (None, None) => scratch.fill(u64::MAX),
        (Some(only), None) | (None, Some(only)) => scratch.copy_from_slice(only),
        (Some(grammar), Some(allowed)) => {
            for ((word, grammar), allowed) in scratch.iter_mut().zip(grammar).zip(allowed) {
                *word = grammar & allowed;
            }
        }
    }
    for &id in masks.banned {
        scratch[id as usize / GROUP] &= !(1 << (id as usize % GROUP));
    }
    Some(scratch)
}
