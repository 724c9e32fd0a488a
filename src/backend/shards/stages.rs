//! One row's way through the [exchanges](super::plan). `csrc/shard_stages.cuh` is the device's copy.
//!
//! Each stage reads the last exchange and writes the row's message for the next. All ranks read the same
//! messages, so all come to the same token.

use super::head::{self, Head, Whole};
use super::layout::Layout;
use super::plan::{KEYS, Way};
use crate::backend::cpu::Cpu;
use crate::backend::cpu::part::{Part, Question};
use crate::backend::row::Outputs;
use crate::backend::witness::sound;
use crate::base::TokenId;
use crate::base::arith::gumbel::{Noise, Score};
use crate::base::arith::key::Key;
use crate::base::arith::weight::{Softmax, Temperature, draw_point, entropy};
use crate::logits::{Dtype, Row};
use crate::rules::config::SamplerConfig;
use crate::rules::filters::{Filter, GREEDY};
use crate::rules::masks::GROUP;
use crate::rules::params::{DrawMethod, LogprobsMode};
use crate::rules::wanted::Wanted;

/// What a stage works with.
#[derive(Clone, Copy)]
pub(super) struct Context<'a> {
    pub layout: &'a Layout,
    pub config: &'a SamplerConfig,
    pub wanted: Wanted<'a>,
    /// This rank's part of the raw row.
    pub raw: Row<'a>,
    /// Whether the token's raw logit is wanted.
    pub wants_witness: bool,
    /// All that the last exchange brought, and where the row's message lies in each rank's.
    pub received: &'a [u64],
    pub at: usize,
}

impl<'a> Context<'a> {
    fn of_rank(&self, rank: usize) -> &'a [u64] {
        &self.received[rank * (self.received.len() / self.layout.ranks()) + self.at..]
    }

    /// One word of every rank's message.
    fn each(&self, word: usize) -> impl Iterator<Item = u64> {
        (0..self.layout.ranks()).map(move |rank| self.of_rank(rank)[word])
    }

    fn raw_part(&self) -> Part<'a> {
        Part { row: self.raw, first: self.layout.own().start as TokenId }
    }
}

/// A row that is read.
pub(super) struct Task {
    pub way: Way,
    pub filter: Filter,
    pub random: u64,
    /// The token that is scored or forced.
    pub given: Option<TokenId>,
    /// Empty if the raw part will do.
    pub adjusted: Vec<f32>,
    pub message: Vec<u64>,
    /// Known from the heads on.
    pub whole: Option<Whole>,
    /// Whether the row has a candidate, and passes the guard.
    pub is_drawn: bool,
    pub token: Option<Key>,
    pub raw_logit: f32,
    /// The view's maximum, its least kept key, and the weight of all that is kept.
    max: f32,
    cut: Key,
    total: u64,
    raw_total: u64,
    moment: u64,
    keys: Vec<Key>,
}

impl Default for Task {
    fn default() -> Self {
        Self {
            way: Way::Gathered,
            filter: GREEDY.clone(),
            random: 0,
            given: None,
            adjusted: Vec::new(),
            message: Vec::new(),
            whole: None,
            is_drawn: false,
            token: None,
            raw_logit: 0.0,
            max: 0.0,
            cut: Key::FINITE,
            total: 0,
            raw_total: 0,
            moment: 0,
            keys: Vec::new(),
        }
    }
}

fn view<'a>(adjusted: &'a [f32], context: &Context<'a>) -> Part<'a> {
    let first = (context.layout.own().start / GROUP * GROUP) as TokenId;
    let row = Row { bytes: bytemuck::cast_slice(adjusted), dtype: Dtype::F32 };
    if adjusted.is_empty() { context.raw_part() } else { Part { row, first } }
}

/// Keeps the best `count` of some keys' bits that reach `cut`, best first.
fn keep_best(bits: impl Iterator<Item = u64>, count: usize, cut: Key, keys: &mut Vec<Key>) {
    keys.clear();
    keys.extend(bits.map(Key::from_bits).filter(|&key| key >= cut));
    if count < keys.len() {
        keys.select_nth_unstable_by(count, |a, b| b.cmp(a));
        keys.truncate(count);
    }
    keys.sort_unstable_by(|a, b| b.cmp(a));
}

impl Task {
    fn softmax(&self) -> Softmax {
        Softmax { max: self.max, temperature: self.filter.temperature }
    }

