//! What a scheduler decides for one step.

use std::ops::Range;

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
        self.entries.push(Entry {
            slot: chunk.slot,
            positions: chunk.positions,
            blocks: self.blocks.len()..self.blocks.len() + chunk.blocks.len(),
            drafts: self.drafts.len()..self.drafts.len() + chunk.drafts.len(),
            drafted: chunk.drafted,
            masked: chunk.masked,
            prompt_logprobs: chunk.prompt_logprobs,
        });
        self.blocks.extend_from_slice(chunk.blocks);
        self.drafts.extend_from_slice(chunk.drafts);
    }

    /// Empties the schedule and keeps its memory.
    pub fn clear(&mut self) {
        self.entries.clear();
        self.blocks.clear();
        self.drafts.clear();
    }

    /// Whether there is no chunk.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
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
