//! A sharded step on the host: takes all rows through each [stage](super::stages), with an exchange in between.
//!
//! No request changes before the last exchange, so a step that fails can be sent again.

use parking_lot::Mutex;

use super::Communicator;
use super::adjust::adjust;
use super::digest::Digest;
use super::layout::{Layout, exchange_failed};
use super::plan::{ExchangePlan, PICK_WORDS, Route, SUM_WORDS, Way};
use super::stages::{Context, Task};
use crate::backend::cpu::Cpu;
use crate::backend::host::{Host, StepRows};
use crate::backend::row::{Judged, Outputs};
use crate::backend::row_checks::{Flaw, is_stale};
use crate::backend::step::{CheckedStep, Span, SpanResult};
use crate::backend::{forced, row_checks};
use crate::base::{Error, Result, TokenId, contained, in_default_mode};
use crate::logits::{HostRows, Logits};
use crate::rules::config::SamplerConfig;
use crate::rules::end::Fault;
use crate::rules::filters::GREEDY;
use crate::rules::masks::{GROUP, Masks};
use crate::rules::params::DrawMethod;
use crate::rules::request::Request;
use crate::rules::wanted::Wanted;

pub(crate) const DISAGREEMENT: &str = "the ranks disagree on the step: on its requests, their parameters or positions, or its drafts, masks, edits or types. Or a message has not arrived";

pub(crate) struct HostShards {
    pub layout: Layout,
    communicator: Mutex<Box<dyn Communicator>>,
    /// One for each thread.
    workers: Vec<Mutex<Cpu>>,
    /// By row. They keep their memory from step to step.
    rows: Vec<RowTask>,
    sent: Vec<u64>,
    received: Vec<u64>,
    /// The raw and the processed rows that were gathered, each at its place in the step.
    gathered: [Vec<u8>; 2],
}

#[derive(Default)]
struct RowTask {
    task: Task,
    is_read: bool,
    /// The index of its span. A scored row has none.
    span: Option<usize>,
    route: Route,
}

/// All that a launch is given, but its requests.
#[derive(Clone, Copy)]
struct Launch<'a> {
    config: &'a SamplerConfig,
    step: &'a CheckedStep,
    logits: StepRows<'a>,
    plan: ExchangePlan,
}

/// Where a row's message lies in a rank's, in each exchange.
fn place(exchange: usize, row: usize, route: Route, plan: &ExchangePlan) -> usize {
    [1 + row * plan.head_words, row * SUM_WORDS, row * PICK_WORDS, route.description_at][exchange]
}

impl HostShards {
    pub fn new(layout: Layout, communicator: impl Communicator, threads: usize) -> Self {
        let workers = (0..threads).map(|_| Mutex::new(Cpu::new(layout.own().len() + GROUP))).collect();
        let (rows, sent, received, gathered) = Default::default();
        Self {
            layout,
            communicator: Mutex::new(Box::new(communicator)),
            workers,
            rows,
            sent,
            received,
            gathered,
        }
    }

    /// As [`Host::sample`], where `logits` has this rank's part of each row.
    pub fn sample(
        &mut self,
        (host, config): (&mut Host, &SamplerConfig),
        step: &CheckedStep,
        logits: StepRows<'_>,
        requests: &mut [Box<Request>],
        results: &mut [SpanResult],
    ) -> Result<()> {
        let (raw, processed) = (logits.raw.dtype(), logits.processed.map(|rows| rows.dtype()));
        let launch = Launch { config, step, logits, plan: step.shards.plan(processed.is_some()) };
        let mut digest = Digest::of_debug(&(step.shards.digest, raw, processed));
        digest.add(
            requests.iter().flat_map(|it| [it.state.tokens.len() as u64, it.state.end.is_some().into()]),
        );
        self.open(host, launch, requests);
        for (exchange, words) in launch.plan.words(raw, processed).into_iter().enumerate() {
            self.write_messages(host, launch, requests, exchange, words);
            match exchange {
                0 => self.sent[0] = digest.0,
                1 => self.pack_gathered(launch),
                _ => {}
            }
            self.exchange()?;
            match exchange {
                0 if self.received.iter().step_by(words).any(|&other| other != digest.0) => {
                    return Err(Error::Ranks(DISAGREEMENT.into()));
                }
                1 => self.unpack_gathered(launch),
                _ => {}
            }
        }
        self.finish(host, launch, requests, results)
    }

