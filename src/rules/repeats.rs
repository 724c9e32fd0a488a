//! DRY and `no_repeat_ngram_size`: the rules against a token that would extend a repetition.
//!
//! If the history's [match](super::matches) at some distance is long, the token at that distance from the end
//! would make it longer still. DRY lowers that token, and an n-gram bans it. Both become edits of the row, ahead of the
//! step's own, so backends need to know nothing of them.

use std::collections::HashMap;

use super::edits::TokenEdit;
use super::matches::find_matches;
use super::params::SamplingParams;
use crate::base::TokenId;

#[derive(Clone, Copy)]
pub(crate) struct Repeats {
    /// The tokens that DRY looks at, or 0 if it is off.
    pub dry_window: usize,
    /// 0 if it is off.
    pub ngram_size: usize,
    /// The length of the history at the end of its last breaker, or 0 if none is in the window.
    pub break_end: usize,
}

impl Repeats {
    /// The tokens that either rule looks at; 0 if both are off.
    pub fn reach(params: &SamplingParams) -> usize {
        if params.no_repeat_ngram_size() > 0 { usize::MAX } else { dry_window(params) }
    }

    pub fn new(params: &SamplingParams, tokens: &[TokenId]) -> Option<Self> {
        let (dry_window, ngram_size) = (dry_window(params), params.no_repeat_ngram_size());
        let mut ends = (1..=tokens.len()).rev().take(dry_window);
        let break_end = params.breakers().and_then(|breakers| ends.find(|&end| breakers.end(&tokens[..end])));
        (dry_window > 0 || ngram_size > 0).then(|| Self {
            dry_window,
            ngram_size,
            break_end: break_end.unwrap_or(0),
        })
    }

    /// Takes in the last of `tokens`.
    pub fn push(&mut self, params: &SamplingParams, tokens: &[TokenId]) {
        if params.breakers().is_some_and(|breakers| breakers.end(tokens)) {
            self.break_end = tokens.len();
        }
    }
}

fn dry_window(params: &SamplingParams) -> usize {
    if params.has_dry() { params.dry_penalty_last_n().try_into().unwrap_or(usize::MAX) } else { 0 }
}

/// `multiplier * base^excess`, by repeated squaring, saturated.
fn dry_penalty(params: &SamplingParams, mut excess: u32) -> f32 {
    let (mut penalty, mut square) = (params.dry_multiplier(), params.dry_base());
    while excess > 0 {
        if excess % 2 == 1 {
            penalty *= square;
        }
        (square, excess) = (square * square, excess / 2);
    }
    penalty.min(f32::MAX)
}

/// A *grade* is this for a token that is banned, and otherwise the tokens by which its repetition exceeds
/// `dry_allowed_length`.
const BANNED: u32 = u32::MAX;

/// One thread's working memory. It grows to fit a longer history or a wider row.
#[derive(Default)]
pub(crate) struct RepeatFinder {
    matches: Vec<u32>,
    /// It is empty between calls.
    grades: HashMap<TokenId, u32>,
    graded: Vec<TokenId>,
    edits: Vec<TokenEdit>,
}

impl RepeatFinder {
    /// With room for usual histories.
    pub fn new() -> Self {
        const TOKENS: usize = 8192;
        const GRADED: usize = 512;
        let (graded, edits) = (Vec::with_capacity(GRADED), Vec::with_capacity(GRADED));
        // Entries that are removed leave marks, which a table that is half empty clears without growing.
        Self {
            matches: Vec::with_capacity(TOKENS),
            grades: HashMap::with_capacity(2 * GRADED),
            graded,
            edits,
        }
    }

    /// The edits for the row after `tokens`, in the order of their tokens: those of the rules, and then the `given`.
    pub fn edits(
        &mut self,
        repeats: &Repeats,
        params: &SamplingParams,
        tokens: &[TokenId],
        mut given: &[TokenEdit],
    ) -> &[TokenEdit] {
        self.grade(repeats, params, tokens);
        self.graded.sort_unstable();
        self.edits.clear();
        for token in self.graded.drain(..) {
            let delta = match self.grades.remove(&token).expect("it has been graded") {
                BANNED => f32::NEG_INFINITY,
                _ if params.breakers().is_some_and(|breakers| breakers.end(&[token])) => continue,
                grade => -dry_penalty(params, grade),
            };
            let (before, rest) = given.split_at(given.partition_point(|edit| edit.token < token));
            self.edits.extend(before.iter().chain(&[TokenEdit { token, delta }]));
            given = rest;
        }
        self.edits.extend(given);
        &self.edits
    }

    fn grade(&mut self, repeats: &Repeats, params: &SamplingParams, tokens: &[TokenId]) {
        let since_break = tokens.len() - repeats.break_end;
        let tokens = &tokens[tokens.len().saturating_sub(Repeats::reach(params))..];
        let (dry_window, allowed) = (repeats.dry_window.min(tokens.len()), params.dry_allowed_length());
        let mut visit = |distance: usize, length: usize| {
            let counted = dry_window.checked_sub(distance).map(|room| room.min(length).min(since_break));
            let grade = match counted.and_then(|counted| counted.checked_sub(allowed)) {
                _ if (1..=length + 1).contains(&repeats.ngram_size) => BANNED,
                Some(excess) => excess as u32,
                None => return,
            };
            let token = tokens[tokens.len() - distance];
            let known = self.grades.entry(token).or_insert_with(|| {
                self.graded.push(token);
                grade
            });
            *known = grade.max(*known);
        };
        // With these settings a token counts even where nothing before it matches.
        let unmatched = if repeats.ngram_size == 1 {
            tokens.len()
        } else if allowed == 0 {
            dry_window
        } else {
            0
        };
        (1..=unmatched).for_each(|distance| visit(distance, 0));
        self.matches.resize(self.matches.len().max(tokens.len()), 0);
        find_matches(tokens, &mut self.matches, visit);
    }
}