    fn raw_softmax(&self) -> Softmax {
        Softmax { max: self.whole.as_ref().map_or(0.0, |whole| whole.max), temperature: Temperature::ONE }
    }

    fn winner(&self, keys: impl Iterator<Item = Key>) -> Option<Key> {
        let (noise, temperature) = (Noise::new(self.random), self.filter.temperature.value);
        keys.filter(|&key| key >= Key::FINITE)
            .max_by_key(|&key| Score::new(key, temperature, noise.log(key.id())))
    }

    pub fn write_head(&mut self, context: &Context<'_>, head_words: usize, cpu: &mut Cpu) {
        let question = match self.way {
            _ if self.given.is_some() => Question::Best(0),
            Way::Ranked(k) => Question::Best(k),
            Way::Raced => Question::Race(self.filter.temperature, f32::MIN, Noise::new(self.random)),
            Way::Weighed => Question::Best(1),
            Way::Gathered => Question::Best(0),
        };
        self.message.resize(head_words - KEYS, 0);
        let mut found = cpu.ask(view(&self.adjusted, context), &[question], &mut self.message);
        if !self.adjusted.is_empty() {
            found = cpu.ask(context.raw_part(), &[], &mut self.message);
        }
        let head = Head::new(context.raw, found.0, found.1, context.layout, context.config);
        head.write(context.raw, context.layout, &mut self.message);
    }

    pub fn read_heads(&mut self, context: &Context<'_>, head_words: usize) {
        let head = |rank| &context.of_rank(rank)[..head_words];
        let whole = self.whole.insert(Whole::new(head, context.layout, context.config));
        let passes =
            whole.verdict.enforce(context.config.nan_policy()).is_ok() && whole.max > f32::NEG_INFINITY;
        let k = if let Way::Ranked(k) = self.way { k } else { 1 };
        let bits = (0..context.layout.ranks()).flat_map(|rank| head::keys(head(rank))[..k].iter().copied());
        // Each rank's winner is still in the race.
        keep_best(bits, if self.way == Way::Raced { usize::MAX } else { k }, Key::FINITE, &mut self.keys);
        self.is_drawn =
            passes && self.way != Way::Gathered && (self.given.is_some() || !self.keys.is_empty());
        self.token = self.given.map(|token| Key::new(0.0, token));
        let Some(best) = self.keys.first().filter(|_| self.is_drawn && self.given.is_none()) else { return };
        (self.max, self.cut) = (best.value(), self.filter.floor(best.value()));
        match self.way {
            Way::Ranked(_) => self.draw_ranked(),
            Way::Raced => self.token = self.winner(self.keys.iter().copied()),
            Way::Weighed | Way::Gathered => {}
        }
    }

    /// Applies `min_p` and `top_p` to the best k, and draws one.
    fn draw_ranked(&mut self) {
        let (softmax, floor) = (self.softmax(), self.cut);
        let weight = |key: &Key| softmax.weight(key.value());
        self.keys.retain(|&key| key >= floor);
        let need = self.filter.top_p.map_or(u64::MAX, |share| share.of(self.keys.iter().map(weight).sum()));
        self.total = 0;
        self.keys.retain(|key| {
            let is_kept = self.total < need;
            self.total += if is_kept { weight(key) } else { 0 };
            is_kept
        });
        self.cut = self.keys[self.keys.len() - 1];
        if self.filter.draw == DrawMethod::Gumbel {
            return self.token = self.winner(self.keys.iter().copied());
        }
        self.keys.sort_unstable_by_key(|key| key.id());
        let (point, mut sum) = (draw_point(self.random, self.total), 0);
        self.token = self.keys.iter().copied().find(|key| {
            sum += weight(key);
            sum > point
        });
    }

    fn is_weighed(&self) -> bool {
        self.is_drawn && self.way == Way::Weighed && self.given.is_none()
    }

    pub fn write_sums(&mut self, context: &Context<'_>, cpu: &mut Cpu) {
        if self.is_weighed() {
            let question = Question::Weight(self.softmax(), self.cut.value());
            cpu.ask(view(&self.adjusted, context), &[question], &mut self.message);
        }
        self.message.resize(1, 0);
        if self.is_drawn && context.wanted.weighs_raw() {
            let questions =
                [Question::Weight(self.raw_softmax(), f32::MIN), Question::Moment(self.raw_softmax())];
            cpu.ask(
                context.raw_part(),
                &questions[..1 + usize::from(context.wanted.entropy)],
                &mut self.message,
            );
        }
    }

