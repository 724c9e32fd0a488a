//! Questions about one rank's part of a [sharded](crate::shards) row.

use fearless_simd::Simd;

use super::lanes::GROUP;
use super::repair::repair;
use super::scanned::Scanned;
use super::view::View;
use super::{Cpu, scan};
use crate::backend::row::Verdict;
use crate::backend::witness::sound;
use crate::base::TokenId;
use crate::base::arith::gumbel::Noise;
use crate::base::arith::key::Key;
use crate::base::arith::weight::{Softmax, Temperature};
use crate::base::simd::dispatch;
use crate::logits::Row;

/// The values of the ids from `first` on. NaN and +inf read as -inf.
#[derive(Clone, Copy)]
pub(in crate::backend) struct Part<'a> {
    pub row: Row<'a>,
    pub first: TokenId,
}

impl Part<'_> {
    /// The key of `id`, if it lies in this part.
    pub fn key(&self, id: TokenId) -> Option<Key> {
        let place = id.checked_sub(self.first).filter(|&place| (place as usize) < self.row.len())?;
        Some(Key::new(sound(self.row.get(place as usize)), id))
    }
}

/// Each answer is one word, but for that of `Best`. A key is given by its bits, and 0 stands for none. A floor is a
/// finite value.
#[derive(Clone, Copy)]
pub(in crate::backend) enum Question {
    /// So many of the best keys, in any order.
    Best(usize),
    /// The weight of the values from a floor up.
    Weight(Softmax, f32),
    Moment(Softmax),
    /// The first of those values at which their running weight exceeds a point.
    Walk(Softmax, f32, u64),
    /// The winner of the Gumbel draw from a floor up. The part must begin where a group does.
    Race(Temperature, f32, Noise),
    /// How many keys reach this one.
    Count(Key),
}

impl Cpu {
    /// Appends the answers to `answers`. Returns the verdict on the part, and its maximum.
    pub(in crate::backend) fn ask(
        &mut self,
        part: Part<'_>,
        questions: &[Question],
        answers: &mut Vec<u64>,
    ) -> (Verdict, f32) {
        let found = dispatch!(self.level, simd => self.ask_with(simd, part, questions, answers));
        self.selector.end_row();
        found
    }

    fn ask_with<S: Simd>(
        &mut self,
        simd: S,
        Part { row, first }: Part<'_>,
        questions: &[Question],
        answers: &mut Vec<u64>,
    ) -> (Verdict, f32) {
        self.maxima.truncate(View::raw(row).groups());
        self.fit_maxima(row);
        let verdict = scan::scan(simd, row, None, &mut self.maxima);
        let view = View { corrupt: verdict.is_corrupt(), ..View::raw(row) };
        repair(simd, &view, &[], 0, &mut self.maxima);
        let (scanned, selector) = (Scanned::new(simd, view, &self.maxima), &mut self.selector);
        let in_row = |key: Key| Key::new(key.value(), first + key.id()).to_bits();
        for &question in questions {
            let end = answers.len() + if let Question::Best(count) = question { count } else { 1 };
            match question {
                Question::Best(0) => {}
                _ if scanned.max == f32::NEG_INFINITY => {}
                Question::Best(1) => answers.push(in_row(scanned.best())),
                Question::Best(count) => {
                    let kept = selector.top_k(&scanned, count, f32::MIN);
                    if !kept.listed {
                        scanned.gather(kept.cut, scanned.max, usize::MAX, &mut selector.list);
                    }
                    answers.extend(selector.list.iter().copied().map(in_row));
                }
                Question::Weight(softmax, floor) => {
                    answers.push(scanned.weigh(softmax, Key::floor(floor), &mut selector.sums));
                }
                Question::Moment(softmax) => answers.push(scanned.moment(softmax, Key::FINITE)),
                Question::Walk(softmax, floor, point) => {
                    if point < scanned.weigh(softmax, Key::floor(floor), &mut selector.sums) {
                        answers.push(in_row(scanned.walk(softmax, Key::floor(floor), &selector.sums, point)));
                    }
                }
                Question::Race(_, floor, _) if scanned.max < floor => {}
                Question::Race(temperature, floor, noise) => {
                    let (softmax, group) = (Softmax { max: scanned.max, temperature }, first / GROUP as u32);
                    let winner = scanned.race_from(
                        group,
                        softmax,
                        Key::floor(floor),
                        noise,
                        selector.packed.scratch(),
                    );
                    answers.push(winner.to_bits());
                }
                Question::Count(key) => {
                    let before_all = Key::new(key.value(), 0).above();
                    let cut =
                        key.id().checked_sub(first).map_or(before_all, |place| Key::new(key.value(), place));
                    answers.push(scanned.count(cut) as u64);
                }
            }
            answers.resize(end, 0);
        }
        (verdict, scanned.max)
    }
}
