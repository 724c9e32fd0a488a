//! The exchanges of a step, which follow from the parameters of its rows. Sizes are in words of 64 bits.
//!
//! | Exchange | For each row, a rank sends | Unless |
//! |---|---|---|
//! | Heads | Its verdict, its probes and its best keys. One word for the whole step, its digest, comes first | |
//! | Sums | The weight of its part, now that the maximum is known. Then its part of each gathered row | No row is weighed or gathered |
//! | Picks | Its pick among many tokens, and that token's raw logit | The heads have told every token, and no raw logit is wanted |
//! | Descriptions | How many of its tokens rank before the one drawn, its best, and those asked for | No row has logprobs |
//!
//! A message is a multiple of 16 bytes, which NCCL copies fastest. On a device its last word is a seal.

use super::layout::Layout;
use crate::backend::step::CheckedStep;
use crate::logits::Dtype;
use crate::rules::filters::Filter;
use crate::rules::params::{DrawMethod, LogprobsMode};
use crate::rules::wanted::Wanted;

/// The keys in a head, and so the greatest `top_k`, and the most `logprobs`, of a row that is not gathered.
pub(crate) const KEYS: usize = 64;
/// The words of a head before its probes.
pub(super) const VERDICT_WORDS: usize = 3;
pub(super) const SUM_WORDS: usize = 3;
pub(super) const PICK_WORDS: usize = 2;

/// How a row's token is found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Way {
    /// From each rank's best k.
    Ranked(usize),
    /// From each rank's winner of the Gumbel draw.
    Raced,
    /// From the ranks' sums, and then their picks.
    Weighed,
    /// By the usual sampler, from the whole row.
    Gathered,
}

impl Way {
    pub fn of(filter: &Filter, wanted: &Wanted<'_>) -> Self {
        let is_bare =
            filter.min_p_offset == f32::NEG_INFINITY && !wanted.has_logprobs(LogprobsMode::Processed);
        match filter.top_k {
            _ if !filter.chain.is_empty() || wanted.kept.is_some() || wanted.top > Some(KEYS) => {
                Self::Gathered
            }
            Some(k @ ..=KEYS) => Self::Ranked(k),
            None if filter.top_p.is_none() && filter.draw == DrawMethod::Gumbel && is_bare => Self::Raced,
            None if filter.top_p.is_none() => Self::Weighed,
            Some(_) | None => Self::Gathered,
        }
    }
}

/// The exchanges of a sharded step, and their sizes. On CUDA, one captured graph serves all steps with equal plans.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct ExchangePlan {
    pub(crate) rows: usize,
    pub(crate) gathered_rows: usize,
    pub(crate) head_words: usize,
    /// The ids of the widest shard.
    pub(crate) widest: usize,
    has_sums: bool,
    has_picks: bool,
    description_words: usize,
    /// Whether the step names the rows that have a processed one.
    names_processed: bool,
}

impl ExchangePlan {
    getters! {
        /// The rows that are gathered whole.
        gathered_rows: usize;
    }

    /// The bytes that each rank sends in each exchange, for logits of `dtype` and no processed rows.
    pub fn bytes(&self, dtype: Dtype) -> impl Iterator<Item = usize> + use<> {
        self.words(dtype, None).into_iter().filter(|&words| words > 0).map(|words| 8 * words)
    }

    /// The same for all four exchanges, with 0 for those that are left out.
    pub(crate) fn words(&self, raw: Dtype, processed: Option<Dtype>) -> [usize; 4] {
        let gathered =
            self.gathered_rows * (self.part_words(raw) + processed.map_or(0, |it| self.part_words(it)));
        [
            1 + self.rows * self.head_words,
            usize::from(self.has_sums || gathered > 0) * self.rows * SUM_WORDS + gathered,
            usize::from(self.has_picks) * self.rows * PICK_WORDS,
            self.description_words,
        ]
        .map(|words| (words + words.min(1)).next_multiple_of(2))
    }

    /// Of one rank's part of a gathered row.
    pub(crate) fn part_words(&self, dtype: Dtype) -> usize {
        (self.widest * dtype.size()).div_ceil(8)
    }
}

/// Where a row's messages lie.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Route {
    /// Its number among the gathered rows.
    pub gathered: Option<usize>,
    pub description_at: usize,
}

/// What a sharded sampler adds to a checked step.
#[derive(Default)]
pub(crate) struct ShardStep {
    pub digest: u64,
    plan: ExchangePlan,
    routes: Vec<Route>,
}

impl ShardStep {
    pub fn begin(&mut self, step: &CheckedStep, layout: &Layout) {
        let head_words = VERDICT_WORDS + layout.most(Layout::probes).div_ceil(2) + KEYS;
        let widest = layout.most(Layout::ids);
        self.plan = ExchangePlan { rows: step.rows, head_words, widest, ..ExchangePlan::default() };
        self.plan.names_processed = !step.plain.is_empty();
        self.routes.clear();
        self.routes.resize(step.rows, Route::default());
    }

    /// Adds the `rows` of one request, each of which may have any of `filters`, or one scored row.
    pub fn add<'a>(
        &mut self,
        step: &CheckedStep,
        rows: std::ops::Range<usize>,
        filters: impl Iterator<Item = &'a Filter> + Clone,
        wanted: &Wanted<'_>,
    ) {
        let (plan, has) =
            (&mut self.plan, |way| filters.clone().any(|filter| Way::of(filter, wanted) == way));
        // Only gathered rows can be judged beside a processed one.
        let gathers =
            has(Way::Gathered) || plan.names_processed && rows.clone().any(|row| !step.is_plain(row));
        if !gathers {
            plan.has_sums |= has(Way::Weighed) || wanted.weighs_raw();
            plan.has_picks |=
                has(Way::Weighed) || wanted.has_logprobs(LogprobsMode::Raw) || step.wants_witnesses;
        }
        for route in &mut self.routes[rows] {
            *route = Route {
                gathered: gathers.then_some(plan.gathered_rows),
                description_at: plan.description_words,
            };
            plan.gathered_rows += usize::from(gathers);
            plan.description_words += if gathers { 0 } else { description_words(wanted) };
        }
    }

    /// Whether a launch gathers every row, as it must if each has a processed one.
    pub fn gathers_all(&self, has_processed: bool) -> bool {
        has_processed && !self.plan.names_processed
    }

    pub fn plan(&self, has_processed: bool) -> ExchangePlan {
        let ExchangePlan { rows, head_words, widest, description_words, .. } = self.plan;
        if self.gathers_all(has_processed) {
            return ExchangePlan { rows, gathered_rows: rows, head_words, widest, ..ExchangePlan::default() };
        }
        // Rounded up, so that fewer plans need a graph.
        let description_words = description_words.next_power_of_two() * description_words.min(1);
        ExchangePlan { description_words, ..self.plan }
    }

    pub fn route(&self, row: usize, has_processed: bool) -> Route {
        match self.gathers_all(has_processed) {
            true => Route { gathered: Some(row), description_at: 0 },
            false => self.routes[row],
        }
    }
}

/// A count, the best keys, and a key for each token that is asked for.
pub(super) fn description_words(wanted: &Wanted<'_>) -> usize {
    usize::from(wanted.has_logprobs(wanted.mode)) * (1 + wanted.top.unwrap_or(0) + wanted.token_ids.len())
}
