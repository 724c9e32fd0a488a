//! A small continuous-batching engine: requests in, streamed text and guarded results out.
//!
//! It starts no thread. Call [`Engine::step`] in a loop to stream, or [`Engine::wait`] for a result.
//!
//! `Counting` is the example in [`model`](crate::model).
//!
//! ```
//! # mod toy { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/src/running/model/doc_example.rs")); }
//! # use toy::Counting;
//! use logitguard::SamplingParams;
//! use logitguard::engine::{Engine, EngineConfig, Event, Request};
//!
//! let mut engine = Engine::new(Counting::default(), EngineConfig::new())?;
//! let handle = engine.submit(Request::new([3, 4], SamplingParams::greedy()))?;
//! let mut streamed = Vec::new();
//! while engine.has_work() {
//!     for event in engine.step() {
//!         if let Event::Delta(delta) = event {
//!             streamed.extend(delta.token_ids);
//!         }
//!     }
//! }
//! // Only the result says whether what was streamed is an answer.
//! assert_eq!(engine.wait(&handle)?.choices[0].token_ids, [5, 6, 7]);
//! assert_eq!(streamed, [5, 6, 7]);
//! # Ok::<(), logitguard::BoxError>(())
//! ```

mod audits;
mod blocks;
mod config;
mod grammar;
mod health;
mod lookup;
mod request;
mod result;
mod scheduler;
mod sequence;
mod step;
mod stream;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

pub use crate::running::runner::processor::{History, LogitsProcessor};
pub use config::EngineConfig;
pub use grammar::Grammar;
pub use request::Request;
pub use result::{Choice, Completion, Delta, Event, RequestError, RequestHandle, RequestId};

use crate::backend::Backend;
use crate::backend::logprobs::Logprobs;
use crate::base::limits::{MAX_CHOICES, MAX_DRAFT_TOKENS, MAX_SLOTS};
use crate::base::{Error, Result, TokenId, check_range, contained, unique};
use crate::rules::params::SamplingParams;
use crate::rules::state::RequestState;
use crate::running::health::Health;
use crate::running::model::Model;
use crate::running::runner::{CANARY_ROWS, Runner, Schedule};
use crate::running::stats::Stats;
use crate::sampling::sampler::Sampler;
use grammar::Constraint;
use lookup::Lookup;
use scheduler::Scheduler;
use sequence::{Sequence, SequenceId};
use step::QueuedStep;
use stream::Stream;

/// Runs many requests on one model. Each ends exactly once: completed, failed or cancelled.
pub struct Engine<M> {
    runner: Runner<M>,
    scheduler: Scheduler,
    schedule: Schedule,
    requests: BTreeMap<RequestId, Open>,
    /// Under overlap, the step whose results have yet to be read.
    in_flight: Option<QueuedStep>,
    events: Vec<Event>,
    /// The statistics of all earlier steps, of the last one, and of what has happened since.
    total_stats: Stats,
    last_stats: Stats,
    stats: Stats,
}

/// A request that has not ended.
struct Open {
    handle: RequestHandle,
    prompt: Vec<TokenId>,
    seed: u64,
    n: usize,
    submitted: Instant,
    has_token: bool,
    corrupted: bool,
    /// How many of the best tokens each of `prompt_logprobs` lists.
    prompt_top: usize,
    prompt_logprobs: Vec<Logprobs>,
    finished: BTreeMap<usize, Choice>,
    /// How its sequences began, if they are to be audited, and whether its answer waits for that.
    audited: Option<Arc<RequestState>>,
    verify: bool,
}

impl Drop for Open {
    /// Leaves no handle without a result when the engine goes.
    fn drop(&mut self) {
        self.handle.result.get_or_init(|| Err(RequestError::Cancelled));
    }
}

impl<M: Model> Engine<M> {
    /// An engine that samples on one CPU thread, and fails requests whose rows are corrupt.
    ///
    /// # Errors
    /// As [`with_sampler`](Self::with_sampler).
    pub fn new(model: M, config: EngineConfig) -> Result<Self> {
        config.kv_layout()?;
        let sampler = Sampler::cpu(model.spec().sampler_config().with_max_slots(config.max_batch()))?;
        Self::with_sampler(model, sampler, config)
    }

    /// An engine with a sampler of your own, built from
    /// [`ModelSpec::sampler_config`](crate::model::ModelSpec::sampler_config).
    ///
    /// # Errors
    /// [`Error::Invalid`] for a setting out of range; [`Error::SlotsFull`]; otherwise as
    /// [`Runner::watched`], which warms up.
    pub fn with_sampler(model: M, sampler: Sampler, config: EngineConfig) -> Result<Self> {
        let kv = config.kv_layout()?;
        if sampler.free_slots() == 0 {
            return Err(Error::SlotsFull { max_slots: sampler.config().max_slots() });
        }
        if sampler.backend() == Backend::Cuda {
            let sequences = config.max_batch().min(sampler.free_slots());
            let rows = config.max_batch_tokens().min(sequences * (1 + config.draft_tokens()))
                + config.health().map_or(0, |_| CANARY_ROWS);
            check_range("the sampler's max_rows", sampler.config().max_rows(), rows..=MAX_SLOTS)?;
        }
        let mut runner = match config.health() {
            Some(health) => Runner::watched(model, sampler, kv, health)?,
            None => Runner::new(model, sampler, kv)?,
        };
        if config.health().is_some() {
            runner.record_decoding_canary(config.max_batch_tokens())?;
        }
        Ok(Self {
            runner,
            scheduler: Scheduler::new(config, kv),
            schedule: Schedule::new(),
            requests: BTreeMap::new(),
            in_flight: None,
            events: Vec::new(),
            total_stats: Stats::default(),
            last_stats: Stats::default(),
            stats: Stats::default(),
        })
    }

