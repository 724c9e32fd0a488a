//! The verdict on a sharded row: what each rank says of its part, and what follows from all they say.
//!
//! A head is [`VERDICT_WORDS`] words, then the rank's probes, two to a word, and then its keys.

use super::layout::Layout;
use super::plan::{KEYS, VERDICT_WORDS};
use crate::backend::row::Verdict;
use crate::backend::row_checks::{Flaw, applies, dead_run, zeros_among};
use crate::backend::witness::{PROBES, Probes};
use crate::base::ranks::Ranks;
use crate::logits::Row;
use crate::rules::config::SamplerConfig;

/// What a rank finds in its part of a raw row. The last five are set only under row checks.
#[derive(Clone, Copy, Default)]
pub(super) struct Head {
    nan_count: u32,
    has_inf: bool,
    /// Of the finite values, or -inf.
    max: f32,
    is_flat: bool,
    is_all_zeros: bool,
    /// Whether the part holds a whole dead run.
    is_dead: bool,
    /// The undeclared zeros with which it begins and ends.
    leading: u32,
    trailing: u32,
}

impl Head {
    pub fn new(part: Row<'_>, verdict: Verdict, max: f32, layout: &Layout, config: &SamplerConfig) -> Self {
        let head =
            Self { nan_count: verdict.nan_count as u32, has_inf: verdict.has_inf, max, ..Self::default() };
        if !applies(config) {
            return head;
        }
        let (first, width, vocab_size) = (layout.own().start, part.len(), config.vocab_size());
        let zeros =
            |places: &mut dyn Iterator<Item = usize>| zeros_among(part, places, first, config).count();
        let is_dead = |probe| {
            let from = Probes::id(probe, vocab_size) - first;
            zeros(&mut (from..=from)) > 0
                && zeros(&mut (0..from).rev()) + zeros(&mut (from..width)) >= dead_run(vocab_size)
        };
        Self {
            is_flat: part.values().all(|value| value == max && value.is_finite()),
            is_all_zeros: part.values().all(|value| value == 0.0),
            is_dead: layout.probes(layout.rank).any(is_dead),
            leading: zeros(&mut (0..width)) as u32,
            trailing: zeros(&mut (0..width).rev()) as u32,
            ..head
        }
    }

    /// Writes all of a head but its keys.
    pub fn write(self, part: Row<'_>, layout: &Layout, words: &mut [u64]) {
        let halves: &mut [u32] = bytemuck::cast_slice_mut(words);
        let flags = [self.has_inf, self.is_flat, self.is_all_zeros, self.is_dead];
        let flags = flags.into_iter().rev().fold(0, |bits, flag| bits << 1 | u32::from(flag));
        halves[..5].copy_from_slice(&[
            self.nan_count,
            flags,
            self.max.to_bits(),
            self.leading,
            self.trailing,
        ]);
        for (half, probe) in halves[2 * VERDICT_WORDS..].iter_mut().zip(layout.probes(layout.rank)) {
            *half = part.get(Probes::id(probe, layout.vocab_size()) - layout.own().start).to_bits();
        }
    }

    fn read(words: &[u64]) -> Self {
        let halves: &[u32] = bytemuck::cast_slice(words);
        let [has_inf, is_flat, is_all_zeros, is_dead] = [0, 1, 2, 3].map(|bit| halves[1] >> bit & 1 == 1);
        let (nan_count, max, leading, trailing) =
            (halves[0], f32::from_bits(halves[2]), halves[3], halves[4]);
        Self { nan_count, has_inf, max, is_flat, is_all_zeros, is_dead, leading, trailing }
    }
}

pub(super) fn keys(head: &[u64]) -> &[u64] {
    &head[head.len() - KEYS..]
}

/// What the heads of all ranks say of a raw row. Only its request can tell whether it is stale.
pub(super) struct Whole {
    pub verdict: Verdict,
    pub corrupt_ranks: Ranks,
    pub max: f32,
    pub probes: Probes,
}

impl Whole {
    /// `of_rank` gives each rank's head.
    pub fn new<'a>(of_rank: impl Fn(usize) -> &'a [u64], layout: &Layout, config: &SamplerConfig) -> Self {
        let (mut verdict, mut corrupt_ranks) = (Verdict::default(), Ranks::default());
        let (mut max, mut probes) = (f32::NEG_INFINITY, [0.0; PROBES]);
        let heads = || {
            (0..layout.ranks())
                .filter(|&rank| !layout.ids(rank).is_empty())
                .map(|rank| (rank, Head::read(of_rank(rank))))
        };
        for (rank, head) in heads() {
            verdict.nan_count += head.nan_count as usize;
            verdict.has_inf |= head.has_inf;
            corrupt_ranks |= Ranks::of((head.nan_count > 0 || head.has_inf).then_some(rank));
            max = max.max(head.max);
            let values: &[f32] = bytemuck::cast_slice(&of_rank(rank)[VERDICT_WORDS..]);
            probes[layout.probes(rank)].copy_from_slice(&values[..layout.probes(rank).len()]);
        }
        if applies(config) && !verdict.is_corrupt() {
            (verdict.flaw, corrupt_ranks) = match heads().all(|(_, head)| head.is_flat && head.max == max) {
                true => (Some(Flaw::Flat), Ranks::of(0..layout.ranks())),
                false => {
                    let dead = dead_ranks(heads(), dead_run(config.vocab_size()));
                    ((!dead.is_empty()).then_some(Flaw::Dead), dead)
                }
            };
        }
        Self { verdict, corrupt_ranks, max, probes: Probes::new(probes) }
    }
}

/// The ranks that hold any of a run of `needed` zeros. A run may cross any number of borders.
fn dead_ranks(heads: impl Iterator<Item = (usize, Head)>, needed: usize) -> Ranks {
    let (mut dead, mut in_run, mut run) = (Ranks::default(), Ranks::default(), 0);
    for (rank, head) in heads {
        let this_one = |has_some: bool| Ranks::of(has_some.then_some(rank));
        run += head.leading as usize;
        in_run |= this_one(head.leading > 0);
        dead |= this_one(head.is_dead);
        dead |= if run >= needed { in_run } else { this_one(head.trailing as usize >= needed) };
        if !head.is_all_zeros {
            (run, in_run) = (head.trailing as usize, this_one(head.trailing > 0));
        }
    }
    dead
}
