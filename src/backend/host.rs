//! A step on the host: requests across threads, and each request's rows in turn.

use parking_lot::Mutex;

use super::Backend;
use super::counters::Counters;
use super::incident::Incident;
use super::plan::{Plan, Span, SpanResult};
use super::row::{RowInput, RowWorker, WantedLogprobs};
use crate::base::pool::Pool;
use crate::base::{Result, TokenId};
use crate::logits::HostRows;
use crate::rules::config::SamplerConfig;
use crate::rules::end::End;
use crate::rules::filters::Filter;
use crate::rules::masks::{Masks, narrow_words};
use crate::rules::params::LogprobsMode;
use crate::rules::request::Request;

pub(crate) struct Host {
    pool: Pool,
    /// One for each thread, so no lock is ever contended.
    workers: Vec<Mutex<Worker>>,
}

/// Aligned, so that two threads' locks never share a cache line.
#[repr(align(128))]
struct Worker {
    sampler: Box<dyn RowWorker>,
    banned: Vec<TokenId>,
}

impl Host {
    pub fn new(backend: Backend, config: &SamplerConfig) -> Result<Self> {
        let pool = Pool::new(config.threads())?;
        let worker = |_| {
            let sampler = backend.row_worker(config.vocab_size())?;
            let banned =
                Vec::with_capacity(2 * crate::base::limits::MAX_STOP_IDS + crate::base::limits::MAX_WORDS);
            Ok(Mutex::new(Worker { sampler, banned }))
        };
        Ok(Self { workers: (0..pool.threads()).map(worker).collect::<Result<_>>()?, pool })
    }

    pub fn counters(&mut self) -> Counters {
        Counters::of_threads(self.workers.iter_mut().map(|worker| worker.get_mut().sampler.path_counts()))
    }

    pub fn reset_counters(&mut self) {
        self.workers.iter_mut().for_each(|worker| worker.get_mut().sampler.reset_path_counts());
    }

    /// Runs `plan`. `requests` and `results` follow the order of its spans; the results of its scored
    /// rows come after.
    pub fn run(
        &mut self,
        config: &SamplerConfig,
        plan: &Plan,
        logits: HostRows<'_>,
        requests: &mut [Box<Request>],
        results: &mut [SpanResult],
    ) {
        let (sampled, scored) = results.split_at_mut(plan.spans.len());
        self.pool.for_each(
            plan.spans.iter().zip(requests).zip(sampled),
            |thread, ((span, request), result)| {
                self.workers[thread].lock().run(config, plan, logits, span, request, result);
            },
        );
        self.pool.for_each(plan.scored.iter().zip(scored), |thread, (&(row, token), result)| {
            let input = RowInput {
                row: logits.row(row, config.vocab_size()),
                nan_policy: config.nan_policy(),
                masks: Masks::default(),
                penalties: None,
                filter: Filter::GREEDY,
                random: 0,
                scored: Some(token),
            };
            result.reset(1, Some(plan.scored_top));
            let logprobs =
                WantedLogprobs { top: plan.scored_top, mode: LogprobsMode::Raw, out: result.next_logprobs() };
            let sampled = self.workers[thread].lock().sampler.sample(&input, Some(logprobs));
            result.record_score(sampled);
        });
    }
}

impl Worker {
    /// Samples the rows of one request for as long as it runs and its drafts come true. Later rows
    /// are never read.
    fn run(
        &mut self,
        config: &SamplerConfig,
        plan: &Plan,
        logits: HostRows<'_>,
        span: &Span,
        request: &mut Request,
        result: &mut SpanResult,
    ) {
        let (top, mode) = (request.state.params.logprobs(), request.state.params.logprobs_mode());
        result.reset(span.rows.len(), top);
        let mut drafts = plan.drafts(span).iter();
        for row in span.rows.clone() {
            if request.state.end.is_some() {
                break;
            }
            let input = RowInput {
                row: logits.row(row, config.vocab_size()),
                nan_policy: config.nan_policy(),
                masks: request.masks(plan.mask(row), config, &mut self.banned),
                penalties: request.penalties.as_ref(),
                filter: request.filter,
                random: request.random_word(),
                scored: None,
            };
            let logprobs = top.map(|top| WantedLogprobs { top, mode, out: result.next_logprobs() });
            let (verdict, token) = self.sampler.sample(&input, logprobs);
            result.record_row(request, config, (verdict, token));
            if config.keep_faulted_rows() && matches!(request.state.end, Some(End::Fault(_))) {
                let row_values = logits.row(row, config.vocab_size()).values().collect();
                result.incident =
                    Incident::new(request, config, row_values, plan.mask(row).map(narrow_words));
            }
            if token.ok() != drafts.next().copied() {
                break;
            }
        }
        result.end = request.state.end;
    }
}