    /// Has a smaller model guess up to [`draft_tokens`](EngineConfig::draft_tokens) tokens a step, in place of prompt
    /// lookup. See [`Runner::set_drafter`].
    ///
    /// # Errors
    /// [`Error::Invalid`] if `draft_tokens` is 0; [`Error::Usage`] while a request is open; otherwise as that.
    pub fn set_drafter(&mut self, drafter: impl Model + Send + 'static) -> Result<()> {
        check_range("draft_tokens", self.scheduler.config().draft_tokens(), 1..=MAX_DRAFT_TOKENS)?;
        if !self.requests.is_empty() {
            return Err(Error::Usage(
                "a drafter must see every request from its start: set it while none is open",
            ));
        }
        self.runner.set_drafter(drafter)?;
        self.scheduler.has_drafter = true;
        Ok(())
    }

    /// Checks a request and queues it. A sequence that would outgrow the whole KV cache ends there
    /// with [`Finish::Length`](crate::Finish::Length).
    ///
    /// # Errors
    /// [`Error::Invalid`] for a bad parameter or option, or a prompt that is empty or fills the KV
    /// cache; [`Error::PromptTooLong`]; [`Error::Unhealthy`].
    pub fn submit(&mut self, mut request: Request) -> Result<RequestHandle> {
        let (sampling, config) = (self.runner.sampler().config(), self.scheduler.config());
        let (n, prompt_len, kv_tokens) =
            (request.n(), request.prompt.len(), self.runner.kv_layout().tokens());
        if let Health::Unhealthy(reason) = self.health() {
            return Err(Error::Unhealthy(reason.clone()));
        }
        let prompt_logprobs = request.prompt_logprobs();
        check_range("prompt_logprobs", prompt_logprobs.unwrap_or(0), 0..=sampling.max_logprobs())?;
        let rows = config.max_batch_tokens() + CANARY_ROWS;
        if prompt_logprobs.is_some()
            && self.runner.sampler().backend() == Backend::Cuda
            && sampling.max_rows() < rows
        {
            let expected = format_args!("none, unless the sampler's max_rows is at least {rows}");
            return Err(Error::invalid("prompt_logprobs", "a request for them", expected));
        }
        if request.prompt_only() {
            // One token is drawn, since that is how a sequence ends, and the stream hides it.
            request.params = SamplingParams::greedy().with_max_tokens(1).with_seed(request.params.seed());
            (request.grammar, request.processor) = (None, None);
        }
        if let Some(vocabulary) = &config.vocabulary {
            request.params = vocabulary.resolve_breakers(request.params, sampling.vocab_size())?;
        }
        request.params.validate(sampling)?;
        if let Some(name) = request.params.forces_tokens().filter(|_| request.grammar.is_some()) {
            let expected = "none beside a grammar, which a forced token would overrule";
            return Err(Error::invalid(name, "a value", expected));
        }
        sampling.check_prompt(&request.prompt)?;
        check_range("n", n, 1..=MAX_CHOICES)?;
        if !(1..kv_tokens).contains(&prompt_len) {
            let expected = format_args!("at least 1, and fewer than the {kv_tokens} that the KV cache holds");
            return Err(Error::invalid("prompt", format_args!("{prompt_len} tokens"), expected));
        }
        let mut stream = Stream::new(&request, config.vocabulary.as_ref(), sampling)?;
        let mut grammars = Vec::new();
        if let Some(grammar) = request.grammar.take() {
            grammars = contained(|| Ok((1..n).map(|_| grammar.fork()).collect()))
                .map_err(|error| Error::invalid("grammar", error, "one that can be forked"))?;
            grammars.push(grammar);
        }

        let room = sampling.max_seq_len().min(kv_tokens) - prompt_len;
        let max_tokens = request.params.max_tokens().map_or(room, |asked| asked.min(room));
        let min_tokens = request.params.min_tokens().min(max_tokens);
        let (verify, verify_share) = (request.verify() || config.verify(), config.verify_share());
        let params = request.params.with_max_tokens(max_tokens).with_min_tokens(min_tokens);
        let state = Arc::new(RequestState::new(params, &request.prompt));
        let lookup = (config.draft_tokens() > 0 && !self.scheduler.has_drafter).then(|| {
            let mut lookup = Lookup::default();
            lookup.extend(&request.prompt);
            Arc::new(lookup)
        });

        let is_audited = verify || self.scheduler.audits.picks(verify_share);
        stream.witnesses = is_audited.then(Vec::new);
        let handle =
            RequestHandle { id: RequestId(unique()), result: Arc::default(), nan_count: Arc::default() };
        for index in 0..n {
            let sequence = Sequence {
                stream: stream.clone(),
                constraint: grammars.pop().map(Constraint::new),
                processor: request.processor.clone(),
                lookup: lookup.clone(),
                prompt_len,
                scoring: prompt_logprobs.filter(|_| index == 0).map(|top| (1, top)),
                max_len: prompt_len + max_tokens,
                rows_in_flight: 0,
                begun: false,
            };
            let id = SequenceId { request: handle.id, index };
            self.scheduler.add(id, sequence, Arc::clone(&state));
        }
        let open = Open {
            handle: handle.clone(),
            prompt: request.prompt,
            seed: state.seed(),
            n,
            submitted: Instant::now(),
            has_token: false,
            corrupted: false,
            prompt_top: prompt_logprobs.unwrap_or(0),
            prompt_logprobs: Vec::new(),
            finished: BTreeMap::new(),
            audited: is_audited.then_some(state),
            verify,
        };
        self.requests.insert(handle.id, open);
        Ok(handle)
    }

