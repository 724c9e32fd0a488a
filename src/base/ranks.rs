//! A set of ranks.

/// Some of the ranks of a [sharded](crate::shards) sampler.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Ranks(pub(crate) [u64; 2]);

const _: () = assert!(super::limits::MAX_RANKS <= 128);

impl Ranks {
    pub(crate) fn of(ranks: impl IntoIterator<Item = usize>) -> Self {
        let mut set = Self::default();
        ranks.into_iter().for_each(|rank| set.0[rank / 64] |= 1 << (rank % 64));
        set
    }

    /// Whether it has no rank.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// The ranks, in ascending order.
    pub fn iter(&self) -> impl Iterator<Item = usize> + use<> {
        let words = self.0;
        (0..if self.is_empty() { 0 } else { 128 })
            .filter(move |rank| words[rank / 64] >> (rank % 64) & 1 == 1)
    }
}

impl std::ops::BitOrAssign for Ranks {
    fn bitor_assign(&mut self, other: Self) {
        self.0 = [self.0[0] | other.0[0], self.0[1] | other.0[1]];
    }
}

impl std::fmt::Debug for Ranks {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}
