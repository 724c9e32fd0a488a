//! Steps on the device: one upload, two launches and one readback each, all queued without waiting.
//!
//! The kernels read all but the logits from one buffer, the step, which names each row's request and the
//! place for its result. So their arguments never change, and a graph of one step serves every later one.

use super::buffers::StepBuffers;
use super::incidents;
use super::layout::{WITNESS_WORDS, span_result_words};
use super::matrix::{RowUpload, in_place};
use super::resident::Resident;
use super::results;
use super::rows::{is_read, repeats_room, write_extras, write_rows};
use super::shards::{DeviceShards, report_words, reported_ranks};
use super::word_lists::{WordLists, Words};
use super::workspace::{Workspace, groups, scratch_size};
use crate::backend::incident::Incident;
use crate::backend::step::{CheckedStep, SpanResult};
use crate::base::{Error, Result, check_range};
use crate::cuda::arena::Arena;
use crate::cuda::driver::During;
use crate::cuda::memory::DeviceBuffer;
use crate::cuda::{Bound, Stream, sys};
use crate::logits::Logits;
use crate::rules::config::SamplerConfig;
use crate::rules::masks::set_bit;
use crate::rules::params::SamplingParams;
use crate::rules::request::Request;
use crate::rules::state::RequestState;

/// The steps that can have buffers at once: two that are unread, and a third being prepared.
pub(crate) const MAX_STEPS: usize = 3;
/// The logprobs for which the results have room from the start.
const USUAL_LOGPROBS: usize = 20;

pub(crate) struct CudaSampler {
    pub config: SamplerConfig,
    pub workspace: Workspace,
    pub shards: Option<DeviceShards>,
    grid: sys::logitguard_grid,
    /// The kernels' arguments hold these three addresses, so they never change. Steps follow each
    /// other on the stream, so one of each is enough.
    scratch: DeviceBuffer,
    step: DeviceBuffer,
    /// The last token of each row, then the count accepted.
    pub tokens: DeviceBuffer,
    /// The step holds these three addresses, so they may grow.
    masks: DeviceBuffer,
    repeats: DeviceBuffer,
    results: DeviceBuffer,
    /// The faulted rows of each of the `buffers`' steps.
    incidents: DeviceBuffer,
    /// A bit for each id that is declared to be zero. Empty if there is none.
    zero_ids: DeviceBuffer,
    /// The request that scored rows share.
    scorer: Resident,
    buffers: Vec<StepBuffers>,
    /// Which of them belong to the step that is being submitted.
    current: usize,
    last_stamp: u32,
    /// By slot.
    residents: Vec<Option<Resident>>,
    word_lists: WordLists,
    arena: Arena,
    /// For raw and for processed rows.
    uploads: [RowUpload; 2],
}

/// The sizes in bytes of the kernels' scratch, the step, the tokens, the results, the incidents and the zero ids.
fn sizes(config: &SamplerConfig) -> [usize; 6] {
    let rows = config.max_rows();
    [
        scratch_size(rows, config.vocab_size()),
        // A row has at most one draft.
        size_of::<sys::logitguard_step>()
            + rows * (size_of::<sys::logitguard_step_row>() + size_of::<sys::logitguard_row_extras>() + 4),
        2 * 4 * rows,
        4 * rows * span_result_words(1, WITNESS_WORDS + 2 * config.max_logprobs().min(USUAL_LOGPROBS)),
        if config.keep_faulted_rows() { incidents::offset(config, MAX_STEPS, 0) } else { 0 },
        if config.zero_token_ids().is_empty() { 0 } else { 8 * config.vocab_size().div_ceil(64) },
    ]
}

/// How many requests the arena is planned for, one for each slot and the scorer, and the bytes of each.
fn arena_size(config: &SamplerConfig) -> (usize, usize) {
    (config.max_slots() + 1, Resident::base_size())
}

impl CudaSampler {
    pub fn memory(config: &SamplerConfig) -> usize {
        let workspace = Workspace::sizes(config.max_rows(), config.max_rows() * groups(config.vocab_size()));
        let (requests, request_size) = arena_size(config);
        workspace.iter().chain(&sizes(config)).sum::<usize>() + requests * request_size
    }

