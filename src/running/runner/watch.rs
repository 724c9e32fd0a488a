//! Warm-up, and the canary that it records. Both use only KV blocks of their own.
//!
//! Warm-up runs a few made-up requests to their end, and fails on any fault. The first one's tokens and
//! logprobs become the canary: a sequence that later steps score again, to see that the model still agrees.

use std::ops::Range;

use super::decoding::DecodingCanary;
use super::{Chunk, Runner, Schedule};
use crate::backend::logprobs::Logprobs;
use crate::base::arith::philox::random_word;
use crate::base::limits::MAX_SEQ_LEN;
use crate::base::{BoxError, Error, Result, TokenId, check_range};
use crate::rules::end::Fault;
use crate::rules::params::SamplingParams;
use crate::running::health::{Canary, CanaryResult, Health, HealthConfig, HealthMonitor};
use crate::running::model::{KvLayout, Model};
use crate::running::stats::Stats;
use crate::sampling::sampler::{Sampler, Score, Slot};

/// The prompts of warm-up, of lengths that straddle common block sizes. The first is the canary's.
const PROMPT_LENGTHS: [usize; 4] = [9, 1, 19, 34];
/// Tokens that the canary generates, and so the rows that it adds to a step.
pub(crate) const CANARY_ROWS: usize = 12;

pub(super) struct Watch {
    pub monitor: HealthMonitor,
    /// Recorded by the first warm-up, and never again: a later one could record a fault as the truth.
    pub canary: Option<Canary>,
    pub decoding: Option<DecodingCanary>,
    /// A block table for each prompt. The canary uses the first.
    pub tables: Vec<Vec<u32>>,
    tolerance: f32,
}

/// A request of warm-up.
struct Trial {
    prompt: Vec<TokenId>,
    slot: Slot,
    /// The positions of its next chunk; empty once it has ended.
    next: Range<usize>,
    output: Vec<(TokenId, f32)>,
}

impl<M: Model> Runner<M> {
    /// As [`new`](Self::new), for a runner that watches its health.
    ///
    /// It first warms up on ragged batches, and records a canary. From then on it adds the canary to a
    /// step whenever one is due, in KV blocks that it reserves beyond `kv`; an empty schedule runs just
    /// that. Once it is unhealthy it refuses steps until [`reset_health`](Self::reset_health).
    ///
    /// # Errors
    /// As [`new`](Self::new); [`Error::WarmUp`] if anything faults, so that a bad host never takes
    /// traffic; [`Error::Invalid`] for a context of one token, or a bad tolerance.
    pub fn watched(model: M, sampler: Sampler, kv: KvLayout, health: HealthConfig) -> Result<Self> {
        check_range("tolerance", health.tolerance(), 0.0..=f32::MAX)?;
        check_range("audit_tolerance", health.audit_tolerance(), 0.0..=f32::MAX)?;
        check_range("max_seq_len", sampler.config().max_seq_len(), 2..=MAX_SEQ_LEN)?;
        let sizes = PROMPT_LENGTHS.map(|length| (length + CANARY_ROWS).div_ceil(kv.block_size()));
        let whole = KvLayout::new(kv.blocks() + sizes.iter().sum::<usize>(), kv.block_size())?;
        let mut reserved = kv.blocks() as u32..whole.blocks() as u32;
        let tables = sizes.iter().map(|&size| reserved.by_ref().take(size).collect()).collect();
        let tolerance = if model.spec().is_batch_invariant() { 0.0 } else { health.tolerance() };
        let mut runner = Self::allocating(model, sampler, kv, whole, health)?;
        runner.watch = Some(Watch {
            monitor: HealthMonitor::new(health),
            canary: None,
            decoding: None,
            tables,
            tolerance,
        });
        runner.reset_health()?;
        Ok(runner)
    }

    /// The verdict so far. A runner that is not [`watched`](Self::watched) is always healthy.
    pub fn health(&self) -> &Health {
        self.health_monitor().map_or(&Health::Healthy, HealthMonitor::health)
    }

    /// The monitor of a watched runner, which knows when the next canary is due.
    pub fn health_monitor(&self) -> Option<&HealthMonitor> {
        self.watch.as_ref().map(|watch| &watch.monitor)
    }

    /// Adds a canary to the next step, whether or not one is due.
    pub fn demand_canary(&mut self) {
        let Some(watch) = &mut self.watch else { return };
        watch.monitor.demand_canary();
        watch.decoding.iter_mut().for_each(|it| it.thorough = true);
    }

    /// Takes in the canary's scores. If it has passed, a decoding canary follows.
    pub(super) fn note_canary(&mut self, scores: &[Score], is_idle: bool, stats: &mut Stats) {
        let Some(Watch { monitor, canary: Some(canary), decoding, .. }) = &mut self.watch else { return };
        let (result, was_suspect) = (canary.judge(scores), *monitor.health() != Health::Healthy);
        monitor.report_canary(&result);
        stats.record_canary(&result);
        if let (CanaryResult::Passed, Some(decoding)) = (result, decoding) {
            decoding.thorough |= was_suspect;
            decoding.call(is_idle);
        }
    }

