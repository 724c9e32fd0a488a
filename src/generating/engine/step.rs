//! The engine's loop: queue a step on the runner, then read a step's results into the requests.
//!
//! Without overlap these are the same step. With it, the step that is read is the one before, so the device
//! works while the host reads. If that ends a sequence, its results from the step already queued are dropped.

use std::sync::Arc;
use std::time::Duration;

use super::scheduler::{Plan, Planned};
use super::sequence::SequenceId;
use super::{Engine, Event, RequestError};
use crate::base::{BoxError, Error, Result, caught};
use crate::rules::end::Fault;
use crate::running::model::Model;
use crate::running::runner::{RequestOutput, RunTicket};
use crate::sampling::sampler::Score;

/// A step that has been handed to the runner.
pub(super) struct QueuedStep {
    plan: Plan,
    ticket: Result<RunTicket>,
    /// Failures on the way in. They count only for sequences that still run when the step is read:
    /// under overlap, the step before may yet finish them.
    failures: Vec<(SequenceId, RequestError)>,
}

/// What the requests of a step that could not be run fail with.
fn step_failure(error: &Error) -> RequestError {
    if !matches!(error, Error::Device { .. }) {
        return RequestError::Step(error.to_string());
    }
    // The fault has no room for the driver's message.
    tracing::warn!(target: "logitguard::engine::step", "a step failed: {error}");
    Fault::Device.into()
}

impl<M: Model> Engine<M> {
    /// Runs one step, and returns what has happened since the last call. Whatever goes wrong fails
    /// the requests that it concerns, and the engine goes on. That includes a panic.
    pub fn step(&mut self) -> Vec<Event> {
        if let Err(panic) = caught(|| self.queue_and_read()) {
            self.recover(&panic);
        }
        if self.runner.canary_blocks() == 0 {
            self.scheduler.recall_canary_blocks();
        }
        self.stats += &self.runner.take_unreported();
        self.last_stats = std::mem::take(&mut self.stats);
        self.total_stats += &self.last_stats;
        self.last_stats.publish();
        std::mem::take(&mut self.events)
    }

    fn queue_and_read(&mut self) {
        let queued = self.queue();
        if let Some(earlier) = self.in_flight.take() {
            self.read(earlier);
        }
        match queued {
            // Nothing may be queued behind a failure, whose cache entries are unspecified.
            Some(step)
                if self.scheduler.config().overlap() && step.ticket.is_ok() && step.failures.is_empty() =>
            {
                self.in_flight = Some(step);
            }
            Some(step) => self.read(step),
            None => {}
        }
    }

    /// After a panic of our own, nothing is known of the sequences that have begun: even a paused one may
    /// have had a token in flight. Their requests fail, which frees their slots and blocks, and the others go on.
    fn recover(&mut self, panic: &BoxError) {
        tracing::error!(target: "logitguard::engine::step", "a step failed: {panic}");
        self.in_flight = None;
        self.runner.sampler_mut().abandon_step();
        self.runner.give_up_decoding_canary();
        self.runner.report_trouble(Fault::Internal, !self.requests.is_empty());
        let begun = self.requests.iter().filter(|&(&id, open)| self.scheduler.not_begun(id) != open.n);
        let mut failed: Vec<_> = begun.map(|(&id, _)| id).collect();
        if failed.is_empty() {
            // The panic may come from planning for the oldest, and would then come again in every step.
            failed.extend(self.requests.keys().next());
        }
        failed.into_iter().for_each(|id| _ = self.fail(id, Fault::Internal.into()));
        self.scheduler.audits.forget(None, &mut self.scheduler.blocks);
    }

    fn queue(&mut self) -> Option<QueuedStep> {
        let (mut plan, mut failures) = (Plan::default(), Vec::new());
        let (max_rows, canary_blocks) = (self.runner.max_rows(), self.runner.canary_blocks());
        self.schedule.clear();
        let scheduled = self.scheduler.plan(
            (self.runner.sampler_mut(), max_rows),
            canary_blocks,
            &mut self.stats,
            &mut self.schedule,
            &mut plan,
        );
        if let Err((id, error)) = scheduled {
            self.runner.report_failed_step(&error, true, false);
            failures.push((id, step_failure(&error)));
        } else if self.schedule.is_empty()
            && canary_blocks == 0
            && self.next_canary_in() != Some(Duration::ZERO)
        {
            return None;
        }
        let mut chunks = plan.chunks.iter();
        let processor = |chunk: &Planned| self.scheduler.sequences.get(&chunk.id)?.processor.clone();
        let processors = Vec::from_iter(plan.chunks.iter().map(processor));
        let ticket = self.runner.submit_with(&self.schedule, &processors, |masks| {
            if let Some(chunk) = chunks.find(|chunk| chunk.slot == masks.slot())
                && let Some(constraint) =
                    self.scheduler.sequences.get_mut(&chunk.id).and_then(|it| it.constraint.as_mut())
                && let Err(error) = constraint.fill(masks)
            {
                failures.push((chunk.id, RequestError::Grammar(error.to_string())));
            }
        });
        self.scheduler.mark_submitted(&plan.chunks);
        Some(QueuedStep { plan, ticket, failures })
    }