    pub fn new(stream: &Stream, config: &SamplerConfig) -> Result<Self> {
        let _bound = stream.bind_uncaptured()?;
        let mut grid = sys::logitguard_grid::default();
        // SAFETY: the context is current, and the pointer is to a local.
        unsafe { sys::logitguard_sample_init(stream.multiprocessors(), &mut grid) }
            .during("loading the kernels")?;
        let [scratch, step_size, tokens_size, results, incidents, zeros] = sizes(config);
        let plain = SamplerConfig::new(config.vocab_size()).with_nan_policy(config.nan_policy());
        let scoring = SamplingParams::greedy().with_logprobs(0).with_max_tokens(1);
        let (requests, request_size) = arena_size(config);
        let mut arena = Arena::new(stream, requests, request_size)?;
        let scoring = Request::new(RequestState::new(scoring, &[]), &plain)?;
        let scorer = Resident::new(&mut arena, &scoring, Words::default(), &plain, 0)?;
        let (step, tokens) = (DeviceBuffer::new(stream, step_size)?, DeviceBuffer::new(stream, tokens_size)?);
        // A graph that is launched before any step has been prepared finds one of no rows.
        step.zero(step_size)?;
        tokens.zero(tokens_size)?;
        let zero_ids = DeviceBuffer::new(stream, zeros)?;
        let mut zero_set = vec![0; zeros / 8];
        config.zero_token_ids().iter().for_each(|&id| set_bit(&mut zero_set, id));
        zero_ids.write(0, &zero_set)?;
        let rows = config.max_rows();
        Ok(Self {
            config: config.clone(),
            workspace: Workspace::new(stream, rows, rows * groups(config.vocab_size()))?,
            shards: None,
            grid,
            scratch: DeviceBuffer::new(stream, scratch)?,
            step,
            tokens,
            masks: DeviceBuffer::new(stream, 0)?,
            repeats: DeviceBuffer::new(stream, 0)?,
            results: DeviceBuffer::new(stream, results)?,
            buffers: (0..MAX_STEPS)
                .map(|_| StepBuffers::new(stream, rows, step_size, results))
                .collect::<Result<_>>()?,
            incidents: DeviceBuffer::new(stream, incidents)?,
            zero_ids,
            scorer,
            current: 0,
            last_stamp: 0,
            residents: Vec::new(),
            word_lists: WordLists::default(),
            arena,
            uploads: [RowUpload::new(stream)?, RowUpload::new(stream)?],
        })
    }

    pub fn stream(&self) -> &Stream {
        self.workspace.stream()
    }

    /// The longest history that the device has room for in `slot`, if it has a copy that may be used.
    pub fn capacity(&self, slot: usize) -> Option<usize> {
        self.residents.get(slot)?.as_ref()?.capacity
    }

    /// Notes that the copy in `slot` is out of step with the host, and could run past its room.
    pub fn distrust(&mut self, slot: usize) {
        if let Some(Some(resident)) = self.residents.get_mut(slot) {
            resident.capacity = None;
        }
    }

    /// Copies `request` to the device, with room for at least `more` tokens. On an error the slot is
    /// left without a copy.
    pub fn upload_request(&mut self, slot: usize, request: &Request, more: usize) -> Result<()> {
        // The words are taken before the old copy goes, so that they are not uploaded again.
        let words = self
            .stream()
            .bind_uncaptured()
            .and_then(|bound| Ok((self.word_lists.take(&mut self.arena, &request.state.params)?, bound)));
        self.evict(slot);
        let (lists, _bound) = words?;
        self.residents.resize_with(self.residents.len().max(slot + 1), || None);
        let resident = Resident::new(&mut self.arena, request, lists, &self.config, more);
        self.residents[slot] =
            Some(resident.inspect_err(|_| self.word_lists.give_back(&mut self.arena, lists))?);
        Ok(())
    }

    /// Frees the copy in `slot`, after the steps queued so far, and says whether there was one.
    pub fn evict(&mut self, slot: usize) -> bool {
        let Some(resident) = self.residents.get_mut(slot).and_then(Option::take) else { return false };
        self.word_lists.give_back(&mut self.arena, resident.lists);
        self.arena.give_back(resident.block);
        true
    }

