//! Applies a [chain](crate::rules::filters) of filters, link by link.
//!
//! What is left is a [`Kept`]: a cut, and a list once a filter has found one. Where a filter drops the best tokens,
//! they are masked out of the view. So all that follows, the draw and the logprobs too, sees an ordinary row.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i32x16};

use super::lanes::{GROUP, Ones};
use super::scanned::{Scanned, kept_bits};
use super::top_k_top_p::{Goal, Kept, Selector};
use super::view::View;
use crate::backend::row::RowInput;
use crate::base::TokenId;
use crate::base::arith::key::Key;
use crate::base::arith::spread::{FURTHEST, STEPS, Spread};
use crate::base::arith::weight::{Share, Softmax};
use crate::rules::filters::{Centre, Link, Rule, min_p_cut, sigma_cut};

/// Returns the view without the best tokens that were dropped, and what is kept of it. `maxima` are updated to
/// match, and must all be exact if a link may drop the best token. `undropped` is scratch space.
#[inline(never)]
pub(super) fn narrow<'a, S: Simd>(
    simd: S,
    view: View<'a>,
    (maxima, undropped): (&mut [f32], &'a mut [u64]),
    selector: &mut Selector,
    input: &RowInput<'_>,
) -> (View<'a>, Kept) {
    let (mut kept, mut has_dropped) = (Kept::ALL, false);
    for &link in &input.filter.chain {
        let keep = if has_dropped { Some(&*undropped) } else { view.keep };
        let best;
        (kept, best) =
            selector.apply(&Scanned::new(simd, View { keep, ..view }, maxima), link, kept, input.coin);
        if kept.listed {
            selector.retain(|key| key >= kept.cut && best.is_none_or(|best| key <= best));
        }
        let Some(best) = best else { continue };
        if !std::mem::replace(&mut has_dropped, true) {
            undropped.fill(u64::MAX);
            undropped.iter_mut().zip(view.keep.unwrap_or_default()).for_each(|(word, keep)| *word = *keep);
        }
        drop_above(simd, &view, best, maxima, undropped);
    }
    (if has_dropped { View { keep: Some(undropped), ..view } } else { view }, kept)
}

/// Clears the bits of the tokens that rank before `best`, and finds their groups' maxima again.
fn drop_above<S: Simd>(simd: S, view: &View<'_>, best: Key, maxima: &mut [f32], undropped: &mut [u64]) {
    simd.vectorize(
        #[inline(always)]
        || {
            for (index, max) in maxima.iter_mut().enumerate().filter(|(_, max)| **max >= best.value()) {
                let group = view.group(simd, index);
                undropped[index] &= !kept_bits(group, index, best.above());
                *max = group.masked(simd, undropped[index]).max();
            }
        },
    );
}

impl Selector {
    /// What `link` leaves of `kept`, and the best token of that if it may have dropped better ones. The list may
    /// still hold more.
    fn apply<S: Simd>(
        &mut self,
        row: &Scanned<'_, S>,
        link: Link,
        kept: Kept,
        coin: u32,
    ) -> (Kept, Option<Key>) {
        let softmax = Softmax { max: row.max, temperature: link.temperature };
        let narrowed = match link.rule {
            Rule::MinP(offset) => Kept { cut: min_p_cut(row.max, offset), ..kept },
            Rule::TopK(k) if !kept.listed => self.top_k(row, k, kept.cut.value()),
            Rule::TopK(k) => self.cut_list(row.simd, Goal::Count, k.min(self.list.len()) as u64),
            Rule::TopP(share) => {
                let total = self.weigh(row, softmax, kept);
                self.top_p(row, softmax, kept, share.of(total), total).kept
            }
            Rule::TopNSigma(deviations) => {
                let listed = || Spread::of(row.max, self.list.iter().map(|key| key.value()));
                let spread = if kept.listed { listed() } else { row.spread(kept.cut) };
                Kept { cut: sigma_cut(row.max, deviations, &spread), ..kept }
            }
            Rule::Typical(share) => return self.typical(row, softmax, kept, share),
            Rule::Xtc { chance, .. } if u64::from(coin) >= chance => kept,
            Rule::Xtc { threshold, .. } => {
                let need = threshold.map_or(0, |share| share.of(self.weigh(row, softmax, kept)));
                return (kept, row.last_weighing(softmax, kept.cut, need));
            }
        };
        (Kept { cut: narrowed.cut.max(kept.cut), ..narrowed }, None)
    }