    fn read(&mut self, step: QueuedStep) {
        let QueuedStep { plan: Plan { chunks: planned, audits }, ticket, failures } = step;
        for (id, error) in failures {
            self.fail_sequence(id, error);
        }
        let output = match ticket.and_then(|ticket| self.runner.wait(ticket)) {
            Ok(output) => output,
            Err(error) => {
                let error = step_failure(&error);
                audits.iter().for_each(|chunk| self.fail_audit(chunk, error.clone(), false));
                return planned.iter().for_each(|chunk| self.fail_sequence(chunk.id, error.clone()));
            }
        };
        self.stats += &output.row_stats;
        #[cfg(feature = "metrics")]
        if output.row_stats.canaries_passed > 0
            && let Ok(counters) = self.counters()
        {
            // Only as often as the canary, since reading the counters waits for the device.
            counters.publish();
        }
        // Failures come before any output, so that no sequence of a failed request streams from this step.
        for (chunk, output) in planned.iter().zip(output.requests()) {
            if let Err(error) = self.take_in(chunk, output) {
                self.fail_sequence(chunk.id, error);
            }
        }
        for (chunk, verdict) in audits.iter().zip(output.audits()) {
            verdict.unwrap_or_else(|fault| self.fail_audit(chunk, fault.into(), true));
        }
        self.fail_all_if_unhealthy();
        audits.iter().for_each(|chunk| self.pass_audit(chunk));
        planned.iter().filter(|chunk| chunk.rows > 0).for_each(|chunk| self.emit(chunk.id));
    }

    fn fail_sequence(&mut self, id: SequenceId, error: RequestError) {
        if self.scheduler.sequences.contains_key(&id) {
            self.fail(id.request, error);
        }
    }

    /// Applies the result of a chunk to its sequence, unless that has ended in the meantime.
    fn take_in(&mut self, chunk: &Planned, output: &RequestOutput) -> Result<(), RequestError> {
        let Some(sequence) = self.scheduler.sequences.get_mut(&chunk.id) else { return Ok(()) };
        sequence.rows_in_flight -= chunk.rows;
        let Some(open) = self.requests.get_mut(&chunk.id.request) else { return Ok(()) };
        let corrupted = output.is_corrupted() || output.prompt_scores().iter().any(Score::is_corrupted);
        self.stats.corrupted_requests +=
            u64::from(corrupted && !std::mem::replace(&mut open.corrupted, true));
        let nan_count =
            output.nan_count() + output.prompt_scores().iter().map(Score::nan_count).sum::<usize>();
        open.handle.nan_count.fetch_add(nan_count as u64, std::sync::atomic::Ordering::Relaxed);
        for score in output.prompt_scores() {
            let mut logprobs = score.logprobs()?.clone();
            logprobs.top.truncate(open.prompt_top);
            open.prompt_logprobs.push(logprobs);
            sequence.stream.witnesses.iter_mut().for_each(|all| all.extend(score.witness()));
            if score.is_corrupted() {
                sequence.stream.note_corruption(score.nan_count());
            }
        }
        let Some(outcome) = output.outcome() else { return Ok(()) };
        if outcome.tokens().is_ok() && !std::mem::replace(&mut open.has_token, true) {
            self.stats.first_token.record(open.submitted.elapsed());
        }
        let (tokens, before) = (outcome.tokens_despite_fault(), sequence.len());
        let accepted = tokens.len().saturating_sub(1);
        if let Some(seat) = self.scheduler.running.get_mut(&chunk.id) {
            // The cache entries of drafts that came true are right; the others will be overwritten.
            seat.computed += accepted;
        }
        if let Some(lookup) = &mut sequence.lookup {
            Arc::make_mut(lookup).extend(tokens);
        }
        let taken = sequence.stream.take_in(outcome);
        self.stats.generated_tokens +=
            if sequence.stream.prompt_only { 0 } else { (sequence.len() - before) as u64 };
        if taken.is_err()
            && outcome.rows_judged() > tokens.len()
            && let Some(constraint) = &mut sequence.constraint
            && let Some(error) = constraint.error_at(sequence.stream.generated())
        {
            return Err(RequestError::Grammar(error));
        }
        match &output.processor_error {
            Some((row, error)) if *row == tokens.len() && taken == Err(Fault::NoCandidates.into()) => {
                Err(RequestError::Processor(error.clone()))
            }
            _ => taken,
        }
    }

    fn emit(&mut self, id: SequenceId) {
        let sequence = self.scheduler.sequences.get_mut(&id);
        let Some(delta) = sequence.and_then(|sequence| sequence.stream.delta(id.request, id.index)) else {
            return;
        };
        match delta.finish {
            Some(finish) => self.conclude(id, delta, finish),
            None => self.events.push(Event::Delta(delta)),
        }
    }
}
