//! Audits of finished sequences: the queue that feeds them to the runner, and what their verdicts do.
//!
//! A sequence that must be *verified* keeps its last delta back until its audit has passed. One that is audited in
//! the *background* has been answered already, so its verdict counts only toward health.

use std::collections::BTreeMap;

use super::blocks::Blocks;
use super::sequence::SequenceId;
use super::{Choice, Delta, Engine, Event, RequestError, RequestId};
use crate::rules::end::Finish;
use crate::rules::state::RequestState;
use crate::running::model::Model;
use crate::running::runner::{Audit, Schedule};

#[derive(Default)]
pub(super) struct Audits {
    queue: BTreeMap<SequenceId, Queued>,
    /// How much of a background audit the requests so far have earned.
    credit: f64,
}

struct Queued {
    audit: Audit,
    /// Empty until there is room for it.
    blocks: Vec<u32>,
    /// The first position that no step has been given.
    next: usize,
    held: Option<(Delta, Choice)>,
}

/// An audit's chunk of a step, as remembered until the step is read.
pub(super) struct PlannedAudit {
    id: SequenceId,
    is_last: bool,
}

impl Audits {
    pub fn len(&self) -> usize {
        self.queue.len()
    }

    /// Whether the next request is among the `share` that is audited in the background. They are evenly spaced.
    pub fn picks(&mut self, share: f32) -> bool {
        let owed = self.credit + f64::from(share);
        self.credit = owed.fract();
        owed >= 1.0
    }

    /// Adds chunks of about `budget` tokens and at most `rows` rows in all, oldest first. Returns whether every audit has its
    /// blocks.
    pub fn plan(
        &mut self,
        blocks: &mut Blocks,
        (budget, mut rows): (&mut usize, usize),
        schedule: &mut Schedule,
        planned: &mut Vec<PlannedAudit>,
    ) -> bool {
        let mut all_have_blocks = true;
        for (&id, Queued { audit, blocks: table, next, .. }) in &mut self.queue {
            let (last, rows_from) = (audit.positions().end, audit.first_compared().max(*next));
            // Blocks go to the oldest first, but those who have theirs must go on, or nobody would free any.
            all_have_blocks &= blocks.reach(table.len()) >= last;
            // A chunk of one token would be decoded, and so repeat a fault of decoding.
            let end = *next + (*budget).max(2);
            let end = if end + 1 >= last { last } else { end }.min(rows_from.saturating_add(rows));
            if *budget > 0 && end > *next && (all_have_blocks || !table.is_empty()) {
                blocks.grow(table, last);
                schedule.push_audit(audit, *next..end, table);
                planned.push(PlannedAudit { id, is_last: end == last });
                *budget = budget.saturating_sub(end - *next);
                (rows, *next) = (rows - end.saturating_sub(rows_from), end);
            }
        }
        all_have_blocks
    }

    fn remove(&mut self, id: SequenceId, blocks: &mut Blocks) -> Option<Queued> {
        let mut queued = self.queue.remove(&id)?;
        blocks.release(std::mem::take(&mut queued.blocks));
        Some(queued)
    }

    /// Drops the audits of one request, or of all.
    pub fn forget(&mut self, request: Option<RequestId>, blocks: &mut Blocks) {
        let ids = Vec::from_iter(
            match request {
                Some(request) => self.queue.range(SequenceId::all_of(request)),
                None => self.queue.range(..),
            }
            .map(|(&id, _)| id),
        );
        ids.into_iter().for_each(|id| _ = self.remove(id, blocks));
    }
}

impl<M: Model> Engine<M> {
    /// Takes out a sequence that has ended well with `delta`, and answers it unless it must be verified first.
    pub(super) fn conclude(&mut self, id: SequenceId, delta: Delta, finish: Finish) {
        let (scheduler, mut blocks) = (&mut self.scheduler, Vec::new());
        let Some((open, sequence)) = self.requests.get(&id.request).zip(scheduler.sequences.get(&id)) else {
            return;
        };
        let has_room = open.verify || scheduler.audits.queue.len() < 4 * scheduler.config().max_batch();
        let audited = open.audited.as_ref().filter(|_| has_room);
        self.stats.audits_skipped += u64::from(open.audited.is_some() && !has_room);
        // While the sequence still has its own blocks, so that a bad one is not simply used again.
        if audited.is_some()
            && scheduler.audits.queue.values().next_back().is_none_or(|it| !it.blocks.is_empty())
            && scheduler.blocks.reach(0) >= sequence.len() - 1
        {
            scheduler.blocks.grow(&mut blocks, sequence.len() - 1);
        }
        let Some(sequence) = scheduler.remove(id, self.runner.sampler_mut()) else { return };
        let prompt_only = sequence.stream.prompt_only;
        let (mut choice, witnesses) = sequence.stream.into_choice(finish);
        let state = audited.map(|state| RequestState::clone(state).with_output(&choice.token_ids));
        let audit = state.map(|state| Audit::new(state.with_child_index(id.index as u32), witnesses));
        if prompt_only {
            choice.token_ids.clear();
        }
        let mut answer = Some((delta, choice));
        if let Some(audit) = audit {
            let audit = audit.expect("a finished sequence has a witness for each token, and at least one");
            let held = answer.take_if(|_| open.verify);
            scheduler.audits.queue.insert(id, Queued { audit, blocks, next: 0, held });
        }
        self.answer(id, answer);
    }

    fn answer(&mut self, id: SequenceId, answer: Option<(Delta, Choice)>) {
        if let Some((delta, choice)) = answer {
            self.events.push(Event::Delta(delta));
            self.finish(id, choice);
        }
    }

    /// Ends an audit whose chunk has failed, or could not be run. That fails a request which waits for it.
    pub(super) fn fail_audit(&mut self, chunk: &PlannedAudit, error: RequestError, was_judged: bool) {
        match self.scheduler.audits.remove(chunk.id, &mut self.scheduler.blocks) {
            Some(Queued { held: Some(_), .. }) => _ = self.fail(chunk.id.request, error),
            Some(_) => self.stats.audits_skipped += u64::from(!was_judged),
            None => {}
        }
    }

    /// Takes in a chunk that has passed.
    pub(super) fn pass_audit(&mut self, chunk: &PlannedAudit) {
        if chunk.is_last
            && let Some(queued) = self.scheduler.audits.remove(chunk.id, &mut self.scheduler.blocks)
        {
            self.answer(chunk.id, queued.held);
        }
    }
}
