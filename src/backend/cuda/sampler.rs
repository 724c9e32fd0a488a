//! Steps on the device: one upload, two launches and one readback each, all queued without waiting.

use super::layout::span_result_words;
use super::resident::Resident;
use super::results;
use super::stage::{Placed, Stage};
use super::workspace::{Workspace, groups, scratch_size};
use crate::backend::incident::Incident;
use crate::backend::plan::{Plan, Span, SpanResult};
use crate::base::Result;
use crate::cuda::arena::Arena;
use crate::cuda::driver::During;
use crate::cuda::memory::{DeviceBuffer, RowUpload};
use crate::cuda::{Stream, sys};
use crate::logits::Logits;
use crate::rules::config::SamplerConfig;
use crate::rules::params::SamplingParams;
use crate::rules::request::Request;
use crate::rules::state::RequestState;

/// Two steps in flight, and a third being prepared.
pub(crate) const STAGES: usize = 3;
/// The logprobs for which the results have room from the start.
const USUAL_LOGPROBS: usize = 20;

pub(crate) struct CudaSampler {
    pub workspace: Workspace,
    grid: sys::logitguard_grid,
    /// The kernels' arguments hold these three addresses, so they never change. Steps follow each
    /// other on the stream, so one of each is enough.
    scratch: DeviceBuffer,
    step: DeviceBuffer,
    /// The last token of each row, then the count accepted.
    pub tokens: DeviceBuffer,
    /// The step holds these two addresses, so they may grow.
    masks: DeviceBuffer,
    results: DeviceBuffer,
    /// The faulted rows of each stage's step.
    incidents: DeviceBuffer,
    /// The request that scored rows share.
    scorer: Resident,
    stages: Vec<Stage>,
    /// The stage of the step that is being submitted.
    current: usize,
    number: u32,
    /// By slot.
    residents: Vec<Option<Resident>>,
    arena: Arena,
    upload: RowUpload,
}

/// The sizes in bytes of the kernels' scratch, the step, the tokens, the results and the incidents.
fn sizes(config: &SamplerConfig) -> [usize; 5] {
    let rows = config.max_rows();
    [
        scratch_size(rows, config.vocab_size()),
        // A row has at most one draft.
        size_of::<sys::logitguard_step>() + rows * (size_of::<sys::logitguard_step_row>() + 4),
        2 * 4 * rows,
        4 * rows * span_result_words(1, config.max_logprobs().min(USUAL_LOGPROBS)),
        if config.keep_faulted_rows() { incident_offset(config, STAGES, 0) } else { 0 },
    ]
}

/// How many requests the arena is planned for, one for each slot and the scorer, and the bytes of each.
fn arena_plan(config: &SamplerConfig) -> (usize, usize) {
    (config.max_slots() + 1, Resident::base_size())
}

/// Where in their buffer a stage's incident with this index begins.
fn incident_offset(config: &SamplerConfig, stage: usize, index: usize) -> usize {
    4 * (config.vocab_size() + config.vocab_size().div_ceil(32))
        * (stage * sys::LOGITGUARD_INCIDENTS as usize + index)
}

impl CudaSampler {
    pub fn memory(config: &SamplerConfig) -> usize {
        let workspace = Workspace::sizes(config.max_rows(), config.max_rows() * groups(config.vocab_size()));
        let (requests, request_size) = arena_plan(config);
        workspace.iter().chain(&sizes(config)).sum::<usize>() + requests * request_size
    }

    pub fn new(stream: &Stream, config: &SamplerConfig) -> Result<Self> {
        let _bound = stream.bind_uncaptured()?;
        let mut grid = sys::logitguard_grid::default();
        // SAFETY: the context is current, and the pointer is to a local.
        unsafe { sys::logitguard_sample_init(stream.multiprocessors(), &mut grid) }
            .during("loading the kernels")?;
        let [scratch, step_size, tokens_size, results, incidents] = sizes(config);
        let plain = SamplerConfig::new(config.vocab_size()).with_nan_policy(config.nan_policy());
        let scoring = SamplingParams::greedy().with_logprobs(0).with_max_tokens(1);
        let (requests, request_size) = arena_plan(config);
        let mut arena = Arena::new(stream, requests, request_size)?;
        let scorer =
            Resident::new(&mut arena, &Request::new(RequestState::new(scoring, &[]), &plain)?, &plain, 0)?;
        let (step, tokens) = (DeviceBuffer::new(stream, step_size)?, DeviceBuffer::new(stream, tokens_size)?);
        // A graph that is launched before any step has been prepared finds one of no rows.
        step.zero(step_size)?;
        tokens.zero(tokens_size)?;
        Ok(Self {
            workspace: Workspace::new(
                stream,
                config.max_rows(),
                config.max_rows() * groups(config.vocab_size()),
            )?,
            grid,
            scratch: DeviceBuffer::new(stream, scratch)?,
            step,
            tokens,
            masks: DeviceBuffer::new(stream, 0)?,
            results: DeviceBuffer::new(stream, results)?,
            stages: (0..STAGES)
                .map(|_| Stage::new(stream, config.max_rows(), step_size, results))
                .collect::<Result<_>>()?,
            incidents: DeviceBuffer::new(stream, incidents)?,
            scorer,
            current: 0,
            number: 0,
            residents: Vec::new(),
            arena,
            upload: RowUpload::new(stream)?,
        })
    }