    /// Sets up each row's task. A row after a draft is set up as if that had come true.
    fn open(
        &mut self,
        host: &mut Host,
        Launch { config, step, logits, .. }: Launch<'_>,
        requests: &mut [Box<Request>],
    ) {
        self.rows.resize_with(self.rows.len().max(step.rows), RowTask::default);
        for (index, row) in self.rows[..step.rows].iter_mut().enumerate() {
            (row.is_read, row.span, row.route) =
                (false, None, step.shards.route(index, logits.processed.is_some()));
            (row.task.way, row.task.given) = (Way::Gathered, None);
            row.task.adjusted.clear();
        }
        for &(index, token) in &step.scored {
            let RowTask { task, is_read, route, .. } = &mut self.rows[index];
            (*is_read, task.given, task.filter) = (true, Some(token), GREEDY.clone());
            task.way = if route.gathered.is_some() { Way::Gathered } else { Way::Ranked(1) };
        }
        let (ids, mut rest, mut taken) = (self.layout.own(), &mut self.rows[..], 0);
        let spans = step.spans.iter().zip(requests).enumerate().map(|(index, (span, request))| {
            let rows = rest.split_off_mut(..span.rows.end - taken).expect("spans are in order");
            let rows = &mut rows[span.rows.start - std::mem::replace(&mut taken, span.rows.end)..];
            (index, span, request, rows)
        });
        host.pool.for_each(spans, |thread, (index, span, request, rows)| {
            let worker = &mut *host.workers[thread].lock();
            let (generated, mut drafts) = (request.state.output().len(), step.drafts(span).iter());
            for (number, RowTask { task, is_read, span: owner, route }) in span.rows.clone().zip(rows) {
                if request.state.end.is_some() {
                    break;
                }
                (*is_read, *owner) = (true, Some(index));
                if route.gathered.is_some() {
                    continue;
                }
                let (state, filter) = (&request.state, request.current_filter());
                (task.way, task.given) =
                    (Way::of(filter, &Wanted::new(&state.params, config)), request.forced(config));
                (task.filter, task.random) = (filter.clone(), request.random_word(step.redraws(number)));
                let masks = Masks::new(
                    state,
                    request.allowed.as_deref(),
                    step.mask(number),
                    config,
                    &mut worker.banned,
                );
                let edits = &step.edits.edits[step.edits.range(number)];
                let edits = request
                    .repeats
                    .as_ref()
                    .map_or(edits, |it| worker.repeats.edits(it, &state.params, &state.tokens, edits));
                let is_altered = masks.grammar.or(masks.allowed).is_some()
                    || masks.banned.len() + edits.len() > 0
                    || request.penalties.is_some();
                // The race needs whole groups.
                if is_altered || filter.draw == DrawMethod::Gumbel && !ids.start.is_multiple_of(GROUP) {
                    let part = (logits.raw.row(number, ids.len()), ids.clone());
                    adjust(part, masks, request.penalties.as_deref(), edits, &mut task.adjusted);
                }
                let Some(&draft) = drafts.next().filter(|&&it| it < config.vocab_size() as TokenId) else {
                    break;
                };
                request.push(draft, config);
            }
            request.truncate(generated, config);
        });
    }

