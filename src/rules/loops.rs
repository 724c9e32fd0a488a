//! `repetition_detection`: whether the output ends in enough copies of one pattern.
//!
//! For each pattern size, a counter says how many of the last tokens equal the token that many places before
//! them. The output ends in `n` copies of a pattern when the counter has reached `n - 1` times its size. A token
//! updates each counter once, so its cost depends neither on the number of copies nor on the output.

use super::matches::find_matches;
use super::params::RepetitionDetection;
use crate::base::TokenId;

pub(crate) struct Loops {
    rule: RepetitionDetection,
    /// The counter of each size, from 1 to the greatest.
    pub matches: Vec<u32>,
}

impl Loops {
    pub fn new(rule: Option<RepetitionDetection>, output: &[TokenId]) -> Self {
        let rule = rule.unwrap_or_default();
        let mut loops = Self { rule, matches: vec![0; *rule.pattern_sizes().end()] };
        loops.recount(output);
        loops
    }

    /// Takes in the last token of `output`, and says whether that now ends in a loop.
    pub fn push(&mut self, output: &[TokenId]) -> bool {
        let Some((last, earlier)) = output.split_last() else { return false };
        for (matches, token) in self.matches.iter_mut().zip(earlier.iter().rev()) {
            *matches = if token == last { *matches + 1 } else { 0 };
        }
        let (sizes, more) = (self.rule.pattern_sizes(), self.rule.min_count().saturating_sub(1) as u32);
        let counters = self.matches.iter().zip(1..).skip(sizes.start() - 1);
        // Without an early exit, this runs on vectors.
        counters.fold(false, |found, (&matches, size)| found | (matches >= size * more))
    }

    /// Sets the counters from the tokens alone, after a resume or a rollback.
    pub fn recount(&mut self, output: &[TokenId]) {
        let window = output.len().min(self.matches.len() * self.rule.min_count());
        self.matches.fill(0);
        find_matches(&output[output.len() - window..], &mut self.matches, |_, _| {});
    }
}
