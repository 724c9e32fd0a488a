//! A step on the host: requests across threads, and each request's rows in turn.

use parking_lot::Mutex;

use super::counters::{Counted, Counters};
use super::cpu::Cpu;
use super::incident::{FaultedRow, Incident};
use super::row::{RowInput, RowWorker, Verdict};
use super::step::{CheckedStep, Span, SpanResult};
use super::{Backend, forced, row_checks};
use crate::base::limits::{MAX_STOP_IDS, MAX_WORDS};
use crate::base::pool::Pool;
use crate::base::{Result, TokenId, caught};
use crate::logits::HostRows;
use crate::rules::config::SamplerConfig;
use crate::rules::end::{End, Fault};
use crate::rules::masks::{Masks, narrow_words};
use crate::rules::repeats::RepeatFinder;
use crate::rules::request::Request;
use crate::rules::wanted::Wanted;

/// The rows of a launch.
#[derive(Clone, Copy)]
pub(crate) struct StepRows<'a> {
    pub raw: HostRows<'a>,
    pub processed: Option<HostRows<'a>>,
}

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
    pub banned: Vec<TokenId>,
    pub repeats: RepeatFinder,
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
        logits: StepRows<'_>,
        requests: &mut [Box<Request>],
        results: &mut [SpanResult],
    ) {
        self.sample_some(config, step, logits, (requests, results), |_| true);
    }

    /// The same for only the spans whose first row is `chosen`, and the scored rows that are.
    pub(super) fn sample_some(
        &mut self,
        config: &SamplerConfig,
        step: &CheckedStep,
        logits: StepRows<'_>,
        (requests, results): (&mut [Box<Request>], &mut [SpanResult]),
        chosen: impl Fn(usize) -> bool + Sync,
    ) {
        let (sampled, scored) = results.split_at_mut(step.spans.len());
        self.pool.for_each(
            step.spans.iter().zip(requests).zip(sampled).filter(|((span, _), _)| chosen(span.rows.start)),
            |thread, ((span, request), result)| {
                let (mut worker, tokens) = (self.workers[thread].lock(), request.state.tokens.len());
                if !worker.survives(|worker| worker.sample_span(config, step, logits, span, request, result))
                {
                    request.fail_after_panic(tokens, config);
                    result.fail_after_panic();
                }
            },
        );
        self.pool.for_each(
            step.scored.iter().zip(scored).filter(|((row, _), _)| chosen(*row)),
            |thread, (&(row, token), result)| {
                let row = RowInput::greedy(logits.raw.row(row, config.vocab_size()), config.nan_policy());
                let input = RowInput { scored: Some(token), wanted: Wanted::score(step.scored_top), ..row };
                result.reset(1, &input.wanted);
                let mut sampled = (Verdict::default(), Err(Fault::Internal));
                self.workers[thread]
                    .lock()
                    .survives(|worker| sampled = worker.rows.sample(&input, result.next_outputs()));
                result.record_score(row_checks::judge(sampled, row.row, None, step, config));
            },
        );
    }
}

impl Worker {
    fn new(rows: Box<dyn RowWorker>) -> Mutex<Self> {
        let banned = Vec::with_capacity(2 * MAX_STOP_IDS + MAX_WORDS);
        Mutex::new(Self { rows, banned, repeats: RepeatFinder::new() })
    }

    /// Runs `work`, and says whether it got through without a panic. A panic must harm only the request
    /// at hand, so the scratch memory that it may have left half written is replaced.
    fn survives(&mut self, work: impl FnOnce(&mut Self)) -> bool {
        let Err(panic) = caught(|| work(self)) else { return true };
        self.rows.renew();
        self.repeats = RepeatFinder::default();
        tracing::error!(target: "logitguard::sampler", "sampling a row failed: {panic}");
        false
    }

