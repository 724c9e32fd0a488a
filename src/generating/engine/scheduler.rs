//! Continuous batching: first come, first served, with chunked prefill.
//!
//! Each step has a budget of tokens. Running sequences take from it first, oldest first, and then waiting
//! ones are *seated*: given a sampler slot and KV blocks. When blocks run out, the newest sequences are
//! *paused* (preempted): they lose their seat but keep their history, and are prefilled again later.
//!
//! Audits come between the running and the waiting. The decoding canary gets what is left, and gives its blocks
//! back as soon as anything else lacks some.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::audits::{Audits, PlannedAudit};
use super::blocks::Blocks;
use super::sequence::{Seat, Sequence, SequenceId};
use super::{EngineConfig, RequestId};
use crate::base::{Error, Result, TokenId, caught};
use crate::rules::state::RequestState;
use crate::running::model::KvLayout;
use crate::running::runner::{Chunk, Schedule};
use crate::running::stats::Stats;
use crate::sampling::sampler::{Sampler, Slot};

pub(super) struct Scheduler {
    config: EngineConfig,
    /// Each sequence is in exactly one of `running` and `waiting`.
    pub sequences: BTreeMap<SequenceId, Sequence>,
    pub running: BTreeMap<SequenceId, Seat>,
    /// A request's sequences share one state, apart from the child index, until they are seated.
    waiting: BTreeMap<SequenceId, Arc<RequestState>>,
    pub audits: Audits,
    pub blocks: Blocks,
    /// The blocks that the decoding canary has borrowed.
    lent: Vec<u32>,
    /// Whether the runner makes the drafts.
    pub has_drafter: bool,
    drafts: Vec<TokenId>,
    /// Slots of removed sequences that could not be freed yet, as a CUDA graph was being captured.
    orphans: Vec<Slot>,
}

/// One sequence's [`Chunk`] of a step, as remembered until the step is read.
pub(super) struct Planned {
    pub id: SequenceId,
    pub slot: Slot,
    /// The rows of its span: none in mid-prefill. A drafter may fill fewer.
    pub rows: usize,
    /// The position after the chunk, drafts aside.
    pub end: usize,
}

/// The chunks of a step, in the order of its schedule.
#[derive(Default)]
pub(super) struct Plan {
    pub chunks: Vec<Planned>,
    pub audits: Vec<PlannedAudit>,
}

struct StepBuilder<'a> {
    schedule: &'a mut Schedule,
    planned: &'a mut Vec<Planned>,
    /// Tokens that still fit.
    budget: usize,
}

impl Scheduler {
    pub fn new(config: EngineConfig, kv: KvLayout) -> Self {
        Self {
            config,
            sequences: BTreeMap::new(),
            running: BTreeMap::new(),
            waiting: BTreeMap::new(),
            audits: Audits::default(),
            blocks: Blocks::new(kv),
            lent: Vec::new(),
            has_drafter: false,
            drafts: Vec::new(),
            orphans: Vec::new(),
        }
    }

    pub fn config(&self) -> &EngineConfig {
        &self.config
    }

    pub fn add(&mut self, id: SequenceId, sequence: Sequence, state: Arc<RequestState>) {
        self.sequences.insert(id, sequence);
        self.waiting.insert(id, state);
    }

    /// How many of a request's sequences have never been offered a seat.
    pub fn not_begun(&self, request: RequestId) -> usize {
        self.sequences.range(SequenceId::all_of(request)).filter(|(_, sequence)| !sequence.begun).count()
    }

    /// Takes a sequence out, in any state, and frees what it holds.
    pub fn remove(&mut self, id: SequenceId, sampler: &mut Sampler) -> Option<Sequence> {
        self.waiting.remove(&id);
        if let Some(seat) = self.running.remove(&id) {
            self.blocks.release(seat.blocks);
            self.orphans.extend(sampler.discard(seat.slot).is_err().then_some(seat.slot));
        }
        self.sequences.remove(&id)
    }

    pub fn remove_request(&mut self, request: RequestId, sampler: &mut Sampler) {
        while let Some((&id, _)) = self.sequences.range(SequenceId::all_of(request)).next() {
            let sequence = self.remove(id, sampler);
            // Its grammar is the caller's code, and must not keep the others from being removed.
            _ = caught(|| drop(sequence));
        }
        self.audits.forget(Some(request), &mut self.blocks);
    }

    /// Plans the next step, of at most `max_rows` rows. An error comes with the sequence that it concerns; what was
    /// planned before it stands.
    pub fn plan(
        &mut self,
        (sampler, max_rows): (&mut Sampler, usize),
        canary_blocks: usize,
        stats: &mut Stats,
        schedule: &mut Schedule,
        plan: &mut Plan,
    ) -> Result<(), (SequenceId, Error)> {
        self.orphans.retain(|&slot| sampler.discard(slot).is_err());
        let mut step =
            StepBuilder { schedule, planned: &mut plan.chunks, budget: self.config.max_batch_tokens() };
        let mut crowded = false;
        for id in self.running.keys().copied().collect::<Vec<_>>() {
            let Some(end) = self.chunk_end(id, step.budget) else { continue };
            while self.running.get(&id).is_some_and(|seat| self.blocks.reach(seat.blocks.len()) < end) {
                if !self.recall_canary_blocks() {
                    self.pause_newest(sampler)?;
                    stats.pauses += 1;
                }
                crowded = true;
            }
            self.push_chunk(id, end, sampler, &mut step);
        }
        let rows = max_rows.saturating_sub(self.config.max_batch_tokens() - step.budget);
        if !self.audits.plan(&mut self.blocks, (&mut step.budget, rows), step.schedule, &mut plan.audits) {
            crowded = true;
            self.recall_canary_blocks();
        }
        // The audits may have taken the rows that a new sequence would need.
        crowded |= !plan.audits.is_empty() && max_rows < self.config.max_batch_tokens();
        while !crowded && step.budget > 0 {
            let Some(id) = self.seat_oldest(sampler)? else { break };
            if let Some(end) = self.chunk_end(id, step.budget) {
                self.push_chunk(id, end, sampler, &mut step);
            }
        }
        if !crowded && canary_blocks > 0 {
            let blocks = canary_blocks.min(self.lent.len() + self.blocks.free());
            self.blocks.grow(&mut self.lent, blocks * self.config.block_size());
        }
        // With no token at all, a lasting backlog would starve it.
        step.schedule.lend_to_canary(&self.lent, step.budget.max(1));
        Ok(())
    }

