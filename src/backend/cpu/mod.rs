//! The SIMD backend, written once over `fearless_simd`.
//!
//! A row holds some 100,000 logits, of which few can be drawn. So [`scan`] reads it once, to look for NaN and
//! +inf and to note the maximum of each *group* of 64 consecutive tokens. After that a group is read again
//! only if its maximum shows that it can matter. [`top_k_top_p`] finds those filters' [cut](Key),
//! [`weigh`] sums softmax weights where too many tokens are kept to list, and [`bracket`] lets that skip the
//! unlikely groups. Masks and penalties are applied to each group as it is read ([`view`]), so the row is
//! never copied.

mod adjust;
mod bracket;
mod lanes;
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
use super::row::{RowInput, RowWorker, Sampled, WantedLogprobs};
use crate::base::arith::key::Key;
use crate::base::arith::weight::{Softmax, Temperature, UNIT, draw_point};
use crate::base::simd::dispatch;
use crate::logits::Row;
use crate::rules::end::Fault;
use crate::rules::filters::Filter;
use crate::rules::masks::Masks;
use crate::rules::params::LogprobsMode;
use bracket::Bracket;
use lanes::GROUP;
use repair::repair;
use scanned::Scanned;
use top_k_top_p::{Kept, Selector};
use view::View;

/// One thread's working memory. A sampler's is all allocated up front; a top-k's grows to fit.
pub(super) struct Cpu {
    level: Level,
    maxima: Vec<f32>,
    keep: Vec<u64>,
    selector: Selector,
}

/// A token, and the distribution that it came from.
struct Draw {
    token: Key,
    softmax: Softmax,
    cut: Key,
    /// The weight of all that is kept. Unspecified unless logprobs are wanted.
    total: u64,
}

impl RowWorker for Cpu {
    fn sample(&mut self, input: &RowInput<'_>, logprobs: Option<WantedLogprobs<'_>>) -> Sampled {
        let sampled = dispatch!(self.level, simd => self.sample_with(simd, input, logprobs));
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
            keep: vec![0; groups],
            selector: Selector::new(vocab_size),
        }
    }

    /// Makes room for the maxima of `row`, padded to a multiple of 64 so that vectors can load them.
    fn fit_maxima(&mut self, row: Row<'_>) {
        self.maxima.resize(row.len().div_ceil(GROUP).next_multiple_of(GROUP), f32::NEG_INFINITY);
    }

    fn sample_with<S: Simd>(
        &mut self,
        simd: S,
        input: &RowInput<'_>,
        logprobs: Option<WantedLogprobs<'_>>,
    ) -> Sampled {
        let RowInput { row, masks, penalties, .. } = *input;
        let keep = combine(masks, &mut self.keep);
        // A few bans are cheaper to repair than to apply to every group.
        let scan_mask = keep.filter(|_| masks.grammar.is_some() || masks.allowed.is_some());
        let verdict = scan::scan(simd, row, scan_mask, &mut self.maxima);
        if let Err(fault) = verdict.enforce(input.nan_policy) {
            return (verdict, Err(fault));
        }
        let view = View { row, corrupt: verdict.is_corrupt(), keep, penalties };
        let top = logprobs.as_ref().map_or(0, |wanted| wanted.top);
        let wanted = input.filter.top_k.unwrap_or(top_k_top_p::NUCLEUS_SIZES[0]).max(top);
        repair(simd, &view, masks.banned, wanted, &mut self.maxima);
        let mut scanned = Scanned::new(simd, view, &self.maxima);
        if scanned.max == f32::NEG_INFINITY {
            return (verdict, Err(Fault::NoCandidates));
        }
        let mut draw = draw(&scanned, &mut self.selector, input.filter, input.random, logprobs.is_some());
        let token = input.scored.unwrap_or(draw.token.id());

        if let Some(wanted) = logprobs {
            let is_raw = keep.is_none() && penalties.is_none();
            let drew_from_raw = is_raw && draw.cut == Key::FINITE && draw.softmax.temperature.value == 1.0;
            if wanted.mode == LogprobsMode::Raw && !drew_from_raw {
                if !is_raw {
                    let view = View { keep: None, penalties: None, ..view };
                    scan::scan(simd, row, None, &mut self.maxima);
                    repair(simd, &view, &[], top, &mut self.maxima);
                    scanned = Scanned::new(simd, view, &self.maxima);
                }
                let softmax = Softmax { max: scanned.max, temperature: Temperature::ONE };
                let total = scanned.weigh(softmax, Key::FINITE, &mut self.selector.sums);
                draw = Draw {
                    token: Key::new(scanned.view.value(token), token),
                    softmax,
                    cut: Key::FINITE,
                    total,
                };
            }
            describe(&scanned, &mut self.selector, &draw, wanted);
        }
        (verdict, Ok(token))
    }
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

