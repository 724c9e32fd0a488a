//! Top-k and top-p. Both keep a prefix of the ranked tokens, and this finds its [cut](Key) without a sort.
//!
//! If k groups have a maximum that *reaches* (is at least) some value, then k tokens reach it too. So the
//! maxima alone give a bound, and the tokens that reach it make a *shortlist* that holds the top k. For a
//! large k, the bound is guessed from a sample of the row. Top-p tries a small shortlist, then [packs](super::packed) many. A
//! shortlist is itself a ranked prefix, so a cut found in it is exact. If it would overflow (flat or
//! clustered rows) or falls short, [`search`](super::search) takes over.

use fearless_simd::Simd;

use super::lanes::GROUP;
use super::packed::Packed;
use super::scanned::Scanned;
use crate::backend::counters::PathCounts;
use crate::base::TokenId;
use crate::base::arith::key::{Key, level, value_at};
use crate::base::arith::weight::{Softmax, UNIT};

/// The most tokens on a shortlist.
pub(super) const SHORTLIST: usize = 8192;
/// Tokens looked at to guess where in a row a cut lies.
pub(super) const SAMPLES: usize = 1024;
/// The shortlist that top-p tries. It is enough where a model is sure of itself.
pub(super) const SHORT_NUCLEUS: usize = 24;

/// What a token is *worth* toward the `need` of a prefix: 1 for top-k, its weight for top-p.
#[derive(Clone, Copy)]
pub(super) enum Goal {
    Count,
    Weight(Softmax),
}

impl Goal {
    #[inline(always)]
    pub fn worth(self, value: f32) -> u64 {
        match self {
            Self::Count => 1,
            Self::Weight(softmax) => softmax.weight(value),
        }
    }
}

/// The tokens that the filters have left so far.
#[derive(Clone, Copy)]
pub(super) struct Kept {
    pub cut: Key,
    /// Whether [`Selector::list`] holds exactly these tokens.
    pub listed: bool,
}

impl Kept {
    pub const ALL: Self = Self { cut: Key::FINITE, listed: false };
}

/// What is kept, and its weight. Unless it is listed or packed, [`Selector::sums`] has each group's share of that.
#[derive(Clone, Copy)]
pub(super) struct Weighed {
    pub kept: Kept,
    pub total: u64,
    /// The cut by its place, if the tokens are [packed](super::packed).
    pub packed_cut: Option<Key>,
}

pub(super) struct Selector {
    /// The shortlist, in id order.
    pub list: Vec<Key>,
    /// The weight of each group, from the last pass that weighed the row.
    pub sums: Vec<u64>,
    pub packed: Packed,
    ranked: Vec<Key>,
    pub samples: Vec<u32>,
    /// The paths that the current row has taken, as 0 or 1.
    taken: PathCounts,
    pub counts: PathCounts,
}

impl Selector {
    pub fn new(width: usize) -> Self {
        Self {
            list: Vec::with_capacity(width.min(SHORTLIST)),
            sums: vec![0; width.div_ceil(GROUP)],
            packed: Packed::new(width),
            ranked: Vec::with_capacity(width.min(SHORTLIST)),
            samples: Vec::with_capacity(SAMPLES),
            taken: PathCounts::default(),
            counts: PathCounts::default(),
        }
    }

    /// Counts the row once on each path that it took, however many selections it needed.
    pub fn end_row(&mut self) {
        let taken = std::mem::take(&mut self.taken);
        self.counts.rows += taken.rows;
        self.counts.overflow += taken.overflow;
        self.counts.fallbacks += taken.fallbacks;
    }

    /// The best `k` of the tokens that reach `floor`, or all of them if there are fewer.
    pub fn top_k<S: Simd>(&mut self, row: &Scanned<'_, S>, k: usize, floor: f32) -> Kept {
        if k <= SHORTLIST
            && let Some(bound) = self.shortlist(row, k, floor)
        {
            if self.list.len() >= k {
                return self.cut_list(row.simd, Goal::Count, k as u64);
            }
            if bound == floor {
                return Kept { cut: Key::floor(floor), listed: true };
            }
        }
        self.taken.fallbacks = 1;
        let count = row.count(Key::floor(floor));
        let cut = if count <= k { Key::floor(floor) } else { self.search_count(row, k, count, floor) };
        Kept { cut, listed: false }
    }

    /// The shortest ranked prefix of `kept` that weighs at least `need` of its `total`.
    pub fn top_p<S: Simd>(
        &mut self,
        row: &Scanned<'_, S>,
        softmax: Softmax,
        kept: Kept,
        need: u64,
        total: u64,
    ) -> Weighed {
        if let Some(kept) = self.short_top_p(row, softmax, kept, need) {
            return Weighed { kept, total: self.weigh(row, softmax, kept), packed_cut: None };
        }
        self.taken.rows = 1;
        if let Some((cut, total)) = self.packed_top_p(row, (softmax, kept.cut), need, total) {
            let kept = Kept { cut: self.packed.token(row, cut, &self.sums), listed: false };
            return Weighed { kept, total, packed_cut: Some(cut) };
        }
        self.taken.fallbacks = 1;
        let (cut, total) = self.search_weight(row, softmax, need, total, kept.cut.value());
        Weighed { kept: Kept { cut, listed: false }, total, packed_cut: None }
    }

