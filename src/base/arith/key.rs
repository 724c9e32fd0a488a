//! The order of tokens: value descending, then id ascending.

use crate::base::TokenId;

const ZERO: u32 = 1 << 31;

/// A float's *level*: its number among all floats in ascending order, without gaps. Both zeros share one.
#[inline(always)]
pub(crate) const fn level(value: f32) -> u32 {
    let bits = value.to_bits();
    if bits & ZERO == 0 { ZERO + bits } else { ZERO - (bits ^ ZERO) }
}

/// The float with this [`level`].
#[inline(always)]
pub(crate) const fn value_at(level: u32) -> f32 {
    f32::from_bits(if level >= ZERO { level - ZERO } else { (ZERO - level) | ZERO })
}

/// A token's logit and id in one integer. The greater key ranks first, and no two tokens share one. Most
/// filters keep a prefix of the ranking, so they come down to a *cut*: the least key that is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Key(u64);

impl Key {
    /// The cut that keeps everything but -inf.
    pub const FINITE: Self = Self::floor(f32::MIN);

    #[inline(always)]
    pub const fn new(value: f32, id: TokenId) -> Self {
        Self((level(value) as u64) << 32 | !id as u64)
    }

    /// The cut that keeps every token of at least `value`.
    #[inline(always)]
    pub const fn floor(value: f32) -> Self {
        Self::new(value, TokenId::MAX)
    }

    /// For a message. 0 is below every key.
    pub const fn to_bits(self) -> u64 {
        self.0
    }

    pub const fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    /// The cut that keeps all that ranks before this key.
    #[inline(always)]
    pub const fn above(self) -> Self {
        Self(self.0 + 1)
    }

    #[inline(always)]
    pub const fn level(self) -> u32 {
        (self.0 >> 32) as u32
    }

    /// The value, with -0 as +0.
    #[inline(always)]
    pub const fn value(self) -> f32 {
        value_at(self.level())
    }

    #[inline(always)]
    pub const fn id(self) -> TokenId {
        !(self.0 as u32)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn levels_follow_the_floats_without_gaps() {
        for value in [f32::NEG_INFINITY, f32::MIN, -1.5, -1e-45, -0.0, 0.0, 1e-45, 1.5, f32::MAX] {
            assert_eq!(value_at(level(value)), value);
            assert_eq!(value_at(level(value) + 1), value.next_up());
        }
    }

    #[test]
    fn the_lower_id_wins_a_tie_between_signed_zeros() {
        assert!(Key::new(-0.0, 1) > Key::new(0.0, 2));
        assert!(Key::new(0.0, 2) > Key::new(-1e-45, 0));
    }
}
