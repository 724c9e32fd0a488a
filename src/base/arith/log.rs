//! The natural logarithm, as `e ln 2 + ln m` for `x = m 2^e`. Platforms' own differ in their last bits.

use std::f32::consts::{LN_2, SQRT_2};

/// `ln(x)` for a positive finite `x`, within about two units in the last place; exactly 0 at 1.
#[inline(always)]
pub(crate) fn ln(x: f32) -> f32 {
    let (x, shift) = if x < f32::MIN_POSITIVE { (x * (1 << 24) as f32, 24) } else { (x, 0) };
    let mut exponent = (x.to_bits() >> 23) as i32 - 127 - shift;
    let mut mantissa = f32::from_bits(x.to_bits() & 0x007f_ffff | 0x3f80_0000);
    if mantissa > SQRT_2 {
        mantissa *= 0.5;
        exponent += 1;
    }
    (exponent as f32).mul_add(LN_2, twice_atanh((mantissa - 1.0) / (mantissa + 1.0)))
}

/// `ln((1 + s) / (1 - s))`, for `|s| < 0.172`, where five terms of its series are enough.
#[inline(always)]
pub(crate) fn twice_atanh(s: f32) -> f32 {
    let square = s * s;
    let mut series = 2.0f32 / 9.0;
    for coefficient in [2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0, 2.0] {
        series = series.mul_add(square, coefficient);
    }
    s * series
}

#[cfg(test)]
mod tests {
    use super::ln;

    #[test]
    fn the_log_is_accurate_from_denormals_to_the_largest_float() {
        assert_eq!(ln(1.0).to_bits(), 0);
        for bits in (1..=f32::MAX.to_bits()).step_by(9973) {
            let x = f32::from_bits(bits);
            let exact = f64::from(x).ln();
            assert!((f64::from(ln(x)) - exact).abs() <= 3e-7 * exact.abs(), "{x}");
        }
    }
}