    /// Uploads `step`. Its requests are on the device with room for their rows, its rows are within
    /// `max_rows`, and fewer than [`MAX_STEPS`] steps are unread.
    pub fn prepare(&mut self, step: &CheckedStep) -> Result<()> {
        let (buffers, config) = (&mut self.buffers[self.current], &self.config);
        buffers.begin()?;
        self.last_stamp = results::next_stamp(self.last_stamp);
        buffers.stamp = self.last_stamp;
        (buffers.scored_top, buffers.probes) = (step.scored_top, step.probes(config));
        let outputs = |slot: usize| self.residents[slot].as_ref().map_or(0, |resident| resident.output_words);
        step.spans.iter().for_each(|span| buffers.place(span.rows.clone(), outputs(span.slot)));
        step.scored.iter().for_each(|&(row, _)| buffers.place(row..row + 1, 2 * step.scored_top));
        buffers.report_words = self.shards.as_ref().map_or(0, |_| report_words(step.rows));
        let result_words = buffers.result_words() + buffers.report_words;
        check_range("the words of a step's logprobs", result_words, 0..=u32::MAX as usize)?;
        buffers.results.reserve(4 * result_words)?;
        self.results.reserve(4 * result_words)?;
        let repeats =
            step.spans.iter().map(|span| span.rows.len() * repeats_room(span, &self.residents)).sum();
        check_range("the tokens that DRY and n-grams may touch in a step", repeats, 0..=u32::MAX as usize)?;
        self.repeats.reserve(repeats * size_of::<sys::logitguard_edit>())?;

        // Inputs in device memory are copied now, as their owner may drop them before the launch.
        if let Some(masks) = step.device_masks {
            self.masks.reserve(4 * masks.len)?;
            // SAFETY: the slice is borrowed while its step is prepared.
            unsafe { self.masks.copy_from(0, masks) }?;
        } else if !step.masks.is_empty() {
            let masks: &[u8] = bytemuck::cast_slice(&step.masks);
            buffers.masks.reserve(masks.len())?;
            self.masks.reserve(masks.len())?;
            buffers.masks.bytes_mut()[..masks.len()].copy_from_slice(masks);
            // SAFETY: the memory is next written after `begin`, which waits for this copy.
            unsafe { self.masks.upload(0, &buffers.masks, 0..masks.len()) }?;
        }

        // SAFETY: `begin` has waited for the last copy.
        unsafe { buffers.edits.upload(step) }?;

        let (head, rest) = buffers.step.bytes_mut().split_at_mut(size_of::<sys::logitguard_step>());
        let (rows, rest) = rest.split_at_mut(step.rows * size_of::<sys::logitguard_step_row>());
        let has_extras = step.has_extras() || repeats > 0;
        let (extras, drafts) =
            rest.split_at_mut(usize::from(has_extras) * step.rows * size_of::<sys::logitguard_row_extras>());
        let drafts_at = head.len() + rows.len() + extras.len();
        head.copy_from_slice(bytemuck::bytes_of(&sys::logitguard_step {
            masks: self.masks.address(),
            results: self.results.address(),
            edits: buffers.edits.ordered.address(),
            repeats: self.repeats.address(),
            mask_stride: step.mask_stride as u32,
            rows: step.rows as u32,
            number: self.last_stamp,
            incidents: match config.keep_faulted_rows() {
                true => self.incidents.address() + incidents::offset(config, self.current, 0) as u64,
                false => 0,
            },
            scored_top: step.scored_top as u32,
            has_extras: has_extras.into(),
            probes: match (config.row_checks(), step.wants_witnesses) {
                (true, _) => sys::LOGITGUARD_ROW_CHECKS,
                (false, true) => sys::LOGITGUARD_WITNESSES,
                (false, false) => sys::LOGITGUARD_NO_PROBES,
            } as u16,
            ..Default::default()
        }));
        write_rows(bytemuck::cast_slice_mut(rows), step, &buffers.places, &self.residents, &self.scorer);
        write_extras(bytemuck::cast_slice_mut(extras), step, &self.residents);
        drafts[..4 * step.drafts.len()].copy_from_slice(bytemuck::cast_slice(&step.drafts));
        let plans = self.step.address() + size_of::<sys::logitguard_step>() as u64;
        // SAFETY: all as for the masks.
        unsafe {
            self.step.upload(0, &buffers.step, 0..drafts_at + 4 * step.drafts.len())?;
            buffers.edits.order(step, plans, config.vocab_size(), self.workspace.stream())?;
            step.device_drafts.map_or(Ok(()), |drafts| self.step.copy_from(drafts_at, drafts))?;
            self.shards
                .as_mut()
                .map_or(Ok(()), |it| it.prepare(step, self.current, buffers.result_words()))?;
        }
        if repeats > 0 { self.find_repeats(step) } else { Ok(()) }
    }

