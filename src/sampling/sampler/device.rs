//! The sampler on a device. The host keeps a copy of each request, which lags behind by the steps in
//! flight, and catches up as their results are read.

use std::collections::VecDeque;
use std::sync::Arc;

use super::outcome::{Record, Records, Results};
use super::slots::{Slot, Slots};
use crate::backend::cuda::{CudaSampler, STAGES};
use crate::backend::plan::{Plan, Span};
use crate::base::{Error, Result, check_range};
use crate::cuda::{Bound, Stream};
use crate::logits::Logits;
use crate::rules::config::SamplerConfig;
use crate::rules::end::End;

pub(super) struct Device {
    pub cuda: CudaSampler,
    /// Oldest first.
    flights: VecDeque<Flight>,
    /// For each slot, its rows in those flights.
    rows_in_flight: Vec<usize>,
    /// Whether the device holds a step, which points to its requests.
    holds_step: bool,
    /// Whether that step is still being submitted. Its own requests cannot be evicted meanwhile.
    pub submitting: bool,
}

struct Flight {
    stage: usize,
    record: Arc<Record>,
    results: Results,
}

impl Device {
    pub fn new(stream: &Stream, config: &SamplerConfig) -> Result<Self> {
        Ok(Self {
            cuda: CudaSampler::new(stream, config)?,
            flights: VecDeque::with_capacity(STAGES),
            rows_in_flight: vec![0; config.max_slots()],
            holds_step: false,
            submitting: false,
        })
    }

    /// Copies the host's request to the device, with room for `more` tokens. It is in no flight.
    pub fn place(
        &mut self,
        slots: &mut Slots,
        config: &SamplerConfig,
        slot: Slot,
        more: usize,
    ) -> Result<()> {
        self.evict(slot)?;
        self.cuda.place(slot.index(), slots.get(slot)?, config, more)
    }

    /// Frees the device's copy of a request. Only a capture can prevent that: a slot must not be stuck
    /// with a device that has failed.
    pub fn evict(&mut self, slot: Slot) -> Result<()> {
        let _bound = self.bind()?;
        if !self.submitting && self.cuda.holds(slot.index()) {
            self.forget_step();
        }
        self.cuda.evict(slot.index());
        Ok(())
    }

    /// Disarms the step on the device, so that no stray launch of a graph runs it.
    pub fn forget_step(&mut self) {
        if self.holds_step
            && let Ok(_bound) = self.cuda.stream().bind_uncaptured()
        {
            self.holds_step = self.cuda.forget_step().is_err();
        }
    }

    /// The outer error refuses a call during a capture; the inner one is a failure of the device.
    pub fn bind(&self) -> Result<Result<Bound>> {
        match self.cuda.stream().bind_uncaptured() {
            Err(refusal @ Error::Usage(_)) => Err(refusal),
            bound => Ok(bound),
        }
    }

    /// Frees the device's copy of a request whose flights go on without its slot.
    pub fn discard(&mut self, slot: Slot) -> Result<()> {
        self.evict(slot)?;
        self.rows_in_flight[slot.index()] = 0;
        Ok(())
    }

    /// Tells the flights of a request that has ended, and is being released, how it ended.
    pub fn detach(&mut self, slot: Slot, end: Option<End>) {
        if std::mem::take(&mut self.rows_in_flight[slot.index()]) == 0 {
            return;
        }
        for Flight { results, .. } in &mut self.flights {
            if let Some(index) = results.slots.iter().position(|&named| named == slot) {
                results.spans[index].reset(0, None);
                results.spans[index].end = end;
            }
        }
    }

