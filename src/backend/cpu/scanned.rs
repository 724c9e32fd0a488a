//! Questions about a row whose group maxima are known. Each reads only the groups that can matter.

use std::cmp::Ordering;

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i32x16};

use super::lanes::{GROUP, Group, Ones, each};
use super::view::View;
use crate::base::TokenId;
use crate::base::arith::key::{Key, level, value_at};

/// Rounds of [`Scanned::bound`] that bisect by value. Later ones bisect by [`level`], in at most 32 more.
const VALUE_ROUNDS: u32 = 10;

#[derive(Clone, Copy)]
pub(super) struct Scanned<'a, S: Simd> {
    pub simd: S,
    pub view: View<'a>,
    /// The maximum of each group, padded with -inf. All but the best few may be too high.
    pub maxima: &'a [[f32; GROUP]],
    /// The maximum of the row, with -0 as +0.
    pub max: f32,
    /// The first guess of `bound`: a value that at least 64 groups reach, and in most rows a few hundred.
    common: f32,
}

/// The groups whose maximum is at least `floor`, in order.
pub(super) struct Reaching<'a, S: Simd> {
    simd: S,
    maxima: &'a [[f32; GROUP]],
    floor: f32,
    ceiling: Option<f32>,
    next_chunk: usize,
    found: Ones,
}

impl<'a, S: Simd> Reaching<'a, S> {
    #[inline(always)]
    pub fn new(simd: S, maxima: &'a [[f32; GROUP]], floor: f32) -> Self {
        Self { simd, maxima, floor, ceiling: None, next_chunk: 0, found: Ones(0) }
    }

    /// Leaves out the groups that also reach `ceiling`.
    #[inline(always)]
    pub fn below(self, ceiling: f32) -> Self {
        Self { ceiling: Some(ceiling), ..self }
    }
}

impl<S: Simd> Iterator for Reaching<'_, S> {
    type Item = usize;

    #[inline(always)]
    fn next(&mut self) -> Option<usize> {
        loop {
            if let Some(bit) = self.found.next() {
                return Some((self.next_chunk - 1) * GROUP + bit);
            }
            let chunk = Group::load(self.simd, self.maxima.get(self.next_chunk)?);
            self.found = Ones(chunk.at_least(self.floor));
            if let Some(ceiling) = self.ceiling {
                self.found.0 &= !chunk.at_least(ceiling);
            }
            self.next_chunk += 1;
        }
    }
}

/// A bit for each token of group `index` that `cut` keeps: those above its value, and ties up to its id.
#[inline(always)]
pub(super) fn kept_bits<S: Simd>(group: Group<S>, index: usize, cut: Key) -> u64 {
    let (last_group, last_lane) = (cut.id() as usize / GROUP, cut.id() as usize % GROUP);
    if index < last_group {
        return group.at_least(cut.value());
    }
    let ties =
        if index == last_group { group.at_least(cut.value()) & u64::MAX >> (63 - last_lane) } else { 0 };
    ties | group.at_least(value_at(cut.level() + 1))
}

impl<S: Simd> Group<S> {
    /// Sets what `cut` drops of group `index` to -inf.
    #[inline(always)]
    pub fn kept(self, simd: S, index: usize, cut: Key) -> Self {
        match index.cmp(&(cut.id() as usize / GROUP)) {
            Ordering::Less => self.at_or_above(simd, cut.value()),
            Ordering::Equal => self.masked(simd, kept_bits(self, index, cut)),
            Ordering::Greater => self.at_or_above(simd, cut.value().next_up()),
        }
    }
}

impl<'a, S: Simd> Scanned<'a, S> {
    /// The length of `maxima` is a multiple of [`GROUP`].
    pub fn new(simd: S, view: View<'a>, maxima: &'a [f32]) -> Self {
        let maxima = maxima.as_chunks().0;
        let (max, common) = simd.vectorize(
            #[inline(always)]
            || {
                let mut best = [f32x16::splat(simd, f32::NEG_INFINITY); 4];
                for chunk in maxima {
                    let chunk = Group::load(simd, chunk);
                    best = each!(i => best[i].max(chunk.0[i]));
                }
                (Group(best).max(), best[0].min(best[1]).min(best[2].min(best[3])).reduce_min())
            },
        );
        Self { simd, view, maxima, max: max + 0.0, common }
    }

    #[inline(always)]
    pub fn group_max(&self, index: usize) -> f32 {
        self.maxima.as_flattened()[index]
    }