    /// Reads the sums, if there were any, and writes this rank's pick and its raw logit.
    pub fn write_pick(&mut self, context: &Context<'_>, cpu: &mut Cpu) {
        if self.is_drawn && context.wanted.weighs_raw() {
            (self.raw_total, self.moment) = (context.each(1).sum(), context.each(2).sum());
        }
        if self.is_weighed() {
            self.total = context.each(0).sum();
            let before: u64 = context.each(0).take(context.layout.rank).sum();
            let own = context.of_rank(context.layout.rank)[0];
            let point = draw_point(self.random, self.total).checked_sub(before).filter(|&point| point < own);
            let question = match self.filter.draw {
                DrawMethod::Cumulative => {
                    point.map(|point| Question::Walk(self.softmax(), self.cut.value(), point))
                }
                DrawMethod::Gumbel => {
                    Some(Question::Race(self.filter.temperature, self.cut.value(), Noise::new(self.random)))
                }
            };
            question.map(|question| cpu.ask(view(&self.adjusted, context), &[question], &mut self.message));
        } else {
            self.message.extend(self.token.map(Key::to_bits));
        }
        self.message.resize(1, 0);
        self.message.extend(context.raw_part().key(Key::from_bits(self.message[0]).id()).map(Key::to_bits));
    }

    /// The distribution that logprobs describe: its part here, its softmax, its cut, its weight, and the token's key.
    fn described<'a>(
        &self,
        adjusted: &'a [f32],
        context: &Context<'a>,
    ) -> Option<(Part<'a>, Softmax, Key, u64, Key)> {
        let token =
            self.token.filter(|_| self.is_drawn && context.wanted.has_logprobs(context.wanted.mode))?;
        match context.wanted.mode {
            LogprobsMode::Raw => {
                let token = Key::new(self.raw_logit, token.id());
                Some((context.raw_part(), self.raw_softmax(), Key::FINITE, self.raw_total, token))
            }
            LogprobsMode::Processed if self.given.is_some() => None,
            LogprobsMode::Processed => {
                Some((view(adjusted, context), self.softmax(), self.cut, self.total, token))
            }
        }
    }

    /// Reads the picks, if there were any, and writes this rank's share of the logprobs.
    pub fn write_description(&mut self, context: &Context<'_>, cpu: &mut Cpu) {
        if self.is_weighed() {
            self.token = self.winner(context.each(0).map(Key::from_bits));
        }
        let wants_logit = context.wants_witness || context.wanted.has_logprobs(LogprobsMode::Raw);
        if let Some(token) = self.token.filter(|_| self.is_drawn && wants_logit) {
            self.raw_logit =
                sound(Key::from_bits(context.of_rank(context.layout.owner(token.id()))[1]).value());
        }
        let Some((part, .., token)) = self.described(&self.adjusted, context) else { return };
        let questions =
            [Question::Count(token.max(Key::FINITE)), Question::Best(context.wanted.top.unwrap_or(0))];
        cpu.ask(part, &questions, &mut self.message);
        self.message.extend(context.wanted.token_ids.iter().map(|&id| part.key(id).map_or(0, Key::to_bits)));
    }

    /// Reads the descriptions, if there were any.
    pub fn describe(&mut self, context: &Context<'_>, Outputs { logprobs, details }: Outputs<'_>) {
        details.entropy = context.wanted.entropy.then(|| entropy(self.raw_total, self.moment));
        let Some((_, softmax, cut, total, token)) = self.described(&self.adjusted, context) else { return };
        let (pair, top) =
            (|key: Key| (key.id(), softmax.logprob(key.value(), total)), context.wanted.top.unwrap_or(0));
        let asked = (1 + top..).zip(context.wanted.token_ids);
        let asked = asked.map(|(word, &id)| Key::from_bits(context.of_rank(context.layout.owner(id))[word]));
        details.token_logprobs.extend(asked.filter(|&key| key >= cut).map(pair));
        logprobs.logprob = pair(token).1;
        // A scored token can be -inf, and then ranks after all the others.
        logprobs.rank = context.each(0).sum::<u64>() as usize + usize::from(token < Key::FINITE);
        let bits =
            (0..context.layout.ranks()).flat_map(|rank| context.of_rank(rank)[1..=top].iter().copied());
        keep_best(bits, top, cut, &mut self.keys);
        logprobs.top.extend(self.keys.iter().copied().map(pair));
    }
}
