//! Softmax in integers, so that threads, vector lanes and the GPU may sum in any order and still agree.
//!
//! A token's *weight* is its unnormalised probability as an integer, scaled so that the best token weighs
//! 2^40. The exponent, in base 2, is split into an integer, which goes straight into a float's exponent
//! field, and a fraction, which goes through a fixed polynomial. Every backend does these same operations.

use super::log::ln;

/// The weight of a row's best token.
pub(crate) const UNIT: u64 = 1 << 40;

/// `2^f` on [-0.5, 0.5], highest power first: a minimax fit with a relative error of 1.1e-7 that is
/// exactly 1 at 0.
#[expect(clippy::approx_constant, reason = "the fit is near ln 2, and must not be ln 2")]
pub(crate) const EXP2: [f32; 6] =
    [0.001_326_472_7, 0.009_671_513, 0.055_507_336, 0.240_222_42, 0.693_147, 1.0];

/// Adding this rounds a small float to an integer `n`, and leaves the exponent field of `2^(40 + n)`
/// in the low bits of the sum.
pub(crate) const ROUND: f32 = (3 << 22) as f32 + (127 + 40) as f32;

/// A temperature, with the constants that weights need.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Temperature {
    pub value: f32,
    /// `log2(e) / T`.
    pub scale: f32,
    /// A logit this far from the maximum weighs a quarter, which rounds to zero.
    pub reach: f32,
}

impl Temperature {
    pub const ONE: Self = Self::new(1.0);

    pub const fn new(value: f32) -> Self {
        let scale = std::f32::consts::LOG2_E / value;
        Self { value, scale, reach: -42.0 / scale }
    }
}

/// The softmax of one row.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Softmax {
    pub max: f32,
    pub temperature: Temperature,
}

impl Softmax {
    /// `2^40 * exp((value - max) / T)`, to the nearest integer.
    #[inline(always)]
    pub fn weight(&self, value: f32) -> u64 {
        self.weight_at(self.distance(value)) as i64 as u64
    }

    #[inline(always)]
    fn distance(&self, value: f32) -> f32 {
        let distance = value - self.max;
        if distance > self.temperature.reach { distance } else { self.temperature.reach }
    }

    #[inline(always)]
    fn weight_at(&self, distance: f32) -> f32 {
        let scale = self.temperature.scale;
        let rounded = distance.mul_add(scale, ROUND);
        let fraction = distance.mul_add(scale, ROUND - rounded);
        let mut power = EXP2[0];
        for coefficient in &EXP2[1..] {
            power = power.mul_add(fraction, *coefficient);
        }
        (power * f32::from_bits(rounded.to_bits() << 23)).round_ties_even()
    }

    /// No value under this has any weight. It is one float lower than the reach, to allow for rounding.
    #[inline(always)]
    pub fn weightless(&self) -> f32 {
        (self.max + self.temperature.reach).next_down()
    }

    /// No value under this weighs `weight` or more.
    pub fn lighter_than(&self, weight: u64) -> f32 {
        let Some(bits) = weight.checked_ilog2() else { return f32::MIN };
        (self.max - (42 - bits.min(40)) as f32 / self.temperature.scale).next_down().max(f32::MIN)
    }

    /// Roughly the value that has `weight`, and at most the maximum. It is for guesses, and differs between machines.
    pub fn value_weighing(&self, weight: f32) -> f32 {
        (self.max + (weight / UNIT as f32).log2().min(0.0) / self.temperature.scale).max(f32::MIN)
    }

    /// The weight of `value` times the halvings by which it lies below the maximum, to the nearest integer.
    #[inline(always)]
    pub fn moment(&self, value: f32) -> u64 {
        // Adding this rounds to an integer, which the low bits then hold. Unlike a cast, it runs on vectors.
        const ONES: f64 = (1u64 << 52) as f64;
        let distance = self.distance(value);
        (f64::from(self.weight_at(distance) * -(distance * self.temperature.scale)) + ONES).to_bits()
            - ONES.to_bits()
    }

    /// The logprob of a finite `value`, where the weights of all that is kept sum to `total`. It
    /// stays finite, and exact for tokens too unlikely to have any weight.
    pub fn logprob(&self, value: f32, total: u64) -> f32 {
        ((value - self.max) / self.temperature.value - log_of(total)).max(f32::MIN)
    }
}

fn log_of(total: u64) -> f32 {
    ln(total as f32 / UNIT as f32)
}

/// The entropy of a softmax at a temperature of 1, from the sums of its weights and of its moments.
pub(crate) fn entropy(total: u64, moment: u64) -> f32 {
    log_of(total) + moment as f32 / total as f32 * std::f32::consts::LN_2
}

/// `top_p` as a 64-bit fraction. An `f32` stands for every number that rounds to it, and the least
/// of those is taken, so that 0.3 keeps three of ten equal tokens although `0.3f32` exceeds 0.3.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Share(pub u64);

impl Share {
    pub fn new(p: f32) -> Self {
        let least = (f64::from(p) + f64::from(p.next_down())) / 2.0;
        Self((least * (1u128 << 64) as f64) as u64)
    }

    /// The least weight that is at least this share of `total`, and at least 1.
    pub fn of(self, total: u64) -> u64 {
        ((u128::from(self.0) * u128::from(total)).div_ceil(1 << 64) as u64).max(1)
    }
}

/// Maps a random word into `0..total`. The token drawn is the first whose running sum exceeds it.
pub(crate) fn draw_point(random: u64, total: u64) -> u64 {
    ((u128::from(random) * u128::from(total)) >> 64) as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn weights_follow_the_exponential() {
        for temperature in [1e-6, 0.7, 1.0, 1e6] {
            let softmax = Softmax { max: 0.0, temperature: Temperature::new(temperature) };
            assert_eq!(softmax.weight(0.0), UNIT);
            assert_eq!(softmax.weight(f32::NEG_INFINITY), 0);
            for step in 0..40_000 {
                let value = step as f32 * -1e-3 * temperature;
                let exact = UNIT as f64 * (f64::from(value) / f64::from(temperature)).exp();
                let tolerance = 0.5 + exact * (3e-7 + 1e-10 * f64::from(step));
                assert!(
                    (softmax.weight(value) as f64 - exact).abs() <= tolerance,
                    "{value} at {temperature}"
                );
            }
        }
    }

    #[test]
    fn a_decimal_share_of_equal_tokens_is_met_exactly() {
        for hundredths in 1..100u64 {
            let need = Share::new(hundredths as f32 / 100.0).of(100 * UNIT);
            assert_eq!(need.div_ceil(UNIT), hundredths);
        }
        assert_eq!(Share::new(0.0).of(UNIT), 1);
    }
}
