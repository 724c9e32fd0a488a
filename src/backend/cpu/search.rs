//! Finds the cut of top-k or top-p when no [shortlist](super::top_k_top_p) holds it.
//!
//! This is a quickselect that moves no data. A *band* of values is known to hold the cut. Each round picks a
//! pivot in it, counts or weighs the tokens above the pivot in passes over the row, and keeps the side with
//! the cut, until the band's tokens fit on a list. Top-p first tries a shortcut,
//! [`Selector::correct_a_guess`]. Pivots come from a sample of the row, but every decision rests on exact
//! counts and weights, so a bad sample costs only time.

use fearless_simd::Simd;

use super::lanes::GROUP;
use super::scanned::Scanned;
use super::top_k_top_p::{Goal, SAMPLES, SHORTLIST, Selector, weight_of};
use crate::base::arith::key::{Key, level, value_at};
use crate::base::arith::weight::Softmax;

/// Rounds of a quickselect that trust the sample. Later ones bisect, so no row takes over 32 more.
const GUESSED_ROUNDS: usize = 6;

/// The [`level`]s, both included, between which a cut lies.
struct Band {
    low: u32,
    high: u32,
    /// The count and worth of the tokens above `high`.
    above: (usize, u64),
    /// The count and worth of the tokens from `low` up.
    through: (usize, u64),
}

impl Band {
    fn from_floor<S: Simd>(row: &Scanned<'_, S>, floor: f32, through: (usize, u64)) -> Self {
        Self { low: level(floor), high: level(row.max), above: (0, 0), through }
    }
}

impl Selector {
    /// The cut that keeps `k` of the `count` tokens that reach `floor`.
    pub fn search_count<S: Simd>(&mut self, row: &Scanned<'_, S>, k: usize, count: usize, floor: f32) -> Key {
        self.sample(row);
        self.samples.sort_unstable();
        self.quickselect(row, Goal::Count, k as u64, Band::from_floor(row, floor, (count, count as u64)))
    }

    /// The highest cut that keeps a weight of `need`, where the tokens from `floor` up weigh `total`, and
    /// the weight that it keeps. Each group's share of that goes to `sums`.
    pub fn search_weight<S: Simd>(
        &mut self,
        row: &Scanned<'_, S>,
        softmax: Softmax,
        need: u64,
        total: u64,
        floor: f32,
    ) -> (Key, u64) {
        self.sample(row);
        self.samples.sort_unstable();
        let mut band = Band::from_floor(row, floor, (0, total));
        self.correct_a_guess(row, softmax, need, &band).unwrap_or_else(|| {
            band.through.0 = row.count(Key::floor(floor));
            let cut = self.quickselect(row, Goal::Weight(softmax), need, band);
            (cut, row.weigh(softmax, cut, &mut self.sums))
        })
    }