    /// Warms up again, scores the original canary, and if both pass becomes healthy. It needs a free
    /// slot, and leaves other requests alone.
    ///
    /// # Errors
    /// [`Error::WarmUp`], which leaves the verdict as it was; [`Error::SlotsFull`].
    pub fn reset_health(&mut self) -> Result<()> {
        let Some(mut watch) = self.watch.take() else { return Ok(()) };
        // Warm-up stays out of the statistics, and must not take along what they have yet to report.
        let unreported = (self.unreported, self.lost_requests);
        let mut trials = Vec::new();
        let result = self.admit_trials(&mut trials).and_then(|()| {
            self.inputs.batch.set_warm_up(true);
            let passed = self.warm_up(&mut watch, &mut trials);
            self.inputs.batch.set_warm_up(false);
            passed.map_err(|cause| Error::WarmUp(cause.to_string()))
        });
        for trial in trials {
            // Only a capture can refuse, and then no slot could have been admitted.
            let _ = self.sampler.release(trial.slot);
        }
        if result.is_ok() {
            watch.monitor.reset();
            // Warm-up decodes only the first few positions, so a long canary follows it.
            if let Some(decoding) = &mut watch.decoding {
                decoding.give_up(&mut Stats::default());
                decoding.call(true);
            }
        }
        (self.watch, (self.unreported, self.lost_requests)) = (Some(watch), unreported);
        result
    }

    fn admit_trials(&mut self, trials: &mut Vec<Trial>) -> Result<()> {
        let (vocab_size, context) =
            (self.sampler.config().vocab_size() as u64, self.sampler.config().max_seq_len());
        for (index, length) in (0..).zip(PROMPT_LENGTHS).take(self.sampler.free_slots().max(1)) {
            let prompt: Vec<TokenId> = (0..length.min(context / 2) as u32)
                .map(|at| (random_word(0, at, index) % vocab_size) as TokenId)
                .collect();
            // Drawn rather than greedy, so that the logprobs are far from 0 and show any drift.
            let params = SamplingParams::new().with_seed(42).with_ignore_eos(true).with_logprobs(0);
            let params = match index {
                0 => params.with_max_tokens(CANARY_ROWS),
                _ => params
                    .with_max_tokens(1 + index as usize)
                    .with_top_k(50)
                    .with_top_p(0.9)
                    .with_repetition_penalty(1.1),
            };
            // Long prompts come in two chunks, so that prefill and decoding share a batch.
            let next = 0..prompt.len().min(if index == 0 { usize::MAX } else { 12 });
            trials.push(Trial {
                slot: self.sampler.admit(&params, &prompt)?,
                prompt,
                next,
                output: Vec::new(),
            });
        }
        Ok(())
    }

    fn warm_up(&mut self, watch: &mut Watch, trials: &mut [Trial]) -> Result<(), BoxError> {
        while trials.iter().any(|trial| !trial.next.is_empty()) {
            let mut schedule = Schedule::new();
            for (trial, table) in trials.iter().zip(&watch.tables).filter(|(trial, _)| !trial.next.is_empty())
            {
                schedule.push(Chunk::new(trial.slot, trial.next.clone(), table));
            }
            let requests = self.inputs.build(&schedule, &mut self.sampler, self.whole_kv, false)?;
            let ticket = self.launch(&schedule, requests, &[], |_| ())?;
            let output = self.wait(ticket)?;
            for (trial, output) in
                trials.iter_mut().filter(|trial| !trial.next.is_empty()).zip(output.requests())
            {
                if let Some(outcome) = output.outcome() {
                    let tokens = outcome.corruption().map_or(outcome.tokens(), Err).map_err(explain)?;
                    let logprobs = outcome.logprobs().iter().map(Logprobs::logprob);
                    trial.output.extend(tokens.iter().copied().zip(logprobs));
                }
                let end = if output.end().is_some() {
                    trial.next.end
                } else {
                    trial.prompt.len() + trial.output.len()
                };
                trial.next = trial.next.end..end;
            }
        }
        let Trial { prompt, output, .. } = &trials[0];
        let declared = self.sampler.config().degenerate_tokens().token_ids();
        if output.len() == CANARY_ROWS
            && output.iter().all(|(token, _)| *token == output[0].0 && declared.contains(token))
        {
            return Err(format!("the model produced nothing but token {}", output[0].0).into());
        }
        // The new one shows that decoding still agrees with prefill, and the original that prefill has not changed.
        let fresh = Canary::new(prompt, output, watch.tolerance)?;
        for canary in watch.canary.iter().chain([&fresh]) {
            match canary.judge(&self.score_alone(canary.input(), 0, &watch.tables[0], canary.scored())?) {
                CanaryResult::Passed => {}
                CanaryResult::Failed(reason) => return Err(reason.into()),
                CanaryResult::Inconclusive => return Err("the canary could not be scored".into()),
            }
        }
        watch.canary.get_or_insert(fresh);
        Ok(())
    }

    /// Runs a step of nothing but `tokens`, from position `start`, and scores its last rows against `scored`.
    pub(super) fn score_alone(
        &mut self,
        tokens: &[TokenId],
        start: usize,
        blocks: &[u32],
        scored: &[TokenId],
    ) -> Result<Vec<Score>> {
        let requests = self.inputs.build(&Schedule::new(), &mut self.sampler, self.whole_kv, false)?;
        self.inputs.push_scored(tokens, start, blocks, scored)?;
        let ticket = self.launch(&Schedule::new(), requests, &[], |_| ())?;
        Ok(self.sampler.wait(ticket.ticket)?.scores().collect())
    }
}

/// Why a fault fails warm-up.
pub(super) fn explain(fault: Fault) -> String {
    let advice = match fault {
        Fault::DeadLogits => "; if the output layer has rows of zeros there, declare their ids",
        _ => "",
    };
    format!("{}: {fault}{advice}", fault.code())
}
