//! Runs one scheduled step: forward, sample, results per request, statistics and health. For engines
//! that have their own scheduler. Logits never leave the runner, so nothing above it can sample from
//! a corrupt row.
//!
//! `Counting` is the example in [`model`](crate::model).
//!
//! ```
//! # mod toy { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/src/running/model/doc_example.rs")); }
//! # use toy::Counting;
//! use logitguard::model::{KvLayout, Model};
//! use logitguard::runner::{Chunk, Runner, Schedule};
//! use logitguard::{Sampler, SamplingParams};
//!
//! let mut model = Counting::default();
//! let sampler = Sampler::cpu(model.spec().sampler_config())?;
//! let mut runner = Runner::new(&mut model, sampler, KvLayout::new(4, 16)?)?;
//! let slot = runner.sampler_mut().admit(&SamplingParams::greedy(), &[0, 1, 2])?;
//!
//! // The prompt, then one position at a time, all in block 0.
//! for (positions, token) in [(0..3, 3), (3..4, 4)] {
//!     let mut schedule = Schedule::new();
//!     schedule.push(Chunk::new(slot, positions, &[0]));
//!     let ticket = runner.submit(&schedule)?;
//!     let output = runner.wait(ticket)?;
//!     assert_eq!(output.requests()[0].outcome().unwrap().tokens()?, [token]);
//! }
//! # Ok::<(), logitguard::BoxError>(())
//! ```

mod audit;
mod decoding;
mod drafter;
mod inputs;
mod masks;
mod output;
pub(crate) mod processor;
mod schedule;
mod watch;

use std::time::Instant;

pub use audit::Audit;
pub use masks::MaskRequest;
pub use output::{RequestOutput, RunOutput, RunTicket};
pub use schedule::{Chunk, Schedule};
pub(crate) use watch::CANARY_ROWS;

use super::health::{CanaryResult, Health, HealthConfig};
use super::model::{Batch, KvLayout, Model};
use super::stats::Stats;
use crate::backend::Backend;
use crate::backend::counters::CounterLogger;
use crate::backend::incident::Incident;
use crate::base::{Error, Result, caught, check_range, contained};
use crate::logits::Logits;
use crate::sampling::sampler::{Outcomes, Sampler};
use drafter::Drafter;
use inputs::StepInputs;
use output::Checks;
use processor::LogitsProcessor;
use watch::Watch;

type IncidentHandler = Box<dyn FnMut(&Incident) + Send>;

/// A model, its KV cache and a sampler.
///
/// Admit requests through [`sampler_mut`](Self::sampler_mut), then for each step
/// [`submit`](Self::submit) a [`Schedule`] and [`wait`](Self::wait) for its output.
pub struct Runner<M> {
    model: M,
    drafter: Option<Drafter>,
    sampler: Sampler,
    /// The blocks that schedules may use, and those with the reserved ones.
    kv: KvLayout,
    whole_kv: KvLayout,
    inputs: StepInputs,
    watch: Option<Watch>,
    /// 0 for a batch-invariant model.
    audit_tolerance: f32,
    counter_logger: CounterLogger,
    on_incident: Option<IncidentHandler>,
    /// What steps without an output have to report.
    unreported: Stats,
    /// Requests that such steps have failed.
    lost_requests: u64,
}

impl<M> Drop for Runner<M> {
    fn drop(&mut self) {
        self.counter_logger.shutdown(|| self.sampler.counters());
    }
}

impl<M: Model> Runner<M> {
    /// Has `model` allocate a cache of `kv`. Build the sampler from
    /// [`ModelSpec::sampler_config`](crate::model::ModelSpec::sampler_config). It has no warm-up and
    /// no canary: see [`watched`](Self::watched).
    ///
    /// # Errors
    /// [`Error::Invalid`] if the sampler's vocabulary or context exceeds the model's; [`Error::Usage`] if it is sharded;
    /// [`Error::Model`] if the cache cannot be had; otherwise as [`CounterLogger::from_env`].
    pub fn new(model: M, sampler: Sampler, kv: KvLayout) -> Result<Self> {
        Self::allocating(model, sampler, kv, kv, HealthConfig::new())
    }