    pub fn stream(&self) -> &Stream {
        self.workspace.stream()
    }

    /// The longest history that the device has room for in `slot`, if it has a copy that may be used.
    pub fn capacity(&self, slot: usize) -> Option<usize> {
        self.residents.get(slot)?.as_ref()?.capacity
    }

    pub fn holds(&self, slot: usize) -> bool {
        self.residents.get(slot).is_some_and(Option::is_some)
    }

    /// Notes that the copy in `slot` is out of step with the host, and could run past its room.
    pub fn distrust(&mut self, slot: usize) {
        if let Some(Some(resident)) = self.residents.get_mut(slot) {
            resident.capacity = None;
        }
    }

    /// Copies `request` to the device, with room for at least `more` tokens. On an error the slot is
    /// left without a copy.
    pub fn place(
        &mut self,
        slot: usize,
        request: &Request,
        config: &SamplerConfig,
        more: usize,
    ) -> Result<()> {
        self.evict(slot);
        let _bound = self.stream().bind_uncaptured()?;
        self.residents.resize_with(self.residents.len().max(slot + 1), || None);
        self.residents[slot] = Some(Resident::new(&mut self.arena, request, config, more)?);
        Ok(())
    }

    /// Frees the copy in `slot`, after the steps queued so far.
    pub fn evict(&mut self, slot: usize) {
        if let Some(resident) = self.residents.get_mut(slot).and_then(Option::take) {
            resident.free(&mut self.arena);
        }
    }

    /// Uploads `plan`. Its requests are on the device with room for their rows, its rows are within
    /// `max_rows`, and fewer than [`STAGES`] steps are unread. `top` gives a span's `logprobs`.
    pub fn prepare(
        &mut self,
        plan: &Plan,
        config: &SamplerConfig,
        top: impl Fn(&Span) -> usize,
    ) -> Result<()> {
        let stage = &mut self.stages[self.current];
        stage.begin()?;
        self.number = results::next_stamp(self.number);
        stage.number = self.number;
        plan.spans.iter().for_each(|span| stage.place(span.rows.len(), top(span)));
        plan.scored.iter().for_each(|_| stage.place(1, plan.scored_top));
        let result_words = stage.result_words();
        crate::base::check_range("the words of a step's logprobs", result_words, 0..=u32::MAX as usize)?;
        stage.results.reserve(4 * result_words)?;
        self.results.reserve(4 * result_words)?;

        // Inputs in device memory are copied now, as their owner may drop them before the launch.
        let stream = self.workspace.stream();
        if let Some(masks) = plan.device.masks {
            self.masks.reserve(4 * masks.len)?;
            self.masks.copy_from(0, masks.address(stream)?, 4 * masks.len)?;
        } else if !plan.masks.is_empty() {
            let masks: &[u8] = bytemuck::cast_slice(&plan.masks);
            stage.masks.reserve(masks.len())?;
            self.masks.reserve(masks.len())?;
            stage.masks.bytes_mut()[..masks.len()].copy_from_slice(masks);
            self.masks.upload(&stage.masks, masks.len())?;
        }

        let (head, rest) = stage.step.bytes_mut().split_at_mut(size_of::<sys::logitguard_step>());
        let (rows, drafts) = rest.split_at_mut(plan.rows * size_of::<sys::logitguard_step_row>());
        let drafts_at = head.len() + rows.len();
        head.copy_from_slice(bytemuck::bytes_of(&sys::logitguard_step {
            masks: self.masks.address(),
            drafts: self.step.address() + drafts_at as u64,
            results: self.results.address(),
            mask_stride: plan.mask_stride as u32,
            rows: plan.rows as u32,
            number: self.number,
            incidents: match config.keep_faulted_rows() {
                true => self.incidents.address() + incident_offset(config, self.current, 0) as u64,
                false => 0,
            },
            scored_top: plan.scored_top as u32,
            ..Default::default()
        }));
        write_rows(bytemuck::cast_slice_mut(rows), plan, &stage.placed, &self.residents, &self.scorer);
        drafts[..4 * plan.drafts.len()].copy_from_slice(bytemuck::cast_slice(&plan.drafts));
        self.step.upload(&stage.step, drafts_at + 4 * plan.drafts.len())?;
        plan.device
            .drafts
            .map_or(Ok(()), |drafts| self.step.copy_from(drafts_at, drafts.address(stream)?, 4 * drafts.len))
    }