/// Applies the filters and draws.
fn draw<S: Simd>(
    row: &Scanned<'_, S>,
    selector: &mut Selector,
    filter: Filter,
    random: u64,
    with_total: bool,
) -> Draw {
    let softmax = Softmax { max: row.max, temperature: filter.temperature };
    let floor = filter.floor(row.max);
    let mut kept = match filter.top_k {
        Some(1) => {
            let token = row.best();
            return Draw { token, softmax, cut: token, total: UNIT };
        }
        Some(k) => selector.top_k(row, k, floor.value()),
        None => Kept { cut: floor, listed: false },
    };
    let mut top_p = filter.top_p;
    let mut total = if kept.cut == Key::FINITE && !kept.listed {
        let mut bracket = Bracket::new(row, softmax, &mut selector.sums);
        if top_p.is_none()
            && !with_total
            && let Some(token) = bracket.token(random, &mut selector.sums)
        {
            return Draw { token, softmax, cut: kept.cut, total: 0 };
        }
        if let Some(nucleus) = top_p.and_then(|share| bracket.nucleus(share, selector)) {
            (kept, top_p) = (nucleus, None);
            selector.weigh(row, softmax, kept)
        } else {
            bracket.close(&mut selector.sums)
        }
    } else {
        selector.weigh(row, softmax, kept)
    };
    if let Some(share) = top_p {
        (kept, total) = selector.top_p(row, softmax, kept, share.of(total), total);
    }
    let point = draw_point(random, total);
    let token = match kept.listed {
        true => walk_list(row.simd, softmax, &selector.list, point),
        false => row.walk(softmax, kept.cut, &selector.sums, point),
    };
    Draw { token, softmax, cut: kept.cut, total }
}

/// The first key at which the running sum exceeds `point`.
fn walk_list<S: Simd>(simd: S, softmax: Softmax, list: &[Key], mut point: u64) -> Key {
    simd.vectorize(
        #[inline(always)]
        || {
            let mut index = 0;
            while let Some(rest) = point.checked_sub(softmax.weight(list[index].value())) {
                (point, index) = (rest, index + 1);
            }
            list[index]
        },
    )
}

/// Writes the logprobs of a draw.
fn describe<S: Simd>(row: &Scanned<'_, S>, selector: &mut Selector, draw: &Draw, wanted: WantedLogprobs<'_>) {
    let logprob = |key: Key| draw.softmax.logprob(key.value(), draw.total);
    wanted.out.logprob = logprob(draw.token);
    // Only a scored token can be -inf.
    wanted.out.rank = row.count(draw.token.max(Key::FINITE)) + usize::from(draw.token < Key::FINITE);
    wanted.out.top.clear();
    if wanted.top > 0 {
        let best = selector.top_k(row, wanted.top, draw.cut.value());
        if !best.listed {
            row.gather(best.cut, row.max, usize::MAX, &mut selector.list);
        }
        selector.list.sort_unstable();
        let kept = selector.list.iter().rev().take_while(|&&key| key >= draw.cut);
        wanted.out.top.extend(kept.map(|&key| (key.id(), logprob(key))));
    }
}
