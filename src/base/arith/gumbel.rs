//! The Gumbel draw, a race: each token gets a unit exponential `E`, and the greatest `x - T ln E` wins.
//!
//! The least `E` of each group of 64 ids is drawn first, with the *lucky* lane that has it. The others add an
//! exponential of their own to it. That leaves all of them independent, and lets one number bound a whole group.

use std::cmp::Reverse;

use super::key::{Key, level};
use super::log::{ln, twice_atanh};
use crate::base::TokenId;
use crate::base::limits::MAX_VOCAB_SIZE;

/// The ids in a group. It is part of the mapping from seeds to tokens.
pub(crate) const LANES: u32 = 64;
/// Where the indices of the groups' exponentials begin, and those of their lucky lanes. A token's is its id.
pub(crate) const GROUPS_AT: u32 = 1 << 20;
const LUCKY_AT: u32 = 2 << 20;
const _: () = assert!(MAX_VOCAB_SIZE <= GROUPS_AT as usize);

/// The shifts and multipliers of [`Noise::bits`]. They are those of Wellons's `triple32` mixer.
pub(crate) const ROUNDS: [(u32, u32); 3] = [(17, 0xed5a_d4bb), (11, 0xac4c_1b51), (15, 0x3184_8bab)];

/// The steps of a float's bits in one doubling. Read as a number, they are a logarithm that is at most 0.09 too low.
pub(crate) const OCTAVE: f32 = (1 << 23) as f32;
/// An exponential is at least its uniform number. So with that number's high 31 bits as a float, `-log2 E` is under
/// `LEAD - the float's bits / OCTAVE`. The hundredth covers rounding, for any token near enough to the best to win.
pub(crate) const LEAD: f32 = 127.0 + 31.0 + 0.01;

/// All the exponentials of one draw, which its random word fixes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Noise {
    /// Added to the index.
    pub offset: u32,
    /// Flips bits after the first round.
    pub flips: u32,
}

/// The greater wins: `x - T ln E` as a rounded sum and its exact error, then the lower id. One float would round
/// the noise away at a low temperature.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Score(u32, u32, Reverse<TokenId>);

impl Noise {
    pub fn new(random: u64) -> Self {
        Self { offset: random as u32, flips: (random >> 32) as u32 }
    }

    /// Philox for each token would cost several reads of the row, so its word keys this cheaper mixer.
    #[inline(always)]
    fn bits(self, index: u32) -> u32 {
        let round = |bits: u32, (shift, factor): (u32, u32)| (bits ^ bits >> shift).wrapping_mul(factor);
        round(round(round(index.wrapping_add(self.offset), ROUNDS[0]) ^ self.flips, ROUNDS[1]), ROUNDS[2])
    }

    #[inline(always)]
    pub fn lucky_lane(self, group: u32) -> u32 {
        self.bits(LUCKY_AT + group) >> (32 - LANES.ilog2())
    }

    /// An upper bound on `-log2 E` in a group.
    #[inline(always)]
    pub fn group_lead(self, group: u32) -> f32 {
        let uniform = (self.bits(GROUPS_AT + group) >> 1) as f32;
        LEAD + LANES.ilog2() as f32 - uniform.to_bits() as f32 / OCTAVE
    }

    /// `ln E`.
    #[inline(always)]
    pub fn log(self, id: TokenId) -> f32 {
        let least = exponential(self.bits(GROUPS_AT + id / LANES)) / LANES as f32;
        let is_lucky = id % LANES == self.lucky_lane(id / LANES);
        ln(if is_lucky { least } else { least + exponential(self.bits(id)) })
    }
}

impl Score {
    /// For a finite token whose `ln E` is `log`.
    #[inline(always)]
    pub fn new(key: Key, temperature: f32, log: f32) -> Self {
        let (value, noise) = (key.value(), -(temperature * log));
        let sum = value + noise;
        let part = sum - value;
        Self(level(sum), level((value - (sum - part)) + (noise - part)), Reverse(key.id()))
    }
}

/// `-ln(1 - u)` for `u = (bits + 1/2) / 2^32`. It is never 0, and keeps its relative precision near 0, where the
/// winners are.
#[inline(always)]
fn exponential(bits: u32) -> f32 {
    const STEP: f32 = 1.0 / (1u64 << 32) as f32;
    let unit = |bits: u32| (bits as f32).mul_add(STEP, STEP / 2.0);
    if bits < 1 << 30 { twice_atanh(unit(bits) / (2.0 - unit(bits))) } else { -ln(unit(!bits)) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::arith::philox::random_word;

    #[test]
    fn exponentials_are_accurate_at_both_ends() {
        let ends = (0..32).flat_map(|shift| [1 << shift, (1 << shift) - 1, !(1 << shift), !0 << shift]);
        for bits in ends.chain((0..u32::MAX).step_by(99_991)) {
            let exact = -(-(f64::from(bits) + 0.5) / 2f64.powi(32)).ln_1p();
            assert!((f64::from(exponential(bits)) / exact - 1.0).abs() < 5e-7, "{bits}");
        }
    }

    /// Only the high bits matter to a draw, and the nearest indices are the likeliest to be related.
    #[test]
    fn the_bits_of_any_two_indices_are_independent() {
        const DRAWS: u32 = 40_000;
        for (a, b) in [(0, 1), (5, 69), (7, 7 + (1 << 17)), (0, GROUPS_AT), (GROUPS_AT, LUCKY_AT)] {
            let mut cells = [0.0; 256];
            for noise in (0..DRAWS).map(|position| Noise::new(random_word(1, position, 0))) {
                cells[(noise.bits(a) >> 28 << 4 | noise.bits(b) >> 28) as usize] += 1.0;
            }
            let expected = f64::from(DRAWS) / 256.0;
            let chi_square: f64 = cells.iter().map(|count| (count - expected).powi(2) / expected).sum();
            // Four deviations to either side of 255.
            assert!((165.0..345.0).contains(&chi_square), "{a} and {b}: {chi_square}");
        }
    }
}
