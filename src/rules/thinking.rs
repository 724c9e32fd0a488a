//! Thinking blocks: whether a request is inside one, and when its end is forced.
//!
//! A request thinks while the last start marker of its history lies after the last end marker. All here follows
//! from the tokens, so a pause, a fork or a rollback cannot leave it out of date.

use super::filters::Filter;
use super::loops::Loops;
use super::params::checks;
use super::state::RequestState;
use crate::base::limits::{MAX_FORCED_TOKENS, MAX_MARKER_TOKENS};
use crate::base::{Error, Result, TokenId, check_ids};

/// The token sequences with which a model opens and closes a thinking block, such as `<think>` and `</think>`.
///
/// ```
/// use logitguard::{Logits, Query, Sampler, SamplerConfig, SamplingParams, ThinkingMarkers};
///
/// let mut sampler = Sampler::cpu(SamplerConfig::new(4).with_thinking_markers(ThinkingMarkers::new([2], [3])))?;
/// let params = SamplingParams::greedy().with_thinking_token_budget(2);
/// // The block has had its two tokens, so it is closed, whatever the row says.
/// let outcome = sampler.sample(Logits::new(&[9.0, 0.0, 0.0, 0.0], 4)?, Query::new(&params, &[2, 0, 0], 2))?;
/// assert_eq!(outcome.tokens()?, [3]);
/// # Ok::<(), logitguard::BoxError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ThinkingMarkers {
    start: Vec<TokenId>,
    end: Vec<TokenId>,
    forced_end: Vec<TokenId>,
}

impl ThinkingMarkers {
    /// A block that is cut short gets just the `end` marker.
    pub fn new(start: impl Into<Vec<TokenId>>, end: impl Into<Vec<TokenId>>) -> Self {
        let end = end.into();
        Self { start: start.into(), forced_end: end.clone(), end }
    }

    /// Sets what is written to cut a block short, such as a sentence and then the end marker. It must end in that.
    #[must_use]
    pub fn with_forced_end(self, forced_end: impl Into<Vec<TokenId>>) -> Self {
        Self { forced_end: forced_end.into(), ..self }
    }

    getters! {
        /// What opens a block.
        ref start: &[TokenId];
        /// What closes it.
        ref end: &[TokenId];
        /// What is written to cut it short.
        ref forced_end: &[TokenId];
    }

    pub(crate) fn validate(&self, vocab_size: usize) -> Result<()> {
        for (field, ids, most) in [
            ("thinking.start", &self.start, MAX_MARKER_TOKENS),
            ("thinking.end", &self.end, MAX_MARKER_TOKENS),
            ("thinking.forced_end", &self.forced_end, MAX_FORCED_TOKENS),
        ] {
            checks::word(field, ids, most)?;
            check_ids(field, ids, vocab_size)?;
        }
        if self.opens(&self.start) != Some(true) {
            let expected = "a sequence that does not end in the end marker";
            return Err(Error::invalid("thinking.start", format_args!("{:?}", self.start), expected));
        }
        let forced = &self.forced_end;
        if self.opens(forced) != Some(false)
            || (1..forced.len()).any(|len| self.opens(&forced[..len]).is_some())
        {
            let expected = "a sequence that ends in the end marker, and holds no other marker";
            return Err(Error::invalid("thinking.forced_end", format_args!("{forced:?}"), expected));
        }
        Ok(())
    }

    /// Whether `tokens` end in the start marker, or else in the end marker, which wins if they end in both.
    #[inline(always)]
    fn opens(&self, tokens: &[TokenId]) -> Option<bool> {
        let ends_in = |marker: &[TokenId]| tokens.last() == marker.last() && tokens.ends_with(marker);
        if ends_in(&self.end) { Some(false) } else { ends_in(&self.start).then_some(true) }
    }

    /// The next token on the way out of `block`. It goes on with the forced end from as much of it as the block
    /// ends in, or with the end marker if the model has written more of that.
    fn next_forced(&self, block: &[TokenId]) -> TokenId {
        let written =
            |word: &[TokenId]| (0..word.len()).rfind(|&len| block.ends_with(&word[..len])).unwrap_or(0);
        let (of_forced, of_end) = (written(&self.forced_end), written(&self.end));
        if of_end > of_forced { self.end[of_end] } else { self.forced_end[of_forced] }
    }
}

/// The phase of a request that has a thinking parameter. Positions count the tokens of the history up to there.
pub(crate) struct Thinking {
    /// What replaces the request's filter inside a block.
    pub filter: Filter,
    pub budget: Option<usize>,
    pub ends_loops: bool,
    /// The position after the last marker, and whether that opened a block.
    last_marker: (usize, bool),
    /// The position after the last loop in the open block, if that is recent.
    pub loop_end: Option<usize>,
}

impl Thinking {
    pub fn new(state: &RequestState, markers: &ThinkingMarkers, vocab_size: usize) -> Self {
        let mut thinking = Self {
            filter: Filter::new(&state.params.while_thinking(), vocab_size),
            budget: state.params.thinking_token_budget().try_into().ok(),
            ends_loops: state.params.repetition_detection().is_some_and(|rule| rule.ends_thinking()),
            last_marker: (usize::MAX, false),
            loop_end: None,
        };
        thinking.recount(state, markers);
        thinking
    }

    /// Where the open block's first token is, if the request thinks.
    pub fn block_start(&self) -> Option<usize> {
        self.last_marker.1.then_some(self.last_marker.0)
    }

    /// Takes in the last of `tokens`, and whether they end `in_loop`. Says whether a loop is left for the stop rules.
    pub fn push(&mut self, tokens: &[TokenId], in_loop: bool, markers: &ThinkingMarkers) -> bool {
        if let Some(opens) = markers.opens(tokens) {
            (self.last_marker, self.loop_end) = ((tokens.len(), opens), None);
        }
        let closes = in_loop && self.ends_loops && self.block_start().is_some();
        if closes {
            self.loop_end = Some(tokens.len());
        }
        in_loop && !closes
    }

    /// Works the phase out from the tokens alone, after a resume or a rollback.
    pub fn recount(&mut self, state: &RequestState, markers: &ThinkingMarkers) {
        let (tokens, len) = (&state.tokens, state.tokens.len());
        if self.last_marker.0 > len {
            let marker_at = |len: usize| Some((len, markers.opens(&tokens[..len])?));
            self.last_marker = (1..=len).rev().find_map(marker_at).unwrap_or((0, false));
        }
        self.loop_end = None;
        let Some(start) = self.block_start().filter(|_| self.ends_loops) else { return };
        // The forced end would have closed the block since any earlier loop.
        let first = (len + 1).saturating_sub(markers.forced_end.len()).max(start).max(state.prompt_len + 1);
        let output_until = |position: usize| &tokens[state.prompt_len..position];
        let mut loops = Loops::new(state.params.repetition_detection(), output_until(first - 1));
        for position in first..=len {
            if loops.push(output_until(position)) {
                self.loop_end = Some(position);
            }
        }
    }

    /// The token that must follow `tokens`, if their block has spent its budget or has looped.
    pub fn forced(&self, tokens: &[TokenId], markers: &ThinkingMarkers) -> Option<TokenId> {
        let block = &tokens[self.block_start()?..];
        let is_spent = self.budget.is_some_and(|budget| block.len() >= budget);
        let has_looped = self.loop_end.is_some_and(|end| tokens.len() - end < markers.forced_end.len());
        (is_spent || has_looped).then(|| markers.next_forced(block))
    }
}