    /// Guesses the cut from the sample, and weighs what the guess keeps. Then it lists the tokens just below
    /// the guess if that was too little, or just above if not, and finds the cut among them. Gives up if it
    /// is not there.
    fn correct_a_guess<S: Simd>(
        &mut self,
        row: &Scanned<'_, S>,
        softmax: Softmax,
        need: u64,
        band: &Band,
    ) -> Option<(Key, u64)> {
        let (goal, width) = (Goal::Weight(softmax), row.view.row.len());
        let (inside, estimate) = estimate(&self.samples, band, goal, need, width);
        let pivot = *inside.get(estimate)?;
        let ties =
            inside.partition_point(|&level| level < pivot)..inside.partition_point(|&level| level <= pivot);
        if ties.len() * width / SAMPLES > SHORTLIST / 2 {
            return None;
        }
        let guessed = Key::floor(value_at(pivot));
        let weighed = row.weigh(softmax, guessed, &mut self.sums);
        let is_short = weighed < need;

        // The samples that the difference should cover, and over two standard deviations more.
        let tokens = (weighed.abs_diff(need) / softmax.weight(guessed.value()).max(1)).min(width as u64);
        let extent = tokens as usize * SAMPLES / width;
        let extent = extent + extent / 4 + 2 * extent.isqrt() + 4;
        let (low, high) = match is_short {
            true => (ties.start.checked_sub(extent).map_or(band.low, |index| inside[index]), pivot - 1),
            false => (pivot, inside.get(ties.start + extent).copied().unwrap_or(band.high)),
        };
        if !row.gather(Key::floor(value_at(low)), value_at(high), SHORTLIST, &mut self.list) {
            return None;
        }
        let listed = weight_of(row.simd, softmax, &self.list);
        let above = if is_short { weighed } else { weighed - listed };
        if need <= above || need > above + listed {
            return None;
        }
        let cut = self.cut_in_list(row.simd, goal, need - above);
        self.retain(|key| (key >= cut) == is_short);
        let moved = weight_of(row.simd, softmax, &self.list);
        row.simd.vectorize(
            #[inline(always)]
            || {
                for key in &self.list {
                    let (sum, weight) =
                        (&mut self.sums[key.id() as usize / GROUP], softmax.weight(key.value()));
                    *sum = if is_short { *sum + weight } else { *sum - weight };
                }
            },
        );
        Some((cut, if is_short { weighed + moved } else { weighed - moved }))
    }

    /// Shrinks the band until the cut is among the pivot's ties, or the band fits on the list.
    fn quickselect<S: Simd>(&mut self, row: &Scanned<'_, S>, goal: Goal, need: u64, mut band: Band) -> Key {
        let mut round = 0;
        while band.through.0 - band.above.0 > SHORTLIST {
            let guess =
                (round < GUESSED_ROUNDS).then(|| self.guess(&band, goal, need, row.view.row.len())).flatten();
            let pivot = guess.unwrap_or(band.low.midpoint(band.high));
            let value = value_at(pivot);
            let (better, ties) = row.census(value);
            let worth = match goal {
                Goal::Weight(softmax) if better > 0 => {
                    row.weigh(softmax, Key::floor(value_at(pivot + 1)), &mut self.sums)
                }
                _ => better as u64,
            };
            let with_ties = worth + ties as u64 * goal.worth(value);
            if worth >= need {
                (band.low, band.through) = (pivot + 1, (better, worth));
            } else if with_ties < need {
                (band.high, band.above) = (pivot - 1, (better + ties, with_ties));
            } else {
                return row.nth_equal(value, ((need - worth - 1) / goal.worth(value)) as usize);
            }
            round += 1;
        }
        row.gather(Key::floor(value_at(band.low)), value_at(band.high), SHORTLIST, &mut self.list);
        self.cut_in_list(row.simd, goal, need - band.above.1)
    }

    /// A sampled level in the band, just to one side of where the cut should be.
    fn guess(&self, band: &Band, goal: Goal, need: u64, width: usize) -> Option<u32> {
        let (inside, estimate) = estimate(&self.samples, band, goal, need, width);
        let margin = SHORTLIST * SAMPLES / width / 4;
        // The pivot errs away from the nearer edge, so that the cut falls in the smaller part.
        let index =
            if estimate < inside.len() / 2 { estimate + margin } else { estimate.saturating_sub(margin) };
        inside.get(index.min(inside.len().checked_sub(1)?)).copied()
    }
}

/// The part of the sorted `samples` that lies in the band, and how many of those should lie below the cut.
fn estimate<'a>(samples: &'a [u32], band: &Band, goal: Goal, need: u64, width: usize) -> (&'a [u32], usize) {
    let start = samples.partition_point(|&level| level < band.low);
    let inside = &samples[start..samples.partition_point(|&level| level <= band.high)];
    // Counting from below: a sample knows the many light tokens far better than the few heavy ones.
    let mut dropped = u128::from(band.through.1 - need) * SAMPLES as u128 / width as u128;
    let below = inside.iter().map_while(|&level| {
        dropped = dropped.checked_sub(goal.worth(value_at(level)).into())?;
        Some(())
    });
    (inside, below.count())
}
