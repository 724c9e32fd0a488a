//! A step between its `collect` and the reading of its results, and how those become outcomes or faults.

use std::sync::Arc;

use crate::backend::cuda::CudaSampler;
use crate::backend::shards::host::DISAGREEMENT;
use crate::base::{Error, Result};
use crate::cuda::Bound;
use crate::rules::end::{End, Fault};
use crate::sampling::sampler::results::{ResultsPool, SharedResults, StepResults};
use crate::sampling::sampler::slots::{Place, Slot, Slots, Unread};
use crate::sampling::sampler::step::{CurrentStep, Phase};

const FAILED: End = End::Fault(Fault::Device);

pub(super) struct UnreadStep {
    /// Which of the backend's sets of buffers the device writes its results to.
    buffers: usize,
    /// Whether the sampler queued the kernels itself. If not, they are left to a graph, and may never run.
    launched: bool,
    /// Where the step's ticket will find `results`, once they are filled in.
    pub shared: Arc<SharedResults>,
    results: StepResults,
}

impl UnreadStep {
    /// Also counts the step's rows as unread in its slots.
    pub fn new(step: &CurrentStep, buffers: usize, pool: &mut ResultsPool, slots: &mut Slots) -> Self {
        let launched = step.phase == Phase::Launched;
        for (span, &slot) in step.checked.spans.iter().zip(&step.slots) {
            let Ok(Place { unread, .. }) = slots.place(slot) else { continue };
            *unread = Unread {
                rows: unread.rows + span.rows.len(),
                predictable: (unread.rows == 0 || unread.predictable) && launched && span.rows.len() == 1,
                newest: (step.number, span.rows.start),
            };
        }
        let (shared, results) = pool.blank(step);
        Self { buffers, launched, shared, results }
    }

    /// Waits for the step, fills in its results, and brings its requests up to date.
    pub fn read(mut self, bound: Result<Bound>, cuda: &mut CudaSampler, slots: &mut Slots) {
        // The context stays bound to the end, since a faulted row may have to be fetched.
        let (ran, _bound) = match bound {
            Ok(bound) => (cuda.wait(self.buffers), Some(bound)),
            Err(error) => (Err(error), None),
        };
        *self.results.error.get_mut() = match ran {
            Ok(_) if cuda.ranks_disagree(self.buffers) => Some(Error::Ranks(DISAGREEMENT.into())),
            // Only a graph can fail to run a step by the caller's mistake.
            Ok(false) if !self.launched => Some(Error::Usage(
                "no kernel ran the step: launch it, or a graph of its batch size, before collect",
            )),
            Ok(_) => {
                self.apply(cuda, slots);
                None
            }
            Err(error) => {
                self.fail_requests(slots);
                Some(error)
            }
        };
        for (index, &slot) in self.results.slots.iter().enumerate() {
            if let Some(place) = awaited(slots, slot) {
                place.unread.rows -= cuda.rows(self.buffers, index);
            }
            if slots.get(slot).is_ok_and(|request| request.state.end == Some(FAILED)) {
                cuda.distrust(slot.index());
            }
        }
        slots.departed.retain(|_, place| place.unread.rows > 0);
        self.shared.get_or_init(|| self.results);
    }

    fn apply(&mut self, cuda: &CudaSampler, slots: &mut Slots) {
        let StepResults { slots: named, spans, scored, .. } = &mut self.results;
        for (index, (&slot, result)) in named.iter().zip(&mut *spans).enumerate() {
            if let Some(Place { request: Some(request), .. }) = awaited(slots, slot) {
                cuda.apply(self.buffers, index, request, result);
            }
            if slots.take_lost(slot) {
                (result.device_fault, result.failed_unjudged) = (true, true);
            }
        }
        for (index, result) in spans.iter_mut().enumerate().skip(named.len()).take(*scored) {
            cuda.apply_score(self.buffers, index, result);
        }
    }

    /// After a failure of the device, the histories that it holds are unknown, so the step's running
    /// requests fail too. The step has no outcomes; their next one tells of it.
    fn fail_requests(&self, slots: &mut Slots) {
        for &slot in &self.results.slots {
            if let Some(Place { request: Some(request), lost, .. }) = awaited(slots, slot)
                && request.state.end.is_none()
            {
                (request.state.end, *lost) = (Some(FAILED), true);
            }
        }
    }
}

/// The place of a request that an unread step names, whether or not it has left since.
fn awaited(slots: &mut Slots, slot: Slot) -> Option<&mut Place> {
    if slots.departed.contains_key(&slot) { slots.departed.get_mut(&slot) } else { slots.place(slot).ok() }
}
