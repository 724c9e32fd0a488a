//! A row as it would be after masks and penalties, worked out one group at a time and never stored.

use fearless_simd::Simd;

use super::adjust::adjust_group;
use super::lanes::{GROUP, Group};
use crate::base::TokenId;
use crate::logits::Row;
use crate::rules::masks::has_bit;
use crate::rules::penalties::Penalties;

#[derive(Clone, Copy)]
pub(super) struct View<'a> {
    pub row: Row<'a>,
    /// Whether the row holds NaN or +inf, which then read as -inf.
    pub corrupt: bool,
    /// The tokens that no mask forbids.
    pub keep: Option<&'a [u64]>,
    pub penalties: Option<&'a Penalties>,
}

impl<'a> View<'a> {
    pub fn raw(row: Row<'a>) -> Self {
        Self { row, corrupt: false, keep: None, penalties: None }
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
