//! What a request asks to know of a row besides its token: logprobs, the entropy and the kept set.

use fearless_simd::Simd;

use super::lanes::{GROUP, Ones};
use super::scanned::{Scanned, kept_bits};
use super::top_k_top_p::Selector;
use crate::backend::row::Outputs;
use crate::base::TokenId;
use crate::base::arith::key::Key;
use crate::base::arith::weight::Softmax;
use crate::rules::wanted::Wanted;

/// A token, and the distribution that it came from.
pub(super) struct Draw {
    pub token: Key,
    pub softmax: Softmax,
    pub cut: Key,
    /// The weight of all that is kept. Unspecified unless it was asked for.
    pub total: u64,
}

/// Writes the logprobs of a draw, and of the tokens that were asked for.
pub(super) fn describe<S: Simd>(
    row: &Scanned<'_, S>,
    selector: &mut Selector,
    draw: &Draw,
    wanted: &Wanted<'_>,
    Outputs { logprobs, details }: &mut Outputs<'_>,
) {
    let logprob = |key: Key| draw.softmax.logprob(key.value(), draw.total);
    let asked = wanted.token_ids.iter().map(|&id| Key::new(row.view.value(id), id));
    details.token_logprobs.extend(asked.filter(|&key| key >= draw.cut).map(|key| (key.id(), logprob(key))));

    let Some(top) = wanted.top else { return };
    logprobs.logprob = logprob(draw.token);
    // A token can be -inf only in a row that it was not drawn from.
    logprobs.rank = row.count(draw.token.max(Key::FINITE)) + usize::from(draw.token < Key::FINITE);
    logprobs.top.clear();
    if top > 0 {
        let best = selector.top_k(row, top, draw.cut.value());
        if !best.listed {
            row.gather(best.cut, row.max, usize::MAX, &mut selector.list);
        }
        selector.list.sort_unstable();
        let kept = selector.list.iter().rev().take_while(|&&key| key >= draw.cut);
        logprobs.top.extend(kept.map(|&key| (key.id(), logprob(key))));
    }
}

impl<S: Simd> Scanned<'_, S> {
    /// Lists the ids that `cut` keeps. Gives up, returning false, as soon as there are more than `limit`.
    pub fn list_ids(&self, cut: Key, limit: usize, ids: &mut Vec<TokenId>) -> bool {
        self.simd.vectorize(
            #[inline(always)]
            || {
                for index in self.reaching(cut.value()) {
                    let bits = kept_bits(self.view.group(self.simd, index), index, cut);
                    if ids.len() + bits.count_ones() as usize > limit {
                        return false;
                    }
                    ids.extend(Ones(bits).map(|lane| (index * GROUP + lane) as TokenId));
                }
                true
            },
        )
    }

    /// The sum of [`Softmax::moment`] over what `cut` keeps.
    pub fn moment(&self, softmax: Softmax, cut: Key) -> u64 {
        self.simd.vectorize(
            #[inline(always)]
            || {
                let mut sum = 0;
                for index in self.reaching(softmax.weightless().max(cut.value())) {
                    for value in self.kept_group(index, cut).to_array() {
                        sum += softmax.moment(value);
                    }
                }
                sum
            },
        )
    }
}