    /// Queues the kernel of DRY and n-grams. It needs no logits, so it runs with the upload, and a graph that has no
    /// use for it pays nothing.
    fn find_repeats(&mut self, step: &CheckedStep) -> Result<()> {
        for span in &step.spans {
            self.residents[span.slot].iter_mut().for_each(|resident| resident.advance(span.rows.len()));
        }
        let (rows, width) = (step.rows as u32, self.config.vocab_size() as u32);
        let args = sys::logitguard_repeat_args { step: self.step.pointer(0), rows, width };
        // SAFETY: the step's upload has been queued, with extras that give each row its room.
        unsafe { sys::logitguard_find_repeats(&args, self.stream().as_raw()) }.during("finding repeats")
    }

    /// Queues the kernels for the prepared `step`. A graph runs whichever step is in device memory at the
    /// time, so a capture has none, unless it is sharded and needs one's plan.
    pub fn launch(
        &mut self,
        _bound: &Bound,
        (step, is_captured): (Option<&CheckedStep>, bool),
        raw: Logits<'_>,
        processed: Option<Logits<'_>>,
    ) -> Result<()> {
        let rows = step.map_or(raw.rows(), |step| step.rows);
        let width = self.shards.as_ref().map_or(self.config.vocab_size(), |shards| shards.layout.own().len());
        raw.check(rows, width)?;
        processed.map_or(Ok(()), |processed| processed.check_processed(rows, width))?;
        check_range("the rows of a step", rows, 0..=self.config.max_rows())?;
        if rows == 0 {
            return Ok(());
        }
        let (dtypes, uploads) =
            ((raw.dtype(), processed.map(|it| it.dtype())), step.filter(|_| !is_captured));
        let matrix = self.matrix(raw.with_width(width)?, uploads, false)?;
        let processed = processed.map(|it| self.matrix(it.with_width(width)?, uploads, true)).transpose()?;
        let mut args = sys::logitguard_sample_args {
            matrix,
            processed: processed.unwrap_or(matrix),
            pass: sys::LOGITGUARD_PASS_ONLY,
            step: self.step.pointer(0),
            scratch: self.scratch.pointer(0),
            last_tokens: self.tokens.pointer(0),
            accepted: self.tokens.pointer(4 * self.config.max_rows()),
            zero_ids: if self.zero_ids.size() == 0 { std::ptr::null() } else { self.zero_ids.pointer(0) },
            only_rows: std::ptr::null(),
        };
        if let Some((shards, step)) = self.shards.as_mut().zip(step) {
            let Some(gathered) = shards.launch(step, (args, self.workspace.addresses()), dtypes)? else {
                return Ok(());
            };
            args = gathered;
        }
        if processed.is_none() {
            return self.queue(&args);
        }
        self.queue(&sys::logitguard_sample_args {
            matrix: args.processed,
            pass: sys::LOGITGUARD_PASS_PROCESSED,
            ..args
        })?;
        self.queue(&sys::logitguard_sample_args { pass: sys::LOGITGUARD_PASS_RAW, ..args })
    }

