//! Top-p's cut, and the draw after it, for a nucleus of hundreds or thousands of tokens.
//!
//! The likelier tokens of the row are *packed* side by side, in id order, and weighed once. The cut is then found by
//! bisection, in vector passes over that short array. No ids are stored: a token is known by its *place* in the array.

use fearless_simd::f32x16;
use fearless_simd::prelude::*;

use super::lanes::{GROUP, Group, Ones, each};
use super::scanned::Scanned;
use super::top_k_top_p::{Goal, SHORTLIST, Selector};
use super::weigh::{sum_weights, weights_of};
use crate::base::TokenId;
use crate::base::arith::key::{Key, level, value_at};
use crate::base::arith::weight::Softmax;
use crate::base::limits::MAX_VOCAB_SIZE;

/// The most tokens that are packed.
const CAPACITY: usize = 28_672;
/// Guesses at how far down to pack. Each is the weight that a group holds below that point, counted in tokens at it,
/// and then the greatest share of groups that may reach the point if the guess is to be tried. 64 tokens would always
/// be enough. On real rows 15 are, and on wide ones 2.
const GUESSES: [(f32, f32); 3] = [(1.0, 0.35), (4.0, 0.75), (24.0, 1.0)];
/// Bisection ends with this few tokens in its band, or after this many rounds, which ties can cause.
const FEW: usize = 24;
const ROUNDS: usize = 16;

pub(super) struct Packed {
    /// Padded with -inf to whole groups.
    values: Vec<f32>,
    weights: Vec<[f32; GROUP]>,
    len: usize,
    floor: Key,
}

impl Packed {
    pub fn new(width: usize) -> Self {
        let groups = width.min(CAPACITY).div_ceil(GROUP);
        // A vector is stored whole, so there is a group to spare.
        let values = vec![0.0; (groups + 1) * GROUP];
        Self { values, weights: vec![[0.0; GROUP]; groups], len: 0, floor: Key::FINITE }
    }

    /// Its memory, for other work once the tokens are of no more use. It has a value for each group of any row.
    pub fn scratch(&mut self) -> &mut [[f32; GROUP]] {
        const { assert!(MAX_VOCAB_SIZE / GROUP <= CAPACITY) };
        &mut self.weights
    }

    /// Packs what `floor` keeps, unless there is no room. `starts` gets the first place of each group that is read.
    fn pack<S: Simd>(
        &mut self,
        row: &Scanned<'_, S>,
        softmax: Softmax,
        floor: Key,
        starts: &mut [u64],
    ) -> bool {
        let (simd, mut len) = (row.simd, 0);
        self.floor = floor;
        simd.vectorize(
            #[inline(always)]
            || {
                for index in row.reaching(floor.value()) {
                    if len + GROUP > self.weights.len() * GROUP {
                        return false;
                    }
                    starts[index] = len as u64;
                    for values in row.kept_group(index, floor).to_array().chunks_exact(S::f32s::LEN) {
                        let values = S::f32s::from_slice(simd, values);
                        let is_kept = values.simd_ge(f32::MIN);
                        values.compress(is_kept).store_slice(&mut self.values[len..][..S::f32s::LEN]);
                        len += is_kept.to_bitmask().count_ones() as usize;
                    }
                }
                self.len = len;
                self.values[len..len.next_multiple_of(GROUP)].fill(f32::NEG_INFINITY);
                for (values, weights) in
                    self.values.as_chunks().0[..len.div_ceil(GROUP)].iter().zip(&mut self.weights)
                {
                    *weights = weights_of(simd, Group::load(simd, values), softmax).to_array();
                }
                true
            },
        )
    }

    #[inline(always)]
    fn groups(&self) -> impl Iterator<Item = (&[f32; GROUP], &[f32; GROUP])> {
        self.values.as_chunks().0[..self.len.div_ceil(GROUP)].iter().zip(&self.weights)
    }

    /// The count of the tokens that reach `floor`, and roughly the weight of the others.
    #[inline(always)]
    fn split<S: Simd>(&self, simd: S, floor: f32) -> (usize, f32) {
        let (mut count, mut sums) = (0, [f32x16::splat(simd, 0.0); 2]);
        for (values, weights) in self.groups() {
            let (values, weights) = (Group::load(simd, values), Group::load(simd, weights).0);
            count += values.at_least(floor).count_ones() as usize;
            each!(i => sums[i % 2] += values.0[i].simd_ge(floor).select(f32x16::splat(simd, 0.0), weights[i]));
        }
        (count, (sums[0] + sums[1]).reduce_sum())
    }

