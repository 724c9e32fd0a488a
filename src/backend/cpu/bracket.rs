//! Draws from a whole row, or finds its nucleus (what top-p keeps), without weighing most of it.
//!
//! Both need the row's total weight, nearly all of which is in the *heavy* groups: those whose maximum is
//! near the best logit. Only they are weighed. Any other, *light*, group weighs at most 64 times its maximum,
//! which *brackets* the total between two bounds. If every total in the bracket gives the same answer, that
//! is the exact one. If not, more groups are weighed, and in the end all. No group is weighed twice.

use fearless_simd::Simd;

use super::scanned::Scanned;
use super::top_k_top_p::{Kept, Selector, weight_of};
use crate::base::arith::key::Key;
use crate::base::arith::weight::{Share, Softmax, draw_point};

/// Each round weighs the groups whose best token is at least `2^-depth` as likely as the row's. On real rows
/// at temperature 1 the first settles most draws, from under a third of the groups.
const DEPTHS: [f32; 2] = [19.0, 24.0];
/// The same for top-p.
const NUCLEUS_DEPTH: f32 = 17.5;

/// A row whose groups from `floor` up have their weights in [`Selector::sums`].
pub(super) struct Bracket<'a, 'b, S: Simd> {
    row: &'a Scanned<'b, S>,
    softmax: Softmax,
    floor: f32,
    /// The row's total lies between these. The lower is the weight of those groups.
    low: u64,
    high: u64,
}

impl<'a, 'b, S: Simd> Bracket<'a, 'b, S> {
    pub fn new(row: &'a Scanned<'b, S>, softmax: Softmax, sums: &mut [u64]) -> Self {
        sums.fill(0);
        Self { row, softmax, floor: f32::INFINITY, low: 0, high: u64::MAX }
    }

    fn weigh_down_to(&mut self, floor: f32, sums: &mut [u64]) {
        self.low += self.row.weigh_groups(self.softmax, Key::FINITE, floor..self.floor, sums);
        self.floor = floor;
    }

    fn narrow(&mut self, depth: f32, sums: &mut [u64]) {
        self.weigh_down_to(self.softmax.max - depth / self.softmax.temperature.scale, sums);
        self.high = self.high.min(self.low + self.row.most_weight_below(self.softmax, self.floor));
    }

    /// Weighs the rest of the row, and returns its total.
    pub fn close(mut self, sums: &mut [u64]) -> u64 {
        self.weigh_down_to(f32::MIN, sums);
        self.low
    }

    /// The token that `random` draws from the whole row, if the light groups cannot change it.
    pub fn token(&mut self, random: u64, sums: &mut [u64]) -> Option<Key> {
        for depth in DEPTHS {
            self.narrow(depth, sums);
            // `sums` leaves out the light groups, so in it the point lies earlier by the light weight before
            // it: anything from none to all. If both extremes fall on one token, so does the true point.
            let earliest = draw_point(random, self.low).checked_sub(self.high - self.low);
            let latest = draw_point(random, self.high);
            if let Some(earliest) = earliest.filter(|_| latest < self.low) {
                let token = self.row.walk(self.softmax, Key::FINITE, sums, earliest);
                if token == self.row.walk(self.softmax, Key::FINITE, sums, latest) {
                    return Some(token);
                }
            }
        }
        None
    }

    /// Lists the nucleus, if it is short and the light groups cannot change it. If their maxima leave that open, it
    /// estimates their weight, which is cheaper than weighing them.
    pub fn nucleus(&mut self, share: Share, selector: &mut Selector) -> Option<Kept> {
        let floor = self.softmax.max - NUCLEUS_DEPTH / self.softmax.temperature.scale;
        if self.row.groups_reaching(floor) > self.row.view.groups() / 3 {
            return None;
        }
        self.narrow(NUCLEUS_DEPTH, &mut selector.sums);
        // No total has a shorter nucleus than the least.
        let shortest = selector.short_top_p(self.row, self.softmax, Kept::ALL, share.of(self.low))?;
        if weight_of(self.row.simd, self.softmax, &selector.list) >= share.of(self.high) {
            return Some(shortest);
        }
        let (least, most) = self.row.weight_below(self.softmax, self.floor);
        let kept = selector.short_top_p(self.row, self.softmax, Kept::ALL, share.of(self.low + least))?;
        (weight_of(self.row.simd, self.softmax, &selector.list) >= share.of(self.low + most)).then_some(kept)
    }
}
