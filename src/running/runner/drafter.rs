//! A second, smaller model that guesses a request's next tokens.
//!
//! Each guess is drawn with the request's own parameters, seed and position. Where the two models' rows are alike,
//! it is then the token that the request will draw. A draft counts only if it is, so nothing that goes wrong here
//! can change or fail a request.
//!
//! The drafter has a KV cache of the model's layout, and runs the same chunks with the same block tables.

use std::collections::HashMap;

use super::forward;
use super::inputs::check_chunk;
use super::schedule::{Chunk, Schedule};
use crate::base::{Result, TokenId};
use crate::running::model::{Batch, KvLayout, Model};
use crate::running::stats::Stats;
use crate::sampling::sampler::{Sampler, Slot, Step};

/// The tokens that a request runs in a step while its drafter is behind.
const CATCH_UP: usize = 16;

pub(super) struct Drafter {
    model: Box<dyn Model + Send>,
    max_seq_len: usize,
    batch: Batch,
    /// The request of each of its sequences.
    slots: Vec<Slot>,
    /// By the index of a slot: the positions that the drafter's cache holds. That can be fewer than the model's
    /// does, since the last draft of a step is never run.
    cached: HashMap<usize, (Slot, usize)>,
}

/// The drafts for one chunk.
struct Guess<'a> {
    chunk: Chunk<'a>,
    wanted: usize,
    /// A copy of the request, while it is drawing them.
    copy: Option<Slot>,
    drafts: Vec<TokenId>,
}

impl Drafter {
    pub fn new(model: Box<dyn Model + Send>) -> Self {
        Self {
            max_seq_len: model.spec().max_seq_len(),
            model,
            batch: Batch::new(),
            slots: Vec::new(),
            cached: HashMap::new(),
        }
    }

    /// `schedule`, with drafts for the chunks that ask for them. A chunk that does not fit its request gets none, and
    /// is for the runner to refuse.
    pub fn extend(
        &mut self,
        schedule: &Schedule,
        sampler: &mut Sampler,
        kv: KvLayout,
        stats: &mut Stats,
    ) -> Schedule {
        let guess = |chunk| Guess { chunk, wanted: 0, copy: None, drafts: Vec::new() };
        let mut guesses = Vec::from_iter(schedule.chunks().map(guess));
        if let Err(error) =
            self.begin(&mut guesses, sampler, kv).and_then(|()| self.run(&mut guesses, sampler, stats))
        {
            stats.drafter_failures += 1;
            tracing::warn!(target: "logitguard::runner", "the drafter failed: {error}");
        }
        let mut extended = Schedule::new();
        for Guess { chunk, copy, drafts, .. } in guesses {
            copy.into_iter().for_each(|copy| _ = sampler.discard(copy));
            extended.push(if drafts.is_empty() { chunk } else { chunk.with_drafts(&drafts) });
        }
        extended
    }

    /// Fills the batch with the tokens that the drafter has yet to see, and copies the requests that want drafts.
    fn begin(&mut self, guesses: &mut [Guess<'_>], sampler: &mut Sampler, kv: KvLayout) -> Result<()> {
        self.batch.clear();
        self.slots.clear();
        for Guess { chunk, wanted, copy, .. } in guesses {
            let Ok((state, config)) = sampler.state_and_config(chunk.slot) else { continue };
            let (history, positions) = (state.tokens(), chunk.positions.clone());
            let samples = positions.end == history.len();
            if state.end().is_some()
                || positions.is_empty()
                || positions.end > history.len().min(self.max_seq_len)
                || check_chunk(chunk, samples, config, kv).is_err()
            {
                continue;
            }
            let cached = self.cached.entry(chunk.slot.index()).or_insert((chunk.slot, positions.start));
            // What lies before a request's first chunk is in blocks that it shares.
            let start = if cached.0 == chunk.slot { cached.1.min(positions.start) } else { positions.start };
            *cached = (chunk.slot, start);
            // After a failure it catches up by degrees, so that no batch is much longer than the model's.
            let end = positions.end.min(start + positions.len().max(CATCH_UP));
            if samples && end == positions.end && chunk.drafts.is_empty() {
                let room = (chunk.blocks.len() * kv.block_size()).min(self.max_seq_len) - positions.end;
                *wanted = chunk.drafted.min(room).min(state.room(config).saturating_sub(1));
            }
            self.batch.push(&history[start..end], start, chunk.blocks, usize::from(*wanted > 0))?;
            self.slots.push(chunk.slot);
            *copy = (*wanted > 0).then(|| sampler.copy_for_drafts(chunk.slot)).transpose()?;
        }
        Ok(())
    }

    /// Runs the batch, and then one more for each further draft.
    fn run(&mut self, guesses: &mut [Guess<'_>], sampler: &mut Sampler, stats: &mut Stats) -> Result<()> {
        while !self.batch.token_ids().is_empty() {
            let logits = forward(&mut self.model, &self.batch, sampler.config().vocab_size())?;
            for (slot, sequence) in self.slots.drain(..).zip(self.batch.sequences()) {
                self.cached.insert(slot.index(), (slot, sequence.positions().end));
            }
            let copies = Vec::from_iter(guesses.iter().filter_map(|guess| guess.copy));
            if copies.is_empty() {
                break;
            }
            let ticket = sampler.submit(logits, Step::new(&copies))?;
            self.batch.clear();
            for (guess, outcome) in
                guesses.iter_mut().filter(|it| it.copy.is_some()).zip(sampler.wait(ticket)?)
            {
                stats.corrupt_draft_rows += u64::from(outcome.is_corrupted());
                // Nothing follows a token that ends the request, so it is of no use as a draft.
                let is_draft = !outcome.is_corrupted() && outcome.end().is_none();
                let token = if is_draft { outcome.tokens_despite_fault() } else { &[] };
                guess.drafts.extend(token);
                if token.is_empty() || guess.drafts.len() == guess.wanted {
                    guess.copy.take().map(|copy| sampler.discard(copy)).transpose()?;
                    continue;
                }
                let position = guess.chunk.positions.end + guess.drafts.len() - 1;
                self.batch.push(token, position, guess.chunk.blocks, 1)?;
                self.slots.push(guess.chunk.slot);
            }
        }
        Ok(())
    }
}