    /// Ends a request in whatever state it is, and frees what it holds. Returns false if it had
    /// already ended.
    pub fn cancel(&mut self, id: RequestId) -> bool {
        self.fail(id, RequestError::Cancelled)
    }

    /// Runs steps until the request has ended. Their events are dropped; every result stays in its
    /// handle.
    ///
    /// # Errors
    /// Why the request has no answer. Every later wait gives the same error.
    pub fn wait<'h>(&mut self, handle: &'h RequestHandle) -> Result<&'h Completion, RequestError> {
        while self.requests.contains_key(&handle.id) {
            self.step();
        }
        handle.result().unwrap_or(Err(RequestError::Foreign))
    }

    /// Whether [`step`](Self::step) has anything to run or to report. That includes audits, and a canary that is
    /// under way or that a fault has called for. An idle engine should also be stepped after [`next_canary_in`](Self::next_canary_in).
    pub fn has_work(&self) -> bool {
        !self.requests.is_empty()
            || !self.events.is_empty()
            || self.in_flight.is_some()
            || self.open_audits() > 0
            || self.runner.canary_blocks() > 0
            || self.runner.health_monitor().is_some_and(|monitor| monitor.is_canary_urgent())
    }

    /// Requests that have not ended.
    pub fn open_requests(&self) -> usize {
        self.requests.len()
    }

    /// Finished sequences whose audit has no verdict yet.
    pub fn open_audits(&self) -> usize {
        self.scheduler.audits.len()
    }

    /// KV blocks that no sequence, audit or canary holds.
    pub fn free_blocks(&self) -> usize {
        self.scheduler.blocks.free()
    }

    /// The runner, and through it the model and the sampler.
    pub fn runner(&self) -> &Runner<M> {
        &self.runner
    }

    /// As [`Runner::set_counter_logger`].
    pub fn set_counter_logger(&mut self, logger: crate::backend::counters::CounterLogger) {
        self.runner.set_counter_logger(logger);
    }

    /// Totals so far.
    pub fn stats(&self) -> Stats {
        let mut total = self.total_stats;
        total += &self.stats;
        total
    }

    /// The statistics of the last call of [`step`](Self::step). It has [published](Stats::publish) them.
    pub fn last_step_stats(&self) -> Stats {
        self.last_stats
    }

    fn fail(&mut self, id: RequestId, error: RequestError) -> bool {
        let Some(open) = self.requests.remove(&id) else { return false };
        self.scheduler.remove_request(id, self.runner.sampler_mut());
        match &error {
            RequestError::Cancelled => self.stats.cancelled_requests += 1,
            RequestError::Fault(fault) => self.stats.record_failure(Some(*fault)),
            _ => self.stats.record_failure(None),
        }
        if error != RequestError::Cancelled {
            tracing::warn!(target: "logitguard::engine", request = id.0, code = error.code(), "a request failed: {error}");
        }
        open.handle.result.get_or_init(|| Err(error.clone()));
        self.events.push(Event::Failed(id, error));
        true
    }

    fn finish(&mut self, id: SequenceId, choice: Choice) {
        let Some(open) = self.requests.get_mut(&id.request) else { return };
        self.stats.record_finish(choice.finish);
        open.finished.insert(id.index, choice);
        if open.finished.len() == open.n {
            let choices = std::mem::take(&mut open.finished).into_values().collect();
            let completion = Completion {
                prompt_token_ids: std::mem::take(&mut open.prompt),
                prompt_logprobs: std::mem::take(&mut open.prompt_logprobs),
                seed: open.seed,
                choices,
            };
            self.stats.request.record(open.submitted.elapsed());
            open.handle.result.get_or_init(|| Ok(completion));
            self.requests.remove(&id.request);
            self.events.push(Event::Completed(id.request));
        }
    }
}

impl<M> std::fmt::Debug for Engine<M> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Engine")
            .field("open_requests", &self.requests.len())
            .field("stats", &self.total_stats)
            .finish_non_exhaustive()
    }
}
