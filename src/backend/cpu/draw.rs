//! From a scanned row to its token: the filters that are in no chain, and then either draw.

use fearless_simd::Simd;

use super::bracket::Bracket;
use super::outputs::Draw;
use super::scanned::Scanned;
use super::top_k_top_p::{Kept, Selector, Weighed};
use crate::backend::row::RowInput;
use crate::base::arith::gumbel::Noise;
use crate::base::arith::key::Key;
use crate::base::arith::weight::{Softmax, UNIT, draw_point};
use crate::rules::params::DrawMethod;

/// Draws from what is `left` of `row`. The result's cut is exact only `with_total`, or if the kept set is wanted.
pub(super) fn draw<S: Simd>(
    row: &Scanned<'_, S>,
    left: Kept,
    selector: &mut Selector,
    input: &RowInput<'_>,
    with_total: bool,
) -> Draw {
    let RowInput { filter, random, .. } = *input;
    let softmax = Softmax { max: row.max, temperature: filter.temperature };
    let floor = filter.floor(row.max);
    let mut kept = match filter.top_k {
        Some(1) => {
            let token = row.best();
            return Draw { token, softmax, cut: token, total: UNIT };
        }
        Some(k) => selector.top_k(row, k, floor.value()),
        None => Kept { cut: floor.max(left.cut), ..left },
    };
    let (mut top_p, noise) = (filter.top_p, (filter.draw == DrawMethod::Gumbel).then(|| Noise::new(random)));
    if let Some(noise) = noise.filter(|_| !with_total) {
        let token = match top_p {
            None => Some(row.race(softmax, kept.cut, noise, selector.packed.scratch())),
            Some(_) if kept.listed || input.wanted.kept.is_some() => None,
            Some(share) => row.race_in_nucleus((softmax, kept.cut, share), noise, selector.packed.scratch()),
        };
        if let Some(token) = token {
            return Draw { token, softmax, cut: kept.cut, total: 0 };
        }
    }
    let total = if kept.cut == Key::FINITE && !kept.listed {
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
    let Weighed { kept, total, packed_cut } = match top_p {
        Some(share) => selector.top_p(row, softmax, kept, share.of(total), total),
        None => Weighed { kept, total, packed_cut: None },
    };
    let point = draw_point(random, total);
    let Selector { list, sums, packed, .. } = selector;
    let token = match (noise, packed_cut) {
        (Some(noise), _) => row.race(softmax, kept.cut, noise, packed.scratch()),
        (None, Some(cut)) => packed.token(row, packed.walk(row.simd, cut, point), sums),
        (None, None) if kept.listed => walk_list(row.simd, softmax, list, point),
        (None, None) => row.walk(softmax, kept.cut, sums, point),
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
