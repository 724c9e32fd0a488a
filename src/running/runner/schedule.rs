//! What a scheduler decides for one step.

use std::ops::Range;

use super::audit::{Audit, AuditChunk};
use crate::base::TokenId;
use crate::sampling::sampler::Slot;

/// The work of one request in one step: a range of positions of its history to run through the model.
///
/// The runner takes the tokens from the sampler, so the range may include one that an unread step
/// produces. If it reaches the end of the history, the request samples; if not, this is a
/// chunk of prefill.
#[derive(Clone, Debug)]
pub struct Chunk<'a> {
    pub(super) slot: Slot,
    pub(super) positions: Range<usize>,
    pub(super) blocks: &'a [u32],
    pub(super) drafts: &'a [TokenId],
    pub(super) drafted: usize,
    pub(super) masked: bool,
    pub(super) prompt_logprobs: Option<(usize, usize)>,
}

impl<'a> Chunk<'a> {
    /// `blocks` is the request's block table. It must cover `positions`, and any drafts.
    pub fn new(slot: Slot, positions: Range<usize>, blocks: &'a [u32]) -> Self {
        Self { slot, positions, blocks, drafts: &[], drafted: 0, masked: false, prompt_logprobs: None }
    }

    /// Guesses at the tokens after the history, to be verified in this step.
    #[must_use]
    pub fn with_drafts(mut self, drafts: &'a [TokenId]) -> Self {
        self.drafts = drafts;
        self
    }

    /// Has the runner's [drafter](super::Runner::set_drafter) guess up to `count` tokens, if the chunk samples and
    /// has no drafts of its own. It guesses fewer if the block table, a length limit or a stop rule leaves no room.
    #[must_use]
    pub fn with_drafter_tokens(mut self, count: usize) -> Self {
        self.drafted = count;
        self
    }

    /// Scores the prompt's tokens from index `from` on, as far as this chunk's positions predict them,
    /// each with at least the `top` best tokens. The first token has nothing to predict it.
    #[must_use]
    pub fn with_prompt_logprobs(mut self, from: usize, top: usize) -> Self {
        self.prompt_logprobs = Some((from, top));
        self
    }

    /// Whether the request samples under a grammar. See
    /// [`Runner::submit_masked`](super::Runner::submit_masked).
    #[must_use]
    pub fn with_grammar(mut self, masked: bool) -> Self {
        self.masked = masked;
        self
    }
}

/// The chunks of one step, at most one for each request.
#[derive(Clone, Debug, Default)]
pub struct Schedule {
    entries: Vec<Entry>,
    blocks: Vec<u32>,
    drafts: Vec<TokenId>,
    /// Each with the place of its table in `blocks`.
    audits: Vec<(AuditChunk, Range<usize>)>,
    /// The decoding canary's part of `blocks`, and the most tokens that it may add.
    lent: (Range<usize>, usize),
}

#[derive(Clone, Debug)]
struct Entry {
    slot: Slot,
    positions: Range<usize>,
    blocks: Range<usize>,
    drafts: Range<usize>,
    drafted: usize,
    masked: bool,
    prompt_logprobs: Option<(usize, usize)>,
}

impl Schedule {
    /// An empty schedule.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a chunk. It is checked when the schedule is submitted.
    pub fn push(&mut self, chunk: Chunk<'_>) {
        let blocks = self.keep_table(chunk.blocks);
        self.entries.push(Entry {
            slot: chunk.slot,
            positions: chunk.positions,
            blocks,
            drafts: self.drafts.len()..self.drafts.len() + chunk.drafts.len(),
            drafted: chunk.drafted,
            masked: chunk.masked,
            prompt_logprobs: chunk.prompt_logprobs,
        });
        self.drafts.extend_from_slice(chunk.drafts);
    }

    /// Adds some `positions` of an audit, after those that earlier steps have run in the same `blocks`. The blocks must
    /// be its own, and should be others than the sequence had. [`RunOutput::audits`](super::RunOutput::audits) has the
    /// verdict.
    pub fn push_audit(&mut self, audit: &Audit, positions: Range<usize>, blocks: &[u32]) {
        let table = self.keep_table(blocks);
        self.audits.push((AuditChunk { audit: audit.clone(), positions }, table));
    }

    /// Lends `blocks` to the [decoding canary](super::Runner::record_decoding_canary), which may add up to `max_tokens`
    /// tokens to this step. If they are too few, or not those of the step before, it ends as inconclusive: so you can
    /// take them back at any time.
    pub fn lend_to_canary(&mut self, blocks: &[u32], max_tokens: usize) {
        self.lent = (self.keep_table(blocks), max_tokens);
    }

    fn keep_table(&mut self, blocks: &[u32]) -> Range<usize> {
        self.blocks.extend_from_slice(blocks);
        self.blocks.len() - blocks.len()..self.blocks.len()
    }

    /// Empties the schedule and keeps its memory.
    pub fn clear(&mut self) {
        self.entries.clear();
        self.blocks.clear();
        self.drafts.clear();
        self.audits.clear();
        self.lent = Default::default();
    }

    /// Whether there is no chunk, of a request or of an audit.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty() && self.audits.is_empty()
    }

    pub(super) fn audits(&self) -> impl Iterator<Item = (&AuditChunk, &[u32])> {
        self.audits.iter().map(|(chunk, table)| (chunk, &self.blocks[table.clone()]))
    }

    pub(super) fn lent_to_canary(&self) -> (&[u32], usize) {
        (&self.blocks[self.lent.0.clone()], self.lent.1)
    }

    pub(super) fn chunks(&self) -> impl Iterator<Item = Chunk<'_>> {
        self.entries.iter().map(|entry| Chunk {
            slot: entry.slot,
            positions: entry.positions.clone(),
            blocks: &self.blocks[entry.blocks.clone()],
            drafts: &self.drafts[entry.drafts.clone()],
            drafted: entry.drafted,
            masked: entry.masked,
            prompt_logprobs: entry.prompt_logprobs,
        })
    }
}