    /// The weight of each group of places, as far as `cut` keeps it.
    #[inline(always)]
    fn sums<S: Simd>(&self, simd: S, cut: Key, mut visit: impl FnMut(u64) -> bool) {
        for (index, (values, weights)) in self.groups().enumerate() {
            let kept = Group::load(simd, values).kept(simd, index, cut).0;
            let (weights, zero) = (Group::load(simd, weights).0, f32x16::splat(simd, 0.0));
            if !visit(sum_weights(
                simd,
                Group(each!(i => kept[i].simd_ge(f32::MIN).select(weights[i], zero))),
            )) {
                break;
            }
        }
    }

    fn weigh<S: Simd>(&self, simd: S, cut: Key) -> u64 {
        let mut total = 0;
        simd.vectorize(
            #[inline(always)]
            || {
                self.sums(simd, cut, |sum| {
                    total += sum;
                    true
                });
            },
        );
        total
    }

    /// The first place that `cut` keeps at which the running sum exceeds `point`.
    pub fn walk<S: Simd>(&self, simd: S, cut: Key, mut point: u64) -> Key {
        let mut first = 0;
        simd.vectorize(
            #[inline(always)]
            || {
                self.sums(simd, cut, |sum| {
                    point.checked_sub(sum).map(|rest| (point, first) = (rest, first + GROUP)).is_some()
                });
            },
        );
        let keys = (first..self.len).map(|place| Key::new(self.values[place], place as TokenId));
        let mut kept = keys.filter(|&key| key >= cut);
        let weight = |key: &Key| self.weights.as_flattened()[key.id() as usize] as u64;
        kept.find(|key| point.checked_sub(weight(key)).map(|rest| point = rest).is_none())
            .expect("scalar and vector sums are equal")
    }

    /// The token at the place of `key`, given the `starts` of [`pack`](Self::pack).
    pub fn token<S: Simd>(&self, row: &Scanned<'_, S>, key: Key, starts: &[u64]) -> Key {
        row.simd.vectorize(
            #[inline(always)]
            || {
                let place = u64::from(key.id());
                let index =
                    row.reaching(self.floor.value()).take_while(|&index| starts[index] <= place).last();
                let index = index.expect("the first group starts at 0");
                let mut lanes = Ones(row.kept_group(index, self.floor).at_least(f32::MIN));
                let lane =
                    lanes.nth((place - starts[index]) as usize).expect("the place is one of this group");
                Key::new(key.value(), (index * GROUP + lane) as TokenId)
            },
        )
    }
}

impl Selector {
    /// The cut, by its place, and the weight of the shortest ranked prefix that weighs `need`. What `cut` keeps weighs
    /// `total`. It gives up if the packed tokens are too many or too few. Either way `sums` becomes their `starts`.
    pub fn packed_top_p<S: Simd>(
        &mut self,
        row: &Scanned<'_, S>,
        (softmax, cut): (Softmax, Key),
        need: u64,
        total: u64,
    ) -> Option<(Key, u64)> {
        let (simd, packed) = (row.simd, &mut self.packed);
        let (groups, mut spare) = (row.view.groups() as f32, None);
        for (tokens, share) in GUESSES {
            let floor =
                cut.max(Key::floor(softmax.value_weighing((total - need + 1) as f32 / (tokens * groups))));
            if spare.is_none() && row.groups_reaching(floor.value()) as f32 <= share * groups {
                packed.pack(row, softmax, floor, &mut self.sums).then_some(())?;
                spare = packed.weigh(simd, Key::FINITE).checked_sub(need);
            }
        }
        let (spare, floor) = (spare? as f32, packed.floor);

        // The sums here are rounded, so they can only suggest the band. It is checked below.
        let (mut low, mut high) = ((floor.value(), packed.len), (value_at(level(row.max) + 1), 0));
        simd.vectorize(
            #[inline(always)]
            || {
                for _ in 0..ROUNDS {
                    if low.1 - high.1 <= FEW {
                        break;
                    }
                    let pivot = low.0.midpoint(high.0);
                    let (count, dropped) = packed.split(simd, pivot);
                    *(if dropped <= spare { &mut low } else { &mut high }) = (pivot, count);
                }
            },
        );
        if low.1 - high.1 > SHORTLIST {
            return None;
        }
        let (above, mut within) = (packed.weigh(simd, Key::floor(high.0)), 0);
        self.list.clear();
        simd.vectorize(
            #[inline(always)]
            || {
                for (index, (values, weights)) in packed.groups().enumerate() {
                    let group = Group::load(simd, values);
                    for lane in Ones(group.at_least(low.0) & !group.at_least(high.0)) {
                        self.list.push(Key::new(values[lane], (index * GROUP + lane) as TokenId));
                        within += weights[lane] as u64;
                    }
                }
            },
        );
        let need = need.checked_sub(above).filter(|need| (1..=within).contains(need))?;
        let cut = self.cut_in_list(simd, Goal::Weight(softmax), need);
        let weights = self.packed.weights.as_flattened();
        let kept = self.list.iter().filter(|&&key| key >= cut).map(|key| weights[key.id() as usize] as u64);
        Some((cut, above + kept.sum::<u64>()))
    }
}