    fn allocating(
        mut model: M,
        sampler: Sampler,
        kv: KvLayout,
        whole_kv: KvLayout,
        health: HealthConfig,
    ) -> Result<Self> {
        let (spec, config) = (model.spec(), sampler.config());
        check_range("the sampler's vocab_size", config.vocab_size(), 1..=spec.vocab_size())?;
        check_range("the sampler's max_seq_len", config.max_seq_len(), 1..=spec.max_seq_len())?;
        if sampler.is_sharded() {
            return Err(Error::Usage(
                "a runner needs whole rows: drive a sharded sampler from your own loop",
            ));
        }
        let counter_logger = CounterLogger::from_env()?;
        contained(|| model.allocate_kv(whole_kv)).map_err(Error::Model)?;
        let (inputs, unreported) = Default::default();
        Ok(Self {
            model,
            drafter: None,
            sampler,
            kv,
            whole_kv,
            inputs,
            watch: None,
            audit_tolerance: if spec.is_batch_invariant() { 0.0 } else { health.audit_tolerance() },
            counter_logger,
            on_incident: None,
            unreported,
            lost_requests: 0,
        })
    }

    /// Replaces the logger of the top-k counters, which runs between steps and when the runner is
    /// dropped. The default is [`CounterLogger::from_env`].
    pub fn set_counter_logger(&mut self, logger: CounterLogger) {
        self.counter_logger = logger;
    }

    /// Gives the runner a smaller model that guesses tokens for the chunks that
    /// [ask for it](Chunk::with_drafter_tokens). Call this before the first step: the drafter allocates a KV cache of
    /// the model's layout, and sees every chunk.
    ///
    /// No guess changes a token. More come true under [`DrawMethod::Gumbel`](crate::DrawMethod::Gumbel). A corrupt
    /// row or an error of the drafter costs only guesses, and is counted in [`Stats`].
    ///
    /// # Errors
    /// [`Error::Invalid`] if its vocabulary has another size than the model's; [`Error::Model`] if the cache cannot
    /// be had.
    pub fn set_drafter(&mut self, mut drafter: impl Model + Send + 'static) -> Result<()> {
        let (size, expected) = (drafter.spec().vocab_size(), self.model.spec().vocab_size());
        if size != expected {
            return Err(Error::invalid(
                "the drafter's vocab_size",
                size,
                format_args!("the model's, {expected}"),
            ));
        }
        contained(|| drafter.allocate_kv(self.kv)).map_err(Error::Model)?;
        self.drafter = Some(Drafter::new(Box::new(drafter)));
        Ok(())
    }

    /// Calls `handle` with each faulted row and failed audit, for instance to save it with a `FlightRecorder`.
    ///
    /// # Errors
    /// [`Error::Usage`] unless the sampler [keeps](crate::SamplerConfig::keep_faulted_rows) those rows.
    pub fn on_incident(&mut self, handle: impl FnMut(&Incident) + Send + 'static) -> Result<()> {
        if !self.sampler.config().keep_faulted_rows() {
            return Err(Error::Usage("incidents need a sampler with keep_faulted_rows"));
        }
        self.on_incident = Some(Box::new(handle));
        Ok(())
    }

    getters! {
        /// The model.
        ref model: &M;
        /// The sampler.
        ref sampler: &Sampler;
    }

    /// The sampler, to admit, fork, edit and release requests.
    pub fn sampler_mut(&mut self) -> &mut Sampler {
        &mut self.sampler
    }

    /// The part of the KV cache that schedules may use.
    pub fn kv_layout(&self) -> KvLayout {
        self.kv
    }

    /// Runs the model on `schedule`, and samples. A request that has ended is left out of both.
    ///
    /// On CUDA it first waits for the unread steps of the schedule's requests, unless the model
    /// [takes their tokens from the device](Model::takes_device_tokens).
    ///
    /// # Errors
    /// [`Error::StaleSlot`], [`Error::Invalid`] or [`Error::Shape`] for a chunk that does not fit its
    /// request; [`Error::Usage`] for one that needs a grammar mask; [`Error::Unhealthy`].
    /// [`Error::Model`] if the model fails, panics or returns the wrong shape: no history has then
    /// changed, but the cache entries of the scheduled positions are unspecified.
    pub fn submit(&mut self, schedule: &Schedule) -> Result<RunTicket> {
        if schedule.chunks().any(|chunk| chunk.masked) {
            return Err(Error::Usage("a chunk has a grammar: use submit_masked"));
        }
        self.submit_masked(schedule, |_| ())
    }