    /// The nucleus of `share` holds enough, so no token that is further from the centre than all of it is needed.
    /// The others are listed, and the band is selected among them.
    fn typical<S: Simd>(
        &mut self,
        row: &Scanned<'_, S>,
        softmax: Softmax,
        kept: Kept,
        share: Share,
    ) -> (Kept, Option<Key>) {
        let total = self.weigh(row, softmax, kept);
        let moment = match kept.listed {
            true => row.simd.vectorize(
                #[inline(always)]
                || self.list.iter().map(|key| softmax.moment(key.value())).sum(),
            ),
            false => row.moment(softmax, kept.cut),
        };
        let (centre, need) = (Centre::new(softmax, total, moment), share.of(total));
        if !kept.listed {
            let nucleus = self.top_p(row, softmax, kept, need, total).kept;
            row.gather(
                centre.cut_around(nucleus.cut.value()).max(kept.cut),
                row.max,
                usize::MAX,
                &mut self.list,
            );
        }
        let last = self.last_needed(row.simd, softmax, need, |key| centre.order(key));
        let furthest = centre.order(last);
        self.retain(|key| centre.order(key) >= furthest);
        let (cut, best) =
            self.list.iter().fold((last, last), |(cut, best), &key| (cut.min(key), best.max(key)));
        (Kept { cut, listed: true }, Some(best))
    }
}

impl<S: Simd> Scanned<'_, S> {
    /// The last token from `cut` up that weighs at least `need`.
    fn last_weighing(&self, softmax: Softmax, cut: Key, need: u64) -> Option<Key> {
        let cut = cut.max(Key::floor(softmax.lighter_than(need)));
        self.simd.vectorize(
            #[inline(always)]
            || {
                let mut last: Option<Key> = None;
                for index in self.reaching(cut.value()) {
                    let group = self.view.group(self.simd, index);
                    let values = group.to_array();
                    for lane in Ones(kept_bits(group, index, cut)) {
                        let key = Key::new(values[lane], (index * GROUP + lane) as TokenId);
                        if last.is_none_or(|last| key < last) && softmax.weight(values[lane]) >= need {
                            last = Some(key);
                        }
                    }
                }
                last
            },
        )
    }

    /// [`Spread::of`] the tokens from `cut` up, by the same operations.
    fn spread(&self, cut: Key) -> Spread {
        const LANES: usize = 8;
        self.simd.vectorize(
            #[inline(always)]
            || {
                let (zero, max) = (f32x16::splat(self.simd, 0.0), f32x16::splat(self.simd, self.max));
                let (mut counts, [mut sums, mut low, mut high]) =
                    (i32x16::splat(self.simd, 0), [[0u64; LANES]; 3]);
                for index in self.reaching(cut.value()) {
                    let group = self.kept_group(index, cut);
                    let mut steps = [0; GROUP];
                    for (values, steps) in group.0.into_iter().zip(steps.as_chunks_mut::<16>().0) {
                        let is_near = (max - values).simd_le(FURTHEST);
                        counts -= is_near.to_vector();
                        i32x16::truncate_from(is_near.select((max - values) * STEPS, zero))
                            .store_array(steps);
                    }
                    // Eight squares fit in 64 bits. More do not, so their sum is split in halves.
                    let mut squares = [0; LANES];
                    for steps in steps.as_chunks::<LANES>().0 {
                        for lane in 0..LANES {
                            let step = u64::from(steps[lane] as u32);
                            sums[lane] += step;
                            squares[lane] += step * step;
                        }
                    }
                    for lane in 0..LANES {
                        low[lane] += squares[lane] & 0xffff_ffff;
                        high[lane] += squares[lane] >> 32;
                    }
                }
                let [sum, low, high] = [sums, low, high].map(|lanes| lanes.iter().sum::<u64>());
                Spread {
                    count: counts.reduce_sum() as u64,
                    sum,
                    squares: (u128::from(high) << 32) + u128::from(low),
                }
            },
        )
    }
}