    /// Samples the rows of one request for as long as it runs and its drafts come true. Later rows
    /// are never read.
    fn sample_span(
        &mut self,
        config: &SamplerConfig,
        step: &CheckedStep,
        logits: StepRows<'_>,
        span: &Span,
        request: &mut Request,
        result: &mut SpanResult,
    ) {
        result.reset(span.rows.len(), &Wanted::new(&request.state.params, config));
        let mut drafts = step.drafts(span).iter();
        for row in span.rows.clone() {
            if request.state.end.is_some() {
                break;
            }
            let (allowed, raw) = (request.allowed.as_deref(), logits.raw.row(row, config.vocab_size()));
            let processed = logits.processed.filter(|_| !step.is_plain(row));
            let processed = processed.map(|rows| rows.row(row, config.vocab_size()));
            let (edits, redraws) = (&step.edits.edits[step.edits.range(row)], step.redraws(row));
            let (state, filter) = (&request.state, request.current_filter());
            let input = RowInput {
                row: processed.unwrap_or(raw),
                raw: processed.and(Some(raw)),
                nan_policy: config.nan_policy(),
                masks: Masks::new(state, allowed, step.mask(row), config, &mut self.banned),
                penalties: request.penalties.as_deref(),
                edits: request.repeats.as_ref().map_or(edits, |repeats| {
                    self.repeats.edits(repeats, &state.params, &state.tokens, edits)
                }),
                filter,
                random: request.random_word(redraws),
                coin: if filter.chain.is_empty() { 0 } else { request.coin() },
                scored: None,
                wanted: Wanted::new(&state.params, config),
            };
            let sampled = match request.forced(config) {
                None => self.rows.sample(&input, result.next_outputs()),
                Some(token) => forced::sample(&mut *self.rows, &input, token, result.next_outputs()),
            };
            let judged = row_checks::judge(sampled, raw, Some(request), step, config);
            let token = judged.token;
            result.record_row(request, config, judged);
            if config.keep_faulted_rows() && matches!(request.state.end, Some(End::Fault(_))) {
                let faulted = FaultedRow {
                    raw: raw.values().collect(),
                    processed: processed.map(|row| row.values().collect()),
                    grammar_mask: step
                        .mask(row)
                        .map(|set| narrow_words(set)[..config.vocab_size().div_ceil(32)].to_vec()),
                    edits: edits.to_vec(),
                    redraws,
                };
                result.incident = Incident::new(request, config, faulted);
            }
            if token.ok() != drafts.next().copied() {
                break;
            }
        }
        result.end = request.state.end;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::picks::TopKParams;
    use crate::backend::row::{Outputs, Sampled};
    use crate::logits::{Logits, Row};
    use crate::rules::params::SamplingParams;
    use crate::rules::state::RequestState;

    /// Panics at a row that begins with 13.
    struct Buggy(Cpu);

    impl RowWorker for Buggy {
        fn sample(&mut self, input: &RowInput<'_>, out: Outputs<'_>) -> Sampled {
            assert_ne!(input.row.get(0), 13.0);
            self.0.sample(input, out)
        }

        fn top_k(&mut self, row: Row<'_>, params: &TopKParams, indices: &mut [i32]) -> usize {
            self.0.top_k(row, params, indices)
        }

        fn count_nans(&mut self, row: Row<'_>) -> usize {
            self.0.count_nans(row)
        }
    }

    #[test]
    fn a_panic_fails_only_the_request_or_score_at_hand() {
        let config = SamplerConfig::new(2);
        let mut host = Host::new(Backend::Cpu, 2, 2).unwrap();
        host.workers.fill_with(|| Worker::new(Box::new(Buggy(Cpu::new(2)))));
        // The first request's draft comes true before its second row panics.
        let rows = [0.0, 1.0, 13.0, 0.0, 0.0, 1.0, 13.0, 0.0];
        let spans =
            vec![Span { slot: 0, rows: 0..2, first_draft: 0 }, Span { slot: 1, rows: 2..3, first_draft: 1 }];
        let step =
            CheckedStep { rows: 4, spans, drafts: vec![1], scored: vec![(3, 0)], ..Default::default() };
        let state = RequestState::new(SamplingParams::greedy().with_presence_penalty(0.5), &[0]);
        let mut requests = [(); 2].map(|()| Box::new(Request::new(state.clone(), &config).unwrap()));
        let mut results: [SpanResult; 3] = Default::default();
        host.sample(
            &config,
            &step,
            StepRows { raw: Logits::new(&rows, 2).unwrap().on_host().unwrap(), processed: None },
            &mut requests,
            &mut results,
        );

        let failed = Some(End::Fault(Fault::Internal));
        assert_eq!(
            results.each_ref().map(|it| (&it.tokens[..], it.end)),
            [(&[][..], failed), (&[1], None), (&[], failed)]
        );
        assert_eq!(
            requests.each_ref().map(|it| (it.state.output(), it.state.end)),
            [(&[][..], failed), (&[1], None)]
        );
        assert!(requests[0].penalties.as_ref().unwrap().find(1).is_none());
    }
}