    /// Brings logits in host memory to the device. `plan` says which rows are worth the copy.
    pub fn upload(&mut self, logits: Logits<'_>, plan: &Plan) -> Result<sys::logitguard_matrix> {
        let length = |row: usize| {
            let span = plan.spans.get(plan.spans.partition_point(|span| span.rows.end <= row));
            let is_scored = plan.scored.binary_search_by_key(&row, |&(row, _)| row).is_ok();
            if is_scored || span.is_some_and(|span| span.rows.contains(&row)) { logits.width() } else { 0 }
        };
        self.upload.upload(logits.on_host()?, logits.width(), length)
    }

    /// Queues the kernels, on rows that are as wide as the vocabulary and within `max_rows`.
    pub fn launch(&mut self, matrix: sys::logitguard_matrix, config: &SamplerConfig) -> Result<()> {
        let args = sys::logitguard_sample_args {
            matrix,
            step: self.step.pointer(0),
            scratch: self.scratch.pointer(0),
            last_tokens: self.tokens.pointer(0),
            accepted: self.tokens.pointer(4 * config.max_rows()),
        };
        // SAFETY: the caller has bound the context and checked the logits, and every buffer was
        // sized for `max_rows`.
        unsafe {
            sys::logitguard_sample(&args, &self.workspace.addresses(), &self.grid, self.stream().as_raw())
        }
        .during("launching a step")
    }

    /// Queues the readback, and returns the stage that will hold it.
    pub fn collect(&mut self) -> Result<usize> {
        let (index, stage) = (self.current, &mut self.stages[self.current]);
        let size = 4 * stage.result_words();
        self.results.read_back(&mut stage.results, size)?;
        stage.fence()?;
        self.current = (index + 1) % STAGES;
        Ok(index)
    }

    /// Takes back a prepared step, so that a stray launch of a graph cannot run it on requests that
    /// have since been freed.
    pub fn forget_step(&mut self) -> Result<()> {
        self.step.zero(size_of::<sys::logitguard_step>())
    }

    /// Waits for the step in `stage`, and says whether it has no results or any bears its stamp.
    pub fn wait(&mut self, stage: usize) -> Result<bool> {
        self.stages[stage].wait()?;
        let count = self.stages[stage].placed.len();
        Ok(count == 0 || (0..count).any(|index| self.is_stamped(stage, index)))
    }

    /// Whether the result with this index was written by the step in `stage`, which has been waited for.
    pub fn is_stamped(&self, stage: usize, index: usize) -> bool {
        results::step_number(self.stages[stage].result(index)) == self.stages[stage].number
    }

    /// The rows of request `index` of the step in `stage`.
    pub fn rows(&self, stage: usize, index: usize) -> usize {
        self.stages[stage].placed[index].rows
    }

    /// Applies the result of request `index` of the step in `stage`, which has been waited for.
    pub fn apply(
        &self,
        stage: usize,
        index: usize,
        request: &mut Request,
        config: &SamplerConfig,
        result: &mut SpanResult,
    ) {
        let packed = self.stages[stage].result(index);
        results::apply(packed, self.rows(stage, index), request, config, result);
        if let (1.., Some((incident, has_mask))) = (result.rows_judged, results::incident(packed)) {
            let mut words = vec![0u32; incident_offset(config, 0, 1) / 4];
            // The fault is reported even if its row cannot be fetched.
            if self.incidents.read(incident_offset(config, stage, incident), &mut words).is_ok() {
                let mask = words.split_off(config.vocab_size());
                let logits = words.into_iter().map(f32::from_bits).collect();
                result.incident = Incident::new(request, config, logits, has_mask.then_some(mask));
            }
        }
    }

    /// As [`apply`](Self::apply), for a scored row. Its `index` counts on from the requests'.
    pub fn apply_score(&self, stage: usize, index: usize, config: &SamplerConfig, result: &mut SpanResult) {
        let stage = &self.stages[stage];
        results::apply_score(stage.result(index), stage.placed[index].top, config, result);
    }
}

fn write_rows(
    rows: &mut [sys::logitguard_step_row],
    plan: &Plan,
    placed: &[Placed],
    residents: &[Option<Resident>],
    scorer: &Resident,
) {
    rows.fill(sys::logitguard_step_row::default());
    for (span, placed) in plan.spans.iter().zip(placed) {
        let Some(resident) = &residents[span.slot] else { continue };
        for row in span.rows.clone() {
            rows[row] = sys::logitguard_step_row {
                request: resident.address(),
                span: span.rows.len() as u32,
                earlier_rows: (row - span.rows.start) as u32,
                first_draft: span.first_draft as u32,
                mask: plan.mask_index(row).map_or(sys::LOGITGUARD_NONE, |index| index as u32),
                result: placed.words.start as u32,
                scored: sys::LOGITGUARD_NONE,
            };
        }
    }
    for (&(row, scored), placed) in plan.scored.iter().zip(&placed[plan.spans.len()..]) {
        let (request, mask, result) = (scorer.address(), sys::LOGITGUARD_NONE, placed.words.start as u32);
        rows[row] = sys::logitguard_step_row { request, span: 1, mask, result, scored, ..Default::default() };
    }
}
