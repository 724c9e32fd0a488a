//! The backend on a device, which samples ahead of the host.
//!
//! The device has its own copy of each request, and adds each step's tokens to it, so the next step can
//! be queued at once. The sampler's request lags behind by the unread steps. It catches up when their
//! results are read, oldest first: for a ticket, for a request's state, or to free a step's buffers.

use std::collections::VecDeque;
use std::sync::Arc;

use super::unread::UnreadStep;
use crate::backend::counters::Counted;
use crate::backend::cuda::{CudaSampler, MAX_STEPS, fetch_row};
use crate::base::{Error, Result, check_range};
use crate::cuda::{Bound, Stream};
use crate::logits::Logits;
use crate::rules::config::SamplerConfig;
use crate::rules::request::Request;
use crate::sampling::sampler::backend::StepBackend;
use crate::sampling::sampler::results::{ResultsPool, SharedResults};
use crate::sampling::sampler::slots::{Slot, Slots};
use crate::sampling::sampler::step::CurrentStep;

pub(super) struct CudaBackend {
    pub cuda: CudaSampler,
    pool: ResultsPool,
    /// Oldest first.
    unread: VecDeque<UnreadStep>,
    /// Whether device memory holds a step, with the addresses of its requests.
    holds_step: bool,
    /// Whether that step is yet to be collected. The sampler evicts none of its requests meanwhile.
    submitting: bool,
}

impl CudaBackend {
    pub fn new(stream: &Stream, config: &SamplerConfig) -> Result<Self> {
        let (cuda, unread) = (CudaSampler::new(stream, config)?, VecDeque::with_capacity(MAX_STEPS));
        Ok(Self { cuda, pool: ResultsPool::default(), unread, holds_step: false, submitting: false })
    }

    /// Replaces the device's copy of a request that no unread step names, with room for `more` tokens.
    fn upload_request(&mut self, slot: Slot, request: &Request, more: usize) -> Result<()> {
        self.evict(slot)?;
        self.cuda.upload_request(slot.index(), request, more)
    }

    /// Erases the step in device memory, so that no stray launch of a graph runs it.
    fn erase_step(&mut self) {
        if self.holds_step
            && let Ok(_bound) = self.cuda.stream().bind_uncaptured()
        {
            self.holds_step = self.cuda.erase_step().is_err();
        }
    }

    /// The outer error refuses a call during a capture; the inner one is a failure of the device.
    fn bind(&self) -> Result<Result<Bound>> {
        match self.cuda.stream().bind_uncaptured() {
            Err(refusal @ Error::Usage(_)) => Err(refusal),
            bound => Ok(bound),
        }
    }
}

impl StepBackend for CudaBackend {
    fn admit(&mut self, slot: Slot, request: &Request) -> Result<()> {
        self.upload_request(slot, request, 0)
    }

    /// Only a capture can prevent this: a slot must not be stuck with a device that has failed.
    fn evict(&mut self, slot: Slot) -> Result<()> {
        let _bound = self.bind()?;
        if self.cuda.evict(slot.index()) && !self.submitting {
            self.erase_step();
        }
        Ok(())
    }

    fn check_uncaptured(&self) -> Result<()> {
        self.bind().map(drop)
    }

    fn prepare(&mut self, step: &CurrentStep, slots: &mut Slots) -> Result<()> {
        check_range("the rows of a step", step.checked.rows, 0..=self.cuda.config.max_rows())?;
        let _bound = self.cuda.stream().bind_uncaptured()?;
        if self.unread.len() == MAX_STEPS {
            self.read_oldest(slots)?;
        }
        // Each row may add a token. A request whose copy is missing, or too small for that, goes up again.
        for (span, &slot) in step.checked.spans.iter().zip(&step.slots) {
            let rows = slots.place(slot)?.unread.rows + span.rows.len();
            let state = &slots.get(slot)?.state;
            let needed = state.tokens.len() + rows.min(state.room(&self.cuda.config));
            if self.cuda.capacity(span.slot).is_none_or(|capacity| capacity < needed) {
                self.catch_up(slots, slot)?;
                self.upload_request(slot, slots.get(slot)?, span.rows.len())?;
            }
        }
        self.holds_step = true;
        // A refused step may have gone up already, or have replaced buffers that the last one points to.
        self.cuda.prepare(&step.checked).inspect_err(|_| self.erase_step())?;
        self.submitting = true;
        Ok(())
    }

    fn withdraw(&mut self) {
        self.submitting = false;
        self.erase_step();
    }

    fn launch(
        &mut self,
        step: &CurrentStep,
        _: &mut Slots,
        raw: Logits<'_>,
        processed: Option<Logits<'_>>,
    ) -> Result<bool> {
        let bound = self.cuda.stream().bind()?;
        let capturing = self.cuda.stream().is_capturing(&bound)?;
        let step = (!capturing || self.cuda.shards.is_some()).then(|| step.prepared()).transpose()?;
        self.cuda.launch(&bound, (step, capturing), raw, processed)?;
        Ok(!capturing)
    }

    fn fetch_row(&self, logits: Logits<'_>, row: usize, out: &mut [f32]) -> Result<()> {
        fetch_row(logits, row, out, self.cuda.stream())
    }

    fn collect(&mut self, step: &CurrentStep, slots: &mut Slots) -> Result<Arc<SharedResults>> {
        self.submitting = false;
        let _bound = self.cuda.stream().bind_uncaptured()?;
        let buffers = self.cuda.collect()?;
        let unread = UnreadStep::new(step, buffers, &mut self.pool, slots);
        let shared = Arc::clone(&unread.shared);
        self.unread.push_back(unread);
        Ok(shared)
    }

    fn read_oldest(&mut self, slots: &mut Slots) -> Result<bool> {
        let bound = self.bind()?;
        let Some(step) = self.unread.pop_front() else { return Ok(false) };
        step.read(bound, &mut self.cuda, slots);
        Ok(true)
    }

    fn counted(&mut self) -> &mut dyn Counted {
        &mut self.cuda.workspace
    }
}
