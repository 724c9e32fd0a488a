//! The standard deviation of logits, from integer sums that agree in any order.
//!
//! Each logit counts by its distance from the maximum, cut down to a whole number of steps of 2^-17.

/// A logit further below the maximum than this is a mask in effect, and is left out.
pub(crate) const FURTHEST: f32 = 1e4;
/// The steps in a distance of 1. The furthest logit is under 2^31 steps away.
pub(crate) const STEPS: f32 = (1 << 17) as f32;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Spread {
    pub count: u64,
    pub sum: u64,
    pub squares: u128,
}

impl Spread {
    pub fn of(max: f32, values: impl Iterator<Item = f32>) -> Self {
        let mut spread = Self::default();
        for distance in values.map(|value| max - value).filter(|&distance| distance <= FURTHEST) {
            let steps = u64::from((distance * STEPS) as u32);
            spread.count += 1;
            spread.sum += steps;
            spread.squares += u128::from(steps * steps);
        }
        spread
    }

    /// The population deviation of at least one logit.
    pub fn deviation(&self) -> f32 {
        // The variance times the square of the count, exactly.
        let scaled = u128::from(self.count) * self.squares - u128::from(self.sum).pow(2);
        let scaled = ((scaled >> 64) as u64 as f32).mul_add((1u128 << 64) as f32, scaled as u64 as f32);
        scaled.sqrt() / (self.count as f32 * STEPS)
    }
}
