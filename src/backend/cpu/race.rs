//! The [Gumbel draw](crate::base::arith::gumbel), which scores only the tokens that could win.
//!
//! Bounds are in *octaves*: halvings of the probability, counted from the best logit. A group's maximum and its
//! least exponential bound the group, and a token's own random bits bound the token. Neither needs a logarithm.
//! The few tokens that pass both get their exact score.
//!
//! Top-p needs no cut here. The winner of the whole row also wins the nucleus if it lies in it, and a rough sum of
//! what ranks above it nearly always shows whether it does.

use std::f32::consts::LOG2_E;

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i32x16, mask32x16, u32x16};

use super::lanes::{ESTIMATED, GROUP, Group, Ones, each};
use super::scanned::{Reaching, Scanned, kept_bits};
use crate::base::arith::gumbel::{GROUPS_AT, LANES, LEAD, Noise, OCTAVE, ROUNDS, Score};
use crate::base::arith::key::Key;
use crate::base::arith::weight::{Share, Softmax};

const _: () = assert!(LANES as usize == GROUP);

/// No exponential reaches 2^5, so the best logit scores more than this.
const LEAST_WINNER: f32 = -5.0;
/// Groups are opened in sweeps, down to these depths below the highest bound. A good score found early keeps most
/// of the others shut.
const DEPTHS: [f32; 3] = [3.0, 6.0, f32::INFINITY];
/// Winners that top-p may turn down before its exact cut is cheaper.
const MOST_RACES: usize = 4;

