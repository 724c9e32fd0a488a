//! A step on the host: requests across threads, and each request's rows in turn.

use parking_lot::Mutex;

use super::Backend;
use super::counters::{Counted, Counters};
use super::cpu::Cpu;
use super::incident::Incident;
use super::row::{RowInput, RowWorker, WantedLogprobs};
use super::step::{CheckedStep, Span, SpanResult};
use crate::base::limits::{MAX_STOP_IDS, MAX_WORDS};
use crate::base::pool::Pool;
use crate::base::{Result, TokenId};
use crate::logits::HostRows;
use crate::rules::config::SamplerConfig;
use crate::rules::end::End;
use crate::rules::filters::Filter;
use crate::rules::masks::{Masks, narrow_words};
use crate::rules::params::LogprobsMode;
use crate::rules::request::Request;

/// The threads of a sampler or a top-k.
pub(crate) struct Host {
    pub(super) pool: Pool,
    /// One for each thread, so no lock is ever contended.
    pub(super) workers: Vec<Mutex<Worker>>,
}

/// Aligned, so that two threads' locks never share a cache line.
#[repr(align(128))]
pub(super) struct Worker {
    pub rows: Box<dyn RowWorker>,
    banned: Vec<TokenId>,
}

impl Counted for Host {
    fn counters(&mut self) -> Result<Counters> {
        Ok(Counters::of_threads(self.workers.iter_mut().map(|worker| worker.get_mut().rows.path_counts())))
    }

    fn take_counters(&mut self) -> Result<Counters> {
        let counters = self.counters();
        self.workers.iter_mut().for_each(|worker| worker.get_mut().rows.reset_path_counts());
        counters
    }
}

impl Host {
    /// With memory for rows of `width`.
    pub fn new(backend: Backend, threads: usize, width: usize) -> Result<Self> {
        let pool = Pool::new(threads)?;
        let workers = (0..pool.threads()).map(|_| backend.row_worker(width).map(Worker::new));
        Ok(Self { workers: workers.collect::<Result<_>>()?, pool })
    }

    pub fn single_threaded() -> Self {
        Self { pool: Pool::default(), workers: vec![Worker::new(Box::new(Cpu::new(0)))] }
    }

    /// Samples `step`. `requests` and `results` follow the order of its spans; the results of its scored
    /// rows come after.
    pub fn sample(
        &mut self,
        config: &SamplerConfig,
        step: &CheckedStep,
        logits: HostRows<'_>,
        requests: &mut [Box<Request>],
        results: &mut [SpanResult],
    ) {
        let (sampled, scored) = results.split_at_mut(step.spans.len());
        self.pool.for_each(
            step.spans.iter().zip(requests).zip(sampled),
            |thread, ((span, request), result)| {
                self.workers[thread].lock().sample_span(config, step, logits, span, request, result);
            },
        );
        self.pool.for_each(step.scored.iter().zip(scored), |thread, (&(row, token), result)| {
            let input = RowInput {
                row: logits.row(row, config.vocab_size()),
                nan_policy: config.nan_policy(),
                masks: Masks::default(),
                penalties: None,
                filter: Filter::GREEDY,
                random: 0,
                scored: Some(token),
            };
            result.reset(1, Some(step.scored_top));
            let logprobs =
                WantedLogprobs { top: step.scored_top, mode: LogprobsMode::Raw, out: result.next_logprobs() };
            let sampled = self.workers[thread].lock().rows.sample(&input, Some(logprobs));
            result.record_score(sampled);
        });
    }
}

impl Worker {
    fn new(rows: Box<dyn RowWorker>) -> Mutex<Self> {
        Mutex::new(Self { rows, banned: Vec::with_capacity(2 * MAX_STOP_IDS + MAX_WORDS) })
    }

    /// Samples the rows of one request for as long as it runs and its drafts come true. Later rows
    /// are never read.
    fn sample_span(
        &mut self,
        config: &SamplerConfig,
        step: &CheckedStep,
        logits: HostRows<'_>,
        span: &Span,
        request: &mut Request,
        result: &mut SpanResult,
    ) {
        let (top, mode) = (request.state.params.logprobs(), request.state.params.logprobs_mode());
        result.reset(span.rows.len(), top);
        let mut drafts = step.drafts(span).iter();
        for row in span.rows.clone() {
            if request.state.end.is_some() {
                break;
            }
            let allowed = request.allowed.as_deref();
            let input = RowInput {
                row: logits.row(row, config.vocab_size()),
                nan_policy: config.nan_policy(),
                masks: Masks::new(&request.state, allowed, step.mask(row), config, &mut self.banned),
                penalties: request.penalties.as_ref(),
                filter: request.filter,
                random: request.random_word(),
                scored: None,
            };
            let logprobs = top.map(|top| WantedLogprobs { top, mode, out: result.next_logprobs() });
            let (verdict, token) = self.rows.sample(&input, logprobs);
            result.record_row(request, config, (verdict, token));
            if config.keep_faulted_rows() && matches!(request.state.end, Some(End::Fault(_))) {
                let row_values = logits.row(row, config.vocab_size()).values().collect();
                result.incident =
                    Incident::new(request, config, row_values, step.mask(row).map(narrow_words));
            }
            if token.ok() != drafts.next().copied() {
                break;
            }
        }
        result.end = request.state.end;
    }
}
