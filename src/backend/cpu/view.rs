//! A row as it would be after masks, penalties and edits, worked out one group at a time and never stored.

use fearless_simd::Simd;

use super::adjust::adjust_group;
use super::lanes::{GROUP, Group};
use crate::base::TokenId;
use crate::logits::Row;
use crate::rules::edits::TokenEdit;
use crate::rules::masks::{has_bit, set_bit};
use crate::rules::penalties::Penalties;

#[derive(Clone, Copy)]
pub(super) struct View<'a> {
    pub row: Row<'a>,
    /// Whether the row holds NaN or +inf, which then read as -inf.
    pub corrupt: bool,
    /// The tokens that no mask forbids.
    pub keep: Option<&'a [u64]>,
    pub penalties: Option<&'a Penalties>,
    pub edits: Option<&'a Edits<'a>>,
}

/// The edits of a row.
pub(super) struct Edits<'a> {
    /// In the order of their tokens.
    pub list: &'a [TokenEdit],
    /// A bit for each group that has one.
    groups: &'a [u64],
}

impl<'a> Edits<'a> {
    pub fn new(list: &'a [TokenEdit], groups: &'a mut [u64]) -> Option<Self> {
        list.first()?;
        groups.fill(0);
        list.iter().for_each(|edit| set_bit(groups, edit.token / GROUP as u32));
        Some(Self { list, groups })
    }

    /// Those of `token` and of the tokens after it.
    fn from(&self, token: usize) -> &'a [TokenEdit] {
        &self.list[self.list.partition_point(|edit| (edit.token as usize) < token)..]
    }
}

impl<'a> View<'a> {
    pub fn raw(row: Row<'a>) -> Self {
        Self { row, corrupt: false, keep: None, penalties: None, edits: None }
    }

    #[inline(always)]
    pub fn groups(&self) -> usize {
        self.row.len().div_ceil(GROUP)
    }

    /// The values of a group, with -inf past the end of the row.
    #[inline(always)]
    pub fn group<S: Simd>(&self, simd: S, index: usize) -> Group<S> {
        self.group_from(simd, index, None)
    }

    /// As [`group`](Self::group), but of values under `floor` it only promises that they are under it.
    #[inline(always)]
    pub fn group_from<S: Simd>(&self, simd: S, index: usize, floor: Option<f32>) -> Group<S> {
        match self.edits {
            Some(edits) if has_bit(edits.groups, index as u32) => {
                let mut values = [0.0; GROUP];
                self.edited_group(simd, index, edits.from(index * GROUP), &mut values);
                Group::load(simd, &values)
            }
            _ => self.unedited_group(simd, index, floor),
        }
    }

    /// `edits` begin with those of this group.
    #[inline(never)]
    fn edited_group<S: Simd>(&self, simd: S, index: usize, edits: &[TokenEdit], values: &mut [f32; GROUP]) {
        *values = simd.vectorize(
            #[inline(always)]
            || self.unedited_group(simd, index, None).to_array(),
        );
        for edit in edits.iter().take_while(|edit| edit.token as usize / GROUP == index) {
            let value = &mut values[edit.token as usize % GROUP];
            *value = edit.apply(*value);
        }
    }

    #[inline(always)]
    fn unedited_group<S: Simd>(&self, simd: S, index: usize, floor: Option<f32>) -> Group<S> {
        let size = GROUP * self.row.dtype.size();
        let mut group = match self.row.bytes.get(index * size..(index + 1) * size) {
            Some(bytes) => Group::widen(simd, self.row.dtype, bytes),
            None => Group::load(simd, &self.last_group()),
        };
        if self.corrupt {
            group = group.sanitised(simd);
        }
        if let Some(keep) = self.keep {
            group = group.masked(simd, keep[index]);
        }
        let Some(penalties) = self.penalties else { return group };
        let matter = match floor {
            Some(floor) if !penalties.may_raise => group.at_least(floor),
            _ => u64::MAX,
        };
        if penalties.touched[index] & matter == 0 {
            return group;
        }
        let mut values = group.to_array();
        adjust_group(simd, penalties, index, &mut values);
        Group::load(simd, &values)
    }

    #[cold]
    fn last_group(&self) -> [f32; GROUP] {
        let mut values = [f32::NEG_INFINITY; GROUP];
        for (value, id) in values.iter_mut().zip(self.row.len() / GROUP * GROUP..self.row.len()) {
            *value = self.row.get(id);
        }
        values
    }

    /// The value of one token.
    #[inline(always)]
    pub fn value(&self, id: TokenId) -> f32 {
        let edits = self.edits.map_or(&[][..], |edits| edits.from(id as usize));
        let own = edits.iter().take_while(|edit| edit.token == id);
        own.fold(self.unedited_value(id), |value, edit| edit.apply(value))
    }

    #[inline(always)]
    pub fn unedited_value(&self, id: TokenId) -> f32 {
        let value = self.row.get(id as usize);
        if !value.is_finite() || self.keep.is_some_and(|keep| !has_bit(keep, id)) {
            return f32::NEG_INFINITY;
        }
        if let Some(penalties) = self.penalties
            && let Some(token) = penalties.find(id)
        {
            return penalties.apply(token, value);
        }
        value
    }
}