    fn context<'a>(
        layout: &'a Layout,
        Launch { config, step, logits, plan }: Launch<'a>,
        (index, row): (usize, &RowTask),
        request: Option<&'a Request>,
        (exchange, received): (usize, &'a [u64]),
    ) -> Context<'a> {
        Context {
            layout,
            config,
            wanted: request
                .map_or(Wanted::score(step.scored_top), |it| Wanted::new(&it.state.params, config)),
            raw: logits.raw.row(index, layout.own().len()),
            wants_witness: step.wants_witnesses,
            received,
            at: place(exchange, index, row.route, &plan),
        }
    }

    /// Runs the stage before `exchange`, and puts the rows' messages in `words` words. That may be none.
    fn write_messages(
        &mut self,
        host: &mut Host,
        launch: Launch<'_>,
        requests: &[Box<Request>],
        exchange: usize,
        words: usize,
    ) {
        let rows = &mut self.rows[..launch.step.rows];
        host.pool.for_each(
            rows.iter_mut().enumerate().filter(|(_, row)| row.is_read),
            |thread, (index, row)| {
                let (request, last) =
                    (row.span.map(|span| &*requests[span]), (exchange.saturating_sub(1), &self.received[..]));
                let context = &Self::context(&self.layout, launch, (index, row), request, last);
                let (task, cpu) = (&mut row.task, &mut *self.workers[thread].lock());
                task.message.clear();
                match exchange {
                    0 => task.write_head(context, launch.plan.head_words, cpu),
                    1 => {
                        task.read_heads(context, launch.plan.head_words);
                        task.write_sums(context, cpu);
                    }
                    2 => task.write_pick(context, cpu),
                    _ => task.write_description(context, cpu),
                }
            },
        );
        self.sent.clear();
        self.sent.resize(words, 0);
        for (index, row) in rows.iter().enumerate().filter(|(_, row)| row.is_read && words > 0) {
            let at = place(exchange, index, row.route, &launch.plan);
            self.sent[at..][..row.task.message.len()].copy_from_slice(&row.task.message);
        }
    }

    fn exchange(&mut self) -> Result<()> {
        self.received.resize(self.sent.len() * self.layout.ranks(), 0);
        let (own, all) = (bytemuck::cast_slice(&self.sent), bytemuck::cast_slice_mut(&mut self.received));
        if own.is_empty() {
            return Ok(());
        }
        contained(|| self.communicator.get_mut().all_gather(own, all)).map_err(exchange_failed)
    }

    /// For each gathered row that is read: its number, which of its two matrices, and where a rank's part of it lies.
    fn gathered_parts<'a>(
        rows: &'a [RowTask],
        Launch { step, logits, plan, .. }: Launch<'a>,
    ) -> impl Iterator<Item = (usize, usize, HostRows<'a>, usize)> {
        let raw_words = plan.part_words(logits.raw.dtype());
        let each = raw_words + logits.processed.map_or(0, |it| plan.part_words(it.dtype()));
        let gathered = (0..step.rows)
            .filter(|&row| rows[row].is_read)
            .filter_map(|row| Some((row, rows[row].route.gathered?)));
        gathered.flat_map(move |(row, number)| {
            let at = step.rows * SUM_WORDS + number * each;
            let processed = logits.processed.filter(|_| rows[row].span.is_some() && !step.is_plain(row));
            std::iter::once((row, 0, logits.raw, at)).chain(processed.map(|it| (row, 1, it, at + raw_words)))
        })
    }

    fn pack_gathered(&mut self, launch: Launch<'_>) {
        for (row, _, matrix, at) in Self::gathered_parts(&self.rows, launch) {
            let part = matrix.row(row, self.layout.own().len()).bytes;
            bytemuck::cast_slice_mut(&mut self.sent[at..])[..part.len()].copy_from_slice(part);
        }
    }

    fn unpack_gathered(&mut self, launch: Launch<'_>) {
        for (row, which, matrix, at) in Self::gathered_parts(&self.rows, launch) {
            let (size, whole) = (matrix.dtype().size(), &mut self.gathered[which]);
            let row_size = launch.config.vocab_size() * size;
            if whole.len() < launch.step.rows * row_size {
                // Fresh zeros take no memory until they are written, so the rows that are not gathered cost none.
                *whole = vec![0; 2 * launch.step.rows * row_size];
            }
            for (rank, message) in self.received.chunks(self.sent.len()).enumerate() {
                let ids = self.layout.ids(rank);
                let part = &bytemuck::cast_slice(&message[at..])[..ids.len() * size];
                whole[row * row_size + ids.start * size..][..part.len()].copy_from_slice(part);
            }
        }
    }

    /// Enters every row in its request and its result.
    fn finish(
        &mut self,
        host: &mut Host,
        launch: Launch<'_>,
        requests: &mut [Box<Request>],
        results: &mut [SpanResult],
    ) -> Result<()> {
        let Launch { config, step, logits, .. } = launch;
        let is_gathered =
            |rows: &[RowTask], row: usize| rows[row].is_read && rows[row].route.gathered.is_some();
        if (0..step.rows).any(|row| is_gathered(&self.rows, row)) {
            let whole = |which: usize, part: HostRows<'_>| {
                let bytes =
                    self.gathered[which].get(..step.rows * config.vocab_size() * part.dtype().size())?;
                Some(
                    Logits::from_bytes(bytes, part.dtype(), step.rows, config.vocab_size())
                        .and_then(Logits::on_host),
                )
            };
            let raw = whole(0, logits.raw).expect("a gathered row has been unpacked")?;
            let whole =
                StepRows { raw, processed: logits.processed.and_then(|it| whole(1, it)).transpose()? };
            host.sample_some(config, step, whole, (requests, results), |row| is_gathered(&self.rows, row));
        }
        let (sampled, scored) = results.split_at_mut(step.spans.len());
        in_default_mode(|| {
            for ((span, request), result) in step.spans.iter().zip(requests).zip(sampled) {
                if !is_gathered(&self.rows, span.rows.start) {
                    self.finish_span(launch, span, request, result);
                }
                self.name_ranks(span.rows.start, result);
            }
            for (&(row, _), result) in step.scored.iter().zip(scored) {
                if !is_gathered(&self.rows, row) {
                    result.reset(1, &Wanted::score(step.scored_top));
                    let judged = self.judge(launch, row, None, result.next_outputs());
                    result.record_score(judged);
                }
                self.name_ranks(row, result);
            }
        });
        Ok(())
    }

    fn name_ranks(&self, first_row: usize, result: &mut SpanResult) {
        let of_row =
            |number: usize| self.rows[first_row + number].task.whole.as_ref().map(|it| it.corrupt_ranks);
        result.name_ranks(self.layout.ranks(), |number| of_row(number).unwrap_or_default());
    }

    fn finish_span(
        &mut self,
        launch: Launch<'_>,
        span: &Span,
        request: &mut Request,
        result: &mut SpanResult,
    ) {
        result.reset(span.rows.len(), &Wanted::new(&request.state.params, launch.config));
        let mut drafts = launch.step.drafts(span).iter();
        for row in span.rows.clone() {
            if request.state.end.is_some() {
                break;
            }
            let judged = self.judge(launch, row, Some(request), result.next_outputs());
            let token = judged.token.ok();
            result.record_row(request, launch.config, judged);
            if token != drafts.next().copied() {
                break;
            }
        }
        result.end = request.state.end;
    }

    /// The end of a row that was not gathered.
    fn judge(
        &mut self,
        launch: Launch<'_>,
        index: usize,
        request: Option<&Request>,
        Outputs { logprobs, details }: Outputs<'_>,
    ) -> Judged {
        let (Launch { config, step, .. }, row) = (launch, &mut self.rows[index]);
        let context = Self::context(&self.layout, launch, (index, row), request, (3, &self.received));
        let task = &mut row.task;
        let drawn = task.token.filter(|_| task.is_drawn).map(|key| key.id());
        if let Some(token) = drawn {
            task.describe(&context, Outputs { logprobs, details });
            if task.given.is_some() && request.is_some() {
                forced::describe(token, &context.wanted, Outputs { logprobs, details });
            }
        }
        let whole = task.whole.as_ref().expect("the heads of a row that is read have been merged");
        let checks =
            row_checks::applies(config) && request.is_some_and(|request| is_stale(&whole.probes, request));
        let verdict = whole.verdict.with_flaw(checks.then_some(Flaw::Stale));
        let failure = if task.is_drawn { Fault::Internal } else { Fault::NoCandidates };
        let token = verdict.enforce(config.nan_policy()).and(drawn.ok_or(failure));
        let witness = (token.is_ok() && step.wants_witnesses).then(|| whole.probes.witness(task.raw_logit));
        let fingerprint = if step.probes(config) { whole.probes.fingerprint } else { Default::default() };
        Judged { verdict, token, fingerprint, witness }
    }
}