    #[inline(always)]
    pub fn reaching(&self, floor: f32) -> Reaching<'a, S> {
        Reaching::new(self.simd, self.maxima, floor)
    }

    /// How many groups reach `floor`.
    #[inline]
    pub fn groups_reaching(&self, floor: f32) -> usize {
        self.simd.vectorize(
            #[inline(always)]
            || {
                let mut counts = i32x16::splat(self.simd, 0);
                for chunk in self.maxima {
                    let chunk = Group::load(self.simd, chunk);
                    let [a, b, c, d] = each!(i => chunk.0[i].simd_ge(floor).to_vector());
                    counts -= (a + b) + (c + d);
                }
                counts.reduce_sum() as usize
            },
        )
    }

    /// The values of a group, with -inf for those that `cut` drops.
    #[inline(always)]
    pub fn kept_group(&self, index: usize, cut: Key) -> Group<S> {
        let group = self.view.group(self.simd, index);
        if cut > Key::FINITE { group.kept(self.simd, index, cut) } else { group }
    }

    /// The best token of a row whose maximum is finite.
    pub fn best(&self) -> Key {
        self.nth_equal(self.max, 0)
    }

    /// The token, counted from 0 in id order, that is the `n`th to have the finite `value`.
    pub fn nth_equal(&self, value: f32, mut n: usize) -> Key {
        self.simd.vectorize(
            #[inline(always)]
            || {
                for index in self.reaching(value) {
                    let group = self.view.group(self.simd, index);
                    let equal = group.at_least(value) & !group.at_least(value.next_up());
                    match n.checked_sub(equal.count_ones() as usize) {
                        Some(rest) => n = rest,
                        None => {
                            return Key::new(
                                value,
                                (index * GROUP + Ones(equal).nth(n).unwrap_or(0)) as TokenId,
                            );
                        }
                    }
                }
                unreachable!("the caller counted more tokens of this value")
            },
        )
    }

    /// Appends the last `count` tokens that have the finite `value`.
    pub fn last_equal(&self, value: f32, count: usize, list: &mut Vec<Key>) {
        let end = list.len() + count;
        self.simd.vectorize(
            #[inline(always)]
            || {
                for index in (0..self.view.groups()).rev().filter(|&index| self.group_max(index) >= value) {
                    let group = self.view.group(self.simd, index);
                    let equal = group.at_least(value) & !group.at_least(value.next_up());
                    let ids = Ones(equal.reverse_bits())
                        .map(|from_end| ((index + 1) * GROUP - 1 - from_end) as TokenId);
                    list.extend(ids.take(end - list.len()).map(|id| Key::new(value, id)));
                    if list.len() == end {
                        break;
                    }
                }
            },
        );
    }

    /// How many tokens `cut` keeps.
    pub fn count(&self, cut: Key) -> usize {
        self.simd.vectorize(
            #[inline(always)]
            || {
                let mut count = 0;
                for index in self.reaching(cut.value()) {
                    count += kept_bits(self.view.group(self.simd, index), index, cut).count_ones() as usize;
                }
                count
            },
        )
    }

    /// How many tokens lie above the finite `value`, and how many equal it.
    pub fn census(&self, value: f32) -> (usize, usize) {
        self.simd.vectorize(
            #[inline(always)]
            || {
                let (mut above, mut at_least) = (i32x16::splat(self.simd, 0), i32x16::splat(self.simd, 0));
                for index in self.reaching(value) {
                    for values in self.view.group(self.simd, index).0 {
                        above -= values.simd_gt(value).to_vector();
                        at_least -= values.simd_ge(value).to_vector();
                    }
                }
                (above.reduce_sum() as usize, (at_least - above).reduce_sum() as usize)
            },
        )
    }

    /// Lists, in id order, the tokens that `cut` keeps and that do not exceed `ceiling`. Gives up,
    /// returning false, as soon as there are more than `limit`.
    pub fn gather(&self, cut: Key, ceiling: f32, limit: usize, list: &mut Vec<Key>) -> bool {
        list.clear();
        self.simd.vectorize(
            #[inline(always)]
            || {
                for index in self.reaching(cut.value()) {
                    let group = self.view.group_from(self.simd, index, Some(cut.value()));
                    let mut bits = kept_bits(group, index, cut);
                    if self.group_max(index) > ceiling {
                        bits &= !group.at_least(ceiling.next_up());
                    }
                    if list.len() + bits.count_ones() as usize > limit {
                        return false;
                    }
                    let values = group.to_array();
                    for lane in Ones(bits) {
                        list.push(Key::new(values[lane], (index * GROUP + lane) as TokenId));
                    }
                }
                true
            },
        )
    }

    /// Bisects for a value that at least `k` maxima reach, and not many more, or returns `floor` if fewer
    /// reach that. If the best `k` maxima are exact, at least `k` tokens reach it too.
    pub fn bound(&self, k: usize, floor: f32) -> f32 {
        self.simd.vectorize(
            #[inline(always)]
            || {
                let (mut low, mut high) = (level(floor), level(self.max));
                let mut round = 0;
                while low < high {
                    // Half of all levels are values near zero, so early rounds split the values instead.
                    let middle = match round {
                        0 if self.common > floor => level(self.common),
                        ..VALUE_ROUNDS if value_at(low) > f32::MIN => {
                            level(value_at(low).midpoint(value_at(high)))
                        }
                        _ => low + (high - low).div_ceil(2),
                    }
                    .clamp(low + 1, high);
                    round += 1;
                    match self.groups_reaching(value_at(middle)).checked_sub(k) {
                        Some(extra) if extra <= k / 4 => return value_at(middle),
                        Some(_) => low = middle,
                        None => high = middle - 1,
                    }
                }
                value_at(low)
            },
        )
    }
}