    /// As [`submit`](Self::submit), and calls `fill` for each chunk that samples under a grammar.
    /// The forward pass is queued first, so only sampling waits for the masks.
    ///
    /// # Errors
    /// As [`submit`](Self::submit).
    pub fn submit_masked(
        &mut self,
        schedule: &Schedule,
        fill: impl FnMut(MaskRequest<'_>),
    ) -> Result<RunTicket> {
        self.submit_with(schedule, &[], fill)
    }

    /// `processors` has an entry for each chunk, or none at all.
    pub(crate) fn submit_with(
        &mut self,
        schedule: &Schedule,
        processors: &[Option<LogitsProcessor>],
        fill: impl FnMut(MaskRequest<'_>),
    ) -> Result<RunTicket> {
        if let Health::Unhealthy(reason) = self.health() {
            return Err(Error::Unhealthy(reason.clone()));
        }
        self.counter_logger.poll(|| self.sampler.counters());
        let drafted = self
            .drafter
            .as_mut()
            .map(|it| it.extend(schedule, &mut self.sampler, self.kv, &mut self.unreported));
        let (given, schedule) = (schedule, drafted.as_ref().unwrap_or(schedule));
        let device_tokens = caught(|| self.model.takes_device_tokens()).map_err(Error::Model)?;
        let requests = self.inputs.build(schedule, &mut self.sampler, self.kv, device_tokens)?;
        let checks = self.push_checks(given)?;
        let with_canary = checks.with_canary;
        let ticket =
            self.launch(schedule, requests, processors, fill).map(|ticket| RunTicket { checks, ..ticket });
        ticket.inspect_err(|error| self.report_failed_step(error, !given.is_empty(), with_canary))
    }

    /// Adds the audits, and any canary that is due, after every request.
    fn push_checks(&mut self, schedule: &Schedule) -> Result<Checks> {
        let mut checks = Checks::default();
        for (chunk, blocks) in schedule.audits() {
            self.inputs.push_audit(chunk, blocks, self.sampler.config(), self.kv)?;
            checks.audits.push(chunk.clone());
        }
        checks.decoding =
            self.push_decoding_canary(schedule).inspect_err(|_| self.give_up_decoding_canary())?;
        let has_room = self.inputs.rows() + CANARY_ROWS <= self.max_rows();
        if let Some(Watch { monitor, canary: Some(canary), tables, .. }) = &mut self.watch
            && has_room
            && monitor.start_canary()
        {
            self.inputs.push_scored(canary.input(), 0, &tables[0], canary.scored())?;
            checks.with_canary = true;
        }
        Ok(checks)
    }

    /// The most rows of logits in a step.
    pub(crate) fn max_rows(&self) -> usize {
        if self.sampler.backend() == Backend::Cuda { self.sampler.config().max_rows() } else { usize::MAX }
    }

    /// Runs the step whose inputs have been built from `schedule`.
    fn launch(
        &mut self,
        schedule: &Schedule,
        mut requests: Vec<RequestOutput>,
        processors: &[Option<LogitsProcessor>],
        fill: impl FnMut(MaskRequest<'_>),
    ) -> Result<RunTicket> {
        let started = Instant::now();
        let (model, vocab_size) = (&mut self.model, self.sampler.config().vocab_size());
        #[cfg(feature = "cuda")]
        let logits =
            self.inputs.batch.with_tokens_of(&self.sampler, |batch| forward(model, batch, vocab_size))?;
        #[cfg(not(feature = "cuda"))]
        let logits = forward(model, &self.inputs.batch, vocab_size)?;
        let forward_time = started.elapsed();
        self.inputs.fill_masks(schedule, &mut self.sampler, fill)?;
        self.inputs.process(schedule, processors, logits, &mut self.sampler, &mut requests)?;
        let (started, processed) = (Instant::now(), self.inputs.processed.logits(logits.rows(), vocab_size)?);
        let ticket = self.sampler.submit_rows(logits, processed, self.inputs.step())?;
        Ok(RunTicket {
            ticket,
            requests,
            forward_time,
            sample_time: started.elapsed(),
            checks: Checks::default(),
        })
    }

    /// Waits for a step, and updates the health with what it shows.
    ///
    /// # Errors
    /// As [`Sampler::wait`].
    pub fn wait(&mut self, ticket: RunTicket) -> Result<RunOutput> {
        let RunTicket { ticket, mut requests, forward_time, sample_time, checks } = ticket;
        let has_work = !requests.is_empty() || !checks.audits.is_empty();
        let started = Instant::now();
        let outcomes: Outcomes = self.sampler.wait(ticket).inspect_err(|error| {
            self.lost_requests += requests.iter().filter(|it| self.sampler.take_lost(it.slot)).count() as u64;
            self.report_failed_step(error, has_work, checks.with_canary);
        })?;
        let mut stats = self.take_unreported();
        if has_work {
            stats.steps = 1;
            stats.forward.record(forward_time);
            stats.sample.record(sample_time + started.elapsed());
        }
        let (mut scores, mut outcomes) = (outcomes.scores(), outcomes.peekable());
        for request in &mut requests {
            request.outcome = outcomes.next_if(|outcome| outcome.slot() == request.slot);
            request.prompt_scores.extend(scores.by_ref().take(request.scored));
            self.take_note(request, &mut stats);
            // A request that was queued behind its own end reads as if it had been left out.
            if let Some(repeat) = request.outcome.take_if(|outcome| outcome.repeats_end()) {
                request.earlier_end = repeat.end();
            }
        }
        let mut audits = Vec::new();
        for chunk in &checks.audits {
            audits.push(chunk.judge(&mut scores, self.audit_tolerance));
            self.note_audit(chunk, audits[audits.len() - 1], &mut stats);
        }
        let decoded =
            checks.decoding.as_ref().map(|(_, chunk)| chunk.judge(&mut scores, self.audit_tolerance));
        if checks.with_canary {
            self.note_canary(&Vec::from_iter(scores), !has_work, &mut stats);
        }
        if let Some((part, verdict)) = checks.decoding.zip(decoded) {
            self.note_decoding_canary(part, verdict, &mut stats);
        }
        Ok(RunOutput {
            requests,
            audits,
            row_stats: stats,
            lost_requests: std::mem::take(&mut self.lost_requests),
        })
    }

    /// Passes what a step did to a request on to the statistics, the monitor and the incident handler.
    fn take_note(&mut self, request: &RequestOutput, stats: &mut Stats) {
        let mut monitor = self.watch.as_mut().map(|watch| &mut watch.monitor);
        for score in &request.prompt_scores {
            stats.record_score(score);
            monitor.iter_mut().for_each(|monitor| monitor.report_score(score));
        }
        let Some(outcome) = &request.outcome else { return };
        stats.record_rows(outcome);
        stats.drafts_proposed += if outcome.repeats_end() { 0 } else { request.drafts as u64 };
        stats.drafts_accepted += outcome.rows_judged().saturating_sub(1) as u64;
        monitor.iter_mut().for_each(|monitor| monitor.report_outcome(outcome));
        outcome.incident().into_iter().for_each(|incident| self.hand_over(incident));
    }

    fn hand_over(&mut self, incident: &Incident) {
        if let Some(handle) = &mut self.on_incident
            && let Err(error) = caught(|| handle(incident))
        {
            tracing::warn!(target: "logitguard::runner", "the incident handler failed: {error}");
        }
    }

    /// Notes an error on the way into a step, or out of it.
    pub(crate) fn report_failed_step(&mut self, error: &Error, with_requests: bool, with_canary: bool) {
        self.unreported.device_faults += u64::from(with_requests && matches!(error, Error::Device { .. }));
        if with_canary {
            self.unreported.record_canary(&CanaryResult::Inconclusive);
        }
        self.give_up_decoding_canary();
        if matches!(error, Error::Model(_) | Error::Device { .. }) {
            self.report_trouble(error, with_requests);
        }
    }

    /// Raises suspicion, if the runner watches its health.
    pub(crate) fn report_trouble(&mut self, reason: impl std::fmt::Display, with_requests: bool) {
        let Some(Watch { monitor, .. }) = &mut self.watch else { return };
        monitor.report_trouble(reason);
        // A canary that fails alone must not call for another, or an idle engine would never rest.
        if !with_requests {
            monitor.withdraw_demand();
        }
    }

    pub(crate) fn take_unreported(&mut self) -> Stats {
        std::mem::take(&mut self.unreported)
    }
}

fn forward<'m>(model: &'m mut impl Model, batch: &Batch, vocab_size: usize) -> Result<Logits<'m>> {
    if batch.token_ids().is_empty() {
        return Logits::new::<f32>(&[], vocab_size);
    }
    contained(move || {
        let logits = model.forward(batch)?;
        logits.check(batch.logit_rows(), vocab_size)?;
        Ok(logits)
    })
    .map_err(Error::Model)
}

impl<M> std::fmt::Debug for Runner<M> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Runner").field("sampler", &self.sampler).field("kv", &self.kv).finish_non_exhaustive()
    }
}