    /// Takes back the canary's blocks, and says whether it had any.
    pub fn recall_canary_blocks(&mut self) -> bool {
        let had_some = !self.lent.is_empty();
        self.blocks.release(std::mem::take(&mut self.lent));
        had_some
    }

    /// Where the next chunk of a running sequence ends, unless it must sit this step out.
    fn chunk_end(&self, id: SequenceId, budget: usize) -> Option<usize> {
        let (sequence, seat) = (self.sequences.get(&id)?, self.running.get(&id)?);
        let len = sequence.len() + sequence.rows_in_flight;
        (budget > 0 && sequence.rows_in_flight <= 1 && len < sequence.max_len)
            .then(|| len.min(seat.computed + budget))
    }

    fn push_chunk(&mut self, id: SequenceId, end: usize, sampler: &Sampler, step: &mut StepBuilder<'_>) {
        let (Some(sequence), Some(seat)) = (self.sequences.get(&id), self.running.get_mut(&id)) else {
            return;
        };
        let samples = end == sequence.len() + sequence.rows_in_flight;
        step.budget -= end - seat.computed;

        // Drafts take only free blocks, so no sequence is paused to make room for them.
        let room = (sequence.max_len - 1).min(self.blocks.reach(seat.blocks.len())).saturating_sub(end);
        let room = if samples { self.config.draft_tokens().min(room).min(step.budget) } else { 0 };
        self.drafts.clear();
        if let Some(lookup) = &sequence.lookup {
            let guess = lookup.guess().skip(sequence.rows_in_flight);
            let guess = guess.take_while(|token| !sampler.config().eos_token_ids().contains(token));
            self.drafts.extend(guess.take(room));
        }
        let drafts = if self.has_drafter { room } else { self.drafts.len() };
        step.budget -= drafts;
        self.blocks.grow(&mut seat.blocks, end + drafts);
        let mut chunk = Chunk::new(seat.slot, seat.computed..end, &seat.blocks).with_drafter_tokens(drafts);
        if let Some((from, top)) = sequence.scoring {
            chunk = chunk.with_prompt_logprobs(from, top);
        }
        step.schedule.push(chunk.with_drafts(&self.drafts).with_grammar(sequence.constraint.is_some()));
        let rows = usize::from(samples) + drafts;
        step.planned.push(Planned { id, slot: seat.slot, rows, end });
    }

    fn pause_newest(&mut self, sampler: &mut Sampler) -> Result<(), (SequenceId, Error)> {
        if let Some((id, seat)) = self.running.pop_last() {
            self.blocks.release(seat.blocks);
            self.waiting.insert(id, sampler.release(seat.slot).map_err(|error| (id, error))?.into());
        }
        Ok(())
    }

    /// Seats the oldest waiting sequence if its whole history fits, so that it is not paused again
    /// half way through its prefill.
    fn seat_oldest(&mut self, sampler: &mut Sampler) -> Result<Option<SequenceId>, (SequenceId, Error)> {
        let Some((&id, state)) = self.waiting.first_key_value() else { return Ok(None) };
        if self.running.len() == self.config.max_batch() || sampler.free_slots() == 0 {
            return Ok(None);
        }
        // A request's sequences share the full blocks of its prompt, once one has written them. Each runs the
        // rest itself, which gives it the logits of the last position and needs no copy of a block.
        let block_size = self.config.block_size();
        let shareable = (state.prompt().len() - 1) / block_size;
        let mut siblings =
            self.running.range(SequenceId::all_of(id.request)).map(|(_, seat)| seat).peekable();
        let has_sibling = siblings.peek().is_some();
        let shared = match siblings.find(|seat| seat.computed >= shareable * block_size) {
            Some(seat) => &seat.blocks[..shareable],
            None if has_sibling => return Ok(None),
            None => &[],
        };
        if self.blocks.reach(shared.len()) < state.tokens().len() {
            return if self.recall_canary_blocks() { self.seat_oldest(sampler) } else { Ok(None) };
        }
        self.sequences.entry(id).and_modify(|sequence| sequence.begun = true);
        let child = RequestState::clone(state).with_child_index(id.index as u32);
        let slot = sampler.resume(&child).map_err(|error| (id, error))?;
        let mut seat = Seat { slot, computed: shared.len() * block_size, blocks: self.blocks.share(shared) };
        self.blocks.grow(&mut seat.blocks, state.tokens().len());
        self.running.insert(id, seat);
        self.waiting.remove(&id);
        Ok(Some(id))
    }

    /// Notes that the planned step is under way.
    pub fn mark_submitted(&mut self, planned: &[Planned]) {
        for chunk in planned {
            if let (Some(sequence), Some(seat)) =
                (self.sequences.get_mut(&chunk.id), self.running.get_mut(&chunk.id))
            {
                sequence.rows_in_flight += chunk.rows;
                sequence.scoring = sequence.scoring.map(|(from, top)| (from.max(chunk.end + 1), top));
                seat.computed = chunk.end;
            }
        }
    }
}