    /// Checked logits in device memory, to which the rows that will be read are uploaded if need be.
    fn matrix(
        &mut self,
        logits: Logits<'_>,
        step: Option<&CheckedStep>,
        processed: bool,
    ) -> Result<sys::logitguard_matrix> {
        match (in_place(logits, self.stream())?, step) {
            (Some(matrix), _) => Ok(matrix),
            (None, Some(step)) => {
                let length = |row| if is_read(step, row, processed) { logits.width() } else { 0 };
                self.uploads[usize::from(processed)].upload(logits, length)
            }
            (None, None) => Err(Error::Usage("a graph needs its logits in device memory")),
        }
    }

    fn queue(&self, args: &sys::logitguard_sample_args) -> Result<()> {
        // SAFETY: `launch` has a bound context and has checked the logits. Every buffer was sized for `max_rows`.
        unsafe {
            sys::logitguard_sample(args, &self.workspace.addresses(), &self.grid, self.stream().as_raw())
        }
        .during("launching a step")
    }

    /// Queues the readback, and returns the index of the buffers that will hold it.
    pub fn collect(&mut self) -> Result<usize> {
        let (index, buffers) = (self.current, &mut self.buffers[self.current]);
        let size = 4 * (buffers.result_words() + buffers.report_words);
        // SAFETY: the results are read or grown only after a `wait` for these buffers.
        unsafe { self.results.read_back(&mut buffers.results, size) }?;
        buffers.fence()?;
        self.current = (index + 1) % MAX_STEPS;
        Ok(index)
    }

    /// Takes back a prepared step, so that a stray launch of a graph cannot run it on requests that
    /// have since been freed.
    pub fn erase_step(&mut self) -> Result<()> {
        self.step.zero(size_of::<sys::logitguard_step>())
    }

    /// Waits for the step in `buffers`, and says whether it has no results or any bears its stamp.
    pub fn wait(&mut self, buffers: usize) -> Result<bool> {
        let buffers = &mut self.buffers[buffers];
        buffers.wait()?;
        let count = buffers.places.len();
        Ok(count == 0 || (0..count).any(|index| buffers.result(index).is_some()))
    }

    /// Whether the step in `buffers`, which has been waited for, was not run because the ranks disagree.
    pub fn ranks_disagree(&self, buffers: usize) -> bool {
        self.buffers[buffers].report().first() == Some(&self.buffers[buffers].stamp)
    }

    fn name_ranks(&self, buffers: &StepBuffers, index: usize, result: &mut SpanResult) {
        if let Some(shards) = &self.shards {
            let first_row = buffers.places[index].rows.start;
            result.name_ranks(shards.layout.ranks(), |number| {
                reported_ranks(buffers.report(), first_row + number)
            });
        }
    }

    /// The rows of span `index` of the step in `buffers`.
    pub fn rows(&self, buffers: usize, index: usize) -> usize {
        self.buffers[buffers].places[index].rows.len()
    }

    /// Applies the result of span `index` of the step in `buffers`, which has been waited for.
    pub fn apply(&self, buffers: usize, index: usize, request: &mut Request, result: &mut SpanResult) {
        let config = &self.config;
        let Some(packed) = self.buffers[buffers].result(index) else {
            return result.refute(&mut request.state.end);
        };
        results::apply(
            packed,
            self.rows(buffers, index),
            self.buffers[buffers].probes,
            request,
            config,
            result,
        );
        self.name_ranks(&self.buffers[buffers], index, result);
        if let (1.., Some((incident, has_processed))) = (result.rows_judged, results::incident(packed)) {
            let place = (&self.incidents, incidents::offset(config, buffers, incident));
            // The fault is reported even if its row cannot be fetched.
            if let Ok(Some(row)) =
                incidents::fetch(place, &self.buffers[buffers].edits.ordered, has_processed, config)
            {
                result.incident = Incident::new(request, config, row);
            }
        }
    }

    /// As [`apply`](Self::apply), for a scored row. Its `index` counts on from the spans'.
    pub fn apply_score(&self, buffers: usize, index: usize, result: &mut SpanResult) {
        let buffers = &self.buffers[buffers];
        let Some(packed) = buffers.result(index) else { return result.refute(&mut None) };
        results::apply_score(packed, buffers.scored_top, buffers.probes, &self.config, result);
        self.name_ranks(buffers, index, result);
    }
}