impl<S: Simd> Scanned<'_, S> {
    /// The winner among what `cut` keeps, which includes the best token. `bounds` is scratch space.
    pub fn race(&self, softmax: Softmax, cut: Key, noise: Noise, bounds: &mut [[f32; GROUP]]) -> Key {
        self.race_from(0, softmax, cut, noise, bounds)
    }

    /// The same in a part of a row, which begins after `skipped` groups. The winner has its id in the whole row.
    pub fn race_from(
        &self,
        skipped: u32,
        softmax: Softmax,
        cut: Key,
        noise: Noise,
        bounds: &mut [[f32; GROUP]],
    ) -> Key {
        self.simd.vectorize(
            #[inline(always)]
            || {
                let bounds = &mut bounds[..self.maxima.len()];
                let highest = self.bound_groups(skipped, softmax, cut, noise, bounds);
                let (mut winner, mut best, mut ceiling) = (None, LEAST_WINNER, f32::INFINITY);
                for depth in DEPTHS {
                    let floor = best.max(highest - depth);
                    for index in Reaching::new(self.simd, bounds, floor).below(ceiling) {
                        if bounds.as_flattened()[index] < best {
                            continue;
                        }
                        let (group, number) = (self.view.group(self.simd, index), skipped + index as u32);
                        let first = number * LANES;
                        let (values, lucky) = (group.to_array(), noise.lucky_lane(number) as usize);
                        let scale = softmax.temperature.scale;
                        let mut own = bound_lanes(self.simd, group, softmax, noise, first).to_array();
                        own[lucky] = (values[lucky] - softmax.max).mul_add(scale, noise.group_lead(number));
                        let hopeful = Group::load(self.simd, &own).at_least(best);
                        for lane in Ones(hopeful & kept_bits(group, index, cut)) {
                            if own[lane] < best {
                                continue;
                            }
                            let key = Key::new(values[lane], first + lane as u32);
                            let log = noise.log(key.id());
                            winner = winner.max(Some((Score::new(key, softmax.temperature.value, log), key)));
                            best = best.max((key.value() - softmax.max).mul_add(scale, -log * LOG2_E));
                        }
                    }
                    if best >= floor {
                        break;
                    }
                    ceiling = floor;
                }
                winner.expect("the best token's bound is never that low").1
            },
        )
    }

    /// Writes each group's bound, and returns the highest.
    #[inline(always)]
    fn bound_groups(
        &self,
        skipped: u32,
        softmax: Softmax,
        cut: Key,
        noise: Noise,
        bounds: &mut [[f32; GROUP]],
    ) -> f32 {
        let mut highest = f32x16::splat(self.simd, f32::NEG_INFINITY);
        for ((maxima, bounds), first) in
            self.maxima.iter().zip(bounds).zip((GROUPS_AT + skipped..).step_by(GROUP))
        {
            let maxima = Group::load(self.simd, maxima).at_or_above(self.simd, cut.value());
            let own = bound_lanes(self.simd, maxima, softmax, noise, first).0;
            let own = Group(each!(i => own[i] + LANES.ilog2() as f32));
            (*bounds, highest) = (own.to_array(), highest.max(own.max16()));
        }
        highest.reduce_max()
    }

    /// The winner among the nucleus of what `cut` keeps, unless that takes the nucleus's exact cut.
    pub fn race_in_nucleus(
        &self,
        (softmax, cut, share): (Softmax, Key, Share),
        noise: Noise,
        bounds: &mut [[f32; GROUP]],
    ) -> Option<Key> {
        let mut among = cut;
        for _ in 0..MOST_RACES {
            let winner = self.race(softmax, among, noise, bounds);
            if self.is_in_nucleus(softmax, cut, share, winner)? {
                return Some(winner);
            }
            among = winner.above();
        }
        None
    }

    /// Whether what ranks above `token` weighs less than `share` of what `cut` keeps, unless it is too close to call.
    fn is_in_nucleus(&self, softmax: Softmax, cut: Key, share: Share, token: Key) -> Option<bool> {
        // Each integer weight is off by up to a half.
        const ROUNDING: f64 = 1.0 / (1 << 19) as f64;
        let (simd, p) = (self.simd, share.0 as f64 / (1u128 << 64) as f64);
        let outweighs = |a: f64, b: f64| a * ESTIMATED.start() > b * ESTIMATED.end() + ROUNDING;
        simd.vectorize(
            #[inline(always)]
            || {
                let zero = f32x16::splat(simd, 0.0);
                let (mut above, mut rest) = ([zero; 4], [zero; 4]);
                for index in self.reaching(token.value()) {
                    let group = self.kept_group(index, cut);
                    let is_above = match index.cmp(&(token.id() as usize / GROUP)) {
                        std::cmp::Ordering::Less => each!(i => group.0[i].simd_ge(token.value())),
                        std::cmp::Ordering::Equal => {
                            let bits = kept_bits(group, index, token) & !(1 << (token.id() % LANES));
                            each!(i => mask32x16::from_bitmask(simd, bits >> (i * 16)))
                        }
                        std::cmp::Ordering::Greater => each!(i => group.0[i].simd_gt(token.value())),
                    };
                    let weights = group.estimates(simd, softmax).0;
                    above = each!(i => is_above[i].select(above[i] + weights[i], above[i]));
                    rest = each!(i => is_above[i].select(rest[i], rest[i] + weights[i]));
                }
                let above = f64::from(Group(above).sum16().reduce_sum()) * (1.0 - p);
                let lesser = self.reaching(softmax.weightless().max(cut.value())).below(token.value());
                for (count, index) in lesser.enumerate() {
                    if count % 32 == 0 && outweighs(f64::from(Group(rest).sum16().reduce_sum()) * p, above) {
                        return Some(true);
                    }
                    let weights = self.kept_group(index, cut).estimates(simd, softmax).0;
                    rest = each!(i => rest[i] + weights[i]);
                }
                let rest = f64::from(Group(rest).sum16().reduce_sum()) * p;
                let is_in = above == 0.0 || outweighs(rest, above);
                (is_in || outweighs(above, rest)).then_some(is_in)
            },
        )
    }
}

/// For each value, an upper bound in octaves on its score with the exponential of index `first + lane`: see [`LEAD`].
#[inline(always)]
fn bound_lanes<S: Simd>(simd: S, values: Group<S>, softmax: Softmax, noise: Noise, first: u32) -> Group<S> {
    let lanes = u32x16::load_array(simd, std::array::from_fn(|lane| lane as u32));
    let mut bits = each!(i => lanes + noise.offset.wrapping_add(first + 16 * i as u32));
    for (round, (shift, factor)) in ROUNDS.into_iter().enumerate() {
        bits = each!(i => (bits[i] ^ (bits[i] >> shift)) * factor);
        if round == 0 {
            bits = each!(i => bits[i] ^ noise.flips);
        }
    }
    Group(each!(i => {
        let uniform = f32x16::float_from((bits[i] >> 1).bitcast::<i32x16<S>>());
        let lead = f32x16::float_from(uniform.bitcast::<i32x16<S>>()).mul_add(-1.0 / OCTAVE, LEAD);
        (values.0[i] - softmax.max).mul_add(softmax.temperature.scale, lead)
    }))
}
