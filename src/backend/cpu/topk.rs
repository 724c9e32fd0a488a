//! Top-k as a call of its own. The sampler's selection finds the finite picks; what sampling never
//! needs (infinite picks, and ties that go to the highest index) is added around it.

use fearless_simd::Simd;

use super::repair::repair;
use super::scanned::Scanned;
use super::view::View;
use super::{Cpu, scan};
use crate::backend::picks::{Order, Ties, TopKParams};
use crate::base::TokenId;
use crate::base::arith::key::Key;
use crate::logits::Row;

impl Cpu {
    /// Writes the picks to the front of `indices`, and returns the NaN count.
    pub(super) fn top_k_with<S: Simd>(
        &mut self,
        simd: S,
        row: Row<'_>,
        params: &TopKParams,
        indices: &mut [i32],
    ) -> usize {
        let view = View::raw(row);
        self.maxima.truncate(view.groups());
        self.fit_maxima(row);
        let verdict = scan::scan(simd, row, None, &mut self.maxima);
        let view = View { corrupt: verdict.is_corrupt(), ..view };
        repair(simd, &view, &[], 0, &mut self.maxima);
        let scanned = Scanned::new(simd, view, &self.maxima);

        let wanted = params.k().min(row.len() - verdict.nan_count);
        let (indices, ties) = (&mut indices[..wanted], params.ties());
        let mut filled = if verdict.has_inf { fill_with_equal(row, f32::INFINITY, ties, indices) } else { 0 };
        if filled < wanted && scanned.max > f32::NEG_INFINITY {
            let kept = self.selector.top_k(&scanned, wanted - filled, f32::MIN);
            let list = &mut self.selector.list;
            if !kept.listed {
                scanned.gather(kept.cut, scanned.max, usize::MAX, list);
            }
            if ties == Ties::HighestIndex {
                prefer_highest(&scanned, list);
            }
            if params.order() == Order::Ranked {
                list.sort_unstable_by(|a, b| b.cmp(a));
            }
            let flip = if ties == Ties::HighestIndex { TokenId::MAX } else { 0 };
            indices[filled..]
                .iter_mut()
                .zip(&*list)
                .for_each(|(index, key)| *index = (key.id() ^ flip) as i32);
            filled += list.len();
        }
        fill_with_equal(row, f32::NEG_INFINITY, ties, &mut indices[filled..]);
        if params.order() == Order::AscendingIndex {
            indices.sort_unstable();
        }
        verdict.nan_count
    }
}

/// Swaps the picks that tie at the least picked value for the last tokens of that value, and inverts
/// every id so that the higher one ranks first.
fn prefer_highest<S: Simd>(row: &Scanned<'_, S>, list: &mut Vec<Key>) {
    let (picks, Some(least)) = (list.len(), list.iter().min().copied()) else { return };
    list.retain(|key| key.level() > least.level());
    row.last_equal(least.value(), picks - list.len(), list);
    list.iter_mut().for_each(|key| *key = Key::new(key.value(), !key.id()));
}

/// Fills `indices` with the places that hold `value`, in the order of `ties`, and returns how many.
fn fill_with_equal(row: Row<'_>, value: f32, ties: Ties, indices: &mut [i32]) -> usize {
    let places =
        (0..row.len()).map(|step| if ties == Ties::HighestIndex { row.len() - 1 - step } else { step });
    indices
        .iter_mut()
        .zip(places.filter(|&place| row.get(place) == value))
        .map(|(index, place)| *index = place as i32)
        .count()
}