    /// The weight of what is kept. Unless that is listed, each group's share goes to `sums`.
    pub fn weigh<S: Simd>(&mut self, row: &Scanned<'_, S>, softmax: Softmax, kept: Kept) -> u64 {
        match kept.listed {
            true => weight_of(row.simd, softmax, &self.list),
            false => row.weigh(softmax, kept.cut, &mut self.sums),
        }
    }

    /// As [`top_p`](Self::top_p), if a shortlist holds the prefix.
    pub fn short_top_p<S: Simd>(
        &mut self,
        row: &Scanned<'_, S>,
        softmax: Softmax,
        kept: Kept,
        need: u64,
    ) -> Option<Kept> {
        let goal = Goal::Weight(softmax);
        if kept.listed {
            return Some(self.cut_list(row.simd, goal, need));
        }
        // A shortlist may reach below `kept.cut` within a tie, but the prefix ends before that.
        let floor = kept.cut.value();
        if need > 4 * SHORT_NUCLEUS as u64 * UNIT {
            return None;
        }
        self.shortlist(row, SHORT_NUCLEUS, floor)?;
        (weight_of(row.simd, softmax, &self.list) >= need).then(|| self.cut_list(row.simd, goal, need))
    }

    /// Lists every token that reaches a value near that of the `k`th, and returns that value, unless
    /// the list overflows.
    fn shortlist<S: Simd>(&mut self, row: &Scanned<'_, S>, k: usize, floor: f32) -> Option<f32> {
        let width = row.view.row.len();
        let bound = if k <= row.view.groups() / 3 {
            row.bound(k, floor)
        } else if width > SAMPLES {
            // Over three standard deviations past the expected rank: one list in 1,000 falls short.
            self.sample(row);
            let expected = k * SAMPLES / width + 1;
            let rank = (expected + 3 * expected.isqrt() + 3).min(SAMPLES - 1);
            value_at(*self.samples.select_nth_unstable(SAMPLES - 1 - rank).1).max(floor)
        } else {
            floor
        };
        let fits = row.gather(Key::floor(bound), row.max, SHORTLIST, &mut self.list);
        self.taken.rows = 1;
        self.taken.overflow |= u64::from(!fits);
        fits.then_some(bound)
    }

    /// Fills `samples` with the [`level`]s of tokens from all over the row, jittered against periodic rows.
    pub fn sample<S: Simd>(&mut self, row: &Scanned<'_, S>) {
        let width = row.view.row.len() as u64;
        self.samples.clear();
        self.samples.extend((0..SAMPLES as u64).map(|index| {
            let scatter = (index * index).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 48;
            level(row.view.value((((index << 16 | scatter) * width / SAMPLES as u64) >> 16) as TokenId))
        }));
    }

    /// Cuts the list down to its shortest ranked prefix worth `need`.
    pub fn cut_list<S: Simd>(&mut self, simd: S, goal: Goal, need: u64) -> Kept {
        let cut = self.cut_in_list(simd, goal, need);
        self.retain(|key| key >= cut);
        Kept { cut, listed: true }
    }

    /// As `Vec::retain` on the list, without its branch, which is mispredicted when about half the keys go.
    pub fn retain(&mut self, stays: impl Fn(Key) -> bool) {
        let mut kept = 0;
        for index in 0..self.list.len() {
            let key = self.list[index];
            self.list[kept] = key;
            kept += usize::from(stays(key));
        }
        self.list.truncate(kept);
    }

    /// The last key of the shortest ranked prefix of the list that is worth `need`.
    pub fn cut_in_list<S: Simd>(&mut self, simd: S, goal: Goal, need: u64) -> Key {
        let Goal::Weight(softmax) = goal else {
            self.ranked.clone_from(&self.list);
            return *self.ranked.select_nth_unstable(self.list.len() - need as usize).1;
        };
        self.last_needed(simd, softmax, need, |key| key)
    }

    /// The key at which the list, taken by falling `order`, comes to weigh `need`. It splits the keys at their
    /// median, and goes on in the half where the running sum gets there.
    pub fn last_needed<S: Simd, O: Ord>(
        &mut self,
        simd: S,
        softmax: Softmax,
        mut need: u64,
        order: impl Fn(Key) -> O,
    ) -> Key {
        self.ranked.clone_from(&self.list);
        let mut keys = &mut self.ranked[..];
        while keys.len() > 1 {
            let middle = keys.len() / 2;
            keys.select_nth_unstable_by_key(middle, |&key| order(key));
            let (worse, better) = keys.split_at_mut(middle);
            let weight = weight_of(simd, softmax, better);
            (keys, need) = if weight >= need { (better, need) } else { (worse, need - weight) };
        }
        keys[0]
    }
}

pub(super) fn weight_of<S: Simd>(simd: S, softmax: Softmax, keys: &[Key]) -> u64 {
    simd.vectorize(
        #[inline(always)]
        || {
            let mut total = 0;
            for key in keys {
                total += softmax.weight(key.value());
            }
            total
        },
    )
}