    pub fn prepare(
        &mut self,
        slots: &mut Slots,
        config: &SamplerConfig,
        plan: &Plan,
        planned: &[Slot],
    ) -> Result<()> {
        check_range("the rows of a step", plan.rows, 0..=config.max_rows())?;
        let _bound = self.cuda.stream().bind_uncaptured()?;
        if self.flights.len() == STAGES {
            self.read_oldest(slots, config)?;
        }
        for (span, &slot) in plan.spans.iter().zip(planned) {
            let state = &slots.get(slot)?.state;
            let coming = (self.rows_in_flight[span.slot] + span.rows.len()).min(state.room(config));
            if self.cuda.capacity(span.slot).is_none_or(|capacity| capacity < state.tokens.len() + coming) {
                self.catch_up(slots, config, slot)?;
                self.place(slots, config, slot, span.rows.len())?;
            }
        }
        self.holds_step = true;
        let top = |span: &Span| slots.at(span.slot).and_then(|it| it.state.params.logprobs()).unwrap_or(0);
        // A refused step may have gone up already, or have replaced buffers that the last one points to.
        self.cuda.prepare(plan, config, top).inspect_err(|_| self.forget_step())
    }

    /// Queues the kernels, and says whether they will run. Under capture they will not, and need no
    /// prepared `plan`.
    pub fn launch(
        &mut self,
        config: &SamplerConfig,
        plan: Option<&Plan>,
        logits: Logits<'_>,
    ) -> Result<bool> {
        let bound = self.cuda.stream().bind()?;
        let capturing = self.cuda.stream().is_capturing(&bound)?;
        let plan = if capturing { None } else { Some(plan.ok_or(super::submit::UNPREPARED)?) };
        logits.check(plan.map_or(logits.rows(), |plan| plan.rows), config.vocab_size())?;
        check_range("the rows of a step", logits.rows(), 0..=config.max_rows())?;
        if logits.rows() > 0 {
            let logits = logits.with_width(config.vocab_size())?;
            let matrix = match (self.cuda.stream().matrix(logits)?, plan) {
                (Some(matrix), _) => matrix,
                (None, Some(plan)) => self.cuda.upload(logits, plan)?,
                (None, None) => return Err(Error::Usage("a graph needs its logits in device memory")),
            };
            self.cuda.launch(matrix, config)?;
        }
        Ok(!capturing)
    }

    /// `launched` says that the sampler queued the kernels itself, as against the caller's graph.
    pub fn collect(
        &mut self,
        records: &mut Records,
        planned: &[Slot],
        scored: usize,
        launched: bool,
    ) -> Result<Arc<Record>> {
        let _bound = self.cuda.stream().bind_uncaptured()?;
        let stage = self.cuda.collect()?;
        for (index, slot) in planned.iter().enumerate() {
            self.rows_in_flight[slot.index()] += self.cuda.rows(stage, index);
        }
        let (record, results) = records.blank(planned, scored);
        self.flights.push_back(Flight {
            stage,
            record: Arc::clone(&record),
            results: Results { launched, ..results },
        });
        Ok(record)
    }

    /// Reads steps until `record` is filled in.
    pub fn read_through(&mut self, slots: &mut Slots, config: &SamplerConfig, record: &Record) -> Result<()> {
        while record.get().is_none() && !self.flights.is_empty() {
            self.read_oldest(slots, config)?;
        }
        Ok(())
    }

    /// Reads steps until none in flight names the live `slot`.
    pub fn catch_up(&mut self, slots: &mut Slots, config: &SamplerConfig, slot: Slot) -> Result<()> {
        while self.rows_in_flight[slot.index()] > 0 && !self.flights.is_empty() {
            self.read_oldest(slots, config)?;
        }
        Ok(())
    }

    /// Waits for the oldest step. If the device fails, so do the step's requests: their histories on
    /// the device are then unknown.
    fn read_oldest(&mut self, slots: &mut Slots, config: &SamplerConfig) -> Result<()> {
        let bound = self.bind()?;
        let Some(Flight { stage, record, mut results }) = self.flights.pop_front() else { return Ok(()) };
        // The context stays bound, since an incident is fetched below.
        let (ran, _bound) = match bound {
            Ok(bound) => (self.cuda.wait(stage), Some(bound)),
            Err(error) => (Err(error), None),
        };
        for (index, &slot) in results.slots.iter().enumerate().filter(|(_, slot)| slots.get(**slot).is_ok()) {
            self.rows_in_flight[slot.index()] -= self.cuda.rows(stage, index);
        }
        results.settle(ran, &mut self.cuda, stage, slots, config);
        record.get_or_init(|| results);
        Ok(())
    }
}
