//! Corrects the group maxima of a [scan](super::scan) for bans, penalties and edits, which the scan ignores.
//!
//! A maximum that is too low would hide a token, so where a bias or a penalty can raise a logit, [`lift`]
//! first raises the maxima to match. A maximum is too high only if its token was banned, penalised or edited, so only
//! such groups are read again. Under a long history only the best of them are, since a lesser maximum that
//! stays too high can only cost a wasted read.

use fearless_simd::Simd;

use super::adjust::adjust_run;
use super::lanes::{GROUP, Group, Ones};
use super::scanned::Scanned;
use super::view::View;
use crate::base::TokenId;
use crate::rules::edits::TokenEdit;
use crate::rules::masks::has_bit;
use crate::rules::penalties::Penalties;

/// Up to this many penalised tokens, looking at each is cheaper than finding the best groups.
const FEW_TOKENS: usize = 256;

/// Makes the best `wanted` maxima exact for `view`. The others may stay too high.
pub(super) fn repair<S: Simd>(
    simd: S,
    view: &View<'_>,
    banned: &[TokenId],
    wanted: usize,
    maxima: &mut [f32],
) {
    if view.corrupt {
        return (0..view.groups()).for_each(|index| maxima[index] = group_max(simd, view, index));
    }
    for &id in banned {
        let index = id as usize / GROUP;
        if view.row.get(id as usize) == maxima[index] {
            maxima[index] = group_max(simd, view, index);
        }
    }
    if let Some(penalties) = view.penalties.filter(|penalties| penalties.may_raise) {
        lift(simd, view, penalties, maxima);
    }
    if let Some(edits) = view.edits {
        repair_edited(simd, view, edits.list, maxima);
    }
    let Some(penalties) = view.penalties else { return };
    if penalties.ids.len() > FEW_TOKENS {
        let mut groups = 2 * wanted + 8;
        while groups <= view.groups() / 3 {
            let floor = Scanned::new(simd, *view, maxima).bound(groups, f32::MIN);
            if repair_from(simd, view, penalties, floor, maxima) >= wanted || floor == f32::MIN {
                return;
            }
            groups *= 4;
        }
    }
    repair_all(simd, view, penalties, maxima);
}

/// Raises each maximum to its edited tokens, and reads its group again if one of them may have set it.
fn repair_edited<S: Simd>(simd: S, view: &View<'_>, edits: &[TokenEdit], maxima: &mut [f32]) {
    for edits in edits.chunk_by(|a, b| a.token == b.token) {
        let (id, index) = (edits[0].token, edits[0].token as usize / GROUP);
        let before = view.unedited_value(id);
        let after = edits.iter().fold(before, |value, edit| edit.apply(value));
        if after >= maxima[index] {
            maxima[index] = after;
        } else if before == maxima[index] {
            maxima[index] = group_max(simd, view, index);
        }
    }
}

/// Repairs the maxima that reach `floor`, given that none is too low. Returns how many still do.
fn repair_from<S: Simd>(
    simd: S,
    view: &View<'_>,
    penalties: &Penalties,
    floor: f32,
    maxima: &mut [f32],
) -> usize {
    simd.vectorize(
        #[inline(always)]
        || {
            let mut left = 0;
            for (chunk, maxima) in maxima.as_chunks_mut::<GROUP>().0.iter_mut().enumerate() {
                for lane in Ones(Group::load(simd, maxima).at_least(floor)) {
                    let (index, max) = (chunk * GROUP + lane, &mut maxima[lane]);
                    let raw = View::raw(view.row).group(simd, index);
                    if raw.at_least(*max) & penalties.touched[index] != 0 {
                        *max = group_max(simd, view, index);
                    }
                    left += usize::from(*max >= floor);
                }
            }
            left
        },
    )
}

/// Repairs every maximum, given that none is too low. One can be too high only if it equals the raw value of
/// a touched token.
fn repair_all<S: Simd>(simd: S, view: &View<'_>, penalties: &Penalties, maxima: &mut [f32]) {
    let mut repaired = usize::MAX;
    for &id in &penalties.ids {
        let index = id as usize / GROUP;
        if index != repaired && view.row.get(id as usize) == maxima[index] {
            maxima[index] = group_max(simd, view, index);
            repaired = index;
        }
    }
}

/// Raises each maximum to the touched tokens that have come to exceed it.
fn lift<S: Simd>(simd: S, view: &View<'_>, penalties: &Penalties, maxima: &mut [f32]) {
    simd.vectorize(
        #[inline(always)]
        || {
            for (ids, start) in penalties.ids.chunks(GROUP).zip((0..).step_by(GROUP)) {
                let biases = penalties.biases[start..].first_chunk().expect("the biases are padded");
                if !penalties.rewards_repeats() && Group::load(simd, biases).at_least(0f32.next_up()) == 0 {
                    continue;
                }
                let mut values = Group::gather(simd, view.row, ids).to_array();
                adjust_run(simd, penalties, start, &mut values);
                for (&id, &value) in ids.iter().zip(&values) {
                    let max = &mut maxima[id as usize / GROUP];
                    if value > *max && view.keep.is_none_or(|keep| has_bit(keep, id)) {
                        *max = value;
                    }
                }
            }
        },
    );
}

#[inline(never)]
fn group_max<S: Simd>(simd: S, view: &View<'_>, index: usize) -> f32 {
    simd.vectorize(
        #[inline(always)]
        || view.group(simd, index).max(),
    )
}
